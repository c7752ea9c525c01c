//! The precision of sums of f16 and bf16 across hosts, and the bytes that they send.

use half::{bf16, f16};
use ringway_collectives::Content;
use ringway_collectives::choice::Tuning;
use ringway_collectives::kernel::{Kernel, ReduceOp, Scalar};
use ringway_collectives::schedule::Algorithm;

use super::simulator::{Cluster, Rng, SimMemory, Simulator};
use crate::{Call, Combine, Operation};

const RANKS: u32 = 64;
const COUNT: usize = 64 * 128;

type Conversions = (fn(f64) -> u16, fn(u16) -> f64);

/// Returns the worst error in units of the last place, and the most bytes that a rank has sent.
fn all_reduce(
    each: u32,
    algorithm: Algorithm,
    (scalar, operation): (Scalar, ReduceOp),
) -> (f64, u64) {
    let (encode, decode): Conversions = match scalar {
        Scalar::F16 => (|value| f16::from_f64(value).to_bits(), |bits| f16::from_bits(bits).into()),
        _ => (|value| bf16::from_f64(value).to_bits(), |bits| bf16::from_bits(bits).into()),
    };
    let (hosts, islands) =
        ((0..RANKS).map(|rank| rank / each).collect(), vec![0; (RANKS / each) as usize]);
    let cluster = Cluster { hosts, islands, slots: Some((8, 4096)) };
    let mut sim = Simulator::on(
        1,
        cluster,
        Tuning { algorithm: Some(algorithm), ..Tuning::default() },
        1 << 16,
    );
    let call = Call {
        content: Content { scalar: Some(scalar), format: None, element_bytes: 2, count: COUNT },
        combine: Some(Combine::Kernel(operation, Kernel::new(scalar, operation).unwrap())),
        ..super::sum(0)
    };
    let (mut exact, mut rng, mut started) = (vec![0.0; COUNT], Rng(5), Vec::new());
    for (rank, group) in (0..).zip(sim.world()) {
        // Equal values keep rounding the same way, so half of the elements are equal on all ranks.
        let mut value = |index: usize| {
            encode(
                (1 + if index.is_multiple_of(2) { index } else { rng.below(COUNT) }) as f64 / 100.0,
            )
        };
        let values = Vec::from_iter((0..COUNT).map(&mut value));
        exact.iter_mut().zip(&values).for_each(|(sum, &bits)| *sum += decode(bits));
        let memory = SimMemory::new(Vec::new(), bytemuck::cast_slice(&values).to_vec(), 1000, 0);
        started.push(sim.submit(rank, group, Operation::Collective(call.clone()), memory));
    }
    let outputs =
        Vec::from_iter((0..).zip(started).map(|(rank, id)| sim.wait(rank, id).memory.output));
    assert!(outputs.iter().all(|output| *output == outputs[0]));
    let error = |(bytes, exact): (&[u8; 2], f64)| {
        let exact = exact / if operation == ReduceOp::Avg { f64::from(RANKS) } else { 1.0 };
        let unit = (exact.log2().floor() - if scalar == Scalar::F16 { 10.0 } else { 7.0 }).exp2();
        (decode(u16::from_le_bytes(*bytes)) - exact).abs() / unit
    };
    let sent = |rank| {
        sim.rank(rank)
            .engine
            .traffic()
            .iter()
            .flat_map(|(_, link)| &link.rails)
            .map(|rail| rail.sent)
            .sum()
    };
    (
        outputs[0].as_chunks().0.iter().zip(exact).map(error).fold(0.0, f64::max),
        (0..RANKS).map(sent).max().unwrap(),
    )
}

#[test]
fn sums_over_64_ranks_are_within_two_units_and_send_no_more_than_a_ring() {
    let (_, by_ring) = all_reduce(1, Algorithm::Ring, (Scalar::F16, ReduceOp::Max));
    for pair in [(Scalar::F16, ReduceOp::Avg), (Scalar::Bf16, ReduceOp::Sum)] {
        for each in [1, 2, 8] {
            let (error, sent) = all_reduce(each, Algorithm::Radix, pair);
            println!("{pair:?}, {each} a host: {error:.2} units, {sent} bytes of {by_ring}");
            assert!(
                error <= 2.0 && sent <= by_ring,
                "{pair:?}, {each} a host: {error} units, {sent} bytes of {by_ring}"
            );
        }
        assert!(all_reduce(1, Algorithm::Doubling, pair).0 <= 0.501, "{pair:?}");
    }
}
