//! Enters a call's result in candle's graph, and runs its backward pass.
//!
//! The forward pass has ended by the time that candle sees the operation, which only hands over the finished
//! storage. An error from within a `CustomOp1` would have lost its kind and its ranks.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};

use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, Layout, MetalStorage, Result, Shape, Storage, Tensor, bail,
};
use ringway::Op;

use super::blocks::Blocks;
use super::description::{Call, Description, Form};
use super::transfer::Transfer;
use super::{TensorGroup, untracked};

/// How the gradient of a call's result becomes that of its input. An `Op` is that of the forward pass.
pub(super) enum Backward {
    Identity(Op),
    AllReduce,
    Split(Blocks),
    AllGather(Blocks, Op),
    ReduceScatter(Blocks),
}

struct Node {
    group: TensorGroup,
    number: u64,
    result: Mutex<Option<(Storage, Shape)>>,
    backward: Backward,
}

impl TensorGroup {
    /// Makes a tensor of `storage`, whose gradient flows to `input` if candle tracks it.
    pub(super) fn record(
        &self,
        input: &Tensor,
        storage: Storage,
        shape: Shape,
        backward: Backward,
    ) -> Result<Tensor> {
        if !input.track_op() {
            return Ok(untracked(storage, shape));
        }
        // Ranks may differ in whether they track a call whose backward pass sends nothing.
        let number = match backward {
            Backward::Identity(_) | Backward::Split(_) => 0,
            _ => self.recorded_calls.fetch_add(1, Relaxed) + 1,
        };
        let result = Mutex::new(Some((storage, shape)));
        input.apply_op1(Node { group: self.clone(), number, result, backward })
    }
}

impl CustomOp1 for Node {
    fn name(&self) -> &'static str {
        "ringway"
    }

    fn cpu_fwd(&self, _: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        let Some((Storage::Cpu(storage), shape)) = self.take_result() else {
            bail!("the result is not on the CPU")
        };
        Ok((storage, shape))
    }

    fn cuda_fwd(&self, _: &CudaStorage, _: &Layout) -> Result<(CudaStorage, Shape)> {
        let Some((Storage::Cuda(storage), shape)) = self.take_result() else {
            bail!("the result is not on a CUDA device")
        };
        Ok((storage, shape))
    }

    fn metal_fwd(&self, _: &MetalStorage, _: &Layout) -> Result<(MetalStorage, Shape)> {
        let Some((Storage::Metal(storage), shape)) = self.take_result() else {
            bail!("the result is not on a Metal device")
        };
        Ok((storage, shape))
    }

    fn bwd(&self, input: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        let exchange = |transfer, whole| self.exchange(transfer, whole, gradient, input.shape());
        Ok(Some(match &self.backward {
            Backward::Identity(op) => self.through(*op, gradient.clone())?,
            Backward::AllReduce => exchange(Transfer::AllReduce(Op::Sum), input)?,
            Backward::Split(blocks) => blocks.narrow(gradient, self.group.rank())?,
            Backward::AllGather(blocks, op) => {
                self.through(*op, exchange(Transfer::AllGather(blocks), input)?)?
            }
            Backward::ReduceScatter(blocks) => {
                exchange(Transfer::ReduceScatter(blocks, Op::Sum), gradient)?
            }
        }))
    }
}

impl Node {
    fn take_result(&self) -> Option<(Storage, Shape)> {
        self.result.lock().unwrap_or_else(PoisonError::into_inner).take()
    }

    /// Transfers `gradient` into a tensor of `shape`, once the ranks agree on the call and on the shape of `whole`.
    ///
    /// The layers of a model have gradients of one shape, so ringway would not notice if two were swapped.
    fn exchange(
        &self,
        transfer: Transfer,
        whole: &Tensor,
        gradient: &Tensor,
        shape: &Shape,
    ) -> crate::Result<Tensor> {
        let (call, group) = ("backward", self.group.group());
        let form = Some(self.group.or_refuse(call, Form::of(whole))?);
        let dim = match transfer {
            Transfer::AllGather(blocks) | Transfer::ReduceScatter(blocks, _) => Some(blocks.dim()),
            _ => None,
        };
        Description { call: Call::Backward { number: self.number, dim }, form }.agree(group)?;
        let storage =
            self.group.guarded(call, || transfer.run(group, gradient, shape.elem_count()))?;
        Ok(untracked(storage, shape.clone()))
    }

    /// The gradient of one rank's term in a reduction, given that of the result.
    fn through(&self, op: Op, gradient: Tensor) -> Result<Tensor> {
        match op {
            Op::Sum => Ok(gradient),
            Op::Avg => gradient / self.group.size() as f64,
            _ => bail!("backward failed: a reduction by {op:?} has no gradient; detach its input"),
        }
    }
}
