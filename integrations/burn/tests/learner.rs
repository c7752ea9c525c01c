//! burn's training loop where the ranks differ, stop or fail, on ranks that are threads.

use std::path::PathBuf;
use std::{fs, io, process};

use burn::module::Param;
use burn::optim::SgdConfig;
use burn::optim::momentum::MomentumConfig;
use burn::prelude::*;
use burn_core::data::dataloader::{DataLoaderBuilder, batcher::Batcher};
use burn_core::data::dataset::{Dataset, DatasetError};
use burn_train::metric::store::EventStoreClient;
use burn_train::{
    EarlyStoppingStrategy, InferenceStep, Interrupter, Learner, LearningResult, SupervisedTraining,
    TrainOutput, TrainStep, TrainingError,
};
use ringway_burn::Replica;
use ringway_burn::ringway::Group;

/// Its gradient is the mean of the batch, so each step of plain SGD subtracts that mean.
#[derive(Module, Debug)]
struct Model {
    weight: Param<Tensor<1>>,
}

impl TrainStep for Model {
    type Input = Tensor<1>;
    type Output = ();

    fn step(&self, batch: Tensor<1>) -> TrainOutput<()> {
        TrainOutput::new(self, (self.weight.val() * batch.mean()).backward(), ())
    }
}

impl InferenceStep for Model {
    type Input = Tensor<1>;
    type Output = ();

    fn step(&self, _batch: Tensor<1>) {}
}

/// Reading a NaN fails, and reading a zero interrupts the training.
struct Numbers(Vec<f32>, Interrupter);

impl Dataset<f32> for Numbers {
    fn get(&self, index: usize) -> Result<f32, DatasetError> {
        let number = self.0[index];
        if number.is_nan() {
            return Err(DatasetError::new(io::Error::other("the disk is gone")));
        }
        if number == 0.0 {
            self.1.stop(Some("a zero"));
        }
        Ok(number)
    }

    fn len(&self) -> usize {
        self.0.len()
    }
}

struct Row;

impl Batcher<f32, Tensor<1>> for Row {
    fn batch(&self, numbers: Vec<f32>, device: &Device) -> Tensor<1> {
        Tensor::from_data(&numbers[..], device)
    }
}

#[derive(Clone)]
struct StopAfter(usize);

impl EarlyStoppingStrategy for StopAfter {
    fn should_stop(&mut self, epoch: usize, _store: &EventStoreClient) -> bool {
        epoch == self.0
    }
}

struct Rank {
    replica: Replica,
    folder: PathBuf,
}

impl Rank {
    /// One epoch in batches of two, on this rank's entry of `shares`.
    fn training(&self, shares: &[&[f32]]) -> SupervisedTraining<Model> {
        let interrupter = Interrupter::new();
        let loader = |numbers: &[f32]| {
            let numbers = Numbers(numbers.to_vec(), interrupter.clone());
            DataLoaderBuilder::new(Row).batch_size(2).build(numbers)
        };
        SupervisedTraining::new(&self.folder, loader(shares[self.replica.rank()]), loader(&[1.0]))
            .with_application_logger(None)
            .with_interrupter(interrupter)
            .with_training_strategy(self.replica.strategy())
    }

    fn launch(&self, training: SupervisedTraining<Model>) -> LearningResult<Model> {
        training.launch(Learner::new(self.model(), SgdConfig::new().init(), 1.0))
    }

    /// Only rank 0 starts from zero.
    fn model(&self) -> Model {
        let weight = Tensor::full([1], self.replica.rank() as f32, &Device::flex().autodiff());
        Model { weight: Param::from_tensor(weight) }
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.folder);
    }
}

fn on_ranks(name: &str, size: usize, body: impl Fn(Rank) + Sync) {
    std::thread::scope(|scope| {
        for group in Group::local(size).unwrap() {
            let folder = format!("{name}-{}-{}", process::id(), group.rank());
            let folder = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(folder);
            scope.spawn(|| body(Rank { replica: Replica::new(group), folder }));
        }
    });
}

fn weight(outcome: &LearningResult<Model>) -> f32 {
    assert!(outcome.error.is_none(), "{:?}", outcome.error);
    outcome.model.weight.val().into_scalar()
}

#[test]
fn unequal_and_empty_shares_give_the_mean_over_all_items() {
    let shares: [&[f32]; 4] = [&[], &[1.0, 2.0, 10.0, 30.0, 100.0], &[4.0], &[5.0]];
    on_ranks("unequal", 4, |rank| {
        // A group of accumulated batches may end with the epoch, before it or after it.
        for batches in 1..=4 {
            let training = rank.training(&shares).grads_accumulation(batches).num_epochs(2);
            assert_eq!(weight(&rank.launch(training)), -2.0 * (3.0 + 20.0 + 100.0));
        }
    });
}

