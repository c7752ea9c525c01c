//! Moves a tensor's elements: ringway reads the input's storage, and writes the storage of the result.

use bytemuck::Zeroable;
use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::{CpuStorage, DType, Layout, Storage, Tensor, WithDType};
use ringway::{Element, Group, Joined, Op, OutOfPlace, Source, Target, Uneven};

use super::blocks::Blocks;

/// The types that can travel. Their order is part of a description's encoding.
pub(super) const TYPES: [DType; 9] = {
    use DType::*;
    [U8, U32, I16, I32, I64, BF16, F16, F32, F64]
};

/// Pieces of fewer bytes are copied into ringway's order, which costs less than a list of them.
const MIN_PIECE_BYTES: usize = 512;

/// Calls a generic function with the Rust type of one of [`TYPES`].
macro_rules! with_type {
    ($dtype:expr, $function:ident $arguments:tt) => {
        match $dtype {
            DType::U8 => $function::<u8> $arguments,
            DType::U32 => $function::<u32> $arguments,
            DType::I16 => $function::<i16> $arguments,
            DType::I32 => $function::<i32> $arguments,
            DType::I64 => $function::<i64> $arguments,
            DType::BF16 => $function::<ringway::bf16> $arguments,
            DType::F16 => $function::<ringway::f16> $arguments,
            DType::F32 => $function::<f32> $arguments,
            DType::F64 => $function::<f64> $arguments,
            other => Err(candle_core::Error::UnsupportedDTypeForOp(other, "transfer").into()),
        }
    };
}

#[derive(Clone, Copy)]
pub(super) enum Transfer<'a> {
    AllReduce(Op),
    AllGather(&'a Blocks),
    ReduceScatter(&'a Blocks, Op),
    Broadcast { root: usize },
    Send { to: usize, tag: u64 },
    Receive { from: usize, tag: u64 },
}

/// Why a transfer failed. The other ranks know nothing yet of a failure in candle.
pub(super) enum Failure {
    Group(ringway::Error),
    Candle(candle_core::Error),
}

impl Transfer<'_> {
    /// Returns an output of `count` elements, with the type and the device of `input`.
    pub fn run(self, group: &Group, input: &Tensor, count: usize) -> Result<Storage, Failure> {
        // The offset of an empty view may lie beyond its storage.
        let input = match input.elem_count() {
            0 => input.zeros_like()?,
            _ => input.detach().contiguous()?,
        };
        let (storage, layout) = input.storage_and_layout();
        let host = |storage: &CpuStorage| {
            with_type!(input.dtype(), on_host(self, group, storage, layout, count))
        };
        Ok(match &*storage {
            Storage::Cpu(storage) => Storage::Cpu(host(storage)?),
            #[cfg(feature = "cuda")]
            Storage::Cuda(storage) => {
                use super::cuda::on_device;
                Storage::Cuda(with_type!(
                    input.dtype(),
                    on_device(self, group, storage, layout, count)
                )?)
            }
            #[cfg(not(feature = "cuda"))]
            Storage::Cuda(storage) => Storage::Cuda(through_host(storage, host)?),
            Storage::Metal(storage) => Storage::Metal(through_host(storage, host)?),
        })
    }

    /// Makes the call, on buffers that are in ringway's order.
    pub fn call<T: Element>(
        self,
        group: &Group,
        input: impl Source<T>,
        mut output: impl Target<T>,
    ) -> ringway::Result<()> {
        match self {
            Self::AllReduce(op) => group.all_reduce(&mut OutOfPlace(input, output), op),
            Self::AllGather(blocks) => {
                group.all_gather(&mut OutOfPlace(input, Uneven(output, blocks.counts())))
            }
            Self::ReduceScatter(blocks, op) => {
                group.reduce_scatter(&mut OutOfPlace(Uneven(input, blocks.counts()), output), op)
            }
            Self::Broadcast { root } => group.broadcast(&mut OutOfPlace(input, output), root),
            Self::Send { to, tag } => group.send(&input, to, tag),
            Self::Receive { from, tag } => group.recv(&mut output, from, tag),
        }
    }
}

impl From<ringway::Error> for Failure {
    fn from(error: ringway::Error) -> Self {
        Self::Group(error)
    }
}

