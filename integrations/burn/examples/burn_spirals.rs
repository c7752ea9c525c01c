//! Trains a network with two hidden layers to tell three spirals apart, each rank on its share of every
//! batch. Rank 0 then trains again, alone on the whole batches, and fails unless the weights agree.
//!
//! ```sh
//! cargo build --example burn_spirals
//! ringway run --ranks 4 -- target/debug/examples/burn_spirals
//! ```

use std::f32::consts::TAU;

use burn::nn::loss::CrossEntropyLossConfig;
use burn::nn::{Linear, LinearConfig};
use burn::optim::momentum::MomentumConfig;
use burn::optim::{GradientsParams, ModuleOptimizer, SgdConfig};
use burn::prelude::*;
use ringway_burn::Replica;

const ARMS: usize = 3;
const HIDDEN: usize = 16;
const BATCH: usize = 48;
const STEPS: usize = 100;
const LEARNING_RATE: f64 = 0.1;
const TOLERANCE: f32 = 1e-4;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() -> Result<()> {
    run(&Replica::from_env()?)
}

fn run(replica: &Replica) -> Result<()> {
    if !BATCH.is_multiple_of(replica.size()) {
        return Err(
            format!("{} ranks cannot share a batch of {BATCH} equally", replica.size()).into()
        );
    }
    let mut model = Network::new(&Device::flex().autodiff());
    let mut alone = model.clone();

    replica.broadcast(&mut model)?;
    let mut optimizer = sgd();
    for step in 0..STEPS {
        let mut gradients = model.gradients(step, replica.rank(), replica.size());
        replica.average_gradients(&model, &mut gradients)?;
        model = optimizer.step(LEARNING_RATE, model, gradients);
    }
    replica.check(&model)?;
    if replica.rank() != 0 {
        return Ok(());
    }

    let first_loss: f32 = alone.loss(STEPS, 0, 1).into_scalar();
    let mut optimizer = sgd();
    for step in 0..STEPS {
        let gradients = alone.gradients(step, 0, 1);
        alone = optimizer.step(LEARNING_RATE, alone, gradients);
    }
    let last_loss: f32 = model.loss(STEPS, 0, 1).into_scalar();
    let gaps = (model.flat() - alone.flat()).abs().into_data().try_into_vec::<f32>()?;
    let gap = gaps.into_iter().max_by(f32::total_cmp).unwrap_or(f32::NAN);
    println!("loss {first_loss:.3} -> {last_loss:.3}; weights within {gap:.1e} of one process's");
    if gap < TOLERANCE && last_loss < first_loss / 2.0 {
        Ok(())
    } else {
        Err(format!("{} ranks did not learn what one process learns", replica.size()).into())
    }
}

fn sgd() -> ModuleOptimizer {
    SgdConfig::new().with_momentum(Some(MomentumConfig::new())).init()
}

#[derive(Module, Debug)]
struct Network {
    first: Linear,
    second: Linear,
    head: Linear,
}

impl Network {
    /// A network with random weights, which differ from rank to rank.
    fn new(device: &Device) -> Self {
        let linear = |inputs, outputs| LinearConfig::new(inputs, outputs).init(device);
        Self {
            first: linear(2, HIDDEN),
            second: linear(HIDDEN, HIDDEN),
            head: linear(HIDDEN, ARMS),
        }
    }

    fn loss(&self, step: usize, rank: usize, size: usize) -> Tensor<1> {
        let device = self.head.weight.device();
        let (coordinates, arms) = points(step, rank, size);
        let inputs = Tensor::<2>::from_data(TensorData::new(coordinates, [arms.len(), 2]), &device);
        let hidden = self.second.forward(self.first.forward(inputs).tanh()).tanh();
        let arms = Tensor::from_data(&arms[..], &device);
        CrossEntropyLossConfig::new().init(&device).forward(self.head.forward(hidden), arms)
    }

    fn gradients(&self, step: usize, rank: usize, size: usize) -> GradientsParams {
        GradientsParams::from_grads(self.loss(step, rank, size).backward(), self)
    }

    fn flat(&self) -> Tensor<1> {
        let layers = [&self.first, &self.second, &self.head];
        let weights = layers.map(|layer| layer.weight.val().flatten(0, 1));
        let biases = layers.iter().filter_map(|layer| Some(layer.bias.as_ref()?.val()));
        Tensor::cat(weights.into_iter().chain(biases).collect(), 0)
    }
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
        for group in ringway_burn::ringway::Group::local(4).unwrap() {
            scope.spawn(move || run(&Replica::new(group)).unwrap());
        }
    });
}
