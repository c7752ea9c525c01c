//! The parameters of a random job, and the failures that are injected into it.

use std::time::Duration;

use ringway_collectives::schedule::Algorithm;

use crate::tests::simulator::{Cluster, Cut, DEAD_AFTER, Rng};

#[derive(Clone, Debug)]
pub struct Scenario {
    pub cluster: Cluster,
    pub algorithm: Option<Algorithm>,
    /// How many bytes one direction of a link buffers.
    pub capacity: usize,
    pub latency: Duration,
    /// The most elements in a call.
    pub count: usize,
    /// Whether ranks are now and then late, or busy for longer than the deadline.
    pub stragglers: bool,
    /// A rank that makes another call than the rest, and which call of the first group that is.
    pub mismatch: Option<(u32, u64)>,
    /// How many of the links' connections are cut, and after how many bytes at most.
    pub cuts: (usize, usize),
    /// Failures, each with its time from the start of the job.
    pub injections: Vec<(Duration, Injection)>,
    /// Failures, each with its time from when a rank first calls `shrink`.
    pub shrink_injections: Vec<(Duration, Injection)>,
}

#[derive(Clone, Debug)]
pub enum Injection {
    Kill(u32),
    Stop(u32),
    /// A stop that ends after so long.
    Pause(u32, Duration),
    Resume(u32),
    /// These ranks are cut off from the rest, for so long or for good.
    Partition(Vec<u32>, Option<Duration>),
    Sever(u32, u32, Option<Duration>),
    Heal,
    Cut(u32, u32, Cut),
    /// A link moves to a new connection although its old one works, as it does when a rail is back.
    Renew(u32, u32),
}

impl Scenario {
    pub fn fault_free(size: u32) -> Self {
        Self {
            cluster: Cluster::one_host(size),
            algorithm: None,
            capacity: 4096,
            latency: Duration::from_millis(1),
            count: 4,
            stragglers: false,
            mismatch: None,
            cuts: (0, 0),
            injections: Vec::new(),
            shrink_injections: Vec::new(),
        }
    }

    pub fn random(rng: &mut Rng) -> Self {
        let size = 2 + match rng.below(10_000) {
            0 => 998,
            1 => rng.below(998),
            2..200 => rng.below(63),
            _ => rng.below(9),
        } as u32;
        let mut scenario = Self::fault_free(size);
        if size <= 64 {
            scenario.algorithm = Algorithm::ALL.get(rng.below(Algorithm::ALL.len() + 2)).copied();
            (scenario.capacity, scenario.count) = (40 + rng.below(600), 1 + rng.below(120));
            scenario.latency = Duration::from_millis([1, 10, 40][rng.below(3)]);
            scenario.stragglers = rng.below(4) == 0;
        }
        scenario.mismatch =
            (rng.below(10) == 0).then(|| (rng.below(size as usize) as u32, rng.below(3) as u64));
        for _ in 0..rng.below(3) {
            scenario
                .injections
                .push((rng.delay(300 * scenario.latency), Injection::random(size, rng)));
        }
        for _ in 0..rng.below(3) {
            scenario
                .shrink_injections
                .push((rng.delay(40 * scenario.latency), Injection::random(size, rng)));
        }
        if size <= 64 && rng.below(2) == 0 {
            scenario.spread_over_hosts(rng);
        }
        if rng.below(2) == 0 {
            scenario.cuts = (1 + rng.below(8), 20 << rng.below(9));
            for _ in 0..rng.below(6) {
                scenario
                    .injections
                    .push((rng.delay(300 * scenario.latency), Injection::healing(size, rng)));
            }
        }
        if size <= 64 {
            scenario.cluster = scenario.cluster.maybe_sharing_memory(rng);
        }
        scenario
    }

    /// Puts the ranks on several hosts, in up to four islands, and sometimes makes a whole host fail.
    fn spread_over_hosts(&mut self, rng: &mut Rng) {
        let size = self.cluster.size() as usize;
        let (count, in_blocks) = (2 + rng.below(size.min(8) - 1), rng.below(2) == 0);
        let host = |rank| if in_blocks { rank * count / size } else { rank % count } as u32;
        let islands = count.min(1 + rng.below(4));
        self.cluster = Cluster {
            hosts: (0..size).map(host).collect(),
            islands: (0..count).map(|host| (host * islands / count) as u32).collect(),
            slots: None,
        };
        let (when, ranks) =
            (rng.delay(300 * self.latency), self.cluster.ranks_on(rng.below(count) as u32));
        match rng.below(8) {
            0 => self.injections.extend(ranks.map(|rank| (when, Injection::Kill(rank)))),
            1 => self.injections.push((when, Injection::Partition(ranks.collect(), None))),
            _ => {}
        }
    }
}

impl Injection {
    fn random(size: u32, rng: &mut Rng) -> Self {
        // The lowest ranks lead a shrink, so their failures test the most.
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
            _ => Self::Cut(rank, other, Cut::Reset),
        }
    }

    /// Something that happens to one pair's connections, and leaves its path open.
    fn healing(size: u32, rng: &mut Rng) -> Self {
        let rank = rng.below(size as usize) as u32;
        // Most links join ranks that are close in the ring.
        let other = (rank + 1 + rng.below(size.min(3) as usize - 1) as u32) % size;
        match [Cut::Reset, Cut::Rail, Cut::Connection].get(rng.below(5)) {
            Some(&cut) => Self::Cut(rank, other, cut),
            None => Self::Renew(rank, other),
        }
    }
}
