//! What the ranks have measured of their paths.

use std::collections::{BTreeMap, BTreeSet};

use bincode::{Decode, Encode};
use ringway_base::text::printable;
use ringway_control::path::DialError;

/// From one host to another, by their indexes.
pub type Pair = (usize, usize);

/// The most pairs of RDMA ports that are kept for one path.
const MAX_RAILS: usize = 16;

/// One rank's result for one path.
#[derive(Clone, Debug, Encode, Decode)]
pub enum Observation {
    /// Of probing it. This comes before the others.
    Reach(Reach),
    /// Of counting its packets.
    Loss(Loss),
    /// Of timing it, which may have failed.
    Timing(Trial, Option<Timing>),
    /// The sender's interface has lost its carrier since the doctor began.
    Flapped,
}

/// The result of probing a path.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Reach {
    /// Why it does not work, if it does not.
    pub failure: Option<DialError>,
    /// The largest packet that is known to pass.
    pub mtu: Option<u32>,
    /// Whether it arrived on another interface than the one that has the address.
    pub is_misdirected: bool,
    /// Whether the dialling interface received no packet at all meanwhile.
    pub is_silent: bool,
    /// What an untied socket does, where interfaces share a subnet. Gloo's sockets are untied.
    pub untied: Option<Untied>,
    /// Over verbs, the pairs of ports that were tested, each with whether it works.
    pub rails: Vec<([String; 2], bool)>,
}

/// Where the routing table and ARP lead a socket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub enum Untied {
    /// To the interface that has the address.
    SameInterface,
    /// To another interface of the right host.
    OtherInterface,
    /// Nowhere.
    Fails,
}

/// What TCP has counted of packets that were sent too sparingly to fill any queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Loss {
    /// How many were sent.
    pub sent: u32,
    /// How many of those did not arrive.
    pub lost: u32,
    /// The quickest round trip as the kernel saw it, which busy cores do not lengthen.
    pub round_trip_us: u32,
}

/// What else the network carries while a path is timed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub enum Trial {
    /// Transfers between other hosts.
    Paired,
    /// Nothing.
    Alone,
    /// Every host sends and receives.
    Loaded,
    /// The same again, for longer.
    Reloaded,
    /// All hosts send to other racks.
    AcrossRacks,
    /// All hosts send within their racks.
    WithinRacks,
}

/// What a path delivers in one direction.
#[derive(Clone, Copy, Debug, PartialEq, Encode, Decode)]
pub struct Timing {
    /// The quickest of its round trips, in microseconds.
    pub round_trip_us: f32,
    /// Payload, in Mbit/s.
    pub mbps: f32,
    /// Whether a processor set the pace, so that the path itself may be faster.
    pub is_cpu_bound: bool,
}

/// All that is known of one path.
#[derive(Clone, Debug, Default)]
pub(crate) struct Sample {
    pub(crate) reach: Reach,
    pub(crate) loss: Option<Loss>,
    /// The best timing of each trial, since a disturbance can only make one worse.
    timings: BTreeMap<Trial, Timing>,
    /// How often it has been timed alone.
    pub(crate) retimings: u8,
}

/// All that is known of the paths.
#[derive(Clone, Debug, Default)]
pub struct Evidence {
    /// By network.
    samples: BTreeMap<usize, BTreeMap<Pair, Sample>>,
    /// The networks whose interfaces cannot be tested one by one, because ARP answers with any of them.
    pub(crate) entangled: BTreeSet<usize>,
    /// By network, the hosts whose interfaces have lost their carriers for a time.
    pub(crate) flapped: BTreeMap<usize, BTreeSet<usize>>,
    /// Whether the deadline cut the measuring short.
    pub(crate) cut_short: bool,
}

impl Sample {
    pub(crate) fn works(&self) -> bool {
        self.reach.failure.is_none()
    }

    pub(crate) fn of(&self, trial: Trial) -> Option<Timing> {
        self.timings.get(&trial).copied()
    }

    /// The best estimate of what the path delivers on an idle network.
    pub(crate) fn timing(&self) -> Option<Timing> {
        let (paired, loaded) = (self.of(Trial::Paired), self.of(Trial::Loaded));
        self.of(Trial::Alone).or(paired.into_iter().chain(loaded).reduce(Timing::better))
    }

    pub(crate) fn mbps(&self) -> Option<f32> {
        self.timing().map(|timing| timing.mbps)
    }
}

impl Timing {
    pub(crate) fn better(self, other: Self) -> Self {
        let faster = if other.mbps > self.mbps { other } else { self };
        Self { round_trip_us: self.round_trip_us.min(other.round_trip_us), ..faster }
    }
}

