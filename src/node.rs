//! One rank's share of a job: what all of its groups have in common, from start-up to goodbye.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use ringway_bootstrap::{Launch, Meeting, Rendezvous, Terms, Variables};
use ringway_collectives::choice::{Shape, Tuning};
use ringway_transport::control::Control;
use ringway_transport::dial::Identity;
use ringway_transport::interface::{self, MAX_ENDPOINTS};
use ringway_transport::log::Filter;
use ringway_transport::port::Port;
use ringway_transport::reactor::Reactor;
use ringway_transport::roster::Profile;
use ringway_transport::sys::fork::Epoch;
use ringway_transport::{Fault, FaultKind, Log, Roster, codec, sys, text};

use crate::Config;
use crate::driver::{Driver, Mailbox};
use crate::settings::{self, Settings};

/// How long a rank that cannot start tries to tell the others why.
const TELLING_PATIENCE: Duration = Duration::from_secs(3);
/// How long closing waits for the peers to acknowledge that they have all our data.
const CLOSING_PATIENCE: Duration = Duration::from_secs(30);
/// The same after a failure, which may well be a peer that no longer answers. It is also how long
/// the control plane's goodbye may take.
const BRIEF_PATIENCE: Duration = Duration::from_secs(2);
/// What a card that reports no speed is taken to have.
const ASSUMED_MBPS: u32 = 10_000;

pub(crate) struct Node {
    pub(crate) me: u32,
    pub(crate) roster: Arc<Roster>,
    pub(crate) timeout: Option<Duration>,
    pub(crate) log: Log,
    pub(crate) epoch: Epoch,
    pub(crate) driver: Driver,
    /// `None` in a job of one, and after leaving.
    plane: Mutex<Option<(Control, Reactor)>>,
}

impl Node {
    /// Meets the other ranks and connects to its neighbours. All ranks succeed, or all fail.
    pub(crate) fn start(
        launch: &Launch,
        config: &Config,
        variables: &Variables,
        in_process: bool,
    ) -> Result<Self, Fault> {
        let settings = Settings::read(config, variables);
        let key = settings::key(config, variables)?;
        let filter = settings.as_ref().map_or_else(|_| Filter::default(), |s| s.log.clone());
        let log = Log::new(&filter, launch.rank);
        variables.unknown(&settings::VARIABLES).iter().for_each(|warning| log.warn(warning));
        let Some(rendezvous) = launch.rendezvous.as_ref().filter(|_| launch.size > 1) else {
            let roster = Roster::compile(vec![Profile::alone()]);
            return Self::new(0, Arc::new(roster), &settings?, log, Mailbox::new()?, None);
        };

        let reactor = Reactor::start()?;
        let prepared = settings.and_then(|settings| {
            sys::reserve_descriptors(Self::descriptors(launch.size))?;
            let (port, profile) = listen(&settings, rendezvous, in_process)?;
            Ok((settings, port, profile, Mailbox::new()?))
        });
        let terms = |timeout, agreed| Terms {
            launch,
            key: &key,
            timeout,
            agreed,
            reactor: &reactor,
            log: &log,
        };
        let (settings, port, profile, mailbox) = prepared.inspect_err(|fault| {
            let terms = terms(Some(TELLING_PATIENCE), Vec::new());
            drop(Meeting::join(terms, Err(fault.clone()), compile));
        })?;
        let terms = terms(settings.init_timeout, settings.agreed());
        let (mut meeting, table) = Meeting::join(terms, Ok(codec::encode(&profile)), compile)?;

        let connected = Roster::decode(&table, launch.size).map(Arc::new).and_then(|roster| {
            let (me, job, key, log) = (launch.rank, meeting.job(), key.clone(), log.clone());
            let identity = Identity { me, job, key, roster: Arc::clone(&roster), log };
            let mailbox = Arc::clone(&mailbox);
            let report = move |event| mailbox.post(event);
            let control = Control::start(&reactor, identity, port, settings.dead_after, report)?;
            Ok((control.connect(&reactor), control, roster))
        });
        let outcome =
            connected.as_ref().map_err(Fault::clone).and_then(|(outcome, ..)| outcome.clone());
        meeting.exchange(outcome.map(|()| Vec::new()), |_| Ok(Vec::new()))?;
        meeting.finish();
        let (_, control, roster) = connected?;
        Self::new(launch.rank, roster, &settings, log, mailbox, Some((control, reactor)))
    }

