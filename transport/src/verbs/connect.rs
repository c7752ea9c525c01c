//! Setting up a connection over an authenticated socket.
//!
//! The two ranks test the routes of their first choice, and those that pass become the rails. If none does, they test
//! many more routes at once with small streams, and choose again. Both ends take the same steps and exchange the
//! result of each, so they agree on the outcome. No step's result depends on how promptly the peer's software runs.

use std::io;
use std::sync::Arc;
use std::time::Instant;

use bincode::{Decode, Encode};
use ringway_base::text;
use tokio::task::spawn_blocking;

use super::adapters::{Adapters, Refusal};
use super::budget::{Claim, Share, Sizes};
use super::choice::{self, Candidate};
use super::connection::VerbsConnection;
use super::port::{Layer, Port};
use super::proof::{self, Trial};
use super::route::{Route, pairs, partitions};
use super::stream::{Address, Stream};
use super::survey::Unavailable;
use super::verdicts::Verdict;
use crate::negotiation::{MAX_REASON_BYTES, Negotiation, SetupError};
use crate::ring::PeerSocket;
use crate::socket::TcpSocket;

/// The most ports that a rank offers a peer, and GIDs and partitions of each.
const MAX_PORTS: usize = 32;
const MAX_ADDRESSES: usize = 32;
/// The most rounds of tests for one connection, each of which can take seconds.
const MAX_ROUNDS: usize = 4;
const MAX_SHOWN_FAILURES: usize = 4;

/// Streams that have passed their test, and their routes.
pub struct Tested {
    streams: Vec<Stream>,
    routes: Routes,
    link: Claim,
}

/// What setting a connection up has found out.
#[derive(Clone, Default)]
pub struct Routes {
    /// The route of each rail.
    pub used: Vec<Route>,
    /// Those that would be further rails, but have failed their test.
    pub missing: Vec<Route>,
    /// All routes between the two ranks whose ports are up, and that are not known to fail.
    pub usable: Vec<Route>,
}

/// One end of two ranks' work on their routes.
struct Setup<'a, 'b> {
    adapters: &'a Arc<Adapters>,
    negotiation: &'a mut Negotiation<'b>,
    candidates: Vec<Candidate>,
    /// The candidates that have been tested, and why each that failed did.
    tried: Vec<usize>,
    failures: Vec<String>,
    /// Those for which an end has lacked the memory. They are not tried again, but have not failed.
    unmade: Vec<usize>,
}

impl Tested {
    /// The least MTU of its routes.
    pub fn mtu(&self) -> u32 {
        self.routes.used.iter().map(|route| route.mtu).min().unwrap_or(0)
    }

    /// Its routes, and the others between the two ranks.
    pub fn routes(&self) -> &Routes {
        &self.routes
    }

    /// Makes the connection. The socket stays open beside the streams, so that the peer's exit is noticed.
    pub fn into_connection(self, connection: TcpSocket) -> io::Result<VerbsConnection> {
        let rails = self.streams.into_iter().zip(self.routes.used).collect();
        Ok(VerbsConnection::new(rails, PeerSocket::new(connection.detach()?), self.link))
    }
}

/// Finds routes between the two ranks that work, as many as both ends' shares pay for.
pub async fn connect(
    adapters: &Arc<Adapters>,
    negotiation: &mut Negotiation<'_>,
    share: &Share,
) -> Result<Tested, SetupError> {
    let admitted = adapters.admit_link().map(|link| (link, share.rails()));
    let (link, their_rails) = negotiation.offer(admitted).await?;
    let (rails, Negotiation { me, peer, .. }) =
        (their_rails.clamp(1, share.rails()), &*negotiation);
    // This spreads the pairs of ranks at any one distance, such as a ring's, over all adapters.
    let rotation = (me.min(peer) + me.abs_diff(*peer).ilog2()) as usize;
    let mut setup = Setup::begin(adapters, negotiation).await?;
    setup.swap_verdicts().await?;
    let mut has_searched = false;
    for round in 0..MAX_ROUNDS {
        // After a failure, a search takes less time than a further guess.
        let chosen = choice::select(&setup.candidates, rails, rotation, round > 0);
        if !chosen.is_empty() {
            let sizes = share.sizes(chosen.len());
            let passed = setup.test(&chosen, sizes).await?;
            if !passed.is_empty() {
                return setup.complete(passed, (rails, sizes), link).await;
            }
        } else if !std::mem::replace(&mut has_searched, true) {
            setup.test(&choice::search(&setup.candidates, &setup.tried), Sizes::TRIAL).await?;
        }
    }
    let more = setup.failures.len().saturating_sub(MAX_SHOWN_FAILURES);
    setup.failures.truncate(MAX_SHOWN_FAILURES);
    setup.failures.extend((more > 0).then(|| format!("and {more} more routes failed")));
    Err(SetupError::Path(setup.failures.join("; ")))
}

