//! Continues a text with GPT-2, whose weights are divided among the ranks.
//!
//! ```sh
//! cargo build --release -p ringway-candle --features hub --example candle_gpt2
//! ringway run --ranks 3 -- target/release/examples/candle_gpt2 --check
//! ```

mod files;
mod generate;
mod hub;
mod model;

use std::process::ExitCode;
use std::time::Duration;

use ringway_candle::TensorGroup;
use ringway_candle::ringway::{Group, Op};

use crate::files::Files;
use crate::generate::{Generated, generate};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const USAGE: &str =
    "usage: candle_gpt2 [--model NAME_OR_FOLDER] [--prompt TEXT] [--tokens COUNT] [--check]";

struct Options {
    model: String,
    prompt: String,
    tokens: usize,
    /// Whether rank 0 generates again, alone, and compares the tokens.
    check: bool,
}

fn main() -> ExitCode {
    match Options::from_arguments().and_then(|options| run(&options)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options) -> Result<()> {
    let group = TensorGroup::from_env()?;
    let files = Files::find(&options.model, group.group())?;
    let tokenizer = files.tokenizer()?;
    let prompt = tokenizer.encode(options.prompt.as_str(), false)?;
    let generate_on = |group: &TensorGroup| -> Result<Generated> {
        Ok(generate(&mut files.model(group)?, prompt.get_ids(), options.tokens)?)
    };

    let generated = generate_on(&group)?;
    let mut share = [generated.communicating.div_duration_f64(generated.decoding)];
    group.group().all_reduce(&mut share, Op::Avg)?;
    if group.rank() != 0 {
        return Ok(());
    }

    println!("{}{}", options.prompt, tokenizer.decode(&generated.tokens, false)?);
    if generated.decoding > Duration::ZERO {
        let speed = (options.tokens - 1) as f64 / generated.decoding.as_secs_f64();
        let (ranks, threads) = (group.size(), candle_core::utils::get_num_threads());
        println!("ranks: {ranks}; threads on each: {threads}; tokens a second: {speed:.1}");
        println!("share of a step spent communicating or waiting: {:.1}%", 100.0 * share[0]);
    }
    if options.check {
        let alone = generate_on(&TensorGroup::new(Group::local(1)?.remove(0)))?.tokens;
        if alone != generated.tokens {
            return Err(
                format!("one process instead wrote:{}", tokenizer.decode(&alone, false)?).into()
            );
        }
        println!("one process generates the same {} tokens", alone.len());
    }
    Ok(())
}

impl Options {
    fn from_arguments() -> Result<Self> {
        let mut options = Self {
            model: "openai-community/gpt2".into(),
            prompt: "The quickest way to add up numbers on many computers is".into(),
            tokens: 64,
            check: false,
        };
        let mut arguments = std::env::args().skip(1);
        while let Some(name) = arguments.next() {
            let mut value = || arguments.next().ok_or(format!("{name} needs a value\n{USAGE}"));
            match name.as_str() {
                "--model" => options.model = value()?,
                "--prompt" => options.prompt = value()?,
                "--tokens" => {
                    options.tokens = value()?.parse().map_err(|why| format!("--tokens: {why}"))?
                }
                "--check" => options.check = true,
                _ => return Err(USAGE.into()),
            }
        }
        Ok(options)
    }
}
