//! The collectives, their algorithms, and the phases that make up each.

use super::circle::Circle;
use super::tree::{self, Node};
use super::{Schedule, circulant, doubling, ring};

/// What a group does together. The discriminant is its code on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum Collective {
    /// Every rank ends with the combination of all ranks' buffers.
    AllReduce = 1,
    /// Every rank ends with the root's buffer.
    Broadcast,
    /// No rank leaves before all have entered: an allreduce of zero bytes.
    Barrier,
}

impl Collective {
    /// Every collective, in order of code.
    pub const ALL: [Self; 3] = [Self::AllReduce, Self::Broadcast, Self::Barrier];

    /// Its name in messages and on the command line.
    pub const fn name(self) -> &'static str {
        match self {
            Self::AllReduce => "all_reduce",
            Self::Broadcast => "broadcast",
            Self::Barrier => "barrier",
        }
    }

    /// The inverse of `as u8`.
    pub fn from_code(code: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|&collective| collective as u8 == code)
    }

    /// The algorithms that [`build`] has for it.
    pub const fn algorithms(self) -> &'static [Algorithm] {
        match self {
            Self::AllReduce | Self::Broadcast => &Algorithm::ALL,
            Self::Barrier => &[Algorithm::Doubling, Algorithm::Star],
        }
    }
}

/// Who talks to whom. The discriminant is its code on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum Algorithm {
    /// Neighbours only: the least volume, in the most rounds.
    Ring = 1,
    /// Two binary trees that carry half of the buffer each.
    Tree,
    /// The whole buffer in each of ceil(log2 n) rounds: the least latency.
    Doubling,
    /// A ring allreduce's volume in 2·ceil(log2 n) rounds.
    Circulant,
    /// One wide tree: the fewest messages, for ranks that outnumber their cores.
    Star,
}

impl Algorithm {
    /// Every algorithm, in order of code.
    pub const ALL: [Self; 5] =
        [Self::Ring, Self::Tree, Self::Doubling, Self::Circulant, Self::Star];

    /// Its name in messages and settings.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Ring => "ring",
            Self::Tree => "tree",
            Self::Doubling => "doubling",
            Self::Circulant => "circulant",
            Self::Star => "star",
        }
    }

    /// The inverse of `as u8`.
    pub fn from_code(code: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|&algorithm| algorithm as u8 == code)
    }
}

/// Wide enough that the ranks of a small host are one level, and narrow enough that a rank's
/// sockets stay few.
const STAR_RADIX: u32 = 8;

/// The part of `rank` among `size` ranks, or `None` if `collective` has no such algorithm.
///
/// It is pure and costs O(`size`) at most. A group of one has no steps. A collective without a
/// root ignores `root`.
///
/// # Panics
///
/// If `rank`, or a root that is used, is not below `size`.
pub fn build(
    collective: Collective,
    algorithm: Algorithm,
    rank: u32,
    size: u32,
    root: u32,
) -> Option<Schedule> {
    let circle = Circle::new(rank, size);
    collective.algorithms().contains(&algorithm).then(|| match collective {
        Collective::AllReduce | Collective::Barrier => all_reduce(algorithm, circle),
        Collective::Broadcast => broadcast(algorithm, circle, root),
    })
}

fn all_reduce(algorithm: Algorithm, circle: Circle) -> Schedule {
    let mut schedule = Schedule::new(match algorithm {
        Algorithm::Ring | Algorithm::Circulant => circle.size,
        Algorithm::Tree => 2,
        Algorithm::Doubling | Algorithm::Star => 1,
    });
    match algorithm {
        Algorithm::Ring => {
            ring::reduce_scatter(&mut schedule, circle);
            ring::all_gather(&mut schedule, circle);
        }
        Algorithm::Circulant => {
            circulant::reduce_scatter(&mut schedule, circle);
            circulant::all_gather(&mut schedule, circle);
        }
        Algorithm::Doubling => doubling::all_reduce(&mut schedule, circle.rank, circle.size),
        Algorithm::Tree => tree::all_reduce(&mut schedule, &Node::double_binary(circle)),
        Algorithm::Star => tree::all_reduce(&mut schedule, &[Node::knomial(circle, 0, STAR_RADIX)]),
    }
    schedule
}

fn broadcast(algorithm: Algorithm, circle: Circle, root: u32) -> Schedule {
    assert!(root < circle.size, "root {root} is outside a group of {}", circle.size);
    let mut schedule = Schedule::new(match algorithm {
        Algorithm::Circulant => circle.size,
        Algorithm::Tree => 2,
        // A chain forwards a window whole: it is the windows in flight that pipeline it.
        Algorithm::Ring | Algorithm::Doubling | Algorithm::Star => 1,
    });
    match algorithm {
        Algorithm::Ring => ring::chain(&mut schedule, circle, root),
        Algorithm::Circulant => {
            circulant::scatter(&mut schedule, circle, root);
            circulant::all_gather_after_scatter(&mut schedule, circle, root);
        }
        Algorithm::Doubling => tree::broadcast(&mut schedule, &[Node::knomial(circle, root, 2)]),
        Algorithm::Tree => tree::broadcast(&mut schedule, &Node::double_binary_under(circle, root)),
        Algorithm::Star => {
            tree::broadcast(&mut schedule, &[Node::knomial(circle, root, STAR_RADIX)]);
        }
    }
    schedule
}