/// Tests a route that has failed, and returns whether it works again. One end names the route, and the other passes
/// `None`.
pub async fn retest(
    adapters: &Arc<Adapters>,
    negotiation: &mut Negotiation<'_>,
    route: Option<&Route>,
) -> Result<bool, SetupError> {
    let mut setup = Setup::begin(adapters, negotiation).await?;
    // A port that has been down may come back with another LID, or with its GID at another index.
    let has_its_ports =
        |&index: &usize| route.is_some_and(|route| route.has_ports_of(&setup.route(index)));
    let same_ports = (0..setup.candidates.len()).filter(has_its_ports);
    let ours = same_ports.min_by_key(|&index| Some(&setup.route(index)) != route);
    let named = ours.max(setup.negotiation.swap(&ours).await?);
    let named = named.filter(|&index| index < setup.candidates.len());
    Ok(!setup.test(named.as_slice(), Sizes::TRIAL).await?.is_empty())
}

impl<'a, 'b> Setup<'a, 'b> {
    async fn begin(
        adapters: &'a Arc<Adapters>,
        negotiation: &'a mut Negotiation<'b>,
    ) -> Result<Self, SetupError> {
        let shared = Arc::clone(adapters);
        let ours = spawn_blocking(move || shared.ports()).await.map_err(io::Error::other)?;
        let candidates = swap_ports(ours, negotiation).await?;
        Ok(Self {
            adapters,
            negotiation,
            candidates,
            tried: Vec::new(),
            failures: Vec::new(),
            unmade: Vec::new(),
        })
    }

    /// Makes up the `passed` streams to `rails` if other routes can, and notes which rails the link must do without.
    async fn complete(
        mut self,
        mut passed: Vec<(Stream, usize)>,
        (rails, sizes): (usize, Sizes),
        link: Claim,
    ) -> Result<Tested, SetupError> {
        let further = |setup: &Self,
                       passed: &[(Stream, usize)],
                       keeps: &dyn Fn(&Self, usize) -> bool| {
            let in_use = Vec::from_iter(passed.iter().map(|rail| rail.1));
            let beside = choice::beside(&setup.candidates, &in_use).into_iter();
            Vec::from_iter(beside.filter(|&index| keeps(setup, index)).take(rails - passed.len()))
        };
        let spare =
            further(&self, &passed, &|setup, index| setup.candidates[index].works != Some(false));
        if !spare.is_empty() {
            match self.test(&spare, sizes).await {
                Ok(more) => passed.extend(more),
                Err(SetupError::Rank(..)) => {}
                Err(error) => return Err(error),
            }
        }
        let missing = further(&self, &passed, &Self::has_failed);
        let usable = (0..self.candidates.len()).filter(|&index| !self.has_failed(index));
        let routes = Routes {
            used: passed.iter().map(|rail| self.route(rail.1)).collect(),
            missing: missing.into_iter().map(|index| self.route(index)).collect(),
            usable: usable.map(|index| self.route(index)).collect(),
        };
        Ok(Tested { streams: passed.into_iter().map(|rail| rail.0).collect(), routes, link })
    }

    fn has_failed(&self, index: usize) -> bool {
        self.candidates[index].works == Some(false) && !self.unmade.contains(&index)
    }

