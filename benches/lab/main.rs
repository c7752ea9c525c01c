//! Measurements on clusters of network namespaces: `cargo bench --bench lab [-- startup|overlap]`.

#[path = "../../tests/common/mod.rs"]
mod common;
#[path = "../../tests/lab/mod.rs"]
mod lab;

mod overlap;
mod samples;
mod startup;
mod work;

use std::process::ExitCode;
use std::{env, thread};

const BENCHMARKS: [(&str, fn()); 2] = [("startup", startup::run), ("overlap", overlap::run)];

fn main() -> ExitCode {
    let (flags, names): (Vec<_>, Vec<_>) = env::args().skip(1).partition(|a| a.starts_with('-'));
    // `cargo bench` passes this flag, and `cargo test` does not.
    if !flags.iter().any(|flag| flag == "--bench") && !common::job::in_a_rank() {
        return ExitCode::SUCCESS;
    }
    let known = BENCHMARKS.map(|(name, _)| name);
    if let Some(name) = names.iter().find(|name| !known.contains(&name.as_str())) {
        eprintln!("the lab has no benchmark {name:?}, only {}", known.join(" and "));
        return ExitCode::FAILURE;
    }
    for (name, run) in BENCHMARKS {
        if !names.is_empty() && !names.iter().any(|wanted| wanted == name) {
            continue;
        }
        // A job passes its thread's name to its ranks, which leads them back here.
        if thread::Builder::new().name(name.into()).spawn(run).unwrap().join().is_err() {
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}
