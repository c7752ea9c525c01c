//! The collectives, their algorithms, and the phases that make up each.

use std::ops::Range;

use super::circle::Circle;
use super::nested::{self, Exchange, Hierarchy};
use super::tree::{self, Node};
use super::{Action, Schedule, bruck, circulant, direct, doubling, ring};

/// What a group does together. The discriminant is its code in frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum Collective {
    /// Every rank ends with the combination of all ranks' buffers.
    AllReduce = 1,
    /// Every rank ends with the root's buffer.
    Broadcast,
    /// No rank leaves before all have entered: an allreduce of zero bytes.
    Barrier,
    /// The root ends with the combination of all ranks' buffers.
    Reduce,
    /// Every rank ends with every rank's block.
    AllGather,
    /// Rank r ends with the combination of all ranks' blocks r.
    ReduceScatter,
    /// The root ends with every rank's block.
    Gather,
    /// Rank r ends with the root's block r.
    Scatter,
    /// Every rank has a block for each rank, and ends with each rank's for it. Its schedules number
    /// a block by how far ahead it is going.
    AllToAll,
}

impl Collective {
    /// Every collective, in order of code.
    pub const ALL: [Self; 9] = [
        Self::AllReduce,
        Self::Broadcast,
        Self::Barrier,
        Self::Reduce,
        Self::AllGather,
        Self::ReduceScatter,
        Self::Gather,
        Self::Scatter,
        Self::AllToAll,
    ];

    /// Its name in messages and on the command line.
    pub const fn name(self) -> &'static str {
        match self {
            Self::AllReduce => "all_reduce",
            Self::Broadcast => "broadcast",
            Self::Barrier => "barrier",
            Self::Reduce => "reduce",
            Self::AllGather => "all_gather",
            Self::ReduceScatter => "reduce_scatter",
            Self::Gather => "gather",
            Self::Scatter => "scatter",
            Self::AllToAll => "all_to_all",
        }
    }

    /// The inverse of `as u8`.
    pub fn from_code(code: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|&collective| collective as u8 == code)
    }

    /// The algorithms that [`build`] has for it.
    pub const fn algorithms(self) -> &'static [Algorithm] {
        use Algorithm::{Circulant, Direct, Doubling, Leaders, Nested, Radix, Ring, Star, Tree};
        match self {
            Self::AllReduce | Self::Reduce => {
                &[Ring, Tree, Doubling, Circulant, Star, Nested, Leaders, Radix]
            }
            Self::Broadcast => &[Ring, Tree, Doubling, Circulant, Star, Nested, Leaders],
            Self::Barrier => &[Doubling, Star, Leaders],
            Self::AllGather => &[Ring, Circulant, Nested],
            Self::ReduceScatter => &[Ring, Circulant, Nested, Radix],
            Self::Gather | Self::Scatter => &[Direct, Circulant],
            Self::AllToAll => &[Direct, Doubling],
        }
    }

    /// Whether each rank has a block of its own, where the others work on one whole buffer.
    pub const fn has_blocks(self) -> bool {
        !matches!(self, Self::AllReduce | Self::Broadcast | Self::Barrier | Self::Reduce)
    }

    /// Whether it combines the ranks' values.
    pub(crate) const fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::ReduceScatter)
    }

    /// Whether it has a root. If not, no rank can complete it before all have made it.
    pub const fn has_root(self) -> bool {
        matches!(self, Self::Broadcast | Self::Reduce | Self::Gather | Self::Scatter)
    }

    /// Which of `blocks` blocks a rank starts with, and which it ends with.
    #[inline]
    pub fn holdings(self, rank: u32, root: u32, blocks: u32) -> (Range<u32>, Range<u32>) {
        let (all, own) = (0..blocks, rank..rank + 1);
        let roots = if rank == root { 0..blocks } else { 0..0 };
        match self {
            Self::AllReduce | Self::Barrier | Self::AllToAll => (0..blocks, all),
            Self::Broadcast => (roots, all),
            Self::Reduce => (all, roots),
            Self::AllGather => (own, all),
            Self::ReduceScatter => (all, own),
            Self::Gather => (own, roots),
            Self::Scatter => (roots, own),
        }
    }
}

/// Who talks to whom.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Algorithm {
    /// Neighbours only: the least volume, in the most rounds.
    Ring,
    /// Two binary trees that carry half of the buffer each.
    Tree,
    /// The whole buffer in each of ceil(log2 n) rounds: the least latency.
    Doubling,
    /// A ring allreduce's volume in 2·ceil(log2 n) rounds.
    Circulant,
    /// One wide tree: the fewest messages, for ranks that outnumber their cores.
    Star,
    /// Each block straight to its rank: the least volume, on a link to every rank.
    Direct,
    /// Within hosts, within islands and then across islands: the least volume on every uplink.
    Nested,
    /// Through one rank of each host and island: the fewest hops across the network.
    Leaders,
    /// As `Nested`, but up to 32 values meet in each reduction: the fewest roundings.
    Radix,
}

impl Algorithm {
    /// Every algorithm.
    pub const ALL: [Self; 9] = [
        Self::Ring,
        Self::Tree,
        Self::Doubling,
        Self::Circulant,
        Self::Star,
        Self::Direct,
        Self::Nested,
        Self::Leaders,
        Self::Radix,
    ];

    /// Its name in messages and settings.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Ring => "ring",
            Self::Tree => "tree",
            Self::Doubling => "doubling",
            Self::Circulant => "circulant",
            Self::Star => "star",
            Self::Direct => "direct",
            Self::Nested => "nested",
            Self::Leaders => "leaders",
            Self::Radix => "radix",
        }
    }

    /// Whether its schedules depend on where the ranks are.
    pub const fn follows_the_hierarchy(self) -> bool {
        matches!(self, Self::Nested | Self::Leaders | Self::Radix)
    }
}

