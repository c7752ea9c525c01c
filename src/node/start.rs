//! Start-up: from the launcher's variables to a connected control plane.
//!
//! Each stage ends in an exchange at the rendezvous, to which every rank sends its result or its fault. All ranks
//! therefore succeed, or all fail with the same cause.

use std::sync::Arc;
use std::time::Duration;

use ringway_base::log::Filter;
use ringway_base::{Fault, Log, os};
use ringway_bootstrap::status_key::{self, StatusKey};
use ringway_bootstrap::{
    Interrupt, Launch, OwnPort, Rendezvous, RendezvousAddress, RendezvousOptions, keep_port,
};
use ringway_control::Roster;
use ringway_control::key::Key;
use ringway_control::layout::Layout;
use ringway_control::plane::Admission;
use ringway_control::roster::Profile;

use super::discovery::{Discovery, compile, offer};
use super::{Access, Listening, Node, Plane, SharedPort, Token, region};
use crate::driver::Mailbox;
use crate::settings::Settings;

/// How long a rank that cannot start tries to tell the others why.
const FAULT_REPORT_TIMEOUT: Duration = Duration::from_secs(3);

/// All that a rank starts from.
pub(crate) struct StartUp<'a> {
    pub(crate) launch: &'a Launch,
    /// A rank whose settings are wrong still tells the others so.
    pub(crate) settings: Result<Arc<Settings>, Fault>,
    pub(crate) origin: Origin,
    /// Whether the job is known to be on one host, whatever its launcher says.
    pub(crate) is_local: bool,
    pub(crate) interrupt: Option<Interrupt<'a>>,
}

/// What a job's ranks are known by.
pub(crate) enum Origin {
    /// A rendezvous and this token. With it comes the port to share, if the process has one.
    Launch(Key, Option<SharedPort>),
    /// The handles of their endpoints. These are the port and the token of this rank's.
    Endpoint(SharedPort, Arc<Token>),
}

impl StartUp<'_> {
    pub(crate) fn log(&self) -> Log {
        let filter = self.settings.as_ref().map_or_else(|_| Filter::default(), |s| s.log.clone());
        Log::new(&filter, self.launch.rank)
    }
}

impl Node {
    /// Meets the other ranks, learns which hosts reach which, and connects to its neighbours.
    pub(crate) fn start(start_up: StartUp<'_>, log: Log) -> Result<Self, Fault> {
        let node = Self::join(start_up, log.clone());
        log.flush();
        node
    }

    fn join(start_up: StartUp<'_>, log: Log) -> Result<Self, Fault> {
        let StartUp { launch, settings, origin, is_local, interrupt } = start_up;
        let address = launch.rendezvous.as_ref();
        let listening = Listening {
            loopback_only: is_local
                || launch.one_host
                || address.is_some_and(|at| at.is_loopback()),
            avoid: address.and_then(RendezvousAddress::port),
            preferred: settings.as_ref().ok().and_then(|settings| settings.own_port),
            is_untied: false,
        };
        let Some(address) = address.filter(|_| launch.size > 1) else {
            let job = (Arc::new(Roster::compile(vec![Profile::alone()])), Layout::default());
            let access = Access::new(settings?, listening, origin);
            return Self::new(0, job, Default::default(), access, log, Mailbox::new()?, None);
        };
        let descriptors = os::reserve_descriptors(Self::descriptors(launch.size));
        let owns_port = matches!(origin, Origin::Launch(_, None));
        let (port, token) = match origin {
            Origin::Endpoint(port, token) => (port, token),
            Origin::Launch(key, port) => {
                let port = port.map_or_else(SharedPort::new, Ok);
                let port = port.map_err(|fault| descriptors.clone().err().unwrap_or(fault))?;
                let token = port.token(key);
                (port, token)
            }
        };
        let (reactor, router) = (port.reactor(), port.router());
        let is_launched = !matches!(address, RendezvousAddress::Handles { .. });
        let starting = router.begin_start_up(Key::clone(&token.key), is_launched);
        let home = settings.as_ref().ok().and_then(|settings| settings.home.clone());
        let prepared = descriptors.and(settings).and_then(|settings| {
            Ok((port.open(&settings, listening, &log)?, settings, Mailbox::new()?))
        });
        let options = |timeout, agreed, port| RendezvousOptions {
            launch,
            token: &token.key,
            home: home.as_deref(),
            timeout,
            agreed,
            reactor,
            log: &log,
            port,
            interrupt,
        };
        let (local, settings, mailbox) = prepared.inspect_err(|fault| {
            let options = options(Some(FAULT_REPORT_TIMEOUT), Vec::new(), None);
            drop(Rendezvous::join(options, Err(fault.clone()), compile));
        })?;
        let own_port = OwnPort { router, location: local.location.clone() };
        let options = options(settings.init_timeout, settings.agreed(), Some(own_port));
        let (mut rendezvous, table) =
            Rendezvous::join(options, Ok(offer(&local, &settings)), compile)?;

        starting.have_all_come();
        let outcome = rendezvous.outcome().clone();
        let home = home.as_deref().filter(|_| status_key::keeps_file(launch.rank, launch.size));
        let status_key =
            StatusKey::hold(outcome.key.digest(&[b"status"]), home, local.how.loopback_only, &log);
        let status_keys = [status_key.key.clone(), Key::clone(&token.key)]
            .into_iter()
            .filter(Key::is_secret)
            .collect();
        let discovery = Discovery {
            owns_port,
            launch,
            settings: &settings,
            admission: Admission { status_keys, claims: outcome.claims.clone() },
            log: &log,
            port: &port,
            mailbox: &mailbox,
            rendezvous: &mut rendezvous,
            listening: local.how,
        };
        let (dialler, control, layout) = discovery.run(local, &table)?;
        let connected = control.connect(|| interrupt.map_or(Ok(()), |interrupt| interrupt()));
        let shared = region::set_up(&dialler, connected, &mut rendezvous)?;
        rendezvous.finish();
        let kept = (launch.rank == 0).then(|| {
            keep_port(
                address,
                reactor,
                (outcome.id, outcome.key.clone()),
                Key::clone(&token.key),
                &log,
                router.clone(),
            )
        });
        kept.flatten().into_iter().for_each(|task| drop(token.kept_port.set(task)));
        let job = (Arc::clone(&dialler.roster), layout);
        let plane = Plane {
            dialler,
            control,
            port: port.clone(),
            _outcome: outcome,
            _status_key: status_key,
        };
        let access =
            Access::new(settings, listening, Origin::Endpoint(port.clone(), Arc::clone(&token)));
        Self::new(launch.rank, job, shared, access, log, mailbox, Some(plane))
    }

    /// About how many descriptors a rank holds in a job of `size`: a few of its own, and a control
    /// connection and a link to each of the ranks that schedules pair it with.
    pub(crate) fn descriptors(size: u32) -> u64 {
        let levels = size.next_power_of_two().ilog2();
        u64::from(14 + (size - 1).min(2 * levels) + (size - 1).min(4 * levels))
    }
}
