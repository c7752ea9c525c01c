//! Training that goes on through the loss and return of ranks, and ends with the weights of an undisturbed run.
//!
//! ```text
//! cargo build --release --bins --examples
//! target/release/ringway run --ranks 4 -- target/release/examples/elastic
//! target/release/ringway run --ranks 4 --restarts 3 -- target/release/examples/elastic 2:50 0:100 3:100
//! ```
//!
//! Each argument `RANK:STEP` has the first process of that rank die at that step.

use std::time::Duration;
use std::{env, process, thread};

use ringway::{ErrorKind, Group, Op, Result};

const STEPS: u64 = 200;
const FEATURES: usize = 4;

/// What all ranks hold after the same number of steps.
#[derive(Clone, Copy, Default)]
struct Model {
    step: u64,
    weights: [f64; FEATURES],
}

fn main() -> Result<()> {
    // A restarted process returns from this once the others have admitted it, and has its old rank.
    let mut group = Group::from_env()?;
    let size =
        env::var("WORLD_SIZE").ok().and_then(|size| size.parse().ok()).unwrap_or(group.size());
    let is_first_process = env::var_os("RINGWAY_JOIN").is_none();
    let own_step =
        |argument: String| argument.strip_prefix(&format!("{}:", group.rank()))?.parse().ok();
    let dying_step = env::args().find_map(own_step).filter(|_| is_first_process);

    let mut model = Model::default();
    while let Err(error) = train(&mut group, size, &mut model, dying_step) {
        if !matches!(error.kind(), ErrorKind::RankLost | ErrorKind::Network) {
            return Err(error);
        }
        group = group.shrink()?.group;
    }
    if group.rank() == 0 {
        println!(
            "{} ranks finished step {} with the weights {:?}",
            group.size(),
            model.step,
            model.weights
        );
    }
    Ok(())
}

/// Waits until all `size` ranks are there, and then trains. A failed call leaves `model` as it was.
fn train(group: &mut Group, size: usize, model: &mut Model, dying_step: Option<u64>) -> Result<()> {
    while group.size() < size {
        match group.waiting()? {
            0 => thread::sleep(Duration::from_millis(10)),
            _ => *group = group.admit()?.group,
        }
    }
    catch_up(group, model)?;
    while model.step < STEPS {
        if dying_step == Some(model.step) {
            process::exit(1);
        }
        let mut gradient = gradient(&model.weights, group.rank());
        group.all_reduce(&mut gradient, Op::Avg)?;
        model.weights = std::array::from_fn(|index| model.weights[index] - 0.1 * gradient[index]);
        model.step += 1;
    }
    Ok(())
}

/// A newcomer has no model yet, and the last step may have succeeded on some ranks only. So all take the newest.
fn catch_up(group: &Group, model: &mut Model) -> Result<()> {
    let mut steps = vec![model.step; group.size()];
    group.all_gather(&mut steps)?;
    let source = (0..steps.len()).max_by_key(|&rank| steps[rank]).unwrap_or(0);
    let mut weights = model.weights;
    group.broadcast(&mut weights, source)?;
    *model = Model { step: steps[source], weights };
    Ok(())
}

/// The gradient of a least-squares fit on the one sample that `rank` owns.
fn gradient(weights: &[f64; FEATURES], rank: usize) -> [f64; FEATURES] {
    let sample: [f64; FEATURES] =
        std::array::from_fn(|index| ((1 + rank) as f64 * (1 + index) as f64).sin());
    let error: f64 =
        (0..FEATURES).map(|index| (weights[index] - index as f64) * sample[index]).sum();
    sample.map(|feature| 2.0 * error * feature)
}
