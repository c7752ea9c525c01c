//! Averaging gradients while the backward pass runs.
//!
//! burn says neither in which order gradients will appear, nor whether it will add to one again. So each pass is
//! expected to go as the last one did: a second thread averages the gradients that then appeared exactly once, in
//! that order. Afterwards the ranks agree on the gradients that this has not covered, and average those.

mod arrivals;
mod hook;
mod order;

use std::collections::HashSet;
use std::sync::mpsc::{self, Sender};
use std::{panic, thread};

use burn_core::module::{Module, ParamId};
use burn_core::tensor::Tensor;
use burn_optim::GradientsParams;

use self::arrivals::Arrivals;
use self::hook::{Event, Hook};
pub(crate) use self::order::Order;
use crate::gradients::{self, Gradients};
use crate::ringway::{Group, Op};
use crate::walk::Slot;
use crate::{Replica, Result};

// What a rank knows of an early average. The largest of the ranks' answers holds for all.
const UNUSED: u8 = 0;
const COMPLETE: u8 = 1;
const INCOMPLETE: u8 = 2;

impl Replica {
    /// Runs the backward pass of `loss`, and returns the gradients of `model` averaged over the ranks.
    ///
    /// The result is that of `backward`, `GradientsParams::from_grads` and
    /// [`average_gradients`](Self::average_gradients), up to the rounding of sums. On the `flex` back end, the
    /// gradients of the last layers travel while those of the first are computed. On any other, they all
    /// travel after the pass.
    ///
    /// Each call sends the gradients in the order in which the previous call for this model produced them, so
    /// the first call overlaps nothing. A parameter that the loss uses more than once travels after the pass. A
    /// pass that goes differently from the previous one overlaps less, and is still correct.
    ///
    /// # Panics
    ///
    /// If `loss.backward()` would. The group is then aborted.
    pub fn backward<M: Module, const D: usize>(
        &self,
        model: &M,
        loss: Tensor<D>,
    ) -> Result<GradientsParams> {
        if self.size() == 1 {
            return Ok(GradientsParams::from_grads(loss.backward(), model));
        }
        let mut slots = gradients::slots(model);
        let expected = self.order.sort(&mut slots);
        let (sender, receiver) = mpsc::channel();
        let hook = Hook::new(model, sender.clone());
        let mut arrivals = Arrivals::new(&mut slots, expected, receiver);

        let mut own = thread::scope(|scope| {
            let averaging = scope.spawn(|| self.core.average_gradients_in_order(&mut arrivals));
            let end = EndOfPass { events: sender, group: self.group() };
            let own = GradientsParams::from_grads(hook.attach(loss).backward(), model);
            drop(end);
            averaging.join().unwrap_or_else(|payload| panic::resume_unwind(payload)).map(|()| own)
        })?;
        let (early, single) = arrivals.finish();
        self.order.remember(&slots, &single);
        let expected = HashSet::<_>::from_iter(slots[..expected].iter().map(|slot| slot.id));
        let whole = single.into_iter().filter(|id| expected.contains(id)).collect();
        self.complete(slots, &mut own, &early, &whole)?;
        Ok(own)
    }

    /// Replaces this rank's `own` gradients with the `early` averages, or with new ones where a rank sent
    /// less than its gradient. `whole` holds the parameters whose gradients this rank sent in full.
    fn complete(
        &self,
        mut slots: Vec<Slot>,
        own: &mut GradientsParams,
        early: &GradientsParams,
        whole: &HashSet<ParamId>,
    ) -> Result<()> {
        slots.sort_by(|a, b| a.name.cmp(&b.name));
        let state = |slot: &Slot| match slot.tensor.gradient(slot.id, own) {
            None => UNUSED,
            Some(_) if whole.contains(&slot.id) => COMPLETE,
            Some(_) => INCOMPLETE,
        };
        let mut states = Vec::from_iter(slots.iter().map(state));
        self.group().all_reduce(&mut states, Op::Max)?;

        let mut again = Vec::new();
        for (slot, state) in slots.into_iter().zip(states) {
            match state {
                UNUSED => {}
                COMPLETE => slot.tensor.copy_gradient(slot.id, early, own),
                _ => again.push(slot),
            }
        }
        if again.is_empty() {
            return Ok(());
        }
        self.core.average_gradients(&mut Gradients::new(again, own))
    }
}

/// Releases the averaging thread, also when the backward pass panics and leaves the hook in its graph.
struct EndOfPass<'a> {
    events: Sender<Event>,
    group: &'a Group,
}

impl Drop for EndOfPass<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            self.group.abort("its backward pass panicked");
        }
        let _ = self.events.send(Event::End);
    }
}
