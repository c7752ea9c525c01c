//! Fits a curve with burn's own training loop, each rank on its share of the points. The shares differ in length,
//! and gradients are accumulated. Rank 0 then trains again, alone on all the points with burn's default strategy,
//! and fails unless the weights agree.
//!
//! ```sh
//! cargo build --features train --example burn_learner
//! ringway run --ranks 4 -- target/debug/examples/burn_learner
//! ```

use std::path::Path;
use std::sync::Arc;
use std::{env, fs, process};

use burn::nn::loss::{MseLoss, Reduction};
use burn::nn::{Linear, LinearConfig};
use burn::optim::SgdConfig;
use burn::optim::momentum::MomentumConfig;
use burn::prelude::*;
// A program that enables burn's feature `train` finds these in `burn::data` and `burn::train`.
use burn_core::data::dataloader::{DataLoader, DataLoaderBuilder, batcher::Batcher};
use burn_core::data::dataset::InMemDataset;
use burn_train::metric::LossMetric;
use burn_train::{
    InferenceStep, Learner, RegressionOutput, SupervisedTraining, TrainOutput, TrainStep,
};
use ringway_burn::Replica;

const POINTS: usize = 50;
/// The points in one batch of all ranks together. The last batch has only two, so most ranks have no part in it.
const BATCH: usize = 12;
const HIDDEN: usize = 16;
const EPOCHS: usize = 12;
const LEARNING_RATE: f64 = 0.01;
const TOLERANCE: f32 = 1e-4;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() -> Result<()> {
    run(&Replica::from_env()?)
}

fn run(replica: &Replica) -> Result<()> {
    let (rank, size) = (replica.rank(), replica.size());
    if !BATCH.is_multiple_of(size) {
        return Err(format!("{size} ranks cannot share a batch of {BATCH} equally").into());
    }
    let first = Network::new(&Device::flex().autodiff());
    // burn writes logs and metrics, so each rank needs a folder of its own.
    let folder = env::temp_dir().join(format!("burn_learner-{}-{rank}", process::id()));

    let training = configure(&folder, rank, size).with_training_strategy(replica.strategy());
    let model = launch(training, first.clone(), &folder)?;
    if rank != 0 {
        return Ok(());
    }

    let alone = launch(configure(&folder, 0, 1), first.clone(), &folder)?;
    let [moved, gap] = [first.valid(), alone].map(|other| {
        let gaps = (model.flat() - other.flat()).abs().into_data();
        gaps.iter::<f32>().max_by(f32::total_cmp).unwrap_or(f32::NAN)
    });
    println!("weights moved by up to {moved:.3}, and are within {gap:.1e} of one process's");
    if gap < TOLERANCE && moved > 100.0 * TOLERANCE {
        Ok(())
    } else {
        Err(format!("{size} ranks did not learn what one process learns").into())
    }
}

fn configure(folder: &Path, rank: usize, size: usize) -> SupervisedTraining<Network> {
    SupervisedTraining::new(folder, share(rank, size), share(0, 1))
        .metrics((LossMetric::new(),))
        .grads_accumulation(2)
        .num_epochs(EPOCHS)
}

fn launch(training: SupervisedTraining<Network>, model: Network, folder: &Path) -> Result<Network> {
    let optimizer = SgdConfig::new().with_momentum(Some(MomentumConfig::new())).init();
    let outcome = training.launch(Learner::new(model, optimizer, LEARNING_RATE));
    if let Some(error) = outcome.error {
        return Err(error.into());
    }
    fs::remove_dir_all(folder)?;
    Ok(outcome.model)
}

/// Every `size`-th point, so that the ranks' batches together make up one process's batch.
fn share(rank: usize, size: usize) -> Arc<dyn DataLoader<Tensor<2>>> {
    let points = (rank..POINTS).step_by(size).map(|i| 2.0 * (i as f32 * 0.618).fract() - 1.0);
    DataLoaderBuilder::new(Column)
        .batch_size(BATCH / size)
        .build(InMemDataset::new(points.collect()))
}

struct Column;

impl Batcher<f32, Tensor<2>> for Column {
    fn batch(&self, points: Vec<f32>, device: &Device) -> Tensor<2> {
        Tensor::<1>::from_data(&points[..], device).unsqueeze_dim(1)
    }
}

#[derive(Module, Debug)]
struct Network {
    hidden: Linear,
    head: Linear,
}

impl Network {
    /// A network with random weights, which differ from rank to rank.
    fn new(device: &Device) -> Self {
        let linear = |inputs, outputs| LinearConfig::new(inputs, outputs).init(device);
        Self { hidden: linear(1, HIDDEN), head: linear(HIDDEN, 1) }
    }

    fn regress(&self, points: Tensor<2>) -> RegressionOutput {
        let targets = (points.clone() * 2.0).sin();
        let output = self.head.forward(self.hidden.forward(points).tanh());
        let loss = MseLoss::new().forward(output.clone(), targets.clone(), Reduction::Mean);
        RegressionOutput::new(loss, output, targets)
    }

    fn flat(&self) -> Tensor<1> {
        let layers = [&self.hidden, &self.head];
        let weights = layers.map(|layer| layer.weight.val().flatten(0, 1));
        let biases = layers.iter().filter_map(|layer| Some(layer.bias.as_ref()?.val()));
        Tensor::cat(weights.into_iter().chain(biases).collect(), 0)
    }
}

impl TrainStep for Network {
    type Input = Tensor<2>;
    type Output = RegressionOutput;

    fn step(&self, points: Tensor<2>) -> TrainOutput<RegressionOutput> {
        let output = self.regress(points);
        TrainOutput::new(self, output.loss.backward(), output)
    }
}

impl InferenceStep for Network {
    type Input = Tensor<2>;
    type Output = RegressionOutput;

    fn step(&self, points: Tensor<2>) -> RegressionOutput {
        self.regress(points)
    }
}

#[test]
fn four_ranks_end_with_the_weights_of_one_process() {
    std::thread::scope(|scope| {
        for group in ringway_burn::ringway::Group::local(4).unwrap() {
            scope.spawn(move || run(&Replica::new(group)).unwrap());
        }
    });
}
