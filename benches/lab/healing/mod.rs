//! How long a stream of allreduces pauses when its network fails, and how fast it is afterwards.

mod events;
mod stream;

use std::env;
use std::time::Duration;

use crate::common::MIB;
use crate::samples::{median_ms, verdict};
use events::{OUTAGES, RATE_MBPS};

const REPETITIONS: usize = 5;
const THROUGHPUT: &str = "healing/throughput";
const TARGET_PERCENT: f64 = 90.0;

struct Row {
    name: &'static str,
    event: &'static str,
    target_ms: u128,
    repetitions: usize,
    /// Measures one repetition, whose number it is given. It gives none where no cluster can be built.
    pause: fn(usize) -> Option<Duration>,
}

const ROWS: [Row; 9] = [
    Row::new("healing/reset", "a connection is reset", 300, events::reset),
    Row::new("healing/carrier", "an interface loses its carrier", 300, events::carrier_loss),
    Row::new("healing/silent-first", "the first of two rails goes silent", 2000, |turn| {
        events::silent_rail("eth0", turn)
    }),
    Row::new("healing/silent-second", "the second of two rails goes silent", 2000, |turn| {
        events::silent_rail("eth1", turn)
    }),
    Row::new(
        "healing/gateway-killed",
        "one of two gateways is killed",
        3000,
        events::killed_gateway,
    ),
    Row::new(
        "healing/gateway-silent",
        "one of two gateways goes silent",
        3000,
        events::silent_gateway,
    ),
    Row {
        repetitions: OUTAGES.len(),
        ..Row::new("healing/outage", "all paths return after 5, 15 or 25 s", 1500, events::outage)
    },
    Row::new("healing/kill-shared", "SIGKILL, with another rank on the host", 100, |turn| {
        events::kill(&["node0", "node0", "node1", "node1"], turn)
    }),
    Row::new("healing/kill-alone", "SIGKILL of a rank alone on its host", 1000, |turn| {
        events::kill(&events::HOSTS, turn)
    }),
];

pub fn row_names() -> impl Iterator<Item = &'static str> {
    ROWS.iter().map(|row| row.name).chain([THROUGHPUT])
}

pub fn run() {
    let arguments: Vec<_> = env::args().collect();
    let is_named = |name: &str| arguments.iter().any(|argument| argument == name);
    let wants_all = is_named("healing") || !row_names().any(is_named);
    let rows: Vec<_> = ROWS.iter().filter(|row| wants_all || is_named(row.name)).collect();

    println!("## Healing\n");
    let size = stream::BYTES / MIB;
    println!("Allreduces of {size} MiB on 4 ranks, with {RATE_MBPS} Mbit/s on each interface.\n");
    if !rows.is_empty() && print_pauses(&rows).is_none() {
        return;
    }
    if wants_all || is_named(THROUGHPUT) {
        print_throughput();
    }
}

impl Row {
    const fn new(
        name: &'static str,
        event: &'static str,
        target_ms: u128,
        pause: fn(usize) -> Option<Duration>,
    ) -> Self {
        Self { name, event, target_ms, repetitions: REPETITIONS, pause }
    }
}

fn print_pauses(rows: &[&Row]) -> Option<()> {
    println!(
        "The pause is the longest gap between finished calls on any rank, less one call's time on"
    );
    println!(
        "the remaining paths. After an outage it counts from the paths' return. After SIGKILL it is"
    );
    println!("the time until the last rank has its error. The verdict is on the worst run.\n");
    println!("| Event | Runs | Median (ms) | Worst (ms) | Target (ms) | Verdict |");
    println!("|---|--:|--:|--:|--:|---|");
    for Row { event, target_ms, repetitions, pause, .. } in rows {
        let pauses = (0..*repetitions).map(pause).collect::<Option<Vec<_>>>()?;
        let worst = pauses.iter().max()?.as_millis();
        let (median, verdict) = (median_ms(pauses), verdict(worst < *target_ms));
        println!("| {event} | {repetitions} | {median:.0} | {worst} | {target_ms} | {verdict} |");
    }
    println!();
    Some(())
}

fn print_throughput() {
    let Some([healed, single]) = events::call_times_on_one_rail() else { return };
    let percent = 100.0 * single.div_duration_f64(healed);
    let [healed, single] = [healed, single].map(|time| time.as_secs_f64() * 1e3);
    let verdict = verdict(percent >= TARGET_PERCENT);
    println!(
        "| Mean call after losing a rail (ms) | With only ever one (ms) | Throughput | Target: {TARGET_PERCENT}% |"
    );
    println!("|--:|--:|--:|---|");
    println!("| {healed:.1} | {single:.1} | {percent:.1}% | {verdict} |\n");
}