impl From<candle_core::Error> for Failure {
    fn from(error: candle_core::Error) -> Self {
        Self::Candle(error)
    }
}

pub(super) fn check_type(dtype: DType) -> Result<(), String> {
    match TYPES.contains(&dtype) {
        true => Ok(()),
        false => Err(format!("a tensor of {} cannot travel; convert it first", dtype.as_str())),
    }
}

/// The elements of `tensor`, in a contiguous storage of their own.
pub(super) fn copy(tensor: &Tensor) -> candle_core::Result<Storage> {
    fn on<S: Backend>(storage: &S, layout: &Layout) -> candle_core::Result<S> {
        let mut copy = storage.device().zeros_impl(layout.shape(), storage.dtype())?;
        if layout.shape().elem_count() > 0 {
            storage.copy_strided_src(&mut copy, 0, layout)?;
        }
        Ok(copy)
    }
    let (storage, layout) = tensor.storage_and_layout();
    match &*storage {
        Storage::Cpu(storage) => on(storage, layout).map(Storage::Cpu),
        Storage::Cuda(storage) => on(storage, layout).map(Storage::Cuda),
        Storage::Metal(storage) => on(storage, layout).map(Storage::Metal),
    }
}

/// A storage whose device makes storages of the same kind, as all of candle's do.
trait Backend: BackendStorage<Device: BackendDevice<Storage = Self>> {}

impl<S: BackendStorage<Device: BackendDevice<Storage = S>>> Backend for S {}

fn on_host<T: Element + WithDType + Zeroable>(
    transfer: Transfer,
    group: &Group,
    storage: &CpuStorage,
    layout: &Layout,
    count: usize,
) -> Result<CpuStorage, Failure> {
    let input = &storage.as_slice::<T>()?[layout.start_offset()..][..layout.shape().elem_count()];
    let mut output = zeroed::<T>(count)?;
    let has_small_pieces = |blocks: &Blocks| {
        blocks.rows() > 1 && blocks.widths().all(|width| width * size_of::<T>() < MIN_PIECE_BYTES)
    };
    match transfer {
        Transfer::AllGather(blocks) if has_small_pieces(blocks) => {
            let mut ordered = zeroed::<T>(count)?;
            transfer.call::<T>(group, input, &mut ordered)?;
            blocks.for_each_piece(|to, from| output[to].copy_from_slice(&ordered[from]));
        }
        Transfer::ReduceScatter(blocks, _) if has_small_pieces(blocks) => {
            let mut ordered = zeroed::<T>(input.len())?;
            blocks.for_each_piece(|from, to| ordered[to].copy_from_slice(&input[from]));
            transfer.call::<T>(group, &ordered, &mut output)?;
        }
        Transfer::AllGather(blocks) if blocks.rows() > 1 => {
            let pieces = Joined(blocks.pieces(&mut output[..], <[T]>::split_at_mut));
            group.all_gather::<T>(&mut OutOfPlace(input, Uneven(pieces, blocks.counts())))?;
        }
        Transfer::ReduceScatter(blocks, op) if blocks.rows() > 1 => {
            let pieces = Uneven(Joined(blocks.pieces(input, <[T]>::split_at)), blocks.counts());
            group.reduce_scatter::<T>(&mut OutOfPlace(pieces, &mut output), op)?;
        }
        _ => transfer.call::<T>(group, input, &mut output)?,
    }
    Ok(T::to_cpu_storage_owned(output))
}

/// The size comes from other ranks, so a lack of memory is an error and not the end of the process.
fn zeroed<T: Zeroable>(count: usize) -> candle_core::Result<Vec<T>> {
    bytemuck::allocation::try_zeroed_vec(count)
        .map_err(|()| candle_core::Error::Msg(format!("there is no memory for {count} elements")))
}

/// Runs a transfer on memory that ringway cannot read, by way of candle's own copies.
fn through_host<S: Backend>(
    storage: &S,
    transfer: impl FnOnce(&CpuStorage) -> Result<CpuStorage, Failure>,
) -> Result<S, Failure> {
    let output = transfer(&storage.to_cpu_storage()?)?;
    Ok(storage.device().storage_from_cpu_storage_owned(output)?)
}
