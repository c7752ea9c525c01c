//! [`TensorGroup`]: the collectives on a tensor, and the checks of their arguments.
//!
//! A rank that returns an error from a call that sends never leaves the others waiting. It refuses the
//! collective, or it has learnt of the fault in an exchange that told all ranks, or it aborts the group.

mod backward;
mod blocks;
#[cfg(feature = "cuda")]
mod cuda;
mod description;
mod transfer;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use candle_core::op::BackpropOp;
use candle_core::shape::Dim;
use candle_core::{Device, Shape, Storage, Tensor};
use ringway::{Group, Op};

use self::backward::Backward;
use self::blocks::Blocks;
use self::description::{Call, Description, Form};
use self::transfer::{Failure, Transfer};
use crate::{Error, ErrorKind, Result};

/// A group whose operations take and return tensors, for a model that is divided among ranks.
///
/// All ranks make the same calls in the same order. No call changes its input.
///
/// # Gradients
///
/// The backward passes assume that every rank calls `backward` on the same loss, which counts once.
///
/// | Call | Forward | Backward |
/// |---|---|---|
/// | [`all_reduce`](Self::all_reduce) | all-reduce | identity |
/// | [`all_reduce_gradient`](Self::all_reduce_gradient) | identity | all-reduce |
/// | [`all_gather`](Self::all_gather) | all-gather | split |
/// | [`split`](Self::split) | split | all-gather |
/// | [`all_gather_reducing_gradient`](Self::all_gather_reducing_gradient) | all-gather | reduce-scatter |
/// | [`reduce_scatter`](Self::reduce_scatter) | reduce-scatter | all-gather |
///
/// The order of candle's backward pass depends only on the graph, so ranks that build the same graph exchange
/// their gradients in the same order. The ranks check this before each exchange, and `backward` fails if
/// they have reached different calls.
///
/// ```
/// use candle_core::{Device, Tensor, Var};
/// use ringway_candle::{TensorGroup, ringway::Op};
///
/// let group = TensorGroup::from_env()?;
/// let columns = group.block(64).len();
/// let up = Var::randn(0f32, 0.1, (16, columns), &Device::Cpu)?;
/// let down = Var::randn(0f32, 0.1, (columns, 16), &Device::Cpu)?;
///
/// let input = Var::ones((8, 16), candle_core::DType::F32, &Device::Cpu)?;
/// let hidden = group.all_reduce_gradient(&input)?.matmul(&up)?.relu()?;
/// let output: Tensor = group.all_reduce(&hidden.matmul(&down)?, Op::Sum)?;
/// let gradients = output.sqr()?.mean_all()?.backward()?;
/// assert_eq!(gradients.get(&input).unwrap().dims(), [8, 16]);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct TensorGroup {
    group: Group,
    /// How many calls that exchange a gradient have entered a graph. Their numbers tell them apart.
    recorded_calls: Arc<AtomicU64>,
}

impl TensorGroup {
    /// Joins the job that launched this process, as [`Group::from_env`] does. With no launcher it is a group
    /// of one.
    pub fn from_env() -> Result<Self> {
        Ok(Self::new(Group::from_env()?))
    }

    /// Works with the other ranks of `group`. Make one for each group and clone it, since only clones share
    /// the count by which the ranks check their backward passes.
    pub fn new(group: Group) -> Self {
        Self { group, recorded_calls: Arc::default() }
    }

    /// The group, for any other operation.
    pub fn group(&self) -> &Group {
        &self.group
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.group.rank()
    }

    /// How many ranks there are.
    pub fn size(&self) -> usize {
        self.group.size()
    }

    /// This rank's share of a dimension of `length`, as [`split`](Self::split) and
    /// [`reduce_scatter`](Self::reduce_scatter) divide it. The first `length % size` ranks get one more than
    /// the others.
    pub fn block(&self, length: usize) -> Range<usize> {
        Blocks::even(&[length], 0, self.size()).range(self.rank())
    }

    /// Combines the ranks' tensors element by element, and gives every rank the same bits.
    ///
    /// The gradient of a sum is the result's gradient, and that of an average is divided by the number of
    /// ranks. With any other `op`, `backward` fails unless the input is detached.
    ///
    /// To save a round of messages, the ranks compare only the type and the number of elements, not the shape.
    pub fn all_reduce(&self, tensor: &Tensor, op: Op) -> Result<Tensor> {
        let call = "all_reduce";
        self.or_refuse(call, transfer::check_type(tensor.dtype()))?;
        self.guarded(call, || {
            let sum = Transfer::AllReduce(op).run(&self.group, tensor, tensor.elem_count())?;
            Ok(self.record(tensor, sum, tensor.shape().clone(), Backward::Identity(op))?)
        })
    }

