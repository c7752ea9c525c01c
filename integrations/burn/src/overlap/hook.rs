//! Learning of each gradient while the backward pass runs.
//!
//! burn calls a hook whenever it adds to a gradient, but `backward` installs burn's own. So the loss gets one
//! more operation, whose backward step runs first and replaces the store of gradients with one that has our
//! hook. Wrapping each parameter instead would gain nothing: burn runs the steps nearest the leaves last.
//!
//! An operation is written against one back end's types, and this one is written against `flex`.

use std::collections::HashMap;
use std::sync::mpsc::Sender;

use burn_core::backend::autodiff::NodeId;
use burn_core::backend::autodiff::checkpoint::base::Checkpointer;
use burn_core::backend::autodiff::checkpoint::strategy::NoCheckpointing;
use burn_core::backend::autodiff::grads::{DistributedRegistration, GradID, Gradients};
use burn_core::backend::autodiff::ops::{Backward, Ops};
use burn_core::backend::flex::FlexTensor;
use burn_core::backend::{
    Autodiff, BackendTensor, DispatchTensorKind, Flex, TensorPrimitive, tensor::FloatTensor,
};
use burn_core::module::{Module, ModuleVisitor, Param, ParamId};
use burn_core::tensor::Tensor;
use burn_std::tensor::container::TensorContainer;

/// What the backward pass has done.
pub(super) enum Event {
    /// It has added to a parameter's gradient, which is now this. It may add more.
    Gradient(ParamId, FlexTensor),
    /// It has returned or panicked.
    End,
}

/// Reports the gradients of a module's trainable parameters on `flex`.
#[derive(Debug)]
pub(super) struct Hook {
    parameters: HashMap<NodeId, ParamId>,
    events: Sender<Event>,
}

impl Hook {
    pub fn new(module: &impl Module, events: Sender<Event>) -> Self {
        let mut hook = Self { parameters: HashMap::new(), events };
        module.visit(&mut hook);
        hook
    }

    /// `loss`, with this hook on its backward pass. A loss on another back end is left as it is.
    pub fn attach<const D: usize>(self, loss: Tensor<D>) -> Tensor<D> {
        let mut loss = loss.into_dispatch();
        if let Some(tensor) = on_flex(&mut loss.kind).filter(|tensor| tensor.is_tracked()) {
            let (values, node) = tensor.clone().into_parts();
            // An operation that is compute bound is the same under every checkpointing strategy.
            *tensor = self.prepare::<NoCheckpointing>([node]).compute_bound().stateless(values);
        }
        Tensor::from_dispatch(loss)
    }
}

impl ModuleVisitor for Hook {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        let tensor = param.base();
        if tensor.is_require_grad()
            && let Some(tensor) = on_flex(&mut tensor.into_dispatch().kind)
        {
            self.parameters.insert(tensor.id(), param.id);
        }
    }
}

impl Backward<Flex, 1> for Hook {
    type State = ();

    fn backward(self, ops: Ops<(), 1>, gradients: &mut Gradients, _: &mut Checkpointer) {
        // This is the first step, so the store holds nothing else. The new one starts with ones for the loss.
        let ones = gradients.consume::<Flex>(&ops.node);
        if let [Some(loss)] = ops.parents {
            *gradients = Gradients::new_distributed::<Flex>(loss, ones, Box::new(self));
        }
    }
}

impl DistributedRegistration for Hook {
    fn on_register(&mut self, node: &NodeId, store: &mut TensorContainer<GradID>) {
        if let Some(&id) = self.parameters.get(node)
            && let Some(gradient) = store.get::<TensorPrimitive<Flex>>(&node.value)
        {
            // Nobody listens once averaging has failed, and the caller learns of that from its result.
            let _ = self.events.send(Event::Gradient(id, gradient.tensor()));
        }
    }
}

fn on_flex(kind: &mut DispatchTensorKind) -> Option<&mut FloatTensor<Autodiff<Flex>>> {
    let DispatchTensorKind::Autodiff(inner) = kind else { return None };
    match &mut **inner {
        DispatchTensorKind::Flex(BackendTensor::Autodiff(tensor)) => Some(tensor),
        _ => None,
    }
}
