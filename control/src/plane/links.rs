//! The control plane's side of the links: upgrading their connections, and knowing which paths each one uses.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ringway_base::clock;
use ringway_base::timer::timeout;
use ringway_transport::verbs::{Route, Routes, Share};
use rustc_hash::FxHashMap;

use super::pairing::Pairing;
use super::path_probes;
use super::task::{Context, Hop, TaskEvent};
use crate::dial::{Dialler, Path, Proven, Purpose, Rail};
use crate::event::Event;
use crate::reactor::Task;
use crate::upgrade::{UpgradeError, Upgraded};

/// How long an upgrade may take, beyond a number of round trips. After that its path has probably failed, and the
/// next generation is dialled. The limit doubles each time, since the peer may be paused.
const UPGRADE_TIMEOUT: Duration = Duration::from_secs(3);
const UPGRADE_ROUND_TRIPS: u32 = 20;
/// The further time of a link's first upgrade, and of one that may try several RDMA routes.
const SLOW_UPGRADE: Duration = Duration::from_secs(10);
/// The pause before an upgrade that found no allowed transport is tried again. It doubles up to 64 times this.
const RETRY_AFTER: Duration = Duration::from_millis(250);

pub(super) struct Links {
    context: Context,
    by_peer: FxHashMap<u32, Link>,
}

/// A link's latest connection.
struct Link {
    generation: u32,
    chosen_at: Instant,
    /// The sockets that carry its data, or that its upgrade is using.
    rails: Vec<Rail>,
    relays: Vec<u32>,
    round_trip: Duration,
    /// Its upgrade, or a probe of its paths.
    work: Option<Task>,
    history: History,
}

/// What outlasts a connection.
#[derive(Default)]
struct History {
    has_worked: bool,
    /// How many upgrades in a row have failed, and when the first of them did.
    failures: Option<(u32, Instant)>,
    /// The RDMA routes that it uses, and those that it has had to leave.
    routes: Vec<Route>,
    lost_routes: Vec<Route>,
    /// The memory that it may lock for verbs.
    share: Option<Arc<Share>>,
}

impl Links {
    pub(super) fn new(context: Context) -> Self {
        Self { context, by_peer: FxHashMap::default() }
    }

    pub(super) fn has_worked(&self, peer: u32) -> bool {
        self.by_peer.get(&peer).is_some_and(|link| link.history.has_worked)
    }

    /// Whether a link runs straight over `path`.
    pub(super) fn uses(&self, path: &Path) -> bool {
        let link = self.by_peer.get(&path.peer).filter(|link| link.relays.is_empty());
        link.is_some_and(|link| link.rails.iter().any(|rail| rail.leaves_from(&path.nic)))
    }

    /// Forgets a link that is closed, or whose peer is gone.
    pub(super) fn remove(&mut self, peer: u32, pairing: &mut Pairing) {
        self.by_peer.remove(&peer);
        pairing.cancel(peer, Purpose::Link(0));
    }

    /// The sockets of every link: each with its peer, and with whether it leads to a relay.
    pub(super) fn rails(&self) -> impl Iterator<Item = (u32, &Rail, bool)> {
        self.by_peer.iter().flat_map(|(&peer, link)| {
            link.rails.iter().map(move |rail| (peer, rail, !link.relays.is_empty()))
        })
    }

    /// The RDMA route over `path`, if the link has had to leave it.
    pub(super) fn lost_verbs_route(&self, path: &Path) -> Option<Route> {
        let lost = &self.by_peer.get(&path.peer)?.history.lost_routes;
        lost.iter().find(|route| route.port_name() == path.nic).cloned()
    }

    /// Starts making the next connection of the link to `peer`. The present one is used until then.
    pub(super) fn renew(&self, peer: u32, failed_hop: Option<Hop>, pairing: &mut Pairing) {
        if let Some(link) = self.by_peer.get(&peer) {
            pairing.start(
                peer,
                Purpose::Link(link.generation.saturating_add(1)),
                Duration::ZERO,
                failed_hop,
            );
        }
    }

