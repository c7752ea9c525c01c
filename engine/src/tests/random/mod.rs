//! Whole jobs under random harm. Each call gives the right result or a named error, and none hangs.
//!
//! Every rank makes a series of calls, and after a failure shrinks the group and starts again.
//! `SIM_SEEDS=FIRST..END` runs other seeds than the usual ones, or replays one.

mod job;
mod plot;

use std::ops::Range;
use std::panic::catch_unwind;

use job::{Job, Tally};
use plot::{Harm, Plot};

use super::simulator::Rng;

fn plot(seed: u64) -> Plot {
    Plot::random(&mut Rng(seed.wrapping_mul(0x9e37_79b9_7f4a_7c15)))
}

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("SIM_SEEDS") else { return 0..600 };
    let (first, end) = text.split_once("..").expect("SIM_SEEDS is FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn random_jobs_give_the_right_result_or_a_named_error() {
    let (mut total, mut largest, mut failing) = (Tally::default(), 0, Vec::new());
    for seed in seeds() {
        let plot = plot(seed);
        largest = largest.max(plot.size);
        match catch_unwind(|| Job::run(seed, &plot)) {
            Ok(tally) => total.add(tally),
            Err(_) => failing.push(format!("SIM_SEEDS={seed}..{} fails: {plot:?}", seed + 1)),
        }
        if failing.len() == 5 {
            break;
        }
    }
    assert!(failing.is_empty(), "{}", failing.join("\n"));
    println!("seeds {:?}, up to {largest} ranks: {total:?}", seeds());
}

#[test]
fn a_rank_that_wakes_to_closed_links_does_not_blame_the_network() {
    for seed in [353, 2661, 13_741, 51_127, 77_379] {
        Job::run(seed, &plot(seed));
    }
}

#[test]
fn frames_do_not_wait_behind_a_stream_that_a_failure_has_cancelled() {
    for seed in [30_882, 45_025, 48_859, 84_252] {
        Job::run(seed, &plot(seed));
    }
}

#[test]
fn a_thousand_ranks_survive_a_kill_and_a_stop() {
    let mut plot = Plot::calm(1000);
    plot.harms = vec![(plot.latency * 4, Harm::Kill(0)), (plot.latency * 8, Harm::Stop(617))];
    let tally = Job::run(1, &plot);
    assert_eq!(tally.finished, 998, "{tally:?}");
}
