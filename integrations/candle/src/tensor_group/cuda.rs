//! Transfers of tensors on a GPU, which ringway stages through pinned memory.
//!
//! ringway copies each slice of a `Joined` separately, which is slow for thousands of rows. So the GPU puts
//! the pieces of the blocks in order, and ringway sees one slice.

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::cuda::CudaDType;
use candle_core::{CudaStorage, Layout};
use ringway::cuda::Cuda;
use ringway::{Element, Group};

use super::blocks::Blocks;
use super::transfer::{Failure, Transfer};

enum Order {
    /// One block after another, as ringway counts.
    Blocks,
    /// One row after another, as a tensor is stored.
    Rows,
}

pub(super) fn on_device<T: Element + CudaDType>(
    transfer: Transfer,
    group: &Group,
    storage: &CudaStorage,
    layout: &Layout,
    count: usize,
) -> Result<CudaStorage, Failure> {
    let reordered;
    let (storage, start) = match transfer {
        Transfer::ReduceScatter(blocks, _) if blocks.rows() > 1 => {
            reordered = reorder(storage, layout.start_offset(), blocks, Order::Blocks)?;
            (&reordered, 0)
        }
        _ => (storage, layout.start_offset()),
    };
    let input = storage.as_cuda_slice::<T>()?.slice(start..start + layout.shape().elem_count());
    let mut output = storage.device().zeros_impl(&count.into(), storage.dtype())?;
    transfer.call::<T>(group, Cuda(input), Cuda(output.as_cuda_slice_mut::<T>()?))?;
    match transfer {
        Transfer::AllGather(blocks) if blocks.rows() > 1 => {
            Ok(reorder(&output, 0, blocks, Order::Rows)?)
        }
        _ => Ok(output),
    }
}

/// Copies the whole tensor that begins at `start` into `order` from the other order, with one strided copy for each rank.
fn reorder(
    source: &CudaStorage,
    start: usize,
    blocks: &Blocks,
    order: Order,
) -> candle_core::Result<CudaStorage> {
    let mut target = source.device().zeros_impl(&blocks.whole_shape(), source.dtype())?;
    let (rows, row_width) = (blocks.rows(), blocks.widths().sum());
    let mut column = 0;
    for width in blocks.widths().filter(|&width| width > 0) {
        let (in_rows, in_blocks) = ((row_width, column), (width, rows * column));
        let ((from_stride, from), (to_stride, to)) = match order {
            Order::Blocks => (in_rows, in_blocks),
            Order::Rows => (in_blocks, in_rows),
        };
        source.copy2d(&mut target, rows, width, from_stride, to_stride, start + from, to)?;
        column += width;
    }
    Ok(target)
}
