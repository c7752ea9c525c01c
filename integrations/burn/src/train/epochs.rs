//! One rank's loop over epochs and batches.

use burn_optim::{GradientsAccumulator, GradientsParams};
use burn_train::{
    EventProcessorTraining, InferenceStep, Learner, LearnerEvent, LearnerModel, TrainLoader,
    TrainStep, TrainingComponents, TrainingItem, ValidLoader,
};
use ringway_replica::Cause;

use super::scale::scale;
use crate::ringway::Op;
use crate::{Replica, Result};

pub(super) struct Epochs<'a, M: LearnerModel> {
    pub replica: &'a Replica,
    pub learner: Learner<M>,
    pub training: TrainLoader<M>,
    pub validation: ValidLoader<M>,
    pub components: TrainingComponents<M>,
}

/// The sum of what the ranks said in a vote.
struct Tally {
    /// The items in the ranks' next batches.
    items: u64,
    interrupted: bool,
    stops_early: bool,
}

impl<M: LearnerModel> Epochs<'_, M> {
    pub fn run(&mut self, first_epoch: usize) -> Result<(), Cause> {
        self.compare_settings(first_epoch)?;
        let mut model = self.learner.model();
        self.replica.broadcast(&mut model)?;
        // A record is the only way to replace a learner's weights.
        self.learner.load_model(model.into_record());

        for epoch in first_epoch..=self.components.num_epochs {
            let total_items = self.training.num_items();
            self.report_training(LearnerEvent::StartSplit { epoch_number: epoch, total_items });
            let completed = self.train();
            self.report_training(LearnerEvent::EndSplit(epoch));
            if !completed? {
                break;
            }
            self.validate(epoch);
            self.report_training(LearnerEvent::EndEpoch(epoch));
            if !self.end_epoch(epoch)? {
                break;
            }
        }
        Ok(self.replica.check(&self.learner.model())?)
    }

    /// Makes sure that the ranks will take the same steps.
    fn compare_settings(&self, first_epoch: usize) -> Result<(), Cause> {
        let last_epoch = self.components.num_epochs;
        let batches = self.batches_per_step();
        let own = format!("epochs {first_epoch} to {last_epoch}, grads_accumulation({batches})");
        let all = self.replica.group().all_gather_bytes(own.as_bytes())?;
        let Some(odd) = all.iter().position(|settings| *settings != all[0]) else { return Ok(()) };
        let [first, other] = [0, odd].map(|rank| all[rank].escape_ascii());
        Err(format!(
            "the ranks' settings differ\n  rank 0: {first}\n  rank {odd}: {other}\n  give every \
             rank the same num_epochs, checkpoint and grads_accumulation"
        )
        .into())
    }

    /// Trains until every rank has run out of data. Returns false if a rank was interrupted first.
    fn train(&mut self) -> Result<bool> {
        let loader = self.training.clone();
        let mut batches = loader.iter();
        let mut accumulator = GradientsAccumulator::new();
        let (mut iteration, mut items_before, mut exhausted) = (0, 0, false);
        loop {
            let batch = if exhausted { None } else { batches.next() };
            let batch = batch.and_then(|batch| {
                batch.map_err(|error| self.components.interrupter.fail(error)).ok()
            });
            exhausted = batch.is_none();
            let progress = batches.progress();
            // A loader that reports no progress still has its batch counted.
            let new_items = progress.items_processed.saturating_sub(items_before).max(1);
            let items = if exhausted { 0 } else { new_items as u64 };
            items_before = progress.items_processed;

            let tally = self.vote(items, false)?;
            if tally.interrupted {
                return Ok(false);
            }
            if tally.items == 0 {
                if iteration % self.batches_per_step() != 0 {
                    self.step(accumulator.grads())?;
                }
                return Ok(true);
            }

            iteration += 1;
            let output = batch.map(|batch| {
                let (model, output) = (self.learner.model(), self.learner.train_step(batch));
                // The average will divide by the number of ranks, where the mean needs the number of items.
                let weight = (items * self.replica.size() as u64) as f64 / tally.items as f64;
                accumulator.accumulate(&model, scale(&model, output.grads, weight));
                output.item
            });
            if iteration % self.batches_per_step() == 0 {
                self.step(accumulator.grads())?;
            }
            if let Some(output) = output {
                let rate = Some(self.learner.lr_current());
                let item = TrainingItem::new(output, progress, Some(iteration), rate);
                self.report_training(LearnerEvent::ProcessedItem(item));
            }
        }
    }

    fn step(&mut self, mut gradients: GradientsParams) -> Result<()> {
        self.replica.average_gradients(&self.learner.model(), &mut gradients)?;
        self.learner.lr_step();
        self.learner.optimizer_step(gradients);
        Ok(())
    }

    /// Validates on this rank's data, without communicating.
    fn validate(&mut self, epoch: usize) {
        let (model, loader) = (self.learner.model().valid(), self.validation.clone());
        let total_items = loader.num_items();
        self.report_validation(LearnerEvent::StartSplit { epoch_number: epoch, total_items });
        let mut batches = loader.iter();
        let mut iteration = 0;
        while !self.components.interrupter.should_stop()
            && let Some(batch) = batches.next()
        {
            iteration += 1;
            match batch {
                Ok(batch) => {
                    let output = InferenceStep::step(&model, batch);
                    let item = TrainingItem::new(output, batches.progress(), Some(iteration), None);
                    self.report_validation(LearnerEvent::ProcessedItem(item));
                }
                Err(error) => self.components.interrupter.fail(error),
            }
        }
        self.report_validation(LearnerEvent::EndSplit(epoch));
    }

    /// Saves a checkpoint, and returns whether all ranks want to go on.
    fn end_epoch(&mut self, epoch: usize) -> Result<bool> {
        // Checkpointing and early stopping read the epoch's metrics, which another thread computes.
        self.components.interrupter.fail_on_error(self.components.event_processor.flush());
        // Either all ranks save this epoch or none does, so that they can resume together.
        if self.vote(0, false)?.interrupted {
            return Ok(false);
        }
        let TrainingComponents { checkpointer, early_stopping, event_store, .. } =
            &mut self.components;
        if let Some(checkpointer) = checkpointer {
            checkpointer.checkpoint(&self.learner, epoch, event_store);
        }
        let stops_early =
            early_stopping.as_mut().is_some_and(|rule| rule.should_stop(epoch, event_store));
        let tally = self.vote(0, stops_early)?;
        Ok(!tally.interrupted && !tally.stops_early)
    }

    /// Learns what all ranks want to do next. If this rank has failed, it aborts the group instead.
    fn vote(&self, items: u64, stops_early: bool) -> Result<Tally> {
        let (group, interrupter) = (self.replica.group(), &self.components.interrupter);
        // A failure sets its error before it asks to stop, so this order cannot mistake it for an interruption.
        let interrupted = interrupter.should_stop();
        if let Some(error) = interrupter.error() {
            group.abort(error);
        }
        let mut sums = [items, interrupted.into(), stops_early.into()];
        group.all_reduce(&mut sums[..], Op::Sum)?;
        let tally = Tally { items: sums[0], interrupted: sums[1] > 0, stops_early: sums[2] > 0 };
        if tally.interrupted && !interrupted {
            interrupter.stop(Some("another rank was interrupted"));
        }
        Ok(tally)
    }

    fn batches_per_step(&self) -> usize {
        self.components.grad_accumulation.unwrap_or(1)
    }

    fn report_training(&mut self, event: LearnerEvent<<M as TrainStep>::Output>) {
        let outcome = self.components.event_processor.process_train(event);
        self.components.interrupter.fail_on_error(outcome);
    }

    fn report_validation(&mut self, event: LearnerEvent<<M as InferenceStep>::Output>) {
        let outcome = self.components.event_processor.process_valid(event);
        self.components.interrupter.fail_on_error(outcome);
    }
}
