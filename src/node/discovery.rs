//! The middle of start-up: finding the paths between the hosts, their speeds and the layout.
//!
//! A **try** opens every rank's port, compiles the roster and probes. If the paths do not join the job, its network may
//! yet come up, so further tries follow until the start-up timeout. Every other one uses only ordinary sockets: where a
//! reply must leave by another interface than its request came in by, a tied listener is in the way.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ringway_base::{Fault, FaultKind, Log, clock, codec, text};
use ringway_bootstrap::{Launch, Rendezvous};
use ringway_control::dial::Dialler;
use ringway_control::layout::Layout;
use ringway_control::plane::{Admission, Control};
use ringway_control::speeds::{Speeds, Trial, timing};
use ringway_control::topology::{Split, Topology, TopologyBuilder};
use ringway_control::{Roster, probe};
use ringway_transport::interface::Endpoint;

use super::listen::{Listening, has_new_address};
use super::port::{Opened, SharedPort};
use crate::driver::Mailbox;
use crate::settings::Settings;

/// However short the start-up timeout, ranks wait this long for each other's probes.
const PROBING_TIME: Duration = Duration::from_secs(10);
/// The pause before a try is a tenth of the time waited so far, up to this.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// When the first warning is due. The time to each further one doubles.
const FIRST_WARNING: Duration = Duration::from_secs(3);

pub(super) struct Discovery<'a, 'r> {
    pub(super) launch: &'a Launch,
    pub(super) settings: &'a Settings,
    pub(super) admission: Admission,
    pub(super) log: &'a Log,
    pub(super) port: &'a SharedPort,
    /// Whether no other job or endpoint has a share in that port.
    pub(super) owns_port: bool,
    pub(super) mailbox: &'a Arc<Mailbox>,
    pub(super) rendezvous: &'a mut Rendezvous<'r>,
    pub(super) listening: Listening,
}

/// A control plane that answers at this rank's port.
struct Try {
    dialler: Arc<Dialler>,
    control: Control,
}

impl Try {
    fn split(&self) -> Option<&Split> {
        self.dialler.topology.get()?.split()
    }
}

impl Discovery<'_, '_> {
    /// `table` is the roster of the first exchange, for which this rank has opened `local`.
    pub(super) fn run(
        mut self,
        local: Opened,
        table: &[u8],
    ) -> Result<(Arc<Dialler>, Control, Layout), Fault> {
        let began = clock::now();
        let mut first = self.start_plane(local, table)?;
        if let Some(timeout) =
            self.settings.init_timeout.filter(|_| first.dialler.roster.spans_hosts())
        {
            self.rendezvous.set_timeout(timeout.max(PROBING_TIME));
        }
        let leaving = first.dialler.roster.leaving_loopback();
        if !leaving.is_empty() || self.has_any_new_address(&first.dialler)? {
            self.listening.loopback_only &= !leaving.contains(&self.launch.rank);
            first = self.reopen(first)?;
        }
        let first = self.probe(first)?;
        let Try { dialler, control } = self.await_network(first, began)?;
        let layout = self.measure(&dialler)?;
        Ok((dialler, control, layout))
    }

    /// Tries until the paths join the job.
    fn await_network(&mut self, mut latest: Try, began: Instant) -> Result<Try, Fault> {
        let (mut warning, mut has_tried_untied) = (FIRST_WARNING, false);
        while let Some(Split { fault, is_lasting }) = latest.split().cloned() {
            let mut endpoints = latest.dialler.roster.hosts.iter().flat_map(|host| &host.endpoints);
            let is_untied = !self.listening.is_untied && endpoints.any(Endpoint::may_untie);
            let (waited, has_tried_all) = (clock::since(began), has_tried_untied || !is_untied);
            if is_lasting {
                return Err(fault);
            } else if has_tried_all && self.agree_to_stop(waited)? {
                let note = format!(
                    "start-up timed out after {}; if the network is only slow to come up, raise RINGWAY_INIT_TIMEOUT",
                    text::duration(waited)
                );
                return Err(self
                    .settings
                    .awaits_network
                    .then_some(note)
                    .into_iter()
                    .fold(fault, Fault::note));
            }
            if waited >= warning {
                warning = 2 * waited;
                self.log.warn(format_args!(
                    "start-up has waited {} for the network: {fault}",
                    text::duration(waited)
                ));
            }
            std::thread::sleep((waited / 10).min(LONGEST_PAUSE));
            has_tried_untied |= is_untied;
            latest = self.try_again(latest, is_untied)?;
            if latest.split().is_none() {
                // The network may have come up in the middle of that try, and have more to offer now.
                latest = self.try_again(latest, false)?;
                if is_untied && latest.split().is_some() {
                    latest = self.try_again(latest, true)?;
                }
            }
        }
        Ok(latest)
    }

    /// Whether any rank has waited long enough. Their clocks and timeouts differ, and all must stop together.
    fn agree_to_stop(&mut self, waited: Duration) -> Result<bool, Fault> {
        let Settings { awaits_network, init_timeout, .. } = *self.settings;
        let is_over = !awaits_network || init_timeout.is_some_and(|timeout| waited >= timeout);
        self.is_true_anywhere(is_over)
    }

    /// Whether a network has come up on some host while the ranks were waiting for each other.
    fn has_any_new_address(&mut self, dialler: &Dialler) -> Result<bool, Fault> {
        let is_new = || has_new_address(self.settings, self.listening, dialler.endpoints());
        Ok(dialler.roster.spans_hosts() && self.is_true_anywhere(is_new())?)
    }

