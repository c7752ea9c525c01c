//! Times, on their way from the ranks' output to a table.

use std::time::Duration;

use crate::common::job::Exit;

/// In a rank: prints one sample of `name`.
pub fn report(name: &str, time: Duration) {
    println!("{name}: {}", time.as_nanos());
}

/// For each time that the ranks reported `name`, the largest of their samples.
pub fn largest(exits: &[Exit], name: &str) -> Vec<Duration> {
    let by_rank = exits.iter().map(|exit| reported(exit, name));
    by_rank.reduce(|a, b| a.into_iter().zip(b).map(|(a, b)| a.max(b)).collect()).unwrap()
}

/// The middle one of an odd number of samples.
pub fn median_ms(mut samples: Vec<Duration>) -> f64 {
    samples.sort();
    samples[samples.len() / 2].as_secs_f64() * 1e3
}

/// The word for a table's last column.
pub fn verdict(met: bool) -> &'static str {
    if met { "met" } else { "missed" }
}

/// One rank's samples of `name`, in order.
pub fn reported(exit: &Exit, name: &str) -> Vec<Duration> {
    let values = exit.stdout.lines().filter_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
    values.map(|nanos| Duration::from_nanos(nanos.parse().unwrap())).collect()
}
