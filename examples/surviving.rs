//! Training that goes on through the loss of a rank. The last rank dies at step 100:
//!
//! ```text
//! cargo build --release --bins --examples
//! target/release/ringway run --ranks 4 --keep-going -- target/release/examples/surviving
//! ```

use ringway::{ErrorKind, Group, Op, Result, Shrunk};

const STEPS: u64 = 200;
const DYING_STEP: u64 = 100;

/// What all ranks hold after the same number of steps.
#[derive(Clone, Copy)]
struct Model {
    step: u64,
    slope: f64,
}

fn main() -> Result<()> {
    let mut group = Group::from_env()?;
    let doomed = group.size() > 1 && group.rank() == group.size() - 1;
    let mut model = Model { step: 0, slope: 0.0 };
    let mut source = 0;
    while let Err(error) = train(&group, &mut model, source, doomed) {
        if !matches!(error.kind(), ErrorKind::RankLost | ErrorKind::Network) {
            return Err(error);
        }
        eprintln!("{error}");
        let Shrunk { group: rest, survivors, .. } = group.shrink()?;
        // The last step may have succeeded on some ranks only. The one that got furthest has the
        // newest model, and all ranks pick the same one.
        source = (0..survivors.len()).max_by_key(|&rank| survivors[rank].completed).unwrap_or(0);
        group = rest;
    }
    if group.rank() == 0 {
        println!(
            "{} ranks finished step {} with a slope of {:.4}",
            group.size(),
            model.step,
            model.slope
        );
    }
    Ok(())
}

/// Fits y = 3x, from the model of rank `source`. A failed call leaves `model` as it was.
fn train(group: &Group, model: &mut Model, source: usize, doomed: bool) -> Result<()> {
    let mut newest = [model.step, model.slope.to_bits()];
    group.broadcast(&mut newest, source)?;
    *model = Model { step: newest[0], slope: f64::from_bits(newest[1]) };
    while model.step < STEPS {
        if doomed && model.step == DYING_STEP {
            std::process::exit(1);
        }
        let x = 1.0 + group.rank() as f64 / group.size() as f64;
        let mut gradient = [2.0 * x * (model.slope * x - 3.0 * x)];
        group.all_reduce(&mut gradient, Op::Avg)?;
        *model = Model { step: model.step + 1, slope: model.slope - 0.02 * gradient[0] };
    }
    Ok(())
}