    fn is_true_anywhere(&mut self, is_true_here: bool) -> Result<bool, Fault> {
        let any = |flags: Vec<Vec<u8>>| Ok(flags.into_iter().max().unwrap_or_default());
        Ok(!self.rendezvous.exchange(Ok(vec![1; is_true_here.into()]), any)?.is_empty())
    }

    fn try_again(&mut self, last: Try, is_untied: bool) -> Result<Try, Fault> {
        self.listening.is_untied = is_untied;
        let next = self.reopen(last)?;
        self.probe(next)
    }

    /// Opens this rank's port afresh, on the addresses that its host has now.
    fn reopen(&mut self, last: Try) -> Result<Try, Fault> {
        drop(last);
        let reopen = if self.owns_port { SharedPort::reopen } else { SharedPort::extend };
        let local = reopen(self.port, self.settings, self.listening, self.log);
        let offer = local.as_ref().map(|local| offer(local, self.settings)).map_err(Fault::clone);
        let table = self.rendezvous.exchange(offer, compile)?;
        self.start_plane(local?, &table)
    }

    fn start_plane(&mut self, Opened { adapters, .. }: Opened, table: &[u8]) -> Result<Try, Fault> {
        let roster = self.share_fault(Roster::decode(table, self.launch.size))?;
        let (outcome, encryption) = (self.rendezvous.outcome(), self.settings.encryption);
        let (job, log) = ((outcome.id, outcome.key.clone()), self.log.clone());
        let dialler = Arc::new(Dialler::new(
            self.launch.rank,
            job,
            encryption,
            Arc::new(roster),
            log,
            adapters,
        ));
        let (sink, dead_after) = (Arc::clone(self.mailbox), self.settings.dead_after);
        let (reactor, router, post) =
            (self.port.reactor(), self.port.router(), move |event| sink.post(event));
        let control = Control::start(
            reactor,
            Arc::clone(&dialler),
            (router, self.admission.clone()),
            dead_after,
            post,
        );
        Ok(Try { dialler, control })
    }

    /// Runs rounds of probes until the topology is settled, and stores it in the dialler.
    fn probe(&mut self, current: Try) -> Result<Try, Fault> {
        let roster = &current.dialler.roster;
        let (mut topology, mut builder) = (Topology::blank(roster), TopologyBuilder::default());
        while topology.is_unsettled() {
            let report = probe::probe_round(self.port.reactor(), &current.dialler, &topology);
            let built =
                self.rendezvous.exchange(report, |reports| builder.add(&reports, roster))?;
            topology = self.share_fault(Topology::decode(&built, roster))?;
        }
        current.dialler.topology.get_or_init(|| topology);
        Ok(current)
    }

    /// Measures the paths, stores their speeds in `dialler`, and logs all that was found.
    fn measure(&mut self, dialler: &Arc<Dialler>) -> Result<Layout, Fault> {
        let (roster, log) = (&*dialler.roster, self.log);
        let topology = dialler.topology.get().expect("probing has finished");
        let (mut lines, began) = (vec![topology.describe(roster)], clock::now());
        let mut measure = |trials: &[Trial]| {
            let report = timing::run(self.port.reactor(), dialler, trials);
            let merge = |reports: Vec<_>| Ok(timing::merge(&reports, trials, roster));
            let samples = self.rendezvous.exchange(Ok(report), merge)?;
            self.share_fault(timing::decode(&samples, trials))
        };
        // Trials run over TCP, which says nothing of an RDMA fabric.
        let layout = if !roster.spans_hosts()
            || roster.members.iter().all(|one| one.media.verbs.is_ok())
        {
            Layout::unmeasured(roster, topology)
        } else {
            let speeds =
                Speeds::unknown(roster, topology).measure(roster, topology, &mut measure)?;
            lines.extend(speeds.describe(roster));
            let layout = Layout::find(
                roster,
                topology,
                dialler.speeds.get_or_init(|| speeds),
                &mut measure,
            )?;
            if dialler.me == 0 {
                log.info(format_args!("measuring took {}", text::duration(clock::since(began))));
            }
            layout
        };
        if dialler.me == 0 {
            log.info(lines.join("\n  "));
            let warnings = [topology.relay_warning(roster), topology.subnet_warning(roster)];
            warnings.into_iter().flatten().for_each(|warning| log.warn(warning));
        } else {
            log.debug(lines.join("\n  "));
        }
        Ok(layout)
    }

    /// Returns `outcome`. If it is a fault, first sends it to the other ranks, which ends the rendezvous.
    fn share_fault<T>(&mut self, outcome: Result<T, Fault>) -> Result<T, Fault> {
        outcome.inspect_err(|fault| {
            drop(self.rendezvous.exchange(Err(fault.clone()), |_| Ok(Vec::new())))
        })
    }
}

/// What a rank offers in an exchange of profiles.
pub(super) fn offer(local: &Opened, settings: &Settings) -> Vec<u8> {
    codec::encode(&local.profile.clone().with_dead_after(settings.dead_after))
}

/// Rank 0's part in an exchange of profiles: it compiles the roster.
pub(super) fn compile(encoded: Vec<Vec<u8>>) -> Result<Vec<u8>, Fault> {
    let profiles = (0..).zip(&encoded).map(|(rank, profile)| {
        codec::decode(profile).map_err(|error| {
            Fault::new(FaultKind::Protocol, format!("rank {rank} sent {error}")).blaming(rank)
        })
    });
    Ok(codec::encode(&Roster::compile(profiles.collect::<Result<_, _>>()?)))
}
