//! A module's weights, as the core sees them, and their way back into the module.

use std::any::Any;
use std::collections::HashMap;
use std::vec;

use burn_core::module::{Module, ModuleMapper, Param, ParameterValue};
use burn_core::tensor::{Bool, Int, Tensor};
use ringway_replica::{Cause, Parameter, Tensors};

use crate::tensor::AnyTensor;
use crate::walk::{self, Slot};

/// Every slot counts, also tied ones: burn lets those drift apart, since an optimiser updates only one.
pub(crate) struct Weights(Vec<Slot>);

impl Weights {
    pub fn of(module: &impl Module) -> Self {
        Self(walk::slots(module))
    }

    /// `module`, which these were taken from, with what has been written since.
    pub fn put_into<M: Module>(mut self, module: M) -> M {
        // Tied slots must be one node of the autodiff graph for their gradients to add up.
        let mut first_of_id = HashMap::new();
        for index in 0..self.0.len() {
            let first = *first_of_id.entry(self.0[index].id).or_insert(index);
            if first != index && are_alike(&*self.0[first].tensor, &*self.0[index].tensor) {
                self.0[index].tensor = self.0[first].tensor.share();
            }
        }
        module.map(&mut Refill(self.0.into_iter()))
    }
}

impl Tensors for Weights {
    fn describe(&mut self) -> Result<Vec<Parameter>, Cause> {
        let describe = |Slot { name, tensor, .. }: &Slot| {
            // A visitor cannot tell a `RunningState` from a frozen parameter by its type.
            let field = name.rsplit('.').next().unwrap_or_default();
            Ok(tensor.describe(name)?.with_check(!field.starts_with("running_")))
        };
        self.0.iter().map(describe).collect()
    }

    fn read(&mut self, index: usize, bytes: &mut [u8]) -> Result<(), Cause> {
        self.0[index].tensor.read(bytes)
    }

    fn write(&mut self, index: usize, bytes: &[u8]) -> Result<(), Cause> {
        let tensor = &mut self.0[index].tensor;
        *tensor = tensor.with_bytes(bytes)?;
        Ok(())
    }
}

fn are_alike(a: &dyn AnyTensor, b: &dyn AnyTensor) -> bool {
    a.requires_grad() == b.requires_grad()
        && a.dtype() == b.dtype()
        && matches!((a.to_host(), b.to_host()), (Ok(a), Ok(b)) if a == b)
}

struct Refill(vec::IntoIter<Slot>);

impl Refill {
    fn refill<T: ParameterValue + 'static>(&mut self, param: Param<T>) -> Param<T> {
        let slot = self.0.next().filter(|slot| slot.id == param.id);
        let tensor = slot.and_then(|slot| (slot.tensor as Box<dyn Any>).downcast().ok());
        param.map(|_| *tensor.expect("a module maps the parameters that it visits, in that order"))
    }
}

impl ModuleMapper for Refill {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.refill(param)
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        self.refill(param)
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        self.refill(param)
    }
}
