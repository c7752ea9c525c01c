//! Messages between two ranks.

use std::time::Duration;

use proptest::prelude::*;

use super::*;

/// From, to, tag, count, and whether its bytes are checked.
type Transfer = (u32, u32, u64, usize, bool);

fn messages() -> impl Strategy<Value = Vec<Transfer>> {
    prop::collection::vec(
        (0..3u32, 0..3u32, 0..2u64, prop_oneof![0..17usize, 0..200usize], any::<bool>()),
        1..30,
    )
}

/// Starts all sends and all receives, each kind in order. Returns each with its rank and expected output.
fn start_all(
    sim: &mut Simulator,
    messages: &[Transfer],
    timeout: Option<Duration>,
) -> Vec<(u32, OperationId, Vec<u8>)> {
    let groups = sim.world();
    let (mut next, mut started) = ([0, 0], Vec::new());
    while next != [messages.len(); 2] {
        let end = sim.rng.below(2);
        let Some(&(from, to, tag, count, checked)) = messages.get(next[end]) else { continue };
        let data = bytes(&values(from, next[end] as u32, count));
        let check = checked.then_some((|_| true) as crate::Check);
        let message = |peer| Message {
            peer: Some(peer),
            tag,
            content: sum(count).content,
            check,
            timeout,
            lazy_deadline: false,
            takes_shorter: false,
        };
        let (rank, operation, memory, expected) = match end {
            0 => (
                from,
                Operation::Send(message(to)),
                random_memory(sim, data, Vec::new()),
                Vec::new(),
            ),
            _ => (
                to,
                Operation::Receive(message(from)),
                random_memory(sim, Vec::new(), vec![0; 4 * count]),
                data,
            ),
        };
        started.push((rank, sim.submit(rank, groups[rank as usize], operation, memory), expected));
        next[end] += 1;
        (0..sim.rng.below(4)).for_each(|_| sim.step());
    }
    started
}

proptest! {
    #![proptest_config(cases(300))]

    #[test]
    fn order_holds_for_each_pair_and_tag(seed: u64, messages in messages()) {
        let mut sim = Simulator::new(seed, 3, tiny(None), 150);
        for (rank, op_id, expected) in start_all(&mut sim, &messages, None) {
            let outcome = sim.wait(rank, op_id);
            prop_assert_eq!((outcome.result, outcome.memory.output), (Ok(()), expected));
        }
    }

    /// A few receives at a time are posted, and withdrawn in any order at any moment.
    #[test]
    fn withdrawn_receives_lose_no_message(
        seed: u64, sender in 0..2u32, count in prop_oneof![0..17usize, 0..400usize], checked: bool,
    ) {
        let mut sim = Simulator::new(seed, 2, tiny(None), 150);
        let groups = sim.world();
        let check = checked.then_some((|_| true) as crate::Check);
        let message = |peer| Message { peer, tag: 0, content: sum(count).content, check, timeout: None, lazy_deadline: false, takes_shorter: false };
        let mut others = Vec::new();
        for salt in 0..4 {
            let memory = random_memory(&mut sim, bytes(&values(0, salt, count)), Vec::new());
            others.push((sender, sim.submit(sender, groups[sender as usize], Operation::Send(message(Some(1))), memory)));
        }
        let receive = |sim: &mut Simulator| {
            let (memory, from) = (random_memory(sim, Vec::new(), vec![0; 4 * count]), (sim.rng.below(2) == 0).then_some(sender));
            sim.submit(1, groups[1], Operation::Receive(message(from)), memory)
        };
        for salt in 0..4 {
            for _ in 0..sim.rng.below(4) {
                let mut posted: Vec<_> = (0..1 + sim.rng.below(3)).map(|_| receive(&mut sim)).collect();
                while !posted.is_empty() {
                    let steps = 1 << sim.rng.below(8);
                    (0..sim.rng.below(steps)).for_each(|_| sim.step());
                    let op_id = posted.swap_remove(sim.rng.below(posted.len()));
                    sim.rank(1).engine.withdraw(groups[1], op_id);
                    others.push((1, op_id));
                }
            }
            let op_id = receive(&mut sim);
            let outcome = sim.wait(1, op_id);
            prop_assert_eq!((outcome.result, outcome.memory.output), (Ok(()), bytes(&values(0, salt, count))));
        }
        for (index, (rank, op_id)) in others.into_iter().enumerate() {
            prop_assert_eq!(sim.wait(rank, op_id).result.is_ok(), index < 4);
        }
    }

    #[test]
    fn no_bytes_from_a_peer_cause_a_panic_or_a_hang(
        seed: u64, messages in messages(), hits in prop::collection::vec((0..6, 0..400usize, 0..8u8), 1..6),
    ) {
        let mut sim = Simulator::new(seed, 3, tiny(None), 400);
        let started = start_all(&mut sim, &messages, Some(Duration::from_secs(2)));
        sim.corrupt(&hits);
        for (rank, op_id, expected) in started {
            prop_assert_eq!(sim.wait(rank, op_id).memory.output.len(), expected.len());
        }
    }
}