/// Wide enough that the ranks of a small host are one level, and narrow enough that a rank's
/// sockets stay few.
const STAR_RADIX: u32 = 8;

/// The part of `rank` among the ranks of `hierarchy`, or `None` if `collective` has no such algorithm.
///
/// It is pure and costs little more than a pass over the ranks. A group of one has no steps. A collective without a
/// root ignores `root`.
///
/// # Panics
///
/// If `rank`, or a root that is used, is not among them.
pub fn build(
    collective: Collective,
    algorithm: Algorithm,
    rank: u32,
    hierarchy: &Hierarchy,
    root: u32,
) -> Option<Schedule> {
    let size = hierarchy.size();
    assert!(!collective.has_root() || root < size, "root {root} is outside a group of {size}");
    collective.algorithms().contains(&algorithm).then(|| match algorithm.follows_the_hierarchy() {
        true if hierarchy.uses_regions(collective, algorithm) => {
            build_nested(collective, algorithm, rank, hierarchy, root)
        }
        true => build_nested(collective, algorithm, rank, &hierarchy.without_regions(), root),
        false => build_flat(collective, algorithm, Circle::new(rank, size), root),
    })
}

pub(super) fn build_flat(
    collective: Collective,
    algorithm: Algorithm,
    circle: Circle,
    root: u32,
) -> Schedule {
    use Algorithm::{Circulant, Direct, Ring, Star, Tree};
    use Collective::{
        AllGather, AllReduce, AllToAll, Barrier, Broadcast, Gather, Reduce, ReduceScatter, Scatter,
    };

    let Circle { rank, size } = circle;
    let mut schedule = Schedule::new(match (collective, algorithm) {
        _ if collective.has_blocks() => size,
        (_, Circulant) | (AllReduce, Ring) => size,
        (_, Tree) => 2,
        // A chain forwards a window whole: it is the windows in flight that pipeline it.
        _ => 1,
    });
    let into = &mut schedule;
    let forest = || match algorithm {
        Tree => Node::double_binary_under(circle, root).into(),
        Star => vec![Node::knomial(circle, root, STAR_RADIX)],
        _ => vec![Node::knomial(circle, root, 2)],
    };
    match (collective, algorithm) {
        (AllReduce, Ring) => {
            ring::reduce_scatter(into, circle);
            ring::all_gather(into, circle);
        }
        (AllReduce, Circulant) => {
            circulant::reduce_scatter(into, circle);
            circulant::all_gather(into, circle);
        }
        (AllReduce, Tree) => tree::all_reduce(into, &Node::double_binary(circle)),
        (AllReduce | Barrier, Star) => {
            tree::all_reduce(into, &[Node::knomial(circle, 0, STAR_RADIX)])
        }
        (AllReduce | Barrier, _) => doubling::all_reduce(into, rank, size),

        (Broadcast, Ring) => ring::chain(into, circle, root),
        (Broadcast, Circulant) => {
            circulant::scatter(into, circle, root);
            circulant::all_gather_after_scatter(into, circle, root);
        }
        (Broadcast, _) => tree::broadcast(into, &forest()),

        (Reduce, Ring) => ring::reduce_chain(into, circle, root),
        (Reduce, Circulant) => {
            circulant::reduce_scatter(into, circle);
            circulant::gather(into, circle, root);
        }
        (Reduce, _) => tree::reduce(into, &forest()),

        (AllGather, Ring) => ring::all_gather(into, circle),
        (AllGather, _) => circulant::all_gather(into, circle),
        (ReduceScatter, Ring) => ring::reduce_scatter(into, circle),
        (ReduceScatter, _) => circulant::reduce_scatter(into, circle),
        (Gather, Direct) => direct::fan(into, circle, root, Action::Receive),
        (Gather, _) => circulant::gather(into, circle, root),
        (Scatter, Direct) => direct::fan(into, circle, root, Action::Send),
        (Scatter, _) => circulant::scatter(into, circle, root),
        (AllToAll, Direct) => direct::all_to_all(into, circle),
        (AllToAll, _) => bruck::all_to_all(into, circle),
    }
    schedule
}

fn build_nested(
    collective: Collective,
    algorithm: Algorithm,
    rank: u32,
    hierarchy: &Hierarchy,
    root: u32,
) -> Schedule {
    let mut schedule = Schedule::new(1);
    let tree = if algorithm == Algorithm::Nested { nested::chain } else { nested::leaders };
    let forest = || [Node::among(&tree(hierarchy, root), rank, hierarchy)];
    let fans_in = algorithm == Algorithm::Radix;
    match collective {
        Collective::Reduce if fans_in => schedule = nested::reduce(hierarchy, rank, root),
        Collective::Broadcast => tree::broadcast(&mut schedule, &forest()),
        Collective::Reduce => tree::reduce(&mut schedule, &forest()),
        _ if algorithm == Algorithm::Leaders => {
            nested::all_reduce_by_leaders(&mut schedule, hierarchy, rank)
        }
        Collective::AllReduce => schedule = nested::all_reduce(hierarchy, rank, fans_in),
        _ => {
            let exchange = Exchange::of_ranks(hierarchy, rank, fans_in);
            schedule = Schedule::new(exchange.blocks());
            match collective {
                Collective::AllGather => exchange.all_gather(&mut schedule),
                _ => exchange.reduce_scatter(&mut schedule),
            }
        }
    }
    schedule
}
