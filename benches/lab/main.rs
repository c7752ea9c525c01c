//! Measurements on clusters of network namespaces: `cargo bench --bench lab [-- startup|layout|overlap|healing|encryption]`.
//!
//! A name such as `healing/carrier` runs one row of that benchmark.

#[path = "../../tests/common/mod.rs"]
mod common;
#[path = "../../tests/lab/mod.rs"]
mod lab;

#[allow(dead_code, reason = "the shapes benchmark uses the rest")]
#[path = "../shapes/cluster.rs"]
mod cluster;
mod encryption;
mod healing;
mod layout;
mod overlap;
mod samples;
mod startup;
mod work;

use std::process::ExitCode;
use std::{env, thread};

const BENCHMARKS: [(&str, fn()); 5] = [
    ("startup", startup::run),
    ("layout", layout::run),
    ("overlap", overlap::run),
    ("healing", healing::run),
    ("encryption", encryption::run),
];

fn main() -> ExitCode {
    let (flags, names): (Vec<_>, Vec<_>) = env::args().skip(1).partition(|a| a.starts_with('-'));
    // `cargo bench` passes this flag, and `cargo test` does not.
    if !flags.iter().any(|flag| flag == "--bench") && !common::job::in_a_rank() {
        return ExitCode::SUCCESS;
    }
    let known: Vec<_> =
        BENCHMARKS.into_iter().map(|(name, _)| name).chain(healing::row_names()).collect();
    if let Some(name) = names.iter().find(|name| !known.contains(&name.as_str())) {
        eprintln!("the lab has no benchmark {name:?}, only {}", known.join(", "));
        return ExitCode::FAILURE;
    }
    for (name, run) in BENCHMARKS {
        if !names.is_empty() && !names.iter().any(|wanted| wanted.split('/').next() == Some(name)) {
            continue;
        }
        // A job passes its thread's name to its ranks, which leads them back here.
        if thread::Builder::new().name(name.into()).spawn(run).unwrap().join().is_err() {
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}
