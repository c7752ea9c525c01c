//! Trains a network with two hidden layers to tell three spirals apart, each rank on its share of every
//! batch. Rank 0 then trains again, alone on the whole batches, and fails unless the weights agree.
//!
//! ```sh
//! cargo build --example candle_spirals
//! ringway run --ranks 4 -- target/debug/examples/candle_spirals
//! ```

use std::collections::BTreeMap;
use std::f32::consts::TAU;

use candle_core::{DType, Device, Module, Result, Tensor, Var, bail};
use candle_nn::{Optimizer, SGD, Sequential, VarBuilder, VarMap, linear, loss, seq};
use ringway_candle::Replica;

const ARMS: usize = 3;
const HIDDEN: usize = 16;
const BATCH: usize = 48;
const STEPS: usize = 100;
const LEARNING_RATE: f64 = 0.3;
const TOLERANCE: f32 = 1e-4;

fn main() -> Result<()> {
    run(&Replica::from_env()?)
}

fn run(replica: &Replica) -> Result<()> {
    if !BATCH.is_multiple_of(replica.size()) {
        bail!("{} ranks cannot share a batch of {BATCH} equally", replica.size());
    }
    let (vars, alone) = (VarMap::new(), VarMap::new());
    let (model, model_alone) = (network(&vars)?, network(&alone)?);
    for (from, to) in weights(&vars).iter().zip(weights(&alone)) {
        to.set(from)?;
    }

    replica.broadcast(&vars)?;
    let mut optimizer = SGD::new(vars.all_vars(), LEARNING_RATE)?;
    for step in 0..STEPS {
        let mut gradients = loss(&model, step, replica.rank(), replica.size())?.backward()?;
        replica.average_gradients(&vars, &mut gradients)?;
        optimizer.step(&gradients)?;
    }
    replica.check(&vars)?;
    if replica.rank() != 0 {
        return Ok(());
    }

    let first_loss: f32 = loss(&model_alone, STEPS, 0, 1)?.to_scalar()?;
    let mut optimizer = SGD::new(alone.all_vars(), LEARNING_RATE)?;
    for step in 0..STEPS {
        optimizer.backward_step(&loss(&model_alone, step, 0, 1)?)?;
    }
    let last_loss: f32 = loss(&model, STEPS, 0, 1)?.to_scalar()?;
    let gaps = (flat(&vars)? - flat(&alone)?)?.abs()?.to_vec1::<f32>()?;
    let gap = gaps.into_iter().max_by(f32::total_cmp).unwrap_or(f32::NAN);
    println!("loss {first_loss:.3} -> {last_loss:.3}; weights within {gap:.1e} of one process's");
    if gap < TOLERANCE && last_loss < first_loss / 2.0 {
        Ok(())
    } else {
        bail!("{} ranks did not learn what one process learns", replica.size())
    }
}

/// A network with random weights, which differ from rank to rank.
fn network(vars: &VarMap) -> Result<Sequential> {
    let builder = VarBuilder::from_varmap(vars, DType::F32, &Device::Cpu);
    Ok(seq()
        .add(linear(2, HIDDEN, builder.pp("first"))?)
        .add_fn(Tensor::tanh)
        .add(linear(HIDDEN, HIDDEN, builder.pp("second"))?)
        .add_fn(Tensor::tanh)
        .add(linear(HIDDEN, ARMS, builder.pp("head"))?))
}

fn loss(model: &Sequential, step: usize, rank: usize, size: usize) -> Result<Tensor> {
    let (coordinates, arms) = points(step, rank, size);
    let inputs = Tensor::from_vec(coordinates, (arms.len(), 2), &Device::Cpu)?;
    loss::cross_entropy(&model.forward(&inputs)?, &Tensor::new(arms, &Device::Cpu)?)
}

/// The variables, in order of name.
fn weights(vars: &VarMap) -> Vec<Var> {
    let by_name = BTreeMap::from_iter(vars.data().lock().unwrap().clone());
    by_name.into_values().collect()
}

fn flat(vars: &VarMap) -> Result<Tensor> {
    Tensor::cat(&weights(vars).iter().map(|var| var.flatten_all()).collect::<Result<Vec<_>>>()?, 0)
}

/// The coordinates and the arm of each point in a rank's share of the batch for `step`.
fn points(step: usize, rank: usize, size: usize) -> (Vec<f32>, Vec<u32>) {
    let (mut coordinates, mut arms) = (Vec::new(), Vec::new());
    for place in rank * BATCH / size..(rank + 1) * BATCH / size {
        // The batch is in order of arm, so no share is like the whole.
        let arm = place * ARMS / BATCH;
        let radius = 0.2 + ((step * BATCH + place) as f32 * 0.618).fract();
        let angle = 2.0 * radius + TAU * arm as f32 / ARMS as f32;
        coordinates.extend([radius * angle.cos(), radius * angle.sin()]);
        arms.push(arm as u32);
    }
    (coordinates, arms)
}

#[test]
fn four_ranks_end_with_the_weights_of_one_process() {
    std::thread::scope(|scope| {
        for group in ringway_candle::ringway::Group::local(4).unwrap() {
            scope.spawn(move || run(&Replica::new(group)).unwrap());
        }
    });
}
