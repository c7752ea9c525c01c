//! Whole jobs under randomly injected failures. Each call gives the right result or a named error, and none hangs.
//!
//! Every rank makes a series of calls, and after a failure shrinks the group and starts again.
//! `SIM_SEEDS=FIRST..END` runs other seeds than the usual ones, or replays one.

mod job;
mod scenario;

use std::ops::Range;
use std::panic::catch_unwind;

use job::{Job, Totals};
use scenario::{Injection, Scenario};

use super::simulator::Rng;

fn scenario(seed: u64) -> Scenario {
    Scenario::random(&mut Rng(seed.wrapping_mul(0x9e37_79b9_7f4a_7c15)))
}

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("SIM_SEEDS") else { return 0..600 };
    let (first, end) = text.split_once("..").expect("SIM_SEEDS is FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn random_jobs_give_the_right_result_or_a_named_error() {
    let (mut total, mut largest, mut failing) = (Totals::default(), 0, Vec::new());
    for seed in seeds() {
        let scenario = scenario(seed);
        largest = largest.max(scenario.cluster.size());
        match catch_unwind(|| Job::run(seed, &scenario)) {
            Ok(totals) => total.add(totals),
            Err(_) => failing.push(format!("SIM_SEEDS={seed}..{} fails: {scenario:?}", seed + 1)),
        }
        if failing.len() == 5 {
            break;
        }
    }
    assert!(failing.is_empty(), "{}", failing.join("\n"));
    println!("seeds {:?}, up to {largest} ranks: {total:?}", seeds());
}

#[test]
fn a_thousand_ranks_survive_a_kill_and_a_stop() {
    let mut scenario = Scenario::fault_free(1000);
    scenario.injections = vec![
        (scenario.latency * 4, Injection::Kill(0)),
        (scenario.latency * 8, Injection::Stop(617)),
    ];
    let totals = Job::run(1, &scenario);
    assert_eq!(totals.finished, 998, "{totals:?}");
}
