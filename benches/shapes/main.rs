//! Allreduce under ringway, Gloo and Open MPI on clusters of network namespaces:
//! `cargo bench --bench shapes`. `benches/peers/README.md` has the method and the targets.

#[path = "../../tests/common/mod.rs"]
mod common;
#[path = "../../tests/lab/mod.rs"]
mod lab;

mod chart;
mod checks;
mod cluster;
mod contender;
mod launch;
mod programs;
mod race;
mod tables;
mod user_program;

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, ValueEnum};

use cluster::Shape;
use contender::Library;
use programs::Programs;
use race::Race;

/// Times an allreduce of f32 on clusters of network namespaces, and prints Markdown. The exit code
/// is 1 if a contender or a check failed; a missed target is only marked.
#[derive(Parser)]
#[command(bin_name = "cargo bench --bench shapes --")]
struct Options {
    /// Apart by commas; default: all
    #[arg(long, value_delimiter = ',')]
    clusters: Vec<Shape>,
    /// Apart by commas; default: all
    #[arg(long, value_delimiter = ',')]
    contenders: Vec<Library>,
    /// The most turns that each takes
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u8).range(1..))]
    rounds: u8,
    /// A conda prefix with the peers
    #[arg(long, value_name = "PREFIX", default_value = "target/peers")]
    peers: PathBuf,
    /// Also draw the times here, as SVG
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// Instead, run this as every rank of each cluster, and print what it prints
    #[arg(long, num_args = 1.., allow_hyphen_values = true, value_terminator = "--bench", value_name = "PROGRAM")]
    run: Vec<String>,
    /// `cargo bench` passes this flag, and `cargo test` does not.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> ExitCode {
    if !std::env::args().any(|word| word == "--bench") {
        return ExitCode::SUCCESS;
    }
    let failures = run(&Options::parse()).unwrap_or_else(|why| vec![why]);
    failures.iter().for_each(|why| eprintln!("Failed: {why}"));
    if failures.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Returns what failed along the way.
fn run(options: &Options) -> Result<Vec<String>, String> {
    if !options.run.is_empty() {
        for shape in chosen(&options.clusters) {
            print!("{}", user_program::run(&shape.cluster(), &options.run)?);
        }
        return Ok(Vec::new());
    }
    let libraries = chosen(&options.contenders);
    let programs = Programs::build(&libraries, &options.peers)?;
    let race = |shape: Shape| Race::run(shape.cluster(), &libraries, &programs, options.rounds);
    let races = chosen(&options.clusters).into_iter().map(race).collect::<Result<Vec<_>, _>>()?;
    tables::print(&races);
    let mut failures: Vec<_> = races.iter().flat_map(Race::failures).collect();
    if let Some(path) = &options.chart
        && let Err(error) = fs::write(path, chart::svg(&races))
    {
        failures.push(format!("cannot write {}: {error}", path.display()));
    }
    Ok(failures)
}

fn chosen<T: ValueEnum + PartialEq>(named: &[T]) -> Vec<T> {
    let all = T::value_variants().iter();
    all.filter(|one| named.is_empty() || named.contains(one)).cloned().collect()
}
