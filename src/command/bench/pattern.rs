//! Inputs whose reduction is exact, and the check of an output against it.
//!
//! An input is a pseudo-random integer that depends on rank, index and seed. The inputs of one
//! index are kept so small that the result of combining any of them is at most [`Number::LIMIT`]
//! in magnitude, so nothing rounds or overflows in any order, and bits can be compared. When there
//! are too many ranks for all to take part (300 ranks and a sum of `int8`), they take turns by
//! index and the others give the identity.

use std::marker::PhantomData;

use bytemuck::{bytes_of, cast_slice, cast_slice_mut};

use super::collective::{Block, Reduction, Source};
use super::number::Number;

/// Values repeat after this many elements, so that filling and checking run at the speed of
/// memory. It is prime, so that a misplaced block or segment does not match the expected values.
const PERIOD: usize = 8191;

/// Each rank that takes part in a sum has at least this many values to choose from.
const MIN_CHOICES: i64 = 4;

pub struct Pattern<T> {
    op: Reduction,
    ranks: usize,
    seed: u64,
    of: PhantomData<T>,
}

impl<T: Number> Pattern<T> {
    pub fn new(op: Reduction, ranks: usize, seed: u64) -> Self {
        Self { op, ranks, seed: mix(seed), of: PhantomData }
    }

    pub fn fill(&self, rank: usize, input: &mut [T]) {
        let period =
            self.period(&Block { source: Source::Rank(rank), start: 0, count: input.len() });
        tile(&period, input);
    }

    /// Fills `output` so that every element that is not written afterwards is wrong.
    pub fn poison(&self, expected: &[Block], mut output: &mut [T]) {
        for block in expected {
            let mut period = self.period(block);
            cast_slice_mut::<T, u8>(&mut period).iter_mut().for_each(|byte| *byte = !*byte);
            let (part, rest) = output.split_at_mut(block.count);
            tile(&period, part);
            output = rest;
        }
    }

    pub fn count_wrong(&self, expected: &[Block], mut output: &[T]) -> u64 {
        let mut wrong = 0;
        for block in expected {
            let (part, rest) = output.split_at(block.count);
            wrong += count_unlike(&self.period(block), part);
            output = rest;
        }
        wrong
    }

    /// The block's first elements, up to where they repeat.
    fn period(&self, block: &Block) -> Vec<T> {
        let indices = (block.start..).take(block.count.min(PERIOD)).map(|index| index % PERIOD);
        let value = |index| match block.source {
            Source::Rank(rank) => self.input(rank, index),
            Source::AllReduced => self.reduced(index),
        };
        indices.map(value).map(T::from_i64).collect()
    }

    fn reduced(&self, index: usize) -> i64 {
        let inputs = (0..self.ranks).map(|rank| self.input(rank, index));
        match self.op {
            Reduction::Sum => inputs.sum(),
            Reduction::Prod => inputs.product(),
            Reduction::Min => inputs.fold(i64::MAX, i64::min),
            Reduction::Max => inputs.fold(i64::MIN, i64::max),
            Reduction::Avg => inputs.sum::<i64>() / self.ranks as i64,
        }
    }

    fn input(&self, rank: usize, index: usize) -> i64 {
        let ranks = self.ranks as i64;
        let shared = mix(self.seed ^ index as u64);
        let own = mix(shared ^ rank as u64);
        let order = (rank as i64 + (shared >> 1) as i64 % ranks) % ranks;

        let from_one_to = |most: i64, random: u64| 1 + (random >> 1) as i64 % most;
        let sign = if T::SIGNED && own & 1 == 1 { -1 } else { 1 };
        let term_of_sum = |limit: i64| {
            let terms = (limit / MIN_CHOICES).clamp(1, ranks);
            if order < terms { sign * from_one_to(limit / terms, own) } else { 0 }
        };
        match self.op {
            Reduction::Min | Reduction::Max => sign * from_one_to(T::LIMIT, own),
            Reduction::Prod if order < T::LIMIT.ilog(3).into() => sign * (1 + from_one_to(2, own)),
            Reduction::Prod => sign,
            Reduction::Sum => term_of_sum(T::LIMIT),
            Reduction::Avg if !T::FLOAT => term_of_sum(T::LIMIT),
            // A float's average is exact if the sum is a multiple of the number of ranks.
            Reduction::Avg if ranks <= T::LIMIT => ranks * term_of_sum(T::LIMIT / ranks),
            // The only such multiple in range is zero, so two ranks cancel each other.
            Reduction::Avg => match order {
                0 => from_one_to(T::LIMIT / 2, shared),
                1 => -from_one_to(T::LIMIT / 2, shared),
                _ => 0,
            },
        }
    }
}

