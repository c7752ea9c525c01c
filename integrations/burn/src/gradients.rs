//! A module's gradients, as the core sees them.

use std::collections::HashSet;

use burn_core::module::Module;
use burn_optim::GradientsParams;
use ringway_replica::{Cause, Parameter, Tensors};

use crate::walk::{self, Slot};

pub(crate) struct Gradients<'a> {
    slots: Vec<Slot>,
    store: &'a mut GradientsParams,
}

impl<'a> Gradients<'a> {
    pub fn new(slots: Vec<Slot>, store: &'a mut GradientsParams) -> Self {
        Self { slots, store }
    }
}

/// A slot for each gradient that `module` can have.
pub(crate) fn slots(module: &impl Module) -> Vec<Slot> {
    let mut slots = walk::slots(module);
    // Tied parameters have one gradient between them.
    let mut seen = HashSet::new();
    slots.retain(|slot| slot.tensor.float().is_some() && seen.insert(slot.id));
    slots
}

impl Tensors for Gradients<'_> {
    fn describe(&mut self) -> Result<Vec<Parameter>, Cause> {
        self.slots.iter().map(|slot| slot.tensor.describe(&slot.name)).collect()
    }

    fn is_present(&self, index: usize) -> bool {
        let Slot { id, tensor, .. } = &self.slots[index];
        tensor.gradient(*id, self.store).is_some()
    }

    fn read(&mut self, index: usize, bytes: &mut [u8]) -> Result<(), Cause> {
        let Slot { id, tensor, .. } = &self.slots[index];
        let gradient = tensor.gradient(*id, self.store).ok_or("it has no gradient")?;
        if (gradient.float(), gradient.dims()) != (tensor.float(), tensor.dims()) {
            let [wanted, found] = [tensor, &gradient].map(|tensor| (tensor.dtype(), tensor.dims()));
            return Err(format!("it is {wanted:?}, but its gradient is {found:?}").into());
        }
        gradient.read(bytes)
    }

    fn write(&mut self, index: usize, bytes: &[u8]) -> Result<(), Cause> {
        let Slot { id, tensor, .. } = &self.slots[index];
        tensor.set_gradient(*id, self.store, bytes)
    }
}
