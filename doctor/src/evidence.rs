//! The data that the ranks gather: facts about their hosts, and samples of their paths.

use std::collections::BTreeMap;
use std::net::IpAddr;

use bincode::{Decode, Encode};
use ringway_base::text::printable;
use ringway_control::path::DialError;

/// From one host to another, by their indexes.
pub type Pair = (usize, usize);

/// What a rank reports about its host, in addition to its profile.
#[derive(Clone, Debug, Default, Encode, Decode)]
pub struct Facts {
    /// What its host's name resolves to there. It is empty if the lookup failed or was late.
    pub resolved: Vec<IpAddr>,
    /// The variables that should be the same everywhere.
    pub settings: BTreeMap<String, String>,
    /// A digest of each GPU that it can see, in order.
    pub gpus: Vec<u64>,
    /// The hard limit on descriptors.
    pub descriptors: u64,
    /// The limit on locked memory, if there is one.
    pub locked_bytes: Option<u64>,
}

/// The result of probing a path.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Reach {
    /// Why it does not work, if it does not.
    pub failure: Option<DialError>,
    /// The largest packet that is known to pass.
    pub mtu: Option<u32>,
}

/// What a path delivers in one direction.
#[derive(Clone, Copy, Debug, PartialEq, Encode, Decode)]
pub struct Timing {
    /// The quickest of its round trips, in microseconds.
    pub round_trip_us: f32,
    /// Payload, in Mbit/s.
    pub mbps: f32,
}

/// All that is known of one path.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Sample {
    /// Whether it works.
    pub reach: Reach,
    /// Its latency and speed, once it has been timed.
    pub timing: Option<Timing>,
}

/// All that is known of the paths.
#[derive(Clone, Debug, Default)]
pub struct Evidence {
    /// By network.
    pub samples: BTreeMap<usize, BTreeMap<Pair, Sample>>,
    /// Whether the deadline cut the measuring short.
    pub cut_short: bool,
}

impl Facts {
    /// The same facts, with their text bounded and made safe to print.
    pub(crate) fn sanitized(self) -> Self {
        let clean =
            |(name, value): (&String, &String)| (printable(name, 64), printable(value, 200));
        Self { settings: self.settings.iter().take(32).map(clean).collect(), ..self }
    }
}

impl Sample {
    pub(crate) fn works(&self) -> bool {
        self.reach.failure.is_none()
    }

    pub(crate) fn mbps(&self) -> Option<f32> {
        self.timing.map(|timing| timing.mbps)
    }
}

impl Evidence {
    /// Notes a sample. Of two timings the better counts, since a disturbance can only make one worse.
    pub fn add(&mut self, network: usize, pair: Pair, mut sample: Sample) {
        sample.reach.failure = sample.reach.failure.map(|failure| failure.sanitized());
        let known =
            self.samples.entry(network).or_default().entry(pair).or_insert_with(|| sample.clone());
        known.timing = known.timing.into_iter().chain(sample.timing).reduce(|a, b| Timing {
            round_trip_us: a.round_trip_us.min(b.round_trip_us),
            mbps: a.mbps.max(b.mbps),
        });
    }

    /// The samples of one network.
    pub fn of(&self, network: usize) -> impl Iterator<Item = (Pair, &Sample)> + Clone {
        self.samples.get(&network).into_iter().flatten().map(|(pair, sample)| (*pair, sample))
    }

    /// The sample of one pair on one network.
    pub fn get(&self, network: usize, pair: Pair) -> Option<&Sample> {
        self.samples.get(&network)?.get(&pair)
    }

    /// The pairs that could be dialled, and have no timing.
    pub fn untimed(&self, network: usize) -> impl Iterator<Item = Pair> {
        let is_untimed = |sample: &Sample| sample.works() && sample.timing.is_none();
        self.of(network).filter_map(move |(pair, sample)| is_untimed(sample).then_some(pair))
    }

    /// Marks as failed the paths that connect, but could not be timed in any round.
    pub fn fail_untimed(&mut self) {
        let samples = self.samples.values_mut().flat_map(BTreeMap::values_mut);
        for sample in samples.filter(|sample| sample.timing.is_none()) {
            let stalls = || DialError::other("it connects, but stalls under load");
            sample.reach.failure.get_or_insert_with(stalls);
        }
    }

    /// The pairs for which a network works.
    pub fn working(&self, network: usize) -> impl Iterator<Item = Pair> {
        self.of(network).filter(|(_, sample)| sample.works()).map(|(pair, _)| pair)
    }
}

pub(crate) fn median(values: impl IntoIterator<Item = f32>) -> Option<f32> {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f32::total_cmp);
    values.get(values.len() / 2).copied()
}
