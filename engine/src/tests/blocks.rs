//! The collectives in which ranks hold different parts.

use std::sync::Arc;
use std::time::Duration;

use proptest::prelude::*;
use ringway_collectives::Edges;

use super::simulator::{Cluster, Rng};
use super::*;

const JUNK: u32 = 0xeeee_eeee;

/// One call, in the terms of a plain reference.
#[derive(Debug)]
struct Case {
    collective: Collective,
    size: u32,
    root: u32,
    /// Blocks are this long, or if `uneven` up to this long.
    count: usize,
    uneven: bool,
}

impl Case {
    fn blocks(&self) -> u32 {
        if self.collective.has_blocks() { self.size } else { 1 }
    }

    /// What `rank` starts with in `block`.
    fn block(&self, rank: u32, block: u32) -> Vec<u32> {
        let pair = if self.collective == Collective::AllToAll { 7 * rank } else { 0 };
        let count =
            if self.uneven { self.count * ((pair + block) % 3) as usize / 2 } else { self.count };
        values(rank, block, count)
    }

    /// What `rank` ends with in `block`.
    fn result(&self, rank: u32, block: u32) -> Vec<u32> {
        let add =
            |a: Vec<u32>, b: Vec<u32>| a.iter().zip(b).map(|(a, b)| a.wrapping_add(b)).collect();
        match self.collective {
            Collective::AllGather | Collective::Gather => self.block(block, block),
            Collective::Scatter => self.block(self.root, block),
            Collective::AllToAll => self.block(block, rank),
            _ => (0..self.size).map(|rank| self.block(rank, block)).reduce(add).unwrap(),
        }
    }

    /// The call on `rank`, its input and output, and what the output should become.
    fn on(&self, rank: u32, in_place: bool) -> (Call, [Vec<u32>; 3]) {
        let (given, kept) = self.collective.holdings(rank, self.root, self.blocks());
        let edges = |of: &dyn Fn(u32) -> Vec<u32>| -> Arc<[usize]> {
            (0..=self.blocks()).map(|end| (0..end).map(|block| of(block).len()).sum()).collect()
        };
        let (before, after) = (|block| self.block(rank, block), |block| self.result(rank, block));
        let junk = |block| vec![JUNK; after(block).len()];
        let whole = if in_place && given.len() > kept.len() { given.clone() } else { kept.clone() };
        let is_given = |block| in_place && given.contains(&block);
        let buffers = [
            given.clone().filter(|_| !in_place).flat_map(before).collect(),
            whole
                .clone()
                .flat_map(|block| if is_given(block) { before(block) } else { junk(block) })
                .collect(),
            whole
                .flat_map(|block| if kept.contains(&block) { after(block) } else { before(block) })
                .collect(),
        ];
        let reduces = matches!(self.collective, Collective::Reduce | Collective::ReduceScatter);
        let call = Call {
            collective: self.collective,
            edges: self.uneven.then(|| Edges { input: edges(&before), output: edges(&after) }),
            combine: sum(0).combine.filter(|_| reduces),
            root: Some(self.root),
            in_place,
            ..sum(if self.uneven { 0 } else { self.count })
        };
        (call, buffers)
    }
}

proptest! {
    #![proptest_config(cases(1200))]

    #[test]
    fn every_collective_gives_the_reference_result(
        seed: u64,
        size in 1..=9u32,
        root in 0..9u32,
        collective in prop::sample::select(&Collective::ALL[3..]),
        algorithm in prop::option::of(prop::sample::select(&Algorithm::ALL[..])),
        count in prop_oneof![0..4usize, 0..120usize],
        uneven: bool,
    ) {
        let case = Case { collective, size, root: root % size, count, uneven: uneven && collective.has_blocks() };
        let mut sim = Simulator::on(seed, Cluster::one_host(size).maybe_sharing_memory(&mut Rng(!seed)), tiny(algorithm), 150);
        let groups = sim.world();
        let mut started = Vec::new();
        // Twice, so that the second call has the first one's scratch.
        for rank in (0..size).chain(0..size) {
            // Ranks need not agree on being in place.
            let in_place = sim.rng.below(2) == 0 && !(case.uneven && collective == Collective::AllToAll);
            let (call, [input, output, expected]) = case.on(rank, in_place);
            let memory = random_memory(&mut sim, bytes(&input), bytes(&output));
            started.push((rank, sim.submit(rank, groups[rank as usize], Operation::Collective(call), memory), expected));
            (0..sim.rng.below(9)).for_each(|_| sim.step());
        }
        for (rank, op_id, expected) in started {
            let outcome = sim.wait(rank, op_id);
            prop_assert_eq!(outcome.result, Ok(()));
            prop_assert_eq!(outcome.memory.output, bytes(&expected), "rank {}", rank);
        }
    }

    /// Each rank is killed as soon as its call has ended, and the ranks come at very different times.
    #[test]
    fn ranks_that_die_after_doing_their_part_fail_no_call(
        seed: u64,
        size in 2..=7u32,
        root in 0..7u32,
        collective in prop::sample::select(&Collective::ALL[3..]),
        algorithm in prop::option::of(prop::sample::select(&Algorithm::ALL[..])),
        count in prop_oneof![0..4usize, 0..60usize],
    ) {
        let case = Case { collective, size, root: root % size, count, uneven: false };
        let mut sim = Simulator::on(seed, Cluster::one_host(size).maybe_sharing_memory(&mut Rng(!seed)), tiny(algorithm), 150);
        let groups = sim.world();
        let mut late = Vec::from_iter(0..size);
        let (mut calling, mut next, began) = (Vec::new(), sim.now, sim.now);
        while !late.is_empty() || !calling.is_empty() {
            prop_assert!(sim.now - began < Duration::from_secs(60), "{:?} hang", calling);
            if next <= sim.now && !late.is_empty() {
                let rank = late.swap_remove(sim.rng.below(late.len()));
                let (call, [input, output, expected]) = case.on(rank, false);
                let memory = random_memory(&mut sim, bytes(&input), bytes(&output));
                calling.push((rank, sim.submit(rank, groups[rank as usize], Operation::Collective(call), memory), expected));
                next = sim.now + Duration::from_millis([0, 1, 700, 4000][sim.rng.below(4)]);
            }
            sim.advance(if late.is_empty() { began + Duration::from_secs(60) } else { next });
            let ended = |(rank, op_id, _): &(u32, OperationId, _)| sim.ranks[*rank as usize].as_ref().unwrap().engine.has_ended(*op_id);
            if let Some(index) = calling.iter().position(ended) {
                let (rank, op_id, expected) = calling.swap_remove(index);
                let outcome = sim.wait(rank, op_id);
                prop_assert_eq!((outcome.result, outcome.memory.output), (Ok(()), bytes(&expected)));
                sim.kill(rank);
            }
        }
    }
}
