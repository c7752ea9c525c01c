//! Adding rails to a link. The rank that dialled the link's first connection dials the others.

use std::time::Duration;

use futures_util::future::join_all;
use ringway_base::os;
use ringway_transport::connection::Connection;
use ringway_transport::interface::{Class, Endpoint};
use ringway_transport::negotiation::Negotiation;
use ringway_transport::rails::{Estimate, MAX_RAILS, Striped};
use tokio::sync::mpsc;

use crate::dial::{DialLimits, Dialler, Progress, Proven, Purpose, Rail};
use crate::path::Candidate;
use crate::speeds::MOST_MBPS;
use crate::topology::Topology;

/// How long a further rail may take to connect and to be proven, beyond a few round trips. The link begins without
/// one that takes longer, and takes it in later.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(600);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(2);
/// The initial estimate for an interface that reports no speed.
const ASSUMED_MBPS: u32 = 10_000;

/// Opens further rails beside `first`. Returns the combined connection, and its sockets.
pub(crate) async fn connect(
    dialler: &Dialler,
    mut first: Proven,
) -> std::io::Result<(Box<dyn Connection>, Vec<Rail>)> {
    let (peer, dialled) = (first.peer, first.dialled);
    // If the limit cannot be raised, the link has fewer rails.
    let _ = os::reserve_descriptors((MAX_RAILS * (1 + dialler.pending_rails.count())) as u64);
    let ways = if dialled { dialler.further_rails(&first) } else { Vec::new() };
    let limits = DialLimits::new(
        CONNECT_TIMEOUT + 3 * first.round_trip,
        HANDSHAKE_TIMEOUT + 10 * first.round_trip,
    );
    let limits = DialLimits { hedged: true, ..limits };
    let ours = u64::from_le_bytes(os::random()?);
    let mut arrivals = dialler.pending_rails.register(peer, ours);
    let mut negotiation = Negotiation::new(&mut first.connection, dialler.me, peer);
    let nonce = negotiation.swap(&ours).await?;
    let dial = async |(number, way)| {
        let purpose = Purpose::Rail(nonce, number);
        dialler.dial(peer, purpose, way, limits, &Progress::default()).await
    };
    let mut further = Vec::new();
    for (way, outcome) in ways.iter().zip(join_all((0..).zip(&ways).map(dial)).await) {
        match outcome {
            Ok(rail) => further.push(rail),
            Err(_) if dialler.near(way).is_some_and(|near| first.rail.leaves_from(&near.nic)) => {}
            Err(failure) => dialler.fail_dial(peer, way, &failure),
        }
    }
    let purposes: Vec<_> = further.iter().map(|rail| rail.purpose).collect();
    let listed = negotiation.swap(&purposes).await?;
    if !dialled {
        further = collect(listed, &mut arrivals, |rail| rail.purpose).await;
    }

    let used = [&first].into_iter().chain(&further).map(|rail| rail.rail.clone()).collect();
    let rails = [first].into_iter().chain(further).map(|proven| {
        let estimate = dialler.estimate(peer, &proven.rail);
        proven.into_data(dialler.encryption).map(|connection| (connection, estimate))
    });
    let mut rails = rails.collect::<Result<Vec<_>, _>>()?;
    if rails.len() == 1 {
        return Ok((Box::new(rails.remove(0).0), used));
    }
    Ok((Box::new(Striped::new(rails)), used))
}

/// Waits for the rails that the peer has `listed`, and returns them in that order.
async fn collect<R>(
    listed: Vec<Purpose>,
    arrivals: &mut mpsc::Receiver<R>,
    purpose_of: impl Fn(&R) -> Purpose,
) -> Vec<R> {
    let (mut early, mut rails) = (Vec::new(), Vec::new());
    for purpose in listed.into_iter().take(MAX_RAILS - 1) {
        while !early.iter().any(|rail| purpose_of(rail) == purpose) && early.len() < MAX_RAILS {
            let Some(rail) = arrivals.recv().await else { break };
            early.push(rail);
        }
        rails.extend(early.extract_if(.., |rail| purpose_of(rail) == purpose).take(1));
    }
    rails
}

