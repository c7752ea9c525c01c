//! The results as text, laid out as nccl-tests does so that scripts made for it can read them.

use std::collections::BTreeMap;

use ringway_base::text;

use super::args::{Args, Sizes, Step};
use super::report::{Links, Rank, Report, Row, Timing};
use crate::command::gpus::Gpu;

const TITLES: &str = "\
#                                                              out-of-place                       in-place
#       size         count      type   redop    root     time   algbw   busbw #wrong     time   algbw   busbw #wrong
#        (B)    (elements)                               (us)  (GB/s)  (GB/s)            (us)  (GB/s)  (GB/s)
";

const NO_TIMING: &str = "      N/A     N/A     N/A    N/A";

pub fn header(args: &Args, report: &Report) -> String {
    let Sizes { min, max, step } = args.sizes();
    let step = match step {
        Step::Factor(factor) => format!("{factor}(factor)"),
        Step::Increment(bytes) => format!("{bytes}(bytes)"),
    };
    let Args { warmups, iterations, checks, .. } = args;
    let Report { ringway, collective, ranks, .. } = report;
    format!(
        "# ringway {ringway} {collective}\n\
         # nRanks {} minBytes {min} maxBytes {max} step: {step} \
         warmup iters: {warmups} iters: {iterations} validation: {checks}\n\
         #\n# Using devices\n{}{}",
        ranks.len(),
        ranks.iter().map(rank).collect::<String>(),
        report.sharing_a_gpu().iter().map(|ranks| sharing(ranks)).collect::<String>(),
    )
}

/// The end of the header.
pub fn titles(report: &Report) -> String {
    let links = report.links.iter().flat_map(|Links(links)| links);
    let counts: Vec<_> = links.map(|(kind, count)| format!("{count} {kind}")).collect();
    let counts = if counts.is_empty() { "none".into() } else { counts.join(", ") };
    format!("# Links: {counts}\n{}#\n{TITLES}", interfaces(report))
}

/// A line for each set of interfaces that some ranks use.
pub fn interfaces(report: &Report) -> String {
    let mut users = BTreeMap::<_, Vec<u32>>::new();
    for Rank { rank, interfaces, .. } in
        report.ranks.iter().filter(|rank| !rank.interfaces.is_empty())
    {
        users.entry(interfaces).or_default().push(*rank as u32);
    }
    let line = |(names, ranks): (&Vec<String>, _)| {
        format!(
            "# Interfaces of {}: {}\n",
            text::ranks(ranks),
            text::printable(&names.join(", "), 1000)
        )
    };
    users.into_iter().map(line).collect()
}

fn rank(Rank { rank, pid, host, gpu, .. }: &Rank) -> String {
    // The names come from a peer, and go to a terminal.
    let host = host.escape_debug().to_string();
    let device = gpu.as_ref().map_or("cpu".into(), |Gpu { ordinal, name, uuid, pci, .. }| {
        format!("{ordinal:2} [{pci}] {name} {uuid}").escape_debug().to_string()
    });
    format!("#  Rank {rank:2} Pid {pid:6} on {host:>10} device {device}\n")
}

fn sharing(ranks: &[usize]) -> String {
    let ranks: Vec<_> = ranks.iter().map(usize::to_string).collect();
    format!("# Note: ranks {} share one GPU, and so its bandwidth to the host\n", ranks.join(", "))
}

pub fn row(row: &Row) -> String {
    format!(
        "{:12}  {:12}  {:>8}  {:>6}  {:6}{}{}\n",
        row.bytes,
        row.count,
        row.datatype,
        row.op.as_deref().unwrap_or("none"),
        row.root.map_or(-1, |root| root as i64),
        timing(&row.out_of_place),
        row.in_place.as_ref().map_or(NO_TIMING.to_owned(), timing),
    )
}

fn timing(&Timing { time_us, algbw_gb_s, busbw_gb_s, wrong }: &Timing) -> String {
    let decimals = match time_us {
        ..100.0 => 2,
        100.0..10_000.0 => 1,
        _ => 0,
    };
    let wrong = wrong.map_or("N/A".to_owned(), |wrong| wrong.to_string());
    format!(
        "  {time_us:7.decimals$}  {:>6}  {:>6}  {wrong:>5}",
        bandwidth(algbw_gb_s, 2),
        bandwidth(busbw_gb_s, 2)
    )
}

/// With at least `decimals` decimals, and at least two digits that mean something. It fits six columns.
fn bandwidth(gb_s: f64, decimals: usize) -> String {
    match gb_s {
        0.0 | 1.0.. => format!("{gb_s:.decimals$}"),
        0.001.. => format!("{gb_s:.4}"),
        _ => format!("{gb_s:.1e}"),
    }
}

pub fn footer(report: &Report) -> String {
    let verdict = match report.wrong {
        None => "N/A".to_owned(),
        Some(0) => "0 OK".to_owned(),
        Some(wrong) => format!("{wrong} FAILED"),
    };
    let average = bandwidth(report.average_busbw_gb_s, 4);
    format!("# Out of bounds values : {verdict}\n# Avg bus bandwidth    : {average}\n#\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_link_is_not_shown_as_zero() {
        assert_eq!(
            [12.345, 0.5, 0.00123, 0.000_042, 0.0].map(|gb_s| bandwidth(gb_s, 2)),
            ["12.35", "0.5000", "0.0012", "4.2e-5", "0.00"]
        );
    }

    #[test]
    fn a_host_name_cannot_forge_a_line_or_steer_the_terminal() {
        let line = rank(&Rank {
            rank: 0,
            pid: 1,
            host: "a\n8 2\x1b[2J".into(),
            gpu: None,
            interfaces: Vec::new(),
        });
        assert!(line.ends_with("on a\\n8 2\\u{1b}[2J device cpu\n"), "{line}");
    }
}