impl Evidence {
    /// Notes an observation. One of a path that has not been probed is dropped.
    pub fn add(&mut self, network: usize, pair: Pair, observation: Observation) {
        let samples = self.samples.entry(network).or_default();
        match (observation, samples.get_mut(&pair)) {
            (Observation::Reach(mut reach), None) => {
                reach.failure = reach.failure.map(DialError::sanitized);
                reach.rails.truncate(MAX_RAILS);
                reach
                    .rails
                    .iter_mut()
                    .flat_map(|rail| &mut rail.0)
                    .for_each(|port| *port = printable(port, 72));
                samples.insert(pair, Sample { reach, ..Sample::default() });
            }
            (Observation::Flapped, _) => {
                _ = self.flapped.entry(network).or_default().insert(pair.0)
            }
            (Observation::Loss(new), Some(sample)) => {
                let old = sample.loss.unwrap_or(Loss { sent: 0, lost: 0, ..new });
                sample.loss = Some(Loss {
                    sent: old.sent.saturating_add(new.sent),
                    lost: old.lost.saturating_add(new.lost.min(new.sent)),
                    round_trip_us: old.round_trip_us.min(new.round_trip_us),
                });
            }
            (Observation::Timing(trial, timing), Some(sample)) => {
                sample.retimings = sample.retimings.saturating_add((trial == Trial::Alone).into());
                // A path that has been timed before, and stalls under load, delivers nothing then.
                let stalled = Timing { round_trip_us: f32::MAX, mbps: 0.0, is_cpu_bound: false };
                let timing = timing.filter(|timing| timing.mbps.is_normal() && timing.mbps > 0.0);
                if let Some(new) = timing.or((trial >= Trial::Loaded).then_some(stalled)) {
                    sample
                        .timings
                        .entry(trial)
                        .and_modify(|old| *old = old.better(new))
                        .or_insert(new);
                }
            }
            _ => {}
        }
    }

    /// The samples of one network.
    pub(crate) fn of(&self, network: usize) -> impl Iterator<Item = (Pair, &Sample)> + Clone {
        self.samples.get(&network).into_iter().flatten().map(|(pair, sample)| (*pair, sample))
    }

    pub(crate) fn get(&self, network: usize, pair: Pair) -> Option<&Sample> {
        self.samples.get(&network)?.get(&pair)
    }

    /// The pairs for which a network works.
    pub(crate) fn working(&self, network: usize) -> impl Iterator<Item = Pair> {
        self.of(network).filter(|(_, sample)| sample.works()).map(|(pair, _)| pair)
    }

    /// The pairs that could be dialled, and have no timing.
    pub(crate) fn untimed(&self, network: usize) -> impl Iterator<Item = Pair> {
        let is_untimed = |sample: &Sample| sample.works() && sample.timing().is_none();
        self.of(network).filter_map(move |(pair, sample)| is_untimed(sample).then_some(pair))
    }

    /// Marks as failed the paths that connect, but could not be timed in any round.
    pub(crate) fn fail_untimed(&mut self) {
        let samples = self.samples.values_mut().flat_map(BTreeMap::values_mut);
        for sample in samples.filter(|sample| sample.timing().is_none()) {
            let stalls = || DialError::other("it connects, but stalls under load");
            sample.reach.failure.get_or_insert_with(stalls);
        }
    }

    /// Looks at `networks`, which share one subnet, for signs that tied sockets say nothing about their interfaces. If
    /// so, the first network stands for the subnet as untied sockets find it. Of the other networks, only the
    /// interfaces that are silent, and the addresses that nothing reaches, can still be judged.
    pub(crate) fn resolve_shared_subnet(&mut self, networks: &[usize]) {
        let reaches = || {
            networks.iter().flat_map(|&network| self.of(network)).map(|(_, sample)| &sample.reach)
        };
        let untied_works =
            |reach: &Reach| reach.untied.is_some_and(|untied| untied != Untied::Fails);
        let only_untied =
            reaches().all(|reach| reach.failure.is_some()) && reaches().any(untied_works);
        if !only_untied && !reaches().any(|reach| reach.is_misdirected) {
            return;
        }
        self.entangled.extend(networks);
        for (index, network) in networks.iter().enumerate() {
            let samples = self.samples.entry(*network).or_default();
            samples.retain(|_, sample| {
                index == 0
                    || sample.reach.is_silent
                    || (!sample.works() && !untied_works(&sample.reach))
            });
            for Sample { reach, .. } in samples.values_mut() {
                if !reach.is_silent && untied_works(reach) {
                    reach.failure = None;
                }
            }
        }
    }
}

/// The value below which `fraction` of `values` lie.
pub(crate) fn quantile(values: impl IntoIterator<Item = f32>, fraction: f32) -> Option<f32> {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f32::total_cmp);
    values.get((values.len() as f32 * fraction) as usize).copied()
}

pub(crate) fn median(values: impl IntoIterator<Item = f32>) -> Option<f32> {
    quantile(values, 0.5)
}
