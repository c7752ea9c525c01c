//! From a call that is described at run time to one of ringway's typed operations.

use pyo3::prelude::*;
use ringway::{Joined, Op, OutOfPlace, ScaledSum, Source, Start, Target, Uneven};

use crate::memory::{Buffers, Checked, Sides};
use crate::started::{Output, Started, erase};

#[pyclass(frozen, from_py_object, rename_all = "SCREAMING_SNAKE_CASE")]
#[derive(Clone, Copy)]
pub(crate) enum Call {
    AllReduce,
    Broadcast,
    Reduce,
    AllGather,
    ReduceScatter,
    Gather,
    Scatter,
    AllToAll,
    Send,
    Recv,
    RecvAny,
}

#[pyclass(frozen, from_py_object, rename_all = "UPPERCASE")]
#[derive(Clone, Copy)]
pub(crate) enum Reduce {
    Sum,
    Prod,
    Min,
    Max,
    Avg,
    And,
    Or,
    Xor,
}

#[derive(Clone, Copy, FromPyObject)]
pub(crate) enum Reduction {
    Plain(Reduce),
    Scaled(f64),
}

/// All of a call but its memory. Each call reads the fields that it has a use for.
pub(crate) struct Request {
    pub(crate) call: Call,
    pub(crate) reduction: Reduction,
    /// The root, or the other end of a message.
    pub(crate) peer: usize,
    pub(crate) tag: u64,
    /// The blocks of the source and of the target, where they are uneven.
    pub(crate) counts: Option<(Vec<usize>, Vec<usize>)>,
}

impl Request {
    pub(crate) fn start<T>(self, start: Start<'_>, memory: Checked<T>) -> Started
    where
        T: ringway::Element + bytemuck::Pod,
    {
        match memory.into_buffers() {
            Buffers::Host(sides) => self.on::<T, _>(start, sides),
            Buffers::Device(sides, storages) => {
                Started { storages: Some(storages), ..self.on::<T, _>(start, sides) }
            }
        }
    }

    fn on<T, S>(self, start: Start<'_>, (source, target): Sides<S>) -> Started
    where
        T: ringway::Element,
        Joined<S>: Source<T> + Target<T> + Send + 'static,
    {
        let Self { call, reduction, peer, tag, counts } = self;
        let in_place = source.is_none();
        let (source, target) = (Joined(source.unwrap_or_default()), Joined(target));
        macro_rules! reducing {
            ($method:ident, $buffers:expr $(, $root:expr)?) => {
                erase(match reduction {
                    Reduction::Plain(op) => start.$method::<T, _>($buffers, Op::from(op) $(, $root)?),
                    Reduction::Scaled(by) => start.$method::<T, _>($buffers, ScaledSum(by) $(, $root)?),
                })
            };
        }
        match (call, counts) {
            (Call::AllReduce, _) => reducing!(all_reduce, target),
            (Call::Reduce, _) => reducing!(reduce, target, peer),
            (Call::Broadcast, _) => erase(start.broadcast::<T, _>(target, peer)),
            (Call::AllGather, None) if in_place => erase(start.all_gather::<T, _>(target)),
            (Call::AllGather, None) => erase(start.all_gather::<T, _>(OutOfPlace(source, target))),
            (Call::AllGather, Some((_, counts))) if in_place => {
                erase(start.all_gather::<T, _>(Uneven(target, counts)))
            }
            (Call::AllGather, Some((_, counts))) => {
                erase(start.all_gather::<T, _>(OutOfPlace(source, Uneven(target, counts))))
            }
            (Call::ReduceScatter, _) if in_place => reducing!(reduce_scatter, target),
            (Call::ReduceScatter, None) => reducing!(reduce_scatter, OutOfPlace(source, target)),
            (Call::ReduceScatter, Some((counts, _))) => {
                reducing!(reduce_scatter, OutOfPlace(Uneven(source, counts), target))
            }
            (Call::Gather, _) => erase(start.gather::<T, _>(OutOfPlace(source, target), peer)),
            (Call::Scatter, _) => erase(start.scatter::<T, _>(OutOfPlace(source, target), peer)),
            (Call::AllToAll, counts) => {
                let (sent, received) = counts.unwrap_or_default();
                let buffers = OutOfPlace(Uneven(source, sent), Uneven(target, received));
                erase(start.all_to_all::<T, _>(buffers))
            }
            (Call::Send, _) => erase(start.send::<T, _>(source, peer, tag)),
            (Call::Recv, _) => erase(start.recv::<T, _>(target, peer, tag)),
            (Call::RecvAny, _) => {
                Started::new(start.recv_any::<T, _>(target, tag), |(_, rank)| Output::Sender(rank))
            }
        }
    }
}

impl From<Reduce> for Op {
    fn from(op: Reduce) -> Self {
        match op {
            Reduce::Sum => Self::Sum,
            Reduce::Prod => Self::Prod,
            Reduce::Min => Self::Min,
            Reduce::Max => Self::Max,
            Reduce::Avg => Self::Avg,
            Reduce::And => Self::And,
            Reduce::Or => Self::Or,
            Reduce::Xor => Self::Xor,
        }
    }
}