    /// A candidate's route, as this end sees it.
    fn route(&self, index: usize) -> Route {
        let route = self.candidates[index].route.clone();
        if self.negotiation.me < self.negotiation.peer { route } else { route.reversed() }
    }

    /// Gives each candidate the newer of the two ranks' verdicts.
    async fn swap_verdicts(&mut self) -> io::Result<()> {
        let verdict = |index| self.adapters.verdicts.lock().get(&self.route(index), Instant::now());
        let ours: Vec<Option<Verdict>> = (0..self.candidates.len()).map(verdict).collect();
        for (candidate, both) in
            self.candidates.iter_mut().zip(swap_lists(self.negotiation, ours).await?)
        {
            candidate.works = both.into_iter().flatten().min().map(|verdict| verdict.works);
        }
        Ok(())
    }

    /// Tests some candidates at once, and returns those that pass.
    async fn test(
        &mut self,
        chosen: &[usize],
        sizes: Sizes,
    ) -> Result<Vec<(Stream, usize)>, SetupError> {
        let routes = Vec::from_iter(chosen.iter().map(|&index| self.route(index)));
        let mut trials = self.open(&routes, sizes).await?;
        // A stream that could not be made says nothing about its route.
        let were_made = Vec::from_iter(trials.iter().map(Option::is_some));
        let mut trials = Vec::from_iter(trials.drain(..).flatten());
        self.agree(&mut trials).await?;
        proof::send(&mut trials, self.negotiation.me).await;
        self.agree(&mut trials).await?;
        proof::receive(&mut trials, self.negotiation.peer).await;
        self.agree(&mut trials).await?;

        let (mut trials, mut passed) = (trials.into_iter(), Vec::new());
        for ((&index, route), was_made) in chosen.iter().zip(routes).zip(were_made) {
            let trial = was_made.then(|| trials.next()).flatten();
            self.candidates[index].works = Some(matches!(trial, Some(Ok(_))));
            self.tried.push(index);
            let Some(trial) = trial else {
                self.unmade.push(index);
                continue;
            };
            self.adapters.verdicts.lock().record(route.clone(), trial.is_ok(), Instant::now());
            match trial {
                Ok(stream) => passed.push((stream, index)),
                Err(why) => self.failures.push(format!("{route}: {why}")),
            }
        }
        Ok(passed)
    }

    /// Makes a stream on each route and connects it to the peer's. A route gets `None` if either end lacks the memory
    /// for it, and that is an error if all do.
    async fn open(
        &mut self,
        routes: &[Route],
        sizes: Sizes,
    ) -> Result<Vec<Option<Trial>>, SetupError> {
        let (adapters, ends) = (Arc::clone(self.adapters), routes.to_vec());
        let make =
            move || Vec::from_iter(ends.iter().map(|route| adapters.stream(&route.near, sizes)));
        let made = spawn_blocking(make).await.map_err(io::Error::other)?;
        let address = |made: &Result<(_, Address), Refusal>| {
            made.as_ref().map(|it| it.1).map_err(Clone::clone)
        };
        let addresses = swap_lists(self.negotiation, made.iter().map(address).collect()).await?;

        let (me, peer, tuning) =
            (self.negotiation.me, self.negotiation.peer, self.adapters.filter.tuning);
        let (mut connecting, mut lack) = (Vec::new(), None);
        for ((route, ours), [_, theirs]) in routes.iter().cloned().zip(made).zip(addresses) {
            let theirs =
                theirs.map_err(|(kind, why)| (kind, text::printable(&why, MAX_REASON_BYTES)));
            let lacks = |rank, refusal: Option<&Refusal>| match refusal {
                Some((Unavailable::LockedMemory, why)) => Some(SetupError::Rank(rank, why.clone())),
                _ => None,
            };
            let lacking = lacks(me, ours.as_ref().err()).or(lacks(peer, theirs.as_ref().err()));
            // Connecting can block for seconds, so each stream has a thread for it.
            let connect = move || -> Trial {
                let (mut stream, _) = ours.map_err(|(_, why)| why)?;
                let address = theirs.map_err(|(_, why)| format!("at rank {peer}, {why}"))?;
                let connected = stream.connect(&route, tuning, address);
                connected
                    .map(|()| stream)
                    .map_err(|error| format!("cannot address the peer: {error}"))
            };
            connecting.push(lacking.is_none().then(|| spawn_blocking(connect)));
            lack = lack.or(lacking);
        }
        if let Some(lack) = lack.filter(|_| connecting.iter().all(Option::is_none)) {
            return Err(lack);
        }
        let mut trials = Vec::new();
        for task in connecting {
            trials.push(match task {
                Some(task) => Some(task.await.map_err(io::Error::other)?),
                None => None,
            });
        }
        Ok(trials)
    }

