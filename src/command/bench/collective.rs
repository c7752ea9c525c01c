//! All that the benchmark knows about each collective.

use std::ops::Range;

use crate::{Buffers, Error, Group, Op, OutOfPlace, Target};
use clap::ValueEnum;

use super::number::{DataType, Number};
use crate::command::failure::Failure;

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Collective {
    #[value(aliases = ["allreduce", "all-reduce"])]
    AllReduce,
    Broadcast,
    Reduce,
    #[value(aliases = ["allgather", "all-gather"])]
    AllGather,
    #[value(aliases = ["reducescatter", "reduce-scatter"])]
    ReduceScatter,
    Gather,
    Scatter,
    #[value(aliases = ["alltoall", "all-to-all"])]
    AllToAll,
    #[value(aliases = ["send_recv", "send-recv"])]
    Sendrecv,
}

impl Collective {
    pub fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::ReduceScatter)
    }

    pub fn has_root(self) -> bool {
        matches!(self, Self::Broadcast | Self::Reduce | Self::Gather | Self::Scatter)
    }

    pub fn has_in_place(self) -> bool {
        !matches!(self, Self::Sendrecv)
    }

    /// Into how many equal blocks the whole buffer is cut.
    pub fn blocks(self, ranks: usize) -> usize {
        if self.has_blocks() { ranks } else { 1 }
    }

    /// Bus bandwidth over algorithm bandwidth: the share of the buffer that a rank must send.
    pub fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            Self::AllReduce => 2.0 * others,
            _ if self.has_blocks() => others,
            _ => 1.0,
        }
    }

    fn has_blocks(self) -> bool {
        !matches!(self, Self::AllReduce | Self::Broadcast | Self::Reduce | Self::Sendrecv)
    }
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Reduction {
    Sum,
    Prod,
    Min,
    Max,
    Avg,
}

impl From<Reduction> for Op {
    fn from(reduction: Reduction) -> Self {
        match reduction {
            Reduction::Sum => Op::Sum,
            Reduction::Prod => Op::Prod,
            Reduction::Min => Op::Min,
            Reduction::Max => Op::Max,
            Reduction::Avg => Op::Avg,
        }
    }
}

/// One row of the table. `op` and `root` are ignored by a collective that has none.
pub struct Case {
    pub collective: Collective,
    pub datatype: DataType,
    pub op: Reduction,
    pub root: usize,
    pub ranks: usize,
    /// The elements in one of the collective's [blocks](Collective::blocks).
    pub count: usize,
}

impl Case {
    /// With no `from`, the call is in place.
    pub fn call<T: Number>(
        &self,
        group: &Group,
        from: Option<impl crate::Source<T>>,
        mut to: impl Target<T>,
    ) -> Result<(), Error> {
        match (self.collective, from) {
            (Collective::Sendrecv, Some(from)) => {
                let (rank, ranks) = (group.rank(), group.size());
                let (next, previous) = ((rank + 1) % ranks, (rank + ranks - 1) % ranks);
                group.send_recv(&mut OutOfPlace(from, to), next, previous, 0)
            }
            (_, Some(from)) => self.call_collective(group, &mut OutOfPlace(from, to)),
            (_, None) => self.call_collective(group, &mut to),
        }
    }

    fn call_collective<T: Number>(
        &self,
        group: &Group,
        buffers: &mut impl Buffers<T>,
    ) -> Result<(), Error> {
        use Collective::*;
        let (op, root) = (Op::from(self.op), self.root);
        match self.collective {
            AllReduce => group.all_reduce(buffers, op),
            Broadcast => group.broadcast(buffers, root),
            Reduce => group.reduce(buffers, op, root),
            AllGather => group.all_gather(buffers),
            ReduceScatter => group.reduce_scatter(buffers, op),
            Gather => group.gather(buffers, root),
            Scatter => group.scatter(buffers, root),
            AllToAll => group.all_to_all(buffers),
            Sendrecv => unreachable!("sendrecv has no form in place"),
        }
    }

    /// The reduction that the inputs must suit. A maximum leaves them the widest range.
    pub fn inputs_for(&self) -> Reduction {
        if self.collective.reduces() { self.op } else { Reduction::Max }
    }

    /// The size of the whole buffer.
    pub fn bytes(&self) -> usize {
        self.whole() * self.datatype.bytes()
    }

    /// The elements in the whole buffer.
    fn whole(&self) -> usize {
        self.count * self.collective.blocks(self.ranks)
    }

    /// Where the input of `rank` lies in the buffer of a call in place. Out of place it is as long.
    pub fn input(&self, rank: usize) -> Range<usize> {
        use Collective::*;
        match (self.collective, rank == self.root) {
            (AllGather, _) | (Gather, true) => rank * self.count..(rank + 1) * self.count,
            (Gather, false) => 0..self.count,
            (Scatter, false) => 0..0,
            _ => 0..self.whole(),
        }
    }

    /// What the output of `rank` must hold, from its start to its end.
    pub fn expected(&self, rank: usize, placement: Placement) -> Vec<Block> {
        use Collective::*;
        use Source::{AllReduced, Rank};
        let &Self { count, root, ranks, .. } = self;
        let block = |source, index: usize| Block { source, start: index * count, count };
        let from_each = |index| (0..ranks).map(|sender| block(Rank(sender), index)).collect();
        match (self.collective, placement) {
            (Reduce | Gather, Placement::Out) if rank != root => Vec::new(),
            (Reduce | Gather, Placement::In) if rank != root => vec![block(Rank(rank), 0)],
            (AllReduce | Reduce, _) => vec![block(AllReduced, 0)],
            (Broadcast, _) => vec![block(Rank(root), 0)],
            (AllGather | Gather, _) => from_each(0),
            (ReduceScatter, Placement::Out) => vec![block(AllReduced, rank)],
            (ReduceScatter, Placement::In) => {
                let source = |index| if index == rank { AllReduced } else { Rank(rank) };
                (0..ranks).map(|index| block(source(index), index)).collect()
            }
            (Scatter, Placement::In) if rank == root => {
                (0..ranks).map(|index| block(Rank(root), index)).collect()
            }
            (Scatter, _) => vec![block(Rank(root), rank)],
            (AllToAll, _) => from_each(rank),
            (Sendrecv, _) => vec![block(Rank((rank + ranks - 1) % ranks), 0)],
        }
    }
}

#[derive(Clone, Copy)]
pub enum Placement {
    In,
    Out,
}

/// `count` elements of `source`, from index `start`.
pub struct Block {
    pub source: Source,
    pub start: usize,
    pub count: usize,
}

#[derive(Clone, Copy)]
pub enum Source {
    /// One rank's input.
    Rank(usize),
    /// The reduction of every rank's input.
    AllReduced,
}

/// The calls under test: on the host's memory, on a GPU's, or with a fault that a test has planted.
pub trait Calls {
    /// With no `from`, the call is in place.
    fn call<T: Number>(&self, case: &Case, from: Option<&[T]>, to: &mut [T]) -> Result<(), Error>;

    /// Copies the input and the output to the device, if the calls work on one.
    fn load<T: Number>(&self, _: [&[T]; 2]) -> Result<(), Failure> {
        Ok(())
    }

    /// Copies the input and the output back to the host.
    fn store<T: Number>(&self, _: [&mut [T]; 2]) -> Result<(), Failure> {
        Ok(())
    }
}

impl Calls for Group {
    fn call<T: Number>(&self, case: &Case, from: Option<&[T]>, to: &mut [T]) -> Result<(), Error> {
        case.call(self, from, to)
    }
}
