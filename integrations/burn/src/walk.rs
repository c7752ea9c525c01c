//! Listing a module's parameters.

use std::collections::HashMap;

use burn_core::module::{Module, ModuleVisitor, Param, ParamId};
use burn_core::tensor::{Bool, Int, Tensor};

use crate::tensor::AnyTensor;

/// A place in a module that holds a parameter. Tied ones have the same `id`.
pub(crate) struct Slot {
    pub name: String,
    pub id: ParamId,
    pub tensor: Box<dyn AnyTensor>,
}

/// The slots of `module`, in the order in which it is visited and mapped.
pub(crate) fn slots(module: &impl Module) -> Vec<Slot> {
    let mut walk = Walk::default();
    module.visit(&mut walk);
    walk.slots
}

#[derive(Default)]
struct Walk {
    path: Vec<String>,
    uses_of_path: HashMap<String, usize>,
    slots: Vec<Slot>,
}

impl Walk {
    fn add(&mut self, id: ParamId, tensor: impl AnyTensor) {
        let mut name = self.path.join(".");
        let uses = self.uses_of_path.entry(name.clone()).or_default();
        *uses += 1;
        if *uses > 1 || name.is_empty() {
            name = format!("{name}#{uses}");
        }
        self.slots.push(Slot { name, id, tensor: Box::new(tensor) });
    }
}

impl ModuleVisitor for Walk {
    fn enter_module(&mut self, name: &str, _container_type: &str) {
        self.path.push(name.to_owned());
    }

    fn exit_module(&mut self, _name: &str, _container_type: &str) {
        self.path.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.add(param.id, param.base());
    }

    fn visit_int<const D: usize>(&mut self, param: &Param<Tensor<D, Int>>) {
        self.add(param.id, param.base());
    }

    fn visit_bool<const D: usize>(&mut self, param: &Param<Tensor<D, Bool>>) {
        self.add(param.id, param.base());
    }
}
