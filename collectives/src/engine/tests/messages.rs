//! Messages between two ranks.

use std::time::Duration;

use proptest::prelude::*;

use super::*;

/// From, to, tag, count, and whether its bytes are checked.
type Letter = (u32, u32, u64, usize, bool);

fn letters() -> impl Strategy<Value = Vec<Letter>> {
    prop::collection::vec(
        (0..3u32, 0..3u32, 0..2u64, prop_oneof![0..17usize, 0..200usize], any::<bool>()),
        1..30,
    )
}

/// Starts all sends and all receives, each kind in order, and returns each receive and its due.
fn post(
    sim: &mut Simulator,
    letters: &[Letter],
    timeout: Option<Duration>,
) -> Vec<(u32, Ticket, Vec<u8>)> {
    let groups = sim.world();
    let (mut next, mut started) = ([0, 0], Vec::new());
    while next != [letters.len(); 2] {
        let end = sim.rng.below(2);
        let Some(&(from, to, tag, count, checked)) = letters.get(next[end]) else { continue };
        let data = bytes(&values(from, next[end] as u32, count));
        let check = checked.then_some((|_| true) as super::super::Check);
        let message = |peer| Message {
            peer: Some(peer),
            tag,
            content: sum(count).content,
            check,
            timeout,
            lazy_deadline: false,
        };
        let (rank, task, memory, due) = match end {
            0 => (from, Task::Send(message(to)), awkward(sim, data, Vec::new()), Vec::new()),
            _ => (
                to,
                Task::Receive(message(from)),
                awkward(sim, Vec::new(), vec![0; 4 * count]),
                data,
            ),
        };
        started.push((rank, sim.submit(rank, groups[rank as usize], task, memory), due));
        next[end] += 1;
        (0..sim.rng.below(4)).for_each(|_| sim.step());
    }
    started
}

proptest! {
    #![proptest_config(cases(300))]

    #[test]
    fn order_holds_for_each_pair_and_tag(seed: u64, letters in letters()) {
        let mut sim = Simulator::new(seed, 3, tiny(None), 150);
        for (rank, ticket, due) in post(&mut sim, &letters, None) {
            let outcome = sim.wait(rank, ticket);
            prop_assert_eq!((outcome.result, outcome.memory.output), (Ok(()), due));
        }
    }

    #[test]
    fn no_bytes_from_a_peer_cause_a_panic_or_a_hang(
        seed: u64, letters in letters(), hits in prop::collection::vec((0..6, 0..400usize, 0..8u8), 1..6),
    ) {
        let mut sim = Simulator::new(seed, 3, tiny(None), 400);
        let started = post(&mut sim, &letters, Some(Duration::from_secs(2)));
        sim.corrupt(&hits);
        for (rank, ticket, due) in started {
            prop_assert_eq!(sim.wait(rank, ticket).memory.output.len(), due.len());
        }
    }
}
