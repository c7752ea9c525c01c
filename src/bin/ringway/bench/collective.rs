//! All that the benchmark knows about each collective.

use std::ops::Range;

use clap::ValueEnum;
use ringway::{Error, Group, Op, OutOfPlace};

use super::number::{DataType, Number};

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
        match self {
            Self::AllReduce | Self::Broadcast | Self::Reduce | Self::Sendrecv => 1,
            Self::AllGather
            | Self::ReduceScatter
            | Self::Gather
            | Self::Scatter
            | Self::AllToAll => ranks,
        }
    }

    /// Bus bandwidth over algorithm bandwidth: the share of the buffer that a rank must send.
    pub fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            Self::AllReduce => 2.0 * others,
            Self::Broadcast | Self::Reduce | Self::Sendrecv => 1.0,
            Self::AllGather
            | Self::ReduceScatter
            | Self::Gather
            | Self::Scatter
            | Self::AllToAll => others,
        }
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
    /// The reduction that the inputs must suit. A maximum leaves them the widest range.
    pub fn inputs_for(&self) -> Reduction {
        if self.collective.reduces() { self.op } else { Reduction::Max }
    }

    /// The elements in the whole buffer.
    pub fn whole(&self) -> usize {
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
    pub fn expected(&self, rank: usize, place: Place) -> Vec<Block> {
        use Collective::*;
        use Source::{AllReduced, Rank};
        let &Self { count, root, ranks, .. } = self;
        let block = |source, index: usize| Block { source, start: index * count, count };
        let from_each = |index| (0..ranks).map(|sender| block(Rank(sender), index)).collect();
        match (self.collective, place) {
            (Reduce | Gather, Place::Out) if rank != root => Vec::new(),
            (Reduce | Gather, Place::In) if rank != root => vec![block(Rank(rank), 0)],
            (AllReduce | Reduce, _) => vec![block(AllReduced, 0)],
            (Broadcast, _) => vec![block(Rank(root), 0)],
            (AllGather | Gather, _) => from_each(0),
            (ReduceScatter, Place::Out) => vec![block(AllReduced, rank)],
            (ReduceScatter, Place::In) => {
                let source = |index| if index == rank { AllReduced } else { Rank(rank) };
                (0..ranks).map(|index| block(source(index), index)).collect()
            }
            (Scatter, Place::In) if rank == root => {
                (0..ranks).map(|index| block(Rank(root), index)).collect()
            }
            (Scatter, _) => vec![block(Rank(root), rank)],
            (AllToAll, _) => from_each(rank),
            (Sendrecv, _) => vec![block(Rank((rank + ranks - 1) % ranks), 0)],
        }
    }
}

#[derive(Clone, Copy)]
pub enum Place {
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

/// The calls under test. It is a trait so that tests can plant faults.
pub trait Calls {
    /// With no `from`, the call is in place.
    fn call<T: Number>(&self, case: &Case, from: Option<&[T]>, to: &mut [T]) -> Result<(), Error>;
}

impl Calls for Group {
    fn call<T: Number>(&self, case: &Case, from: Option<&[T]>, to: &mut [T]) -> Result<(), Error> {
        use Collective::*;
        let (op, root) = (Op::from(case.op), case.root);
        match (case.collective, from) {
            (AllReduce, None) => self.all_reduce(to, op),
            (AllReduce, Some(from)) => self.all_reduce(&mut OutOfPlace(from, to), op),
            (Broadcast, None) => self.broadcast(to, root),
            (Broadcast, Some(from)) => self.broadcast(&mut OutOfPlace(from, to), root),
            (Reduce, None) => self.reduce(to, op, root),
            (Reduce, Some(from)) => self.reduce(&mut OutOfPlace(from, to), op, root),
            (AllGather, None) => self.all_gather(to),
            (AllGather, Some(from)) => self.all_gather(&mut OutOfPlace(from, to)),
            (ReduceScatter, None) => self.reduce_scatter(to, op),
            (ReduceScatter, Some(from)) => self.reduce_scatter(&mut OutOfPlace(from, to), op),
            (Gather, None) => self.gather(to, root),
            (Gather, Some(from)) => self.gather(&mut OutOfPlace(from, to), root),
            (Scatter, None) => self.scatter(to, root),
            (Scatter, Some(from)) => self.scatter(&mut OutOfPlace(from, to), root),
            (AllToAll, None) => self.all_to_all(to),
            (AllToAll, Some(from)) => self.all_to_all(&mut OutOfPlace(from, to)),
            (Sendrecv, None) => unreachable!("sendrecv has no form in place"),
            (Sendrecv, Some(from)) => {
                let (rank, ranks) = (self.rank(), self.size());
                let (next, previous) = ((rank + 1) % ranks, (rank + ranks - 1) % ranks);
                self.send_recv(&mut OutOfPlace(from, to), next, previous, 0)
            }
        }
    }
}