pub fn count_nonzero<T: Number>(output: &[T]) -> u64 {
    count_unlike(&vec![T::zeroed(); output.len().min(PERIOD)], output)
}

fn tile<T: Number>(period: &[T], buffer: &mut [T]) {
    for chunk in buffer.chunks_mut(PERIOD) {
        chunk.copy_from_slice(&period[..chunk.len()]);
    }
}

fn count_unlike<T: Number>(period: &[T], buffer: &[T]) -> u64 {
    let same =
        |chunk: &[T]| cast_slice::<T, u8>(chunk) == cast_slice(&period[..chunk.len()]) as &[u8];
    let suspects = buffer.chunks(PERIOD).filter(|chunk| !same(chunk));
    let pairs = suspects.flat_map(|chunk| chunk.iter().zip(period));
    pairs.filter(|(got, expected)| bytes_of(*got) != bytes_of(*expected)).count() as u64
}

/// The output function of SplitMix64.
fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

#[cfg(test)]
mod tests {
    use clap::ValueEnum;

    use super::super::number::{DataType, ForType};
    use super::*;

    struct StaysExact(Reduction, usize);

    impl ForType for StaysExact {
        type Output = ();

        fn run<T: Number>(self) {
            let Self(op, ranks) = self;
            let pattern = Pattern::<T>::new(op, ranks, 1);
            for index in 0..50 {
                let inputs: Vec<_> = (0..ranks).map(|rank| pattern.input(rank, index)).collect();
                let magnitudes = inputs.iter().map(|&input| i128::from(input).abs());
                let worst = match op {
                    Reduction::Sum | Reduction::Avg => magnitudes.sum(),
                    Reduction::Prod => magnitudes.product(),
                    Reduction::Min | Reduction::Max => magnitudes.max().unwrap(),
                };
                assert!((1..=T::LIMIT.into()).contains(&worst), "{op:?} on {ranks}: {worst}");
                assert!(T::SIGNED || inputs.iter().all(|&input| input >= 0));
                if T::FLOAT && matches!(op, Reduction::Avg) {
                    assert_eq!(inputs.iter().sum::<i64>() % ranks as i64, 0);
                }
            }
        }
    }

    #[test]
    fn no_order_of_reduction_can_round_or_overflow() {
        for datatype in DataType::value_variants() {
            for &op in Reduction::value_variants() {
                for ranks in (1..=9).chain([31, 64, 127, 256, 257, 2049, 10_000]) {
                    datatype.dispatch(StaysExact(op, ranks));
                }
            }
        }
    }

    #[test]
    fn another_rank_index_or_seed_is_told_apart() {
        let count = 3 * PERIOD + 5;
        let mut buffer = vec![0f32; count];
        Pattern::new(Reduction::Sum, 4, 1).fill(2, &mut buffer);
        let wrong = |rank, start, seed| {
            let block = Block { source: Source::Rank(rank), start, count };
            Pattern::new(Reduction::Sum, 4, seed).count_wrong(&[block], &buffer)
        };
        assert_eq!(wrong(2, 0, 1), 0);
        for wrong in [wrong(3, 0, 1), wrong(2, 1, 1), wrong(2, 8192, 1), wrong(2, 0, 2)] {
            assert!(wrong > count as u64 * 99 / 100);
        }
    }
}