    /// Renews a link that does without a path that has come back.
    pub(super) fn take_back(&self, path: &Path, pairing: &mut Pairing) {
        let Some(link) = self.by_peer.get(&path.peer) else { return };
        // Shared memory and RDMA have no rails, and gain nothing from an interface.
        if self.lost_verbs_route(path).is_some() || (!self.uses(path) && !link.rails.is_empty()) {
            self.renew(path.peer, None, pairing);
        }
    }

    /// Begins to upgrade a connection that the pair has chosen.
    pub(super) fn upgrade(&mut self, generation: u32, proven: Proven) {
        let (peer, context) = (proven.peer, self.context.clone());
        let mut history = self.by_peer.remove(&peer).map(|link| link.history).unwrap_or_default();
        let share =
            history.share.take().or_else(|| context.dialler.verbs_share(peer).map(Arc::new));
        history.share = share.clone();
        let is_slow = !history.has_worked || context.dialler.may_use_verbs(peer);
        let limit = UPGRADE_TIMEOUT
            + UPGRADE_ROUND_TRIPS * proven.round_trip
            + SLOW_UPGRADE * u32::from(is_slow);
        let limit = match history.failures {
            // Loopback loses nothing.
            _ if context.dialler.is_local(peer) => Duration::MAX,
            failures => limit.saturating_mul(1 << failures.map_or(0, |(count, _)| count.min(16))),
        };
        let (rails, relays, round_trip) =
            (vec![proven.rail.clone()], proven.relays.clone(), proven.round_trip);
        let work = Some(Task::spawn(async move {
            let late = context.dialler.broken(peer, &proven.path, &"the peer stopped answering");
            let outcome = timeout(limit, context.dialler.upgrade(proven, share.as_deref()))
                .await
                .unwrap_or(Err(late));
            context.send(TaskEvent::Upgraded(peer, generation, outcome)).await;
        }));
        let link =
            Link { generation, chosen_at: clock::now(), rails, relays, round_trip, work, history };
        self.by_peer.insert(peer, link);
    }

    /// Takes the outcome of an upgrade. Returns what the engine should be told, and the paths that are thereby back.
    pub(super) fn upgraded(
        &mut self,
        (peer, generation): (u32, u32),
        outcome: Result<Upgraded, UpgradeError>,
        pairing: &mut Pairing,
    ) -> Option<(Event, Vec<Path>)> {
        let link = self.by_peer.get_mut(&peer).filter(|link| link.generation == generation)?;
        link.work = None;
        let Upgraded { connection, rails, routes } = match outcome {
            Ok(upgraded) => upgraded,
            Err(error) => return Some((self.retry(peer, error, pairing)?, Vec::new())),
        };
        (link.rails, link.history.has_worked, link.history.failures) = (rails, true, None);
        let (dialler, relays, chosen_at) =
            (&self.context.dialler, link.relays.clone(), link.chosen_at);
        let nics =
            link.rails.iter().filter(|_| relays.is_empty()).filter_map(|rail| rail.nic.as_ref());
        let mut used = Vec::from_iter(nics.map(|nic| Path::new(peer, nic)));
        used.extend(routes.used.iter().map(|route| Path::new(peer, &route.port_name())));
        link.history.move_to(routes, peer, dialler);
        used.retain(|path| dialler.restore_path(path, chosen_at));
        Some((Event::Linked { peer, generation, connection, relays }, used))
    }

    /// Marks as down the rails of a direct link whose bits are set.
    pub(super) fn fail_rails(&self, (peer, generation): (u32, u32), bits: u16) {
        let link = self
            .by_peer
            .get(&peer)
            .filter(|link| link.generation == generation && link.relays.is_empty());
        let rails = link.iter().flat_map(|link| link.rails.iter().enumerate());
        for (_, Rail { nic, local, remote }) in rails.filter(|(index, _)| bits >> index & 1 == 1) {
            let why = format_args!(
                "{local} -> {remote} connects, but its data does not get through; check the MTUs and any firewall"
            );
            nic.iter().for_each(|nic| self.context.dialler.fail_path(&Path::new(peer, nic), why));
        }
    }