    fn new(
        me: u32,
        roster: Arc<Roster>,
        settings: &Settings,
        log: Log,
        mailbox: Arc<Mailbox>,
        plane: Option<(Control, Reactor)>,
    ) -> Result<Self, Fault> {
        let tuning = Tuning { algorithm: settings.algorithm.forced(), ..Tuning::default() };
        let requests = plane.as_ref().map(|(control, _)| control.requests());
        let driver = Driver::start(me, Arc::clone(&roster), tuning, mailbox, requests)?;
        let (timeout, epoch) = (settings.timeout, Epoch::now());
        Ok(Self { me, roster, timeout, log, epoch, driver, plane: Mutex::new(plane) })
    }

    /// About how many descriptors a rank holds in a job of `size`: a few of its own, and a control
    /// connection and a link to each of the ranks that schedules pair it with.
    pub(crate) fn descriptors(size: u32) -> u64 {
        let levels = size.next_power_of_two().ilog2();
        u64::from(12 + (size - 1).min(2 * levels) + (size - 1).min(4 * levels))
    }

    /// What the cost model needs to know of a group of `members`.
    pub(crate) fn shape(&self, members: &[u32]) -> Shape {
        let crowding = members.iter().map(|&rank| self.roster.member(rank).ranks_per_core);
        let hosts = || members.iter().map(|&rank| self.roster.host(rank));
        let spread = hosts().any(|host| host.stack != self.roster.host(members[0]).stack);
        let speeds = hosts().map(|host| host.endpoints.first().map_or(0, |best| best.mbps));
        Shape {
            ranks: members.len() as u32,
            ranks_per_core: crowding.fold(1.0, f32::max).into(),
            wire_mbps: spread
                .then(|| speeds.filter(|&mbps| mbps > 0).min().unwrap_or(ASSUMED_MBPS)),
        }
    }

    /// Says goodbye, and lets go of every thread and socket. The data links go first, so that
    /// whoever hears from the control plane that this rank has left already has all that it sent.
    pub(crate) fn leave(&self, after_failure: bool) -> Result<(), Fault> {
        let patience = if after_failure { BRIEF_PATIENCE } else { CLOSING_PATIENCE };
        let unanswered = self.driver.leave(patience);
        if let Some((control, reactor)) = self.plane.lock().take() {
            control.leave(&reactor, BRIEF_PATIENCE);
        }
        self.driver.stop();
        let unanswered = unanswered?;
        let Some(&first) = unanswered.first() else { return Ok(()) };
        let who = match unanswered.len() {
            1 => self.roster.name(first),
            _ => text::ranks(unanswered),
        };
        let text =
            format!("{who} did not confirm our last data within {}", text::duration(patience));
        Err(Fault::new(FaultKind::Timeout, text).blaming(first))
    }
}

/// Opens this rank's port, on loopback alone if the job stays there.
fn listen(
    settings: &Settings,
    rendezvous: &Rendezvous,
    in_process: bool,
) -> Result<(Port, Profile), Fault> {
    let addresses = interface::discover()?;
    let usable = addresses.iter().filter(|address| address.unused.is_none());
    let limit = if in_process || rendezvous.is_loopback() { 0 } else { MAX_ENDPOINTS };
    let endpoints: Vec<_> = usable.map(|address| address.endpoint.clone()).take(limit).collect();
    let port = Port::open(&endpoints, None, rendezvous.port())?;
    let all = addresses.iter().map(|address| address.endpoint.ip);
    let profile = Profile::here(&port, all, Vec::new(), settings.dead_after);
    Ok((port, profile))
}

/// Rank 0's part: from every rank's profile to the table of members.
fn compile(offers: Vec<Vec<u8>>) -> Result<Vec<u8>, Fault> {
    let profiles = (0..).zip(&offers).map(|(rank, offer)| {
        codec::decode(offer).map_err(|error| {
            Fault::new(FaultKind::Protocol, format!("rank {rank} sent {error}")).blaming(rank)
        })
    });
    Ok(codec::encode(&Roster::compile(profiles.collect::<Result<_, _>>()?)))
}
