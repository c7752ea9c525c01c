//! Start-up: from the launcher's variables to a connected control plane.
//!
//! Each stage ends in an exchange at the rendezvous, to which every rank sends its result or its fault. All ranks
//! therefore succeed, or all fail with the same cause.

use std::sync::Arc;
use std::time::Duration;

use ringway_base::log::Filter;
use ringway_base::{Fault, FaultKind, Log, codec, os};
use ringway_bootstrap::{Launch, Rendezvous, RendezvousOptions, Variables, keep_port};
use ringway_control::dial::Dialler;
use ringway_control::handshake::Key;
use ringway_control::plane::Control;
use ringway_control::reactor::Reactor;
use ringway_control::roster::Profile;
use ringway_control::topology::{Topology, TopologyBuilder};
use ringway_control::{Roster, probe};

use super::{Node, Plane, listen};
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
            return Self::new(0, Arc::new(roster), &settings?, log, Mailbox::new()?, None);
        };

        let descriptors = os::reserve_descriptors(Self::descriptors(launch.size));
        let reactor =
            Reactor::start().map_err(|fault| descriptors.clone().err().unwrap_or(fault))?;
        let prepared = descriptors.and(settings).and_then(|settings| {
            let loopback_only = in_process || launch.one_host || address.is_loopback();
            let (port, profile, adapters) = listen(&settings, loopback_only, address.port(), &log)?;
            Ok((settings, port, profile, adapters, Mailbox::new()?))
        });
        let options = |timeout, agreed| RendezvousOptions {
            launch,
            key: &key,
            timeout,
            agreed,
            reactor: &reactor,
            log: &log,
        };
        let (settings, port, profile, adapters, mailbox) = prepared.inspect_err(|fault| {
            let options = options(Some(FAULT_REPORT_TIMEOUT), Vec::new());
            drop(Rendezvous::join(options, Err(fault.clone()), compile));
        })?;
        let options = options(settings.init_timeout, settings.agreed());
        let (mut rendezvous, table) =
            Rendezvous::join(options, Ok(codec::encode(&profile)), compile)?;

        let sink = Arc::clone(&mailbox);
        let post = move |event| sink.post(event);
        let started = Roster::decode(&table, launch.size).and_then(|roster| {
            let (job, roster) = (rendezvous.job(), Arc::new(roster));
            let dialler =
                Dialler::new(launch.rank, job, key.clone(), roster, log.clone(), adapters);
            let (dialler, post) = (Arc::new(dialler), post.clone());
            let control =
                Control::start(&reactor, Arc::clone(&dialler), port, settings.dead_after, post)?;
            Ok((dialler, control))
        });
        let (dialler, control) = share_fault(&mut rendezvous, started)?;
        discover_topology(&mut rendezvous, &reactor, &dialler)?;
        rendezvous.exchange(control.connect(&reactor).map(|()| Vec::new()), |_| Ok(Vec::new()))?;
        rendezvous.finish();

        let _status_port =
            (launch.rank == 0).then(|| keep_port(address, &reactor, &key, &log, post)).flatten();
        let roster = Arc::clone(&dialler.roster);
        let plane = Plane { dialler, control, _status_port, reactor };
        Self::new(launch.rank, roster, &settings, log, mailbox, Some(plane))
    }

    /// About how many descriptors a rank holds in a job of `size`: a few of its own, and a control
    /// connection and a link to each of the ranks that schedules pair it with.
    pub(crate) fn descriptors(size: u32) -> u64 {
        let levels = size.next_power_of_two().ilog2();
        u64::from(12 + (size - 1).min(2 * levels) + (size - 1).min(4 * levels))
    }
}

/// Rank 0's part in the first exchange: it compiles the roster from all ranks' profiles.
fn compile(encoded: Vec<Vec<u8>>) -> Result<Vec<u8>, Fault> {
    let profiles = (0..).zip(&encoded).map(|(rank, profile)| {
        codec::decode(profile).map_err(|error| {
            Fault::new(FaultKind::Protocol, format!("rank {rank} sent {error}")).blaming(rank)
        })
    });
    Ok(codec::encode(&Roster::compile(profiles.collect::<Result<_, _>>()?)))
}

/// Runs rounds of probes until the topology is settled, and stores it in `dialler`.
fn discover_topology(
    rendezvous: &mut Rendezvous<'_>,
    reactor: &Reactor,
    dialler: &Arc<Dialler>,
) -> Result<(), Fault> {
    let Dialler { me, roster, log, .. } = &**dialler;
    let (mut topology, mut builder) = (Topology::blank(roster), TopologyBuilder::default());
    while topology.is_unsettled() {
        let report = probe::probe_round(reactor, dialler, &topology);
        let built = rendezvous.exchange(report, |reports| builder.add(&reports, roster))?;
        topology = share_fault(rendezvous, Topology::decode(&built, roster))?;
    }
    let topology = dialler.topology.get_or_init(|| topology);
    let summary = topology.describe(roster);
    if *me == 0 {
        log.info(summary);
        topology.relay_warning(roster).into_iter().for_each(|warning| log.warn(warning));
    } else {
        log.debug(summary);
    }
    Ok(())
}

/// Returns `outcome`. If it is a fault, first sends it to the other ranks, which ends the rendezvous.
fn share_fault<T>(rendezvous: &mut Rendezvous<'_>, outcome: Result<T, Fault>) -> Result<T, Fault> {
    outcome.inspect_err(|fault| drop(rendezvous.exchange(Err(fault.clone()), |_| Ok(Vec::new()))))
}
