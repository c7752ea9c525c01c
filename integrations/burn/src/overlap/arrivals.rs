//! The gradients of a backward pass that is still running, as the core sees them.

use std::collections::HashMap;
use std::sync::mpsc::Receiver;

use burn_core::backend::flex::FlexTensor;
use burn_core::module::ParamId;
use burn_optim::GradientsParams;
use ringway_replica::{Cause, Parameter, Tensors};

use super::hook::Event;
use crate::walk::Slot;

pub(super) struct Arrivals<'a> {
    slots: &'a mut [Slot],
    /// How many of the first slots have gradients worth waiting for.
    expected: usize,
    /// It is `None` once the pass has ended.
    events: Option<Receiver<Event>>,
    unread: HashMap<ParamId, FlexTensor>,
    /// How often the pass has added to each gradient.
    counts: HashMap<ParamId, usize>,
    /// The parameters, in the order in which their gradients first appeared.
    order: Vec<ParamId>,
    averages: GradientsParams,
}

impl<'a> Arrivals<'a> {
    pub fn new(slots: &'a mut [Slot], expected: usize, events: Receiver<Event>) -> Self {
        let (unread, counts, order, averages) = Default::default();
        Self { slots, expected, events: Some(events), unread, counts, order, averages }
    }

    /// Waits for the pass to end. Returns the averages, and the parameters whose gradients appeared exactly once,
    /// in that order.
    pub fn finish(mut self) -> (GradientsParams, Vec<ParamId>) {
        while self.receive() {}
        self.order.retain(|id| self.counts[id] == 1);
        (self.averages, self.order)
    }

    /// Waits for the next gradient. Returns false if there will be none.
    fn receive(&mut self) -> bool {
        let Some(Ok(Event::Gradient(id, gradient))) = self.events.as_ref().map(Receiver::recv)
        else {
            self.events = None;
            return false;
        };
        let count = self.counts.entry(id).or_default();
        *count += 1;
        if *count == 1 {
            self.order.push(id);
            self.unread.insert(id, gradient);
        }
        true
    }
}

impl Tensors for Arrivals<'_> {
    fn describe(&mut self) -> Result<Vec<Parameter>, Cause> {
        self.slots.iter().map(|slot| slot.tensor.describe(&slot.name)).collect()
    }

    fn is_present(&self, index: usize) -> bool {
        index < self.expected
    }

    fn read(&mut self, index: usize, bytes: &mut [u8]) -> Result<(), Cause> {
        let id = self.slots[index].id;
        while !self.counts.contains_key(&id) && self.receive() {}
        let Some(gradient) = self.unread.remove(&id) else {
            bytes.fill(0);
            return Ok(());
        };
        let (tensor, data) = (&self.slots[index].tensor, gradient.into_data());
        let (wanted, found) =
            ((tensor.dtype(), tensor.dims()), (data.dtype(), data.shape().to_vec()));
        if found != wanted {
            return Err(format!("it is {wanted:?}, but its gradient is {found:?}").into());
        }
        bytes.copy_from_slice(data.as_bytes());
        Ok(())
    }

    fn write(&mut self, index: usize, bytes: &[u8]) -> Result<(), Cause> {
        let Slot { id, tensor, .. } = &self.slots[index];
        tensor.set_gradient(*id, &mut self.averages, bytes)
    }
}
