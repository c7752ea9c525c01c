//! Tensors of any rank and kind behind one type, and their copies to and from host memory.

use std::any::Any;

use burn_core::module::{self, ParamId};
use burn_core::tensor::kind::Autodiff;
use burn_core::tensor::{DType, Tensor, TensorData};
use burn_optim::GradientsParams;
use ringway_replica::{Cause, Float, Parameter};

/// A tensor whose rank and kind are known only at run time.
pub(crate) trait AnyTensor: Any + Send {
    fn dtype(&self) -> DType;

    fn dims(&self) -> Vec<usize>;

    fn requires_grad(&self) -> bool;

    /// Its values. A bool takes one byte, however its device stores it.
    fn to_host(&self) -> Result<TensorData, Cause>;

    /// A tensor like this one in all but its values.
    fn with_bytes(&self, bytes: &[u8]) -> Result<Box<dyn AnyTensor>, Cause>;

    /// Another handle on the same node of the autodiff graph.
    fn share(&self) -> Box<dyn AnyTensor>;

    /// The gradient under `id`, which can be looked up only by a tensor of its rank.
    fn gradient(&self, id: ParamId, store: &GradientsParams) -> Option<Box<dyn AnyTensor>>;

    /// Makes the gradient under `id` in `from`, if there is one, the gradient in `to` as well.
    #[cfg(feature = "overlap")]
    fn copy_gradient(&self, id: ParamId, from: &GradientsParams, to: &mut GradientsParams);

    /// Makes `bytes` the gradient under `id`, on the device where it was or else on this tensor's.
    fn set_gradient(
        &self,
        id: ParamId,
        store: &mut GradientsParams,
        bytes: &[u8],
    ) -> Result<(), Cause>;
}

impl dyn AnyTensor {
    pub fn float(&self) -> Option<Float> {
        match self.dtype() {
            DType::F16 => Some(Float::F16),
            DType::BF16 => Some(Float::Bf16),
            DType::F32 | DType::Flex32 => Some(Float::F32),
            DType::F64 => Some(Float::F64),
            _ => None,
        }
    }

    pub fn describe(&self, name: &str) -> Result<Parameter, Cause> {
        let dims = self.dims();
        let count: usize = dims.iter().product();
        Ok(match (self.float(), self.dtype()) {
            (Some(float), _) => Parameter::float(name, dims, float),
            (_, DType::Bool(_)) => Parameter::opaque(name, dims, "bool", count),
            // Its scales travel with it, in a form that is burn's to choose.
            (_, DType::QFloat(scheme)) => {
                let bytes = self.to_host()?.as_bytes().len();
                Parameter::opaque(name, dims, format!("{scheme:?}"), bytes)
            }
            (_, dtype) => Parameter::opaque(name, dims, dtype.name(), count * dtype.size()),
        })
    }

    pub fn read(&self, bytes: &mut [u8]) -> Result<(), Cause> {
        let data = self.to_host()?;
        let (found, wanted) = (data.as_bytes().len(), bytes.len());
        if found != wanted {
            return Err(format!("its device gave {found} bytes instead of {wanted}").into());
        }
        bytes.copy_from_slice(data.as_bytes());
        Ok(())
    }
}

impl<const D: usize, K: Autodiff + 'static> AnyTensor for Tensor<D, K>
where
    Self: module::Parameter,
{
    fn dtype(&self) -> DType {
        Tensor::dtype(self)
    }

    fn dims(&self) -> Vec<usize> {
        Tensor::dims(self).to_vec()
    }

    fn requires_grad(&self) -> bool {
        module::Parameter::is_require_grad(self)
    }

    fn to_host(&self) -> Result<TensorData, Cause> {
        let data = self.try_to_data()?;
        Ok(if data.dtype().is_bool() { data.try_cast(DType::U8)? } else { data })
    }

    fn with_bytes(&self, bytes: &[u8]) -> Result<Box<dyn AnyTensor>, Cause> {
        let data = from_host(bytes, self.dtype(), &self.dims())?;
        let tensor = Self::from_data(data, (&self.device(), self.dtype()));
        Ok(Box::new(match self.requires_grad() {
            true => module::Parameter::set_require_grad(tensor, true),
            false => tensor,
        }))
    }

    fn share(&self) -> Box<dyn AnyTensor> {
        Box::new(self.clone())
    }

    fn gradient(&self, id: ParamId, store: &GradientsParams) -> Option<Box<dyn AnyTensor>> {
        Some(Box::new(store.get::<D>(id)?))
    }

    #[cfg(feature = "overlap")]
    fn copy_gradient(&self, id: ParamId, from: &GradientsParams, to: &mut GradientsParams) {
        if let Some(gradient) = from.get::<D>(id) {
            to.register(id, gradient);
        }
    }

    fn set_gradient(
        &self,
        id: ParamId,
        store: &mut GradientsParams,
        bytes: &[u8],
    ) -> Result<(), Cause> {
        let device = match store.get::<D>(id) {
            Some(gradient) => gradient.device(),
            None => self.device().without_autodiff(),
        };
        let data = from_host(bytes, self.dtype(), &self.dims())?;
        store.register(id, Tensor::<D>::from_data(data, (&device, self.dtype())));
        Ok(())
    }
}

fn from_host(bytes: &[u8], dtype: DType, dims: &[usize]) -> Result<TensorData, Cause> {
    if dtype.is_bool() {
        return Ok(TensorData::new(bytes.iter().map(|&byte| byte != 0).collect(), dims));
    }
    Ok(TensorData::try_from_bytes_vec(bytes.to_vec(), dims, dtype)?)
}
