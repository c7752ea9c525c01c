//! Random programs on the public API, with every result compared to a sequential reference.
//!
//! The [`generator`] turns a seed into a [`program`], the [`reference`] works out its results, and the
//! [`runner`] runs it with ranks as threads. A seed fixes the program, but not how its threads interleave.
//!
//! `MODEL_SEEDS=FIRST..END` runs other seeds than the usual ones, or replays one.

mod calls;
#[path = "../common/mod.rs"]
mod common;
mod generator;
mod program;
mod reference;
mod runner;

use std::ops::Range;

use generator::Ingredients;

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("MODEL_SEEDS") else { return 0..Ingredients::COMBINATIONS };
    let range = |(first, end): (&str, &str)| Some(first.parse().ok()?..end.parse().ok()?);
    let seeds = text.split_once("..").and_then(range).filter(|seeds| !seeds.is_empty());
    seeds.expect("MODEL_SEEDS is FIRST..END, with FIRST below END")
}

#[test]
fn random_programs_give_the_results_of_the_reference() {
    for seed in seeds() {
        // A hang ends the process, and this line then names its seed under `--nocapture`.
        let ingredients = Ingredients::of(seed);
        println!("seed {seed}: {ingredients:?}");
        let program = generator::generate(seed);
        let expected: Vec<_> = program.threads.iter().map(reference::evaluate).collect();
        if let Err(failure) = runner::run(&program, &expected) {
            panic!(
                "MODEL_SEEDS={seed}..{} fails: {failure}\n  with {} ranks, {:?}, {ingredients:?}",
                seed + 1,
                program.size,
                program.algorithm,
            );
        }
    }
}
