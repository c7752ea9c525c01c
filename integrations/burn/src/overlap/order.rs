//! The order in which earlier backward passes produced their gradients.
//!
//! It cannot be told from the model. burn computes a bias's gradient at the very end of the pass, for example,
//! because the bias is reshaped before it is added.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use burn_core::module::ParamId;

use crate::walk::Slot;

/// The place of each parameter whose gradient appeared exactly once in the last pass over its model.
#[derive(Clone, Debug, Default)]
pub(crate) struct Order(Arc<Mutex<HashMap<ParamId, usize>>>);

impl Order {
    /// Sorts `slots` by their places, and returns how many have one. The others go last.
    pub(super) fn sort(&self, slots: &mut [Slot]) -> usize {
        let places = self.places();
        slots.sort_by_key(|slot| places.get(&slot.id).copied().unwrap_or(usize::MAX));
        slots.partition_point(|slot| places.contains_key(&slot.id))
    }

    /// Replaces the places of `slots` with those in `order`.
    pub(super) fn remember(&self, slots: &[Slot], order: &[ParamId]) {
        let mut places = self.places();
        for slot in slots {
            places.remove(&slot.id);
        }
        places.extend(order.iter().copied().zip(0..));
    }

    fn places(&self) -> MutexGuard<'_, HashMap<ParamId, usize>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
