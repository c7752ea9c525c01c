//! The results as Markdown.

use crate::cluster::Cluster;
use crate::common::MIB;
use crate::contender::Contender;
use crate::race::{Entry, Race, Sample};

const EMPTY: &str = "-";

pub fn print(races: &[Race]) {
    let ran = |&one: &Contender| races.iter().any(|race| race.entry(one).is_some());
    let field: Vec<_> = Contender::ALL.into_iter().filter(ran).collect();
    let names = field.iter().map(|one| format!(" {one} |")).collect::<String>();
    let rule = "--:|".repeat(field.len());
    let cells = |race: &Race, cell: fn(&Sample) -> String| -> String {
        let text = |entry: &Entry| entry.median().map_or_else(Into::into, cell);
        field
            .iter()
            .map(|&one| format!(" {} |", race.entry(one).map_or(EMPTY.into(), text)))
            .collect()
    };

    println!("Allreduce of f32, in ms; the median turn.\n");
    println!("| Cluster | Size | Wire limit |{names} ringway's share of the limit | Target |");
    println!("|---|--:|--:|{rule}--:|---|");
    for race in races {
        let Cluster { name, summary, bytes, .. } = race.cluster;
        let (size, limit) = (bytes / MIB, race.cluster.wire_limit_ms());
        let (times, verdict) = (cells(race, |sample| format!("{:.1}", sample.ms)), verdict(race));
        println!("| {name}: {summary} | {size} MiB | {limit:.1} |{times} {verdict} |");
    }

    println!(
        "\nMiB a call on the tightest link, by the kernel's counters (and each rail's share).\n"
    );
    println!("| Cluster | Least possible |{names}\n|---|--:|{rule}");
    for race in races {
        let (name, least) = (race.cluster.name, mib(race.cluster.least_bytes()));
        println!("| {name} | {least} |{}", cells(race, traffic));
    }
}

/// The last two cells of a row of times.
fn verdict(race: &Race) -> String {
    let Some(ms) = race.ms(Contender::RINGWAY) else { return format!("{EMPTY} | {EMPTY}") };
    let Cluster { target_share, target_over_gloo, .. } = race.cluster;
    let mark = |met| if met { "met" } else { "**missed**" };
    let share = race.cluster.wire_limit_ms() / ms;
    let (percent, target) = (100.0 * share, 100.0 * target_share);
    let mut text = format!("{percent:.1}% | {target:.0}%: {}", mark(share >= target_share));
    if let (Some(most), Some(gloo)) = (target_over_gloo, race.ms(Contender::GLOO)) {
        text += &format!("; {most} times Gloo: {}", mark(ms <= most * gloo));
    }
    text
}

fn traffic(sample: &Sample) -> String {
    let total: usize = sample.rail_bytes.iter().sum();
    let share = |&bytes: &usize| format!("{:.0}%", 100.0 * bytes as f64 / total as f64);
    match Vec::from_iter(sample.rail_bytes.iter().map(share)).as_slice() {
        [_] => mib(total),
        shares => format!("{} ({})", mib(total), shares.join(", ")),
    }
}

fn mib(bytes: usize) -> String {
    format!("{:.2}", bytes as f64 / MIB as f64)
}
