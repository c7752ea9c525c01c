//! `ringway doctor`: which hosts reach which, and what to set.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use crate::Group;
use crate::doctor::Doctor;
use indicatif::{ProgressBar, ProgressStyle};

use crate::command::failure::{ExitCode, Failure};
use crate::command::{json, run};

#[derive(clap::Args)]
pub struct Args {
    /// Start N ranks on this host, instead of being one rank of a launched job
    #[arg(long, value_name = "N", value_parser = run::parse_ranks, allow_negative_numbers = true)]
    ranks: Option<usize>,

    /// Also write the report as JSON
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,

    /// Also write the report as a page with a heat map of each network
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,

    /// How long the whole may take; the ranks have a third of that to arrive
    #[arg(long, value_name = "TIME", default_value = "3m", value_parser = parse_timeout)]
    timeout: Duration,

    /// Try every pair of up to 256 hosts, where more than 64 are otherwise sampled
    #[arg(long)]
    all_pairs: bool,

    /// Set on the ranks that --ranks starts
    #[arg(long, hide = true)]
    launched: bool,
}

pub fn main(args: Args) -> Result<ExitCode, Failure> {
    if let Some(ranks) = args.ranks.filter(|_| !args.launched) {
        args.json.iter().chain(&args.html).try_for_each(|path| json::check(path))?;
        return run::Job::of_this_command(ranks)?.launch();
    }
    // The bar is drawn only if stderr is a terminal, and only after its first update.
    let style =
        ProgressStyle::with_template("measuring {bar:40} {pos}/{len}").map_err(Failure::new)?;
    let bar = ProgressBar::new(1).with_style(style);
    let shown = bar.clone();
    let doctor = Doctor::new(Group::builder())
        .timeout(args.timeout)
        .all_pairs(args.all_pairs)
        .progress(move |done, all| {
            shown.set_length(all as u64);
            shown.set_position(done as u64);
        });
    let start = Instant::now();
    let report = doctor.run();
    if bar.position() > 0 {
        bar.finish_and_clear();
    }
    // A launcher kills all ranks when one fails, so only a rank that has printed the report may exit with an error.
    let Some(report) = Some(report?).filter(|report| report.is_spokesman) else {
        return Ok(0);
    };
    let printed = io::stdout().write_all(report.to_string().as_bytes()).map_err(Failure::output);
    // A rank that met no others must not overwrite the job's report in a shared folder.
    let is_lone = report.hosts.iter().all(|host| host.ranks.len() == 1 && host.ranks != [0])
        && report.hosts.len() == 1;
    let save = |path: Option<PathBuf>, text: &dyn Fn() -> String| {
        path.filter(|_| !is_lone).map_or(Ok(()), |path| json::write_text(&path, &text()))
    };
    let saved = [save(args.json, &|| report.to_json()), save(args.html, &|| report.to_html())];
    saved.into_iter().chain([printed]).collect::<Result<(), _>>()?;
    // The other ranks may still be starting, and a launcher would kill them if this one exited now.
    if is_lone {
        std::thread::sleep(args.timeout.saturating_sub(start.elapsed()));
    }
    Ok(report.verdict.exit_code())
}

fn parse_timeout(text: &str) -> Result<Duration, String> {
    let timeout = ringway_bootstrap::parse_duration(text).flatten();
    timeout
        .filter(|timeout| (10..=86_400).contains(&timeout.as_secs()))
        .ok_or("expected a time from 10s to 24h, such as 90 or 5m".into())
}
