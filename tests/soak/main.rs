//! Long runs, which are short unless these variables say otherwise. `--nocapture` shows the figures.
//!
//! | Variable | Meaning | Default |
//! |---|---|---|
//! | `SOAK_SECONDS` | how long the mixed calls go on after their warm-up, with and without network faults | 8 |
//! | `SOAK_JOBS` | how many jobs lose a rank | 10 |
//! | `SOAK_CHANGES` | how many times a process joins or is killed | 60 |
//! | `SOAK_SEED` | the seed of the mixed calls, of the faults, of those changes, and of the first of those jobs | 0 |

#[path = "../common/mod.rs"]
mod common;
#[path = "../lab/mod.rs"]
mod lab;

mod elastic;
mod healing;
mod holdings;
mod kills;
mod mixed;

fn setting(name: &str, default: usize) -> usize {
    std::env::var(name).map_or(default, |value| value.parse().expect(name))
}

/// Choices that are the same wherever the seed is.
struct Rng {
    seed: usize,
    throws: usize,
}

impl Rng {
    fn new(seed: usize) -> Self {
        Self { seed, throws: 0 }
    }

    fn below(&mut self, limit: usize) -> usize {
        self.throws += 1;
        let once = common::noise(0, self.throws, self.seed);
        (common::noise(1, once as usize, 0) >> 16) as usize % limit
    }

    /// A count below `2^bits`, of which every magnitude is as likely.
    fn count(&mut self, bits: usize) -> usize {
        let magnitude = self.below(bits + 1);
        self.below(1 << magnitude)
    }
}
