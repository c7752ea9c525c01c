//! Copies between a tensor, on any device, and host memory.

use bytemuck::NoUninit;
use candle_core::{DType, Device, Result, Storage, Tensor, WithDType, bail};

use crate::ringway::{bf16, f16};

/// Fills `bytes`, which has the size of `tensor`.
pub(crate) fn read(tensor: &Tensor, mut bytes: &mut [u8]) -> Result<()> {
    let tensor = tensor.detach().contiguous()?.to_device(&Device::Cpu)?;
    match tensor.dtype() {
        DType::F16 => copy::<f16>(&tensor, bytes),
        DType::BF16 => copy::<bf16>(&tensor, bytes),
        DType::F32 => copy::<f32>(&tensor, bytes),
        DType::F64 => copy::<f64>(&tensor, bytes),
        // This is slower, but these types are not read at every step.
        _ => tensor.write_bytes(&mut bytes),
    }
}

/// A tensor of `bytes`, with the type, shape and device of `model`.
pub(crate) fn like(model: &Tensor, bytes: &[u8]) -> Result<Tensor> {
    Tensor::from_raw_buffer(bytes, model.dtype(), model.dims(), model.device())
}

fn copy<T: WithDType + NoUninit>(tensor: &Tensor, bytes: &mut [u8]) -> Result<()> {
    let (storage, layout) = tensor.storage_and_layout();
    let (Storage::Cpu(storage), Some((start, end))) = (&*storage, layout.contiguous_offsets())
    else {
        bail!("it did not come to the host in one piece")
    };
    bytes.copy_from_slice(bytemuck::cast_slice(&storage.as_slice::<T>()?[start..end]));
    Ok(())
}