    /// Fails each trial that has failed at the other end.
    async fn agree(&mut self, trials: &mut [Trial]) -> io::Result<()> {
        let ours = trials.iter().map(|trial| trial.as_ref().err().cloned()).collect();
        for (trial, both) in trials.iter_mut().zip(swap_lists(self.negotiation, ours).await?) {
            if let [None, Some(why)] = both {
                let (peer, why) = (self.negotiation.peer, text::printable(&why, MAX_REASON_BYTES));
                *trial = Err(format!("at rank {peer}, {why}"));
            }
        }
        Ok(())
    }
}

/// Swaps tables of ports with the peer, and returns the routes between them. It is an error if there is none.
pub(super) async fn swap_ports(
    ours: Vec<Port>,
    negotiation: &mut Negotiation<'_>,
) -> Result<Vec<Candidate>, SetupError> {
    let ours = bounded(ours);
    let theirs = bounded(negotiation.swap(&ours).await?);
    let candidates = match negotiation.me < negotiation.peer {
        true => choice::candidates(&ours, &theirs),
        false => choice::candidates(&theirs, &ours),
    };
    if candidates.is_empty() {
        Err(SetupError::Path(no_route(ours, theirs)))
    } else {
        Ok(candidates)
    }
}

/// Swaps lists of the same length with the peer, and pairs each of our items with the peer's.
async fn swap_lists<T: Encode + Decode<()> + Sync>(
    negotiation: &mut Negotiation<'_>,
    ours: Vec<T>,
) -> io::Result<Vec<[T; 2]>> {
    let theirs = negotiation.swap(&ours).await?;
    if theirs.len() != ours.len() {
        return Err(io::Error::other("the peer has another number of routes"));
    }
    Ok(ours.into_iter().zip(theirs).map(Into::into).collect())
}

fn no_route(mut ours: Vec<Port>, mut theirs: Vec<Port>) -> String {
    [&mut ours, &mut theirs]
        .into_iter()
        .for_each(|ports| ports.retain(|port| port.unused.is_none()));
    let list = |ports: &[Port]| {
        let name = |port: &Port| format!("{} {}", port.name(), port.layer);
        let names: Vec<_> = ports.iter().take(4).map(name).collect();
        if names.is_empty() { "none".into() } else { names.join(", ") }
    };
    let is_infiniband = |port: &Port| port.layer != Layer::Ethernet;
    let lacks_key = |(a, b)| is_infiniband(a) && is_infiniband(b) && partitions(a, b).is_empty();
    let lack = match pairs(&ours, &theirs).any(lacks_key) {
        true => "no partition key in common of which either is a full member",
        false => "no kind of address in common",
    };
    format!("their ports have {lack} ({}; and {})", list(&ours), list(&theirs))
}

/// Cuts a table of ports to our limits, keeping what is most useful, and makes its names safe to print. Of an unused
/// port, only its place on the bus matters.
pub(super) fn bounded(mut ports: Vec<Port>) -> Vec<Port> {
    ports.sort_by_key(|port| port.unused.is_some());
    ports.truncate(MAX_PORTS);
    for port in &mut ports {
        port.device = text::printable(&port.device, 64);
        port.gids.retain(|gid| gid.allowed && port.unused.is_none());
        port.gids.sort_by_key(|gid| gid.is_foreign);
        port.gids.truncate(MAX_ADDRESSES);
        port.partitions.sort_by_key(|partition| partition.is_limited());
        port.partitions.truncate(MAX_ADDRESSES);
    }
    ports
}
