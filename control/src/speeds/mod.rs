//! How fast the paths between hosts really are, measured at start-up.
//!
//! Every rank runs the same code here, and gets the same samples, so all reach the same result. The code itself does no
//! I/O: it hands rounds of [`Trial`]s to a [`Measure`]. It uses only integers.
//!
//! A busy core makes a path look slower, and never much faster. So a speed is the best of its samples, and a path counts
//! as slow only if it is three times slower than another, and further samples agree.

mod interfaces;
pub(crate) mod racks;
pub mod timing;

use bincode::{Decode, Encode};
use ringway_base::Fault;

pub use self::interfaces::Speeds;

/// The ratio of two speeds from which their difference is acted on.
pub(crate) const CLEARLY: u32 = 3;
/// Faster paths all count as this fast, since the processor, and not the network, then limits one TCP connection.
pub(crate) const MOST_MBPS: u32 = 12_000;
/// Slower paths all count as this slow, since they deliver too little during a trial to be told apart.
const LEAST_MBPS: u32 = 15;
/// Round trips that differ by less than this count as equal.
const ROUND_TRIP_NOISE_US: u32 = 250;

/// What a path delivers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Speed {
    /// Its throughput in Mbit/s, from `LEAST_MBPS` to `MOST_MBPS`.
    pub mbps: u32,
    /// Its shortest round trip.
    pub round_trip_us: u32,
}

/// One host times the bytes that another sends it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Trial {
    /// The host that dials and receives.
    pub host: u32,
    /// The host that sends.
    pub peer: u32,
    /// An endpoint of each, or none for the pair's best path.
    pub ends: Option<(usize, usize)>,
    /// Whether a rough figure will do.
    pub is_rough: bool,
}

/// Runs a round of trials, each host's one after another, and returns a sample for each that could be run.
pub type Measure<'a> = dyn FnMut(&[Trial]) -> Result<Vec<Option<Speed>>, Fault> + 'a;

impl Speed {
    /// The speed of a path between two interfaces that have these speeds.
    pub(crate) fn in_series(self, other: Self) -> Self {
        let round_trip_us = self.round_trip_us.max(other.round_trip_us);
        Self { mbps: self.mbps.min(other.mbps), round_trip_us }
    }

    /// The better of each figure.
    fn or_better(self, other: Self) -> Self {
        let round_trip_us = self.round_trip_us.min(other.round_trip_us);
        Self { mbps: self.mbps.max(other.mbps), round_trip_us }
    }
}

/// The best throughput and the best round trip of some paths, if there are any.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Best(Option<Speed>);

impl Best {
    /// How many times over `speed` is clearly worse: in throughput, and then in round trip.
    pub(crate) fn shortfall(&self, speed: Speed) -> (u32, u32) {
        let Some(best) = self.0 else { return (0, 0) };
        let steps = |more: u32, less: u32| (more / less.max(1)).max(1).ilog(CLEARLY);
        let least_us = best.round_trip_us.max(ROUND_TRIP_NOISE_US);
        (steps(best.mbps, speed.mbps), steps(speed.round_trip_us, least_us))
    }

    /// Whether a tunnel of this speed is too fast to be running over any of the paths.
    pub(crate) fn cannot_carry(&self, tunnel: Speed) -> bool {
        self.0.is_some_and(|best| 2 * tunnel.mbps >= 3 * best.mbps)
    }
}

impl FromIterator<Speed> for Best {
    fn from_iter<I: IntoIterator<Item = Speed>>(speeds: I) -> Self {
        Self(speeds.into_iter().reduce(Speed::or_better))
    }
}
