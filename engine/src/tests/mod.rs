//! The engine and the failure detector under simulation. A failing case replays from its seed.

mod blocks;
mod failures;
mod halves;
mod healing;
mod lateness;
mod messages;
mod random;
mod relays;
mod results;
mod scale;
mod shrinking;
mod simulator;
mod successors;

use proptest::prelude::ProptestConfig;
use proptest::test_runner::RngSeed;
use ringway_collectives::Content;
use ringway_collectives::choice::Tuning;
use ringway_collectives::kernel::{Kernel, ReduceOp, Scalar};
use ringway_collectives::schedule::{Algorithm, Collective};
use simulator::{SimMemory, Simulator};

use super::{Call, Combine, GroupKey, Message, Operation, OperationId, Sizing};

fn cases(cases: u32) -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(7);
    ProptestConfig { cases, rng_seed, failure_persistence: None, ..ProptestConfig::default() }
}

/// Tiny segments, so that small buffers have many windows and frames.
fn tiny(algorithm: Option<Algorithm>) -> Tuning {
    Tuning { algorithm, segment_bytes: 64 }
}

fn all_reduce(count: usize, operation: ReduceOp) -> Call {
    Call {
        collective: Collective::AllReduce,
        content: Content { scalar: Some(Scalar::U32), format: None, element_bytes: 4, count },
        check: None,
        edges: None,
        sizing: Sizing::Known,
        combine: Some(Combine::Kernel(operation, Kernel::new(Scalar::U32, operation).unwrap())),
        root: None,
        in_place: true,
        timeout: None,
        lazy_deadline: false,
    }
}

fn sum(count: usize) -> Call {
    all_reduce(count, ReduceOp::Sum)
}

fn broadcast(count: usize, root: u32) -> Call {
    Call { collective: Collective::Broadcast, combine: None, root: Some(root), ..sum(count) }
}

/// What `rank` contributes to its call number `salt`.
fn values(rank: u32, salt: u32, count: usize) -> Vec<u32> {
    (0..count as u32).map(|i| (i + 1).wrapping_mul(2_654_435_761) ^ (rank * 7919 + salt)).collect()
}

/// What every one of `members` should hold after `call`.
fn expected(call: &Call, members: &[u32], salt: u32) -> Vec<u8> {
    let of = |rank| values(rank, salt, call.content.count);
    let add = |a: Vec<u32>, b: Vec<u32>| a.iter().zip(b).map(|(a, b)| a.wrapping_add(b)).collect();
    let mut result = match call.root {
        Some(root) => of(members[root as usize]),
        None => members.iter().copied().map(of).reduce(add).unwrap(),
    };
    if matches!(call.combine, Some(Combine::Kernel(ReduceOp::Avg, _))) {
        let mut totals = vec![0; result.len()];
        for &rank in members {
            totals.iter_mut().zip(of(rank)).for_each(|(total, value)| *total += u64::from(value));
        }
        result = totals.iter().map(|total| (total / members.len() as u64) as u32).collect();
    }
    bytes(&result)
}

/// Starts `call` on one rank, in memory with a random piece size and delay.
fn start(sim: &mut Simulator, rank: u32, group: GroupKey, call: Call, salt: u32) -> OperationId {
    let mine = bytes(&values(rank, salt, call.content.count));
    let junk = vec![0xee; mine.len()];
    let (input, output) = if call.in_place { (Vec::new(), mine) } else { (mine, junk) };
    let memory = random_memory(sim, input, output);
    sim.submit(rank, group, Operation::Collective(call), memory)
}

fn random_memory(sim: &mut Simulator, input: Vec<u8>, output: Vec<u8>) -> SimMemory {
    SimMemory::new(input, output, 4 + 4 * sim.rng.below(99), sim.rng.below(4))
}

fn bytes(values: &[u32]) -> Vec<u8> {
    bytemuck::cast_slice(values).to_vec()
}
