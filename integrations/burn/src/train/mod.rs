//! A strategy for burn's own training loop.
//!
//! burn's loops are private, so a strategy brings its own. This one sends the same events in the same order as
//! burn's loop for one device. A rank leaves the loop only after a vote that all ranks took, or once it has
//! aborted the group, so none is left waiting.

mod epochs;
mod scale;

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;

use burn_train::train::WorkerFailure;
use burn_train::{
    Learner, LearnerModel, SupervisedLearningStrategy, SupervisedTrainingEventProcessor,
    TrainLoader, TrainingComponents, TrainingError, TrainingStrategy, ValidLoader,
};

use self::epochs::Epochs;
use crate::Replica;

impl Replica {
    /// A strategy for `SupervisedTraining::with_training_strategy`, with which the ranks train together.
    ///
    /// It broadcasts the weights of rank 0, averages the gradients before every step of the optimiser, and
    /// checks at the end that the ranks hold the same weights. Each rank trains on the device of its model.
    ///
    /// Give each rank a data loader for its own share. The shares may differ in length. Each batch is weighted
    /// by its number of items, so if the loss is a mean, the ranks compute what one process would compute on
    /// their batches put together.
    ///
    /// An interrupter or an early stopping strategy on any rank stops all ranks after the same step. If one rank
    /// fails, every rank finds an `error` in its `LearningResult`. A failure of the group, or a difference
    /// between the ranks, is reported as [`TrainingError::Workers`], with this rank as its `device_id`.
    pub fn strategy<M: LearnerModel>(&self) -> TrainingStrategy<M> {
        TrainingStrategy::Custom(Arc::new(Strategy(self.clone())))
    }
}

struct Strategy(Replica);

impl<M: LearnerModel> SupervisedLearningStrategy<M> for Strategy {
    fn fit(
        &self,
        components: TrainingComponents<M>,
        mut learner: Learner<M>,
        training: TrainLoader<M>,
        validation: ValidLoader<M>,
        first_epoch: usize,
    ) -> (M, SupervisedTrainingEventProcessor<M>) {
        let device = learner.model().devices().into_iter().next().unwrap_or_default();
        let device = if device.is_autodiff() { device } else { device.autodiff() };
        learner.fork(&device);
        let mut epochs = Epochs {
            replica: &self.0,
            training: training.to_device(&device),
            validation: validation.to_device(&device.without_autodiff()),
            learner,
            components,
        };
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| epochs.run(first_epoch)))
            .unwrap_or_else(|payload| {
                self.0.group().abort("its training loop has panicked");
                panic::resume_unwind(payload)
            });
        if let Err(error) = outcome {
            let failure = WorkerFailure { device_id: self.0.rank(), message: error.to_string() };
            epochs.components.interrupter.fail(TrainingError::Workers(vec![failure]));
        }
        (epochs.learner.model(), epochs.components.event_processor)
    }
}
