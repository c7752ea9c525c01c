//! Computation that needs a core, but no memory and no system call.

use std::hint::black_box;
use std::time::{Duration, Instant};

/// A fixed amount of it, which takes longer when it has to share its core.
#[derive(Clone, Copy)]
pub struct Work {
    steps: u64,
}

impl Work {
    /// As much as takes `time` alone.
    pub fn lasting(time: Duration) -> Self {
        let trial = Self { steps: 10_000_000 };
        let timed = |_| {
            let began = Instant::now();
            trial.run();
            began.elapsed()
        };
        let fastest = (0..9).map(timed).min().unwrap();
        Self { steps: (trial.steps as f64 * time.div_duration_f64(fastest)) as u64 }
    }

    #[inline(never)]
    pub fn run(self) {
        let mix = |bits: u64, _| (bits ^ bits >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        black_box((0..self.steps).fold(black_box(1), mix));
    }
}