    /// Returns the same values, and sums their gradient over the ranks in the backward pass. Apply it to a
    /// tensor that all ranks hold, before each of them uses it for its own part of the work.
    ///
    /// The forward pass sends nothing. It copies the tensor only if candle tracks its gradient.
    pub fn all_reduce_gradient(&self, tensor: &Tensor) -> Result<Tensor> {
        if !tensor.track_op() {
            return Ok(tensor.clone());
        }
        self.guarded("all_reduce_gradient", || {
            let copy = transfer::copy(tensor)?;
            Ok(self.record(tensor, copy, tensor.shape().clone(), Backward::AllReduce)?)
        })
    }

    /// Concatenates the ranks' tensors along `dim`, in order of rank. They may differ in that dimension.
    ///
    /// The gradient is this rank's block of the result's gradient. That is right if all ranks go on to do the
    /// same work, as they do with gathered logits.
    pub fn all_gather(&self, tensor: &Tensor, dim: impl Dim) -> Result<Tensor> {
        self.gather(tensor, dim, Backward::Split)
    }

    /// As [`all_gather`](Self::all_gather), but the gradient is this rank's block of the *sum* of the ranks'
    /// gradients. That is right if each rank uses the result for its own part of the work, as in sequence
    /// parallelism.
    pub fn all_gather_reducing_gradient(&self, tensor: &Tensor, dim: impl Dim) -> Result<Tensor> {
        self.gather(tensor, dim, Backward::ReduceScatter)
    }

    /// Returns this rank's [`block`](Self::block) along `dim` of a tensor that all ranks hold. The backward
    /// pass gathers the ranks' gradients.
    ///
    /// The forward pass sends nothing. The result is a view, unless candle tracks the tensor's gradient.
    pub fn split(&self, tensor: &Tensor, dim: impl Dim) -> Result<Tensor> {
        let call = "split";
        let dim = index(tensor, dim).map_err(|why| Error::argument(call, why, &self.group))?;
        self.guarded(call, || {
            let blocks = Blocks::even(tensor.dims(), dim, self.size());
            let view = blocks.narrow(&tensor.detach(), self.rank())?;
            if !tensor.track_op() {
                return Ok(view);
            }
            let backward = Backward::AllGather(blocks, Op::Sum);
            Ok(self.record(tensor, transfer::copy(&view)?, view.shape().clone(), backward)?)
        })
    }

    /// Combines the ranks' tensors element by element, and returns this rank's [`block`](Self::block) of the
    /// result along `dim`.
    ///
    /// The backward pass gathers the ranks' gradients. It treats `op` as that of
    /// [`all_reduce`](Self::all_reduce) does.
    pub fn reduce_scatter(&self, tensor: &Tensor, dim: impl Dim, op: Op) -> Result<Tensor> {
        let call = "reduce_scatter";
        let dim = self.or_refuse(call, index(tensor, dim))?;
        let form = Some(self.or_refuse(call, Form::of(tensor))?);
        Description { call: Call::ReduceScatter { dim }, form }.agree(&self.group)?;
        self.guarded(call, || {
            let blocks = Blocks::even(tensor.dims(), dim, self.size());
            let shape = blocks.shape_of(self.rank());
            let transfer = Transfer::ReduceScatter(&blocks, op);
            let block = transfer.run(&self.group, tensor, shape.elem_count())?;
            Ok(self.record(tensor, block, shape, Backward::AllGather(blocks, op))?)
        })
    }

    /// Gives every rank the `tensor` of `root`, on `device`. The other ranks need not know its shape or type:
    /// their `tensor` is ignored, and may be `None`. No gradient flows through the result.
    pub fn broadcast(
        &self,
        tensor: Option<&Tensor>,
        root: usize,
        device: &Device,
    ) -> Result<Tensor> {
        let (call, size) = ("broadcast", self.size());
        let tensor = tensor.filter(|_| self.rank() == root);
        let form = match tensor {
            Some(tensor) => Form::of(tensor).map(Some),
            None if root >= size => Err(format!("root {root} is outside a group of {size}")),
            None if root == self.rank() => Err("the root passed no tensor".to_owned()),
            None => Ok(None),
        };
        let form = self.or_refuse(call, form)?;
        let mut forms = Description { call: Call::Broadcast { root }, form }.agree(&self.group)?;
        let Some(form) = forms.swap_remove(root) else {
            return Err(description::malformed(call, &self.group, root));
        };
        self.guarded(call, || {
            let input = tensor.map(|tensor| tensor.detach().to_device(device)).transpose()?;
            self.fill(Transfer::Broadcast { root }, input, form, device)
        })
    }