    /// Probes the paths of a link that has fallen silent, unless that is under way.
    pub(super) fn probe(&mut self, (peer, generation): (u32, u32), round_trip: Duration) {
        let link = self.by_peer.get_mut(&peer);
        let Some(link) = link.filter(|link| link.generation == generation && link.work.is_none())
        else {
            return;
        };
        let (context, rails, relays) =
            (self.context.clone(), link.rails.clone(), link.relays.clone());
        let round_trip =
            if relays.is_empty() { round_trip } else { round_trip.max(link.round_trip) };
        link.work = Some(Task::spawn(async move {
            let mut failed_hop = None;
            match &relays[..] {
                [] => path_probes::probe_rails(&context.dialler, peer, &rails, round_trip).await,
                // A link with no rails runs over RDMA, and only its setting up was relayed.
                _ if rails.is_empty() => {}
                _ => {
                    failed_hop =
                        path_probes::probe_relays(&context, peer, &relays, round_trip).await
                }
            }
            context.send(TaskEvent::Probed(peer, generation, failed_hop)).await;
        }));
    }

    /// Renews a link if its probe has found a path that does not work.
    pub(super) fn probed(
        &mut self,
        (peer, generation): (u32, u32),
        failed_hop: Option<Hop>,
        pairing: &mut Pairing,
    ) {
        let Some(link) = self.by_peer.get_mut(&peer).filter(|link| link.generation == generation)
        else {
            return;
        };
        link.work = None;
        let dialler = &self.context.dialler;
        let mut nics = link
            .rails
            .iter()
            .filter(|_| link.relays.is_empty())
            .filter_map(|rail| rail.nic.as_ref());
        if failed_hop.is_some()
            || nics.any(|nic| dialler.failed_paths.is_down(&Path::new(peer, nic)))
        {
            self.renew(peer, failed_hop, pairing);
        }
    }

    /// Dials again after a failed upgrade. Returns the failure if the engine should hear of it: at once if the link
    /// has never worked and its ranks lack a transport, and otherwise once an outage would be over.
    fn retry(&mut self, peer: u32, error: UpgradeError, pairing: &mut Pairing) -> Option<Event> {
        let Link { generation, history, .. } = self.by_peer.get_mut(&peer)?;
        let (now, next) = (clock::now(), generation.saturating_add(1));
        if let UpgradeError::Impossible(_) = error {
            history.move_to(Routes::default(), peer, &self.context.dialler);
        }
        let (count, since) = history.failures.get_or_insert((0, now));
        let (fault, is_lasting, delay) = match error {
            UpgradeError::Broken(fault) => (fault, false, Duration::ZERO),
            UpgradeError::Impossible(fault) => {
                (fault, !history.has_worked, RETRY_AFTER * (1 << (*count).min(6)))
            }
        };
        *count = count.saturating_add(1);
        pairing.start(peer, Purpose::Link(next), delay, None);
        let is_overdue = self.context.patience.is_some_and(|patience| now - *since >= patience);
        (is_lasting || is_overdue).then_some(Event::Unreachable { peer, generation: next, fault })
    }
}

impl History {
    /// Takes the routes of a new connection, and marks as down those that the link has lost or never had. A port that
    /// has found another route is not missed.
    fn move_to(&mut self, Routes { used, missing, usable }: Routes, peer: u32, dialler: &Dialler) {
        let earlier = self.lost_routes.drain(..).chain(self.routes.drain(..));
        let mut lost: Vec<Route> = Vec::new();
        for route in earlier.filter(|route| !usable.contains(route)).chain(missing) {
            let path = Path::new(peer, &route.port_name());
            if used.iter().chain(&lost).all(|other| other.port_name() != path.nic) {
                dialler.fail_path(&path, format_args!("{route} does not work"));
                lost.push(route);
            }
        }
        self.share.take_if(|_| used.is_empty() && lost.is_empty());
        (self.routes, self.lost_routes) = (used, lost);
    }
}