/// The further rails that a link gets, if the peer has `listed` these and those have `arrived`.
#[cfg(fuzzing)]
pub async fn fuzz_rails(listed: Vec<Purpose>, arrived: &[Purpose]) -> Vec<Purpose> {
    let (sender, mut arrivals) = mpsc::channel(arrived.len() + 1);
    arrived.iter().for_each(move |&purpose| _ = sender.try_send(purpose));
    collect(listed, &mut arrivals, |&purpose| purpose).await
}

impl Dialler {
    /// Whether a direct link to `peer` could have several rails. Both ends get the same answer.
    pub(crate) fn may_stripe(&self, peer: u32) -> bool {
        let hosts = [self.me, peer].map(|rank| self.roster.member(rank).host);
        let several = |topology: &Topology| topology.shared_nics(hosts, &self.roster) > 1;
        !self.is_local(peer) && (self.streams(peer) > 1 || self.topology.get().is_some_and(several))
    }

    /// The speed of a rail as it was measured; or as its interfaces report it, if it was too fast to measure.
    fn estimate(&self, peer: u32, rail: &Rail) -> Estimate {
        let ends =
            [(self.me, rail.local), (peer, rail.remote)].into_iter().filter_map(|(rank, ip)| {
                let endpoints = &self.roster.host(rank).endpoints;
                let index = endpoints.iter().position(|end| end.ip == ip)?;
                let speed =
                    self.speeds.get().and_then(|all| all.of(self.roster.member(rank).host, index));
                Some((speed.map(|speed| speed.mbps), endpoints[index].mbps))
            });
        let claimed = ends.clone().map(|(_, mbps)| mbps).filter(|&mbps| mbps > 0).min();
        match ends.filter_map(|(measured, _)| measured).min() {
            Some(mbps) if mbps < MOST_MBPS => Estimate::Measured(mbps),
            measured => Estimate::Nominal(claimed.max(measured).unwrap_or(ASSUMED_MBPS)),
        }
    }

    fn streams(&self, peer: u32) -> usize {
        self.roster.member(self.me).media.streams.max(self.roster.member(peer).media.streams).into()
    }

    /// The paths to dial beside `first`: one for each other pair of interfaces that probing found joined and that is
    /// not down, and then the extra streams on every path.
    fn further_rails(&self, first: &Proven) -> Vec<Candidate> {
        let (ours, theirs) = (self.endpoints(), &self.roster.host(first.peer).endpoints);
        let ends =
            |way: &Candidate| way.from.map(|from| &ours[from]).zip(way.to.map(|to| &theirs[to]));
        let is_first = |way: &Candidate| {
            way.target.ip() == first.rail.remote
                && self.near(way).is_some_and(|near| first.rail.leaves_from(&near.nic))
        };
        let candidates = self.candidates(first.peer);
        let best = self.best_speeds(first.peer, &candidates);
        let (mut ways, others): (Vec<_>, Vec<_>) = candidates.into_iter().partition(is_first);
        ways.truncate(1);
        // A socket that is not tied to its interface may send over any other, so its path may not be distinct.
        let own_path = |end: &Endpoint| end.device().is_some() && end.class != Class::Internal;
        let adds_bandwidth = |way: &Candidate| {
            self.is_proven(first.peer, way)
                && !self.is_down(first.peer, way)
                && !way.is_untied
                && !self.is_spare(first.peer, way, &best)
        };
        for way in others.into_iter().filter(adds_bandwidth) {
            let apart = |used: &Candidate| {
                ends(used).zip(ends(&way)).is_some_and(|((a, b), (c, d))| {
                    a.nic != c.nic && b.nic != d.nic && own_path(c) && own_path(d)
                })
            };
            if !ways.is_empty() && ways.iter().all(apart) {
                ways.push(way);
            }
        }
        let rails = (ways.len() * self.streams(first.peer)).min(MAX_RAILS);
        ways.into_iter().cycle().take(rails).skip(1).collect()
    }
}
