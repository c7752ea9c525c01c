//! What each algorithm does with one window, in round figures.

use crate::schedule::{Algorithm, Collective};

/// Messages count once at each end, and bytes are in windows.
pub(super) struct Traffic {
    /// Hops on the longest chain.
    pub(super) hops: f64,
    /// Messages handled one after another on that chain.
    pub(super) chain_messages: f64,
    /// Bytes that it carries, hop after hop.
    pub(super) chain_bytes: f64,
    /// Bytes that the busiest rank sends, or receives if that is more.
    pub(super) peak_bytes: f64,
    /// Messages that a rank sends, on average.
    pub(super) mean_messages: f64,
    /// Bytes that a rank sends, on average.
    pub(super) mean_bytes: f64,
}

pub(super) fn traffic(collective: Collective, algorithm: Algorithm, ranks: u32) -> Traffic {
    use Algorithm::{Circulant, Direct, Ring, Star, Tree};
    use Collective::{
        AllGather, AllReduce, AllToAll, Barrier, Broadcast, Gather, Reduce, ReduceScatter, Scatter,
    };

    let n = f64::from(ranks);
    let log = f64::from(ranks.next_power_of_two().ilog2());
    let (others, share) = (n - 1.0, (n - 1.0) / n);
    let levels = (log / 3.0).ceil();
    let fan = others.min(7.0 * levels);
    // A reduce-scatter or an all-gather; an allreduce is one of each.
    let phase = |rounds: f64| [rounds, 2.0 * rounds, share, share, rounds, share];
    let twice = |figures: [f64; 6]| figures.map(|figure| 2.0 * figure);
    let [hops, chain_messages, chain_bytes, peak_bytes, mean_messages, mean_bytes] =
        match (collective, algorithm) {
            (AllReduce, Ring) => twice(phase(others)),
            (AllReduce, Circulant) => twice(phase(log)),
            (AllReduce, Tree) => twice([log, 3.0 * log, log, 1.0, 2.0 * share, share]),
            (AllReduce | Barrier, Star) => {
                [2.0 * levels, 2.0 * (fan + levels), 2.0 * fan, fan, 2.0 * share, 2.0 * share]
            }
            (AllReduce | Barrier, _) => {
                let sends = log - (f64::from(ranks.next_power_of_two()) - n) / n;
                // It reduces all that it receives, where the others only copy half.
                let bytes = 1.1 * log;
                [log, 2.0 * log, bytes, bytes, sends, 1.1 * sends]
            }

            (Broadcast | Reduce, Ring) => [others, 2.0 * others, others, 1.0, share, share],
            (Broadcast | Reduce, Tree) => [log, 3.0 * log, log, 1.0, 2.0 * share, share],
            (Broadcast | Reduce, Star) => [levels, fan + levels, fan, fan, share, share],
            (Broadcast | Reduce, Circulant) => [
                2.0 * log,
                4.0 * log,
                2.0 * share,
                2.0 * share,
                log + share,
                share * (1.0 + log / n / 2.0),
            ],
            (Broadcast | Reduce, _) => [log, 2.0 * log, log, log, share, share],

            (AllGather | ReduceScatter, Ring) => phase(others),
            (AllGather | ReduceScatter, _) => phase(log),
            (Gather | Scatter, Direct) => [1.0, n, share, share, share, share / n],
            (Gather | Scatter, _) => {
                [log, 2.0 * log, share * (1.0 + log / 8.0), share, share, log / n / 2.0]
            }
            (AllToAll, Direct) => [1.0, 2.0 * others, share, share, others, share],
            (AllToAll, _) => [log, 2.0 * log, log / 2.0, log / 2.0, log, log / 2.0],
        };
    Traffic { hops, chain_messages, chain_bytes, peak_bytes, mean_messages, mean_bytes }
}
