//! The state that all of a rank's groups share, from start-up until the rank leaves the job.

mod access;
mod discovery;
mod listen;
mod media;
mod port;
mod region;
mod shape;
mod start;

use std::sync::Arc;
use std::time::Duration;

use access::Access;
pub(crate) use access::OpenPort;
pub(crate) use listen::Listening;
#[cfg(feature = "doctor")]
pub(crate) use listen::listen;
use parking_lot::Mutex;
pub(crate) use port::{SharedPort, Token};
use region::Regions;
use ringway_base::{Fault, FaultKind, Log, clock, text};
use ringway_bootstrap::Outcome;
use ringway_bootstrap::status_key::StatusKey;
use ringway_collectives::choice::{Shape, Tuning};
use ringway_control::Roster;
use ringway_control::dial::Dialler;
use ringway_control::key::Key;
use ringway_control::layout::Layout;
use ringway_control::plane::Control;
use ringway_engine::Engine;
use ringway_transport::shm::region::Region;
use ringway_transport::verbs::Adapters;
pub(crate) use start::{Origin, StartUp};

use crate::background::Tasks;
use crate::driver::{Driver, Mailbox, Spin};

/// How long closing waits for the peers to acknowledge that they have all our data. It waits longer if an outage of
/// `RINGWAY_DEAD_AFTER` and the repair after it take longer.
const CLOSING_TIMEOUT: Duration = Duration::from_secs(30);
const REPAIR_TIME: Duration = Duration::from_secs(2);
/// How long closing waits before it says for whom.
const CLOSING_WARNING: Duration = Duration::from_secs(10);
/// How long closing waits after a failure, when a peer may no longer answer. It is also how long the control plane's
/// goodbye may take.
const GOODBYE_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct Node {
    pub(crate) me: u32,
    pub(crate) roster: Arc<Roster>,
    layout: Layout,
    regions: Regions,
    pub(crate) access: Access,
    pub(crate) log: Log,
    pub(crate) driver: Driver,
    /// The groups that were dropped on an async runtime, and are still closing.
    pub(crate) dropped_groups: Arc<Tasks>,
    /// `None` in a job of one, and after leaving.
    plane: Mutex<Option<Plane>>,
}

/// The control plane.
struct Plane {
    dialler: Arc<Dialler>,
    control: Control,
    port: SharedPort,
    /// These hold what the job keeps on disk.
    _outcome: Outcome,
    _status_key: StatusKey,
}

impl Node {
    fn new(
        me: u32,
        (roster, layout): (Arc<Roster>, Layout),
        (regions, region): (Regions, Option<Region>),
        access: Access,
        log: Log,
        mailbox: Arc<Mailbox>,
        plane: Option<Plane>,
    ) -> Result<Self, Fault> {
        let settings = &access.settings;
        let tuning = Tuning { algorithm: settings.algorithm, ..Tuning::default() };
        let requests = plane.as_ref().map(|plane| plane.control.requests());
        let waker = Arc::clone(&mailbox).into();
        let mut engine =
            Engine::new(me, Arc::clone(&roster), tuning, settings.dead_after, waker, clock::now());
        region.into_iter().for_each(|region| engine.set_region(region));
        let driver =
            Driver::start(engine, me, Spin::of(roster.member(me)), mailbox, requests, log.clone())?;
        if me == 0 && plane.is_some() {
            let world = shape::shape(&Vec::from_iter(0..roster.size()), &roster, &layout, &regions);
            log.info(format_args!(
                "layout {:016x}: {}",
                world.fingerprint(),
                layout.describe(&roster)
            ));
        }
        Ok(Self {
            me,
            roster,
            layout,
            regions,
            access,
            log,
            driver,
            dropped_groups: Arc::default(),
            plane: Mutex::new(plane),
        })
    }

    /// This rank's RDMA devices, while it has any in use.
    pub(crate) fn adapters(&self) -> Option<Arc<Adapters>> {
        self.driver.check_process().ok()?;
        self.plane.lock().as_ref()?.dialler.adapters.clone()
    }

    /// The job's key, while the rank is in a job of several.
    pub(crate) fn key(&self) -> Option<Key> {
        Some(self.plane.lock().as_ref()?.dialler.key.clone())
    }

    /// What the cost model needs to know of a group of `members`.
    pub(crate) fn shape(&self, members: &[u32]) -> Shape {
        shape::shape(members, &self.roster, &self.layout, &self.regions)
    }

    /// Says goodbye, and releases every thread and socket that no endpoint or other job shares. The links close first, so that a peer which learns from the
    /// control plane that this rank has left already has all its data.
    pub(crate) fn leave(&self, after_failure: bool) -> Result<(), Fault> {
        let outage =
            self.access.settings.dead_after.map_or(Duration::ZERO, |limit| limit + REPAIR_TIME);
        let limit = if after_failure { GOODBYE_TIMEOUT } else { CLOSING_TIMEOUT.max(outage) };
        let deadline = clock::now() + limit;
        let mut unconfirmed = self.driver.leave(deadline.min(clock::now() + CLOSING_WARNING));
        if let Some(peers) =
            unconfirmed.as_ref().ok().filter(|peers| !peers.is_empty() && !after_failure)
        {
            let (who, limit) = (self.roster.names(peers.iter().copied()), text::duration(limit));
            self.log.warn(format_args!(
                "closing is waiting up to {limit} for {who} to confirm our last data"
            ));
            unconfirmed = self.driver.leave(deadline);
        }
        if let Some(Plane { dialler, control, port, .. }) = self.plane.lock().take() {
            // Links are made on first use, so a rank that is still in a call may yet need this one as a relay.
            let relays = dialler.topology.get().is_some_and(|t| t.may_relay(self.me, &self.roster));
            let cut = control.linger(port.reactor(), deadline, relays);
            if cut > 0 && !after_failure {
                self.log.warn(format_args!(
                    "leaving after {}, though {cut} connections between other ranks run through this one",
                    text::duration(limit)
                ));
            }
            control.leave(port.reactor(), GOODBYE_TIMEOUT);
            drop(control);
            // The reactor has closed the connections by the time that it gets to this.
            port.reactor().run(async {});
        }
        self.access.release();
        self.driver.stop();
        self.log.flush();
        let unconfirmed = unconfirmed?;
        let Some(&first) = unconfirmed.first() else { return Ok(()) };
        let who = self.roster.names(unconfirmed);
        let text = format!("{who} did not confirm our last data within {}", text::duration(limit));
        Err(Fault::new(FaultKind::Timeout, text).blaming(first))
    }
}
