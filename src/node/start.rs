//! Start-up: from the launcher's variables to a connected control plane.
//!
//! Each stage ends in an exchange at the rendezvous, to which every rank sends its result or its fault. All ranks
//! therefore succeed, or all fail with the same cause.

use std::sync::Arc;
use std::time::Duration;

use ringway_base::log::Filter;
use ringway_base::{Fault, Log, codec, os};
use ringway_bootstrap::{Launch, Rendezvous, RendezvousOptions, Variables, keep_port};
use ringway_control::Roster;
use ringway_control::handshake::Key;
use ringway_control::layout::Layout;
use ringway_control::reactor::Reactor;
use ringway_control::roster::Profile;

use super::discovery::{Discovery, compile};
use super::{Listening, Node, Plane, listen, region};
use crate::Config;
use crate::driver::Mailbox;
use crate::settings::{self, Settings};

/// How long a rank that cannot start tries to tell the others why.
const FAULT_REPORT_TIMEOUT: Duration = Duration::from_secs(3);

impl Node {
    /// Meets the other ranks, learns which hosts reach which, and connects to its neighbours.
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
        let node = Self::join(launch, settings, key, log.clone(), in_process);
        log.flush();
        node
    }

    fn join(
        launch: &Launch,
        settings: Result<Settings, Fault>,
        key: Key,
        log: Log,
        in_process: bool,
    ) -> Result<Self, Fault> {
        let Some(address) = launch.rendezvous.as_ref().filter(|_| launch.size > 1) else {
            let roster = Roster::compile(vec![Profile::alone()]);
            return Self::new(
                0,
                (Arc::new(roster), Layout::default()),
                Default::default(),
                &settings?,
                log,
                Mailbox::new()?,
                None,
            );
        };

        let descriptors = os::reserve_descriptors(Self::descriptors(launch.size));
        let reactor =
            Reactor::start().map_err(|fault| descriptors.clone().err().unwrap_or(fault))?;
        let loopback_only = in_process || launch.one_host || address.is_loopback();
        let listening = Listening { loopback_only, avoid: address.port(), ..Listening::default() };
        let prepared = descriptors.and(settings).and_then(|settings| {
            Ok((listen(&settings, listening, &log)?, settings, Mailbox::new()?))
        });
        let options = |timeout, agreed| RendezvousOptions {
            launch,
            key: &key,
            timeout,
            agreed,
            reactor: &reactor,
            log: &log,
        };
        let (local, settings, mailbox) = prepared.inspect_err(|fault| {
            let options = options(Some(FAULT_REPORT_TIMEOUT), Vec::new());
            drop(Rendezvous::join(options, Err(fault.clone()), compile));
        })?;
        let options = options(settings.init_timeout, settings.agreed());
        let (mut rendezvous, table) =
            Rendezvous::join(options, Ok(codec::encode(&local.1)), compile)?;

        let discovery = Discovery {
            launch,
            settings: &settings,
            key: &key,
            log: &log,
            reactor: &reactor,
            mailbox: &mailbox,
            rendezvous: &mut rendezvous,
            listening,
        };
        let (dialler, control, layout) = discovery.run(local, &table)?;
        rendezvous.exchange(control.connect(&reactor).map(|()| Vec::new()), |_| Ok(Vec::new()))?;
        let shared = region::set_up(&dialler, &mut rendezvous)?;
        rendezvous.finish();

        let sink = Arc::clone(&mailbox);
        let post = move |event| sink.post(event);
        let _status_port =
            (launch.rank == 0).then(|| keep_port(address, &reactor, &key, &log, post)).flatten();
        let roster = Arc::clone(&dialler.roster);
        let plane = Plane { dialler, control, _status_port, reactor };
        Self::new(launch.rank, (roster, layout), shared, &settings, log, mailbox, Some(plane))
    }

    /// About how many descriptors a rank holds in a job of `size`: a few of its own, and a control
    /// connection and a link to each of the ranks that schedules pair it with.
    pub(crate) fn descriptors(size: u32) -> u64 {
        let levels = size.next_power_of_two().ilog2();
        u64::from(13 + (size - 1).min(2 * levels) + (size - 1).min(4 * levels))
    }
}
