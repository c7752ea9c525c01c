//! What is going to happen to a job.

use std::time::Duration;

use ringway_collectives::schedule::Algorithm;

use crate::tests::simulator::{DEAD_AFTER, Rng};

#[derive(Clone, Debug)]
pub struct Plot {
    pub size: u32,
    pub algorithm: Option<Algorithm>,
    /// What a wire holds.
    pub capacity: usize,
    pub latency: Duration,
    /// The most elements in a call.
    pub count: usize,
    /// Whether ranks are now and then late, or busy for longer than the deadline.
    pub dawdling: bool,
    /// A rank that makes another call than the rest, and which call of the first group that is.
    pub odd: Option<(u32, u64)>,
    /// By their time from the start.
    pub harms: Vec<(Duration, Harm)>,
    /// By their time from when a rank first calls `shrink`.
    pub second_harms: Vec<(Duration, Harm)>,
}

#[derive(Clone, Debug)]
pub enum Harm {
    Kill(u32),
    Stop(u32),
    /// A stop that ends after so long.
    Pause(u32, Duration),
    Resume(u32),
    /// These ranks are cut off from the rest, for so long or for good.
    Partition(Vec<u32>, Option<Duration>),
    Sever(u32, u32, Option<Duration>),
    Heal,
    Reset(u32, u32),
}

impl Plot {
    pub fn calm(size: u32) -> Self {
        Self {
            size,
            algorithm: None,
            capacity: 4096,
            latency: Duration::from_millis(1),
            count: 4,
            dawdling: false,
            odd: None,
            harms: Vec::new(),
            second_harms: Vec::new(),
        }
    }

    pub fn random(rng: &mut Rng) -> Self {
        let size = 2 + match rng.below(10_000) {
            0 => 998,
            1 => rng.below(998),
            2..200 => rng.below(63),
            _ => rng.below(9),
        } as u32;
        let mut plot = Self::calm(size);
        if size <= 64 {
            plot.algorithm = Algorithm::ALL.get(rng.below(Algorithm::ALL.len() + 2)).copied();
            (plot.capacity, plot.count) = (40 + rng.below(600), 1 + rng.below(120));
            plot.latency = Duration::from_millis([1, 10, 40][rng.below(3)]);
            plot.dawdling = rng.below(4) == 0;
        }
        plot.odd =
            (rng.below(10) == 0).then(|| (rng.below(size as usize) as u32, rng.below(3) as u64));
        for _ in 0..rng.below(3) {
            plot.harms.push((rng.delay(300 * plot.latency), Harm::random(size, rng)));
        }
        for _ in 0..rng.below(3) {
            plot.second_harms.push((rng.delay(40 * plot.latency), Harm::random(size, rng)));
        }
        plot
    }
}

impl Harm {
    fn random(size: u32, rng: &mut Rng) -> Self {
        // The lowest ranks lead a shrink, so harm to them is the most telling.
        let among = if rng.below(2) == 0 { 2 } else { size as usize };
        let rank = rng.below(among) as u32;
        let other = (rank + 1 + rng.below(size as usize - 1) as u32) % size;
        let length = DEAD_AFTER.mul_f64(rng.below(2000) as f64 / 1000.0) / [1, 1, 8][rng.below(3)];
        let lasting = (rng.below(2) == 0).then_some(length);
        match rng.below(9) {
            0 | 1 => Self::Kill(rank),
            2 => Self::Stop(rank),
            3 | 4 => Self::Pause(rank, length),
            5 => Self::Partition(vec![rank], lasting),
            6 => Self::Partition((0..size).filter(|_| rng.below(2) == 0).collect(), lasting),
            7 => Self::Sever(rank, other, lasting),
            _ => Self::Reset(rank, other),
        }
    }
}