    /// Sends a tensor, with its shape and type, to the rank `to`, which calls [`recv`](Self::recv). It may wait
    /// for that call.
    ///
    /// This takes two messages, so only one thread at a time may use a tag with a given rank. If the tensor
    /// cannot be sent, the receiver gets an error too, and the group goes on.
    pub fn send(&self, tensor: &Tensor, to: usize, tag: u64) -> Result<()> {
        let (call, form) = ("send", Form::of(tensor));
        Description { call: Call::Send, form: form.clone().ok() }.send(&self.group, to, tag)?;
        form.map_err(|why| Error::argument(call, why, &self.group))?;
        self.guarded(call, || Transfer::Send { to, tag }.run(&self.group, tensor, 0).map(drop))
    }

    /// Receives the tensor that the rank `from` sends with `tag`, on `device`. No gradient flows through it.
    pub fn recv(&self, from: usize, tag: u64, device: &Device) -> Result<Tensor> {
        let call = "recv";
        let Some(form) = Description::recv(&self.group, from, tag)?.form else {
            let why = format!("rank {from} has a tensor of a type or shape that cannot be sent");
            let kind = ErrorKind::Group(ringway::ErrorKind::Argument);
            return Err(Error::new(kind, call, why, &self.group, &[from]));
        };
        self.guarded(call, || self.fill(Transfer::Receive { from, tag }, None, form, device))
    }

    fn gather(
        &self,
        tensor: &Tensor,
        dim: impl Dim,
        backward: fn(Blocks) -> Backward,
    ) -> Result<Tensor> {
        let call = "all_gather";
        let dim = self.or_refuse(call, index(tensor, dim))?;
        let form = Some(self.or_refuse(call, Form::of(tensor))?);
        let forms = Description { call: Call::AllGather { dim }, form }.agree(&self.group)?;
        let lengths = forms.iter().flatten().map(|form| form.dims[dim]).collect();
        let blocks = Blocks::of_lengths(tensor.dims(), dim, lengths);
        self.guarded(call, || {
            let shape = blocks.whole_shape();
            let whole =
                Transfer::AllGather(&blocks).run(&self.group, tensor, shape.elem_count())?;
            Ok(self.record(tensor, whole, shape, backward(blocks))?)
        })
    }

    /// Runs a transfer whose output has `form`, and is in no graph.
    fn fill(
        &self,
        transfer: Transfer,
        input: Option<Tensor>,
        form: Form,
        device: &Device,
    ) -> Result<Tensor, Failure> {
        // A transfer takes the type and the device from its input, even if it does not read it.
        let input = input.map_or_else(|| Tensor::zeros((), form.dtype, device), Ok)?;
        let shape = Shape::from(form.dims);
        Ok(untracked(transfer.run(&self.group, &input, shape.elem_count())?, shape))
    }

    /// Takes the place of the collective if its arguments are invalid on this rank.
    fn or_refuse<T>(&self, call: &str, checked: Result<T, String>) -> Result<T> {
        checked.map_err(|why| {
            self.group.refuse(format_args!("{call}: {why}"));
            Error::argument(call, why, &self.group)
        })
    }

    /// Runs `body`, and aborts the group if candle fails in it, since other ranks may be waiting for this one.
    fn guarded<T>(&self, call: &str, body: impl FnOnce() -> Result<T, Failure>) -> Result<T> {
        body().map_err(|failure| match failure {
            Failure::Group(error) => error.into(),
            Failure::Candle(why) => {
                let error =
                    Error::new(ErrorKind::Framework, call, why, &self.group, &[self.rank()]);
                self.group.abort(&error);
                error
            }
        })
    }
}

fn index(tensor: &Tensor, dim: impl Dim) -> Result<usize, String> {
    let missing = |_| format!("a tensor of shape {:?} has no such dimension", tensor.dims());
    dim.to_index(tensor.shape(), "collective").map_err(missing)
}

fn untracked(storage: Storage, shape: Shape) -> Tensor {
    Tensor::from_storage(storage, shape, BackpropOp::none(), false)
}