#[test]
fn training_keeps_the_models_gradient_checkpointing() {
    on_ranks("checkpointing", 2, |rank| {
        // burn panics if a batch and a weight differ in their checkpointing.
        let device = Device::flex().autodiff().gradient_checkpointing();
        let model = Model { weight: Param::from_tensor(Tensor::zeros([1], &device)) };
        let learner = Learner::new(model, SgdConfig::new().init(), 1.0);
        assert_eq!(weight(&rank.training(&[&[1.0; 4], &[3.0; 4]]).launch(learner)), -4.0);
    });
}

#[test]
fn an_interruption_on_one_rank_stops_all_after_the_same_step() {
    on_ranks("interruption", 2, |rank| {
        let shares: [&[f32]; 2] = [&[1.0; 6], &[3.0, 3.0, 0.0, 3.0, 3.0, 3.0]];
        let outcome = rank.launch(rank.training(&shares).num_epochs(3));
        assert_eq!(weight(&outcome), -2.0);
        let reason = outcome.interrupted.unwrap().reason.unwrap();
        assert_eq!(reason, ["another rank was interrupted", "a zero"][rank.replica.rank()]);
        rank.replica.group().barrier().unwrap();
    });
}

#[test]
fn early_stopping_on_one_rank_stops_all() {
    on_ranks("early", 2, |rank| {
        let rule = StopAfter([4, 2][rank.replica.rank()]);
        let training = rank.training(&[&[1.0], &[3.0]]).num_epochs(5).early_stopping(rule);
        let outcome = rank.launch(training);
        assert_eq!((weight(&outcome), outcome.interrupted), (-4.0, None));
    });
}

#[test]
fn a_failure_on_one_rank_is_an_error_on_all() {
    on_ranks("failure", 3, |rank| {
        let shares: [&[f32]; 3] = [&[1.0; 6], &[1.0, 1.0, f32::NAN], &[]];
        let error = rank.launch(rank.training(&shares)).error.unwrap();
        let text = error.to_string();
        assert!(text.contains("the disk is gone"), "{text}");
        match rank.replica.rank() {
            1 => assert!(matches!(*error, TrainingError::Dataset(_)), "{text}"),
            _ => assert!(text.contains("rank 1"), "{text}"),
        }
    });
}

#[test]
fn different_settings_are_named() {
    on_ranks("settings", 2, |rank| {
        let (training, own) = (|| rank.training(&[&[1.0], &[1.0]]), 1 + rank.replica.rank());
        for (training, wanted) in [
            (training().num_epochs(own), "rank 1: epochs 1 to 2, grads_accumulation(1)"),
            (training().grads_accumulation(own), "rank 1: epochs 1 to 1, grads_accumulation(2)"),
        ] {
            let text = rank.launch(training).error.unwrap().to_string();
            assert!(text.contains(wanted), "{text}");
        }
    });
}

#[test]
fn different_learning_rates_are_found_at_the_end() {
    on_ranks("rates", 2, |rank| {
        let rate = 1.0 + rank.replica.rank() as f64;
        let learner = Learner::new(rank.model(), SgdConfig::new().init(), rate);
        let text = rank.training(&[&[1.0], &[1.0]]).launch(learner).error.unwrap().to_string();
        assert!(text.contains("the values of `weight` differ"), "{text}");
    });
}

#[test]
fn resuming_from_checkpoints_keeps_the_optimisers_state() {
    on_ranks("resume", 2, |rank| {
        let launch = |training: SupervisedTraining<Model>| {
            let optimizer = SgdConfig::new().with_momentum(Some(MomentumConfig::new())).init();
            weight(&training.launch(Learner::new(rank.model(), optimizer, 1.0)))
        };
        // The resumed run has other data, so starting afresh would not give the same weight.
        let training = |x: f32| rank.training(&[&[x], &[3.0 * x]]).with_default_checkpointers();
        assert_eq!(launch(training(1.0)), -2.0);
        let resumed = launch(training(10.0).checkpoint(1).num_epochs(2));
        // With burn's default momentum of 0.9 and dampening of 0.1.
        assert!((resumed - (-2.0 - (0.9 * 2.0 + 0.9 * 20.0))).abs() < 1e-4, "{resumed}");
    });
}
