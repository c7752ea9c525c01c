//! Start-up: from a launcher's word to a connected control plane.
//!
//! Each stage ends in an exchange at the rendezvous, to which a rank brings its result or its fault.
//! So all ranks succeed, or all fail with the same cause.

use std::sync::Arc;
use std::time::Duration;

use ringway_base::log::Filter;
use ringway_base::{Fault, FaultKind, Log, codec, os};
use ringway_bootstrap::{Launch, Rendezvous, RendezvousOptions, Variables, keep_port};
use ringway_control::dial::Identity;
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
const TELLING_PATIENCE: Duration = Duration::from_secs(3);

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
        let Some(rendezvous) = launch.rendezvous.as_ref().filter(|_| launch.size > 1) else {
            let roster = Roster::compile(vec![Profile::alone()]);
            return Self::new(0, Arc::new(roster), &settings?, log, Mailbox::new()?, None);
        };

        let descriptors = os::reserve_descriptors(Self::descriptors(launch.size));
        let reactor =
            Reactor::start().map_err(|fault| descriptors.clone().err().unwrap_or(fault))?;
        let prepared = descriptors.and(settings).and_then(|settings| {
            let loopback_only = in_process || launch.one_host || rendezvous.is_loopback();
            let (port, profile, adapters) =
                listen(&settings, loopback_only, rendezvous.port(), &log)?;
            Ok((settings, port, profile, adapters, Mailbox::new()?))
        });
        let terms = |timeout, agreed| RendezvousOptions {
            launch,
            key: &key,
            timeout,
            agreed,
            reactor: &reactor,
            log: &log,
        };
        let (settings, port, profile, adapters, mailbox) = prepared.inspect_err(|fault| {
            let terms = terms(Some(TELLING_PATIENCE), Vec::new());
            drop(Rendezvous::join(terms, Err(fault.clone()), compile));
        })?;
        let terms = terms(settings.init_timeout, settings.agreed());
        let (mut meeting, table) = Rendezvous::join(terms, Ok(codec::encode(&profile)), compile)?;

        let sink = Arc::clone(&mailbox);
        let post = move |event| sink.post(event);
        let started = Roster::decode(&table, launch.size).and_then(|roster| {
            let (job, roster) = (meeting.job(), Arc::new(roster));
            let identity = Arc::new(Identity::new(
                launch.rank,
                job,
                key.clone(),
                roster,
                log.clone(),
                adapters,
            ));

            let control = Control::start(
                &reactor,
                Arc::clone(&identity),
                port,
                settings.dead_after,
                post.clone(),
            )?;
            Ok((identity, control))
        });
        let (identity, control) = or_tell(&mut meeting, started)?;
        survey(&mut meeting, &reactor, &identity)?;
        meeting.exchange(control.connect(&reactor).map(|()| Vec::new()), |_| Ok(Vec::new()))?;
        meeting.finish();

        let _keeper =
            (launch.rank == 0).then(|| keep_port(rendezvous, &reactor, &key, &log, post)).flatten();
        let roster = Arc::clone(&identity.roster);
        let plane = Plane { identity, control, _keeper, reactor };
        Self::new(launch.rank, roster, &settings, log, mailbox, Some(plane))
    }

    /// About how many descriptors a rank holds in a job of `size`: a few of its own, and a control
    /// connection and a link to each of the ranks that schedules pair it with.
    pub(crate) fn descriptors(size: u32) -> u64 {
        let levels = size.next_power_of_two().ilog2();
        u64::from(12 + (size - 1).min(2 * levels) + (size - 1).min(4 * levels))
    }
}

/// Rank 0's part in the first exchange: from every rank's profile to the table of members.
fn compile(offers: Vec<Vec<u8>>) -> Result<Vec<u8>, Fault> {
    let profiles = (0..).zip(&offers).map(|(rank, offer)| {
        codec::decode(offer).map_err(|error| {
            Fault::new(FaultKind::Protocol, format!("rank {rank} sent {error}")).blaming(rank)
        })
    });
    Ok(codec::encode(&Roster::compile(profiles.collect::<Result<_, _>>()?)))
}

/// Probes until the picture of the networks is settled, and gives it to `identity`.
fn survey(
    meeting: &mut Rendezvous<'_>,
    reactor: &Reactor,
    identity: &Arc<Identity>,
) -> Result<(), Fault> {
    let Identity { me, roster, log, .. } = &**identity;
    let (mut picture, mut chart) = (Topology::blank(roster), TopologyBuilder::default());
    while picture.is_unsettled() {
        let report = probe::survey(reactor, identity, &picture);
        let drawn = meeting.exchange(report, |reports| chart.add(&reports, roster))?;
        picture = or_tell(meeting, Topology::decode(&drawn, roster))?;
    }
    let picture = identity.topology.get_or_init(|| picture);
    let summary = picture.describe(roster);
    if *me == 0 {
        log.info(summary);
        picture.relay_warning(roster).into_iter().for_each(|warning| log.warn(warning));
    } else {
        log.debug(summary);
    }
    Ok(())
}

/// Passes `outcome` on, after ending the meeting with it if it is a fault.
fn or_tell<T>(meeting: &mut Rendezvous<'_>, outcome: Result<T, Fault>) -> Result<T, Fault> {
    outcome.inspect_err(|fault| drop(meeting.exchange(Err(fault.clone()), |_| Ok(Vec::new()))))
}
