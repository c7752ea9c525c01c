//! `ringway doctor`: which hosts reach which, and what to set.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressStyle};

use crate::command::failure::{ExitCode, Failure};
use crate::command::run::{self, Hosts, Job, LauncherStore, Remains, Slots};
use crate::command::{json, text_file};
use crate::doctor::{Doctor, Report, Verdict};
use crate::{Group, Store};

/// A report of 256 hosts with all pairs on 32 networks has about 350 MiB.
const MAX_REPORT_MIB: u64 = 512;

#[derive(clap::Args)]
pub struct Args {
    /// Start N ranks, instead of being one rank of a launched job [default with hosts: one on each]
    #[arg(long, value_name = "N", value_parser = run::parse_ranks, allow_negative_numbers = true)]
    ranks: Option<usize>,

    #[command(flatten)]
    hosts: Hosts,

    /// Also write the report as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,

    /// Also write the report as a page with a heat map of each network
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,

    /// List what has changed since this earlier JSON report
    #[arg(long, value_name = "FILE")]
    compare: Option<PathBuf>,

    /// How long the whole may take; the ranks have a third of that to arrive
    #[arg(long, value_name = "TIME", default_value = "3m", value_parser = parse_timeout)]
    timeout: Duration,

    /// Try every pair of up to 256 hosts, where more than 64 are otherwise sampled
    #[arg(long)]
    all_pairs: bool,

    /// Set on the ranks that this command starts
    #[arg(long, hide = true)]
    launched: bool,
}

pub fn main(args: Args) -> Result<ExitCode, Failure> {
    if args.launched && args.hosts.are_given() {
        return examine_for_launcher(&args).map(|()| 0);
    }
    if let Some(place) =
        (!args.launched).then(|| args.hosts.place(args.ranks, Slots::One)).transpose()?.flatten()
    {
        args.json.iter().chain(&args.html).try_for_each(|path| json::check(path))?;
        let earlier = read_earlier(&args)?;
        let conclude = |code, remains| match best_report(remains) {
            Some(report) if code < 128 => show(report, earlier, &args),
            None if code == 0 && args.hosts.are_given() => Err(Failure::with_code(
                Verdict::Incomplete.exit_code(),
                "rank 0 has ended without a report",
            )),
            _ => Ok(code),
        };
        return Job::of_this_command(place).despite_failures().launch(conclude);
    }
    // Only the rank that shows the report needs the file, which other hosts may lack.
    let is_first = Group::builder().launch().is_ok_and(|(launch, _)| launch.rank == 0);
    let earlier =
        read_earlier(&args).or_else(|failure| if is_first { Err(failure) } else { Ok(None) })?;
    let (start, report) = (Instant::now(), examine(&args, Group::builder())?);
    // A launcher kills all ranks when one fails, so only a rank that has printed the report may exit with an error.
    if !report.is_spokesman {
        return Ok(0);
    }
    if !matches!(&report.hosts[..], [host] if host.ranks.len() == 1 && host.ranks != [0]) {
        return show(report, earlier, &args);
    }
    // A rank that met no others must not overwrite the job's report in a shared folder. They may still be starting, and
    // a launcher would kill them if this one exited now.
    print(&report)?;
    std::thread::sleep(args.timeout.saturating_sub(start.elapsed()));
    Ok(report.verdict.exit_code())
}

/// A rank that was started through ssh leaves the report with its launcher. If rank 0 is lost, all other ranks have one, and
/// one of each extent is enough.
fn examine_for_launcher(args: &Args) -> Result<(), Failure> {
    let store = LauncherStore::open()?;
    let config = Group::builder().store(store.clone());
    let rank = config.launch().map_err(Failure::new)?.0.rank as usize;
    let report = examine(args, config)?;
    let is_first = || {
        store
            .add(&format!("reports of {} hosts", report.hosts.len()), 1)
            .is_ok_and(|count| count == 1)
    };
    if rank == 0 || (report.is_spokesman && is_first()) {
        store.leave_report(rank, &report.to_json())
    } else {
        Ok(())
    }
}

fn examine(args: &Args, config: crate::Config) -> Result<Report, Failure> {
    // The bar is drawn only if stderr is a terminal, and only after its first update.
    let style =
        ProgressStyle::with_template("measuring {bar:40} {pos}/{len}").map_err(Failure::new)?;
    let bar = ProgressBar::new(1).with_style(style);
    let shown = bar.clone();
    let doctor = Doctor::new(config).timeout(args.timeout).all_pairs(args.all_pairs).progress(
        move |done, all| {
            shown.set_length(all as u64);
            shown.set_position(done as u64);
        },
    );
    let report = doctor.run();
    if bar.position() > 0 {
        bar.finish_and_clear();
    }
    Ok(report?)
}

fn read_earlier(args: &Args) -> Result<Option<Report>, Failure> {
    let Some(path) = &args.compare else { return Ok(None) };
    let report = Report::from_json(&text_file::read(path, MAX_REPORT_MIB)?);
    report.map(Some).map_err(|why| {
        Failure::new(format!("{path:?} is not a report of `ringway doctor --json`: {why}"))
    })
}

/// Rank 0's report, or else the one that covers most hosts.
fn best_report(remains: Remains) -> Option<Report> {
    let reports =
        remains.reports().filter_map(|(rank, text)| Some((rank, Report::from_json(&text).ok()?)));
    let (_, mut report) = reports.max_by_key(|(rank, report)| (*rank == 0, report.hosts.len()))?;
    report.add_unreached(&remains.unreached);
    Some(report)
}

fn show(mut report: Report, earlier: Option<Report>, args: &Args) -> Result<ExitCode, Failure> {
    earlier.inspect(|earlier| report.compare(earlier));
    let printed = print(&report);
    let save = |path: &Option<PathBuf>, text: fn(&Report) -> String| {
        path.as_ref().map_or(Ok(()), |path| json::write_text(path, &text(&report)))
    };
    [save(&args.json, Report::to_json), save(&args.html, Report::to_html), printed]
        .into_iter()
        .collect::<Result<(), _>>()?;
    Ok(report.verdict.exit_code())
}

fn print(report: &Report) -> Result<(), Failure> {
    let is_alone = report.hosts.len() == 1
        && report.unreached_hosts.is_empty()
        && report.missing_ranks.is_empty();
    let hint = "to test a cluster, run `ringway doctor --hosts 'node[01-16]'`, or start one rank on each host, as with \
                `srun --ntasks-per-node 1 ringway doctor`\n";
    let text = format!("{report}{}", if is_alone { hint } else { "" });
    io::stdout().write_all(text.as_bytes()).map_err(Failure::output)
}

fn parse_timeout(text: &str) -> Result<Duration, String> {
    let timeout = ringway_bootstrap::parse_duration(text).flatten();
    timeout
        .filter(|timeout| (10..=86_400).contains(&timeout.as_secs()))
        .ok_or("expected a time from 10s to 24h, such as 90 or 5m".into())
}
