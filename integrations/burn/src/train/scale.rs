//! Multiplying a module's gradients by a number.

use burn_core::module::{Module, ModuleVisitor, Param};
use burn_core::tensor::Tensor;
use burn_optim::GradientsParams;

pub(super) fn scale(
    module: &impl Module,
    gradients: GradientsParams,
    factor: f64,
) -> GradientsParams {
    if factor == 1.0 {
        return gradients;
    }
    let mut scale = Scale { factor, from: gradients, to: GradientsParams::new() };
    module.visit(&mut scale);
    scale.to
}

/// Moves each gradient as it scales it, so that tied parameters are scaled once.
struct Scale {
    factor: f64,
    from: GradientsParams,
    to: GradientsParams,
}

impl ModuleVisitor for Scale {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if let Some(gradient) = self.from.remove::<D>(param.id) {
            self.to.register(param.id, gradient * self.factor);
        }
    }
}
