//! All that the benchmark knows about each collective.

use clap::ValueEnum;
use ringway::{Error, Group, Op, OutOfPlace};

use super::number::{DataType, Number};

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Collective {
    #[value(aliases = ["allreduce", "all-reduce"])]
    AllReduce,
    Broadcast,
}

impl Collective {
    pub fn reduces(self) -> bool {
        matches!(self, Self::AllReduce)
    }

    pub fn has_root(self) -> bool {
        matches!(self, Self::Broadcast)
    }

    /// Bus bandwidth over algorithm bandwidth: the share of the buffer that a rank must send.
    pub fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            Self::AllReduce => 2.0 * others,
            Self::Broadcast => 1.0,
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
    pub count: usize,
}

impl Case {
    /// The reduction that the inputs must suit. A maximum leaves them the widest range.
    pub fn inputs_for(&self) -> Reduction {
        if self.collective.reduces() { self.op } else { Reduction::Max }
    }

    /// What the output must hold, from its start.
    pub fn expected(&self) -> Vec<Block> {
        let whole = |source| vec![Block { source, start: 0, count: self.count }];
        match self.collective {
            Collective::AllReduce => whole(Source::AllReduced),
            Collective::Broadcast => whole(Source::Rank(self.root)),
        }
    }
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
        let (op, root) = (ringway::Op::from(case.op), case.root);
        match (case.collective, from) {
            (AllReduce, None) => self.all_reduce(to, op),
            (AllReduce, Some(from)) => self.all_reduce(&mut OutOfPlace(from, to), op),
            (Broadcast, None) => self.broadcast(to, root),
            (Broadcast, Some(from)) => self.broadcast(&mut OutOfPlace(from, to), root),
        }
    }
}
