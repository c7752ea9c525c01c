//! The real merging and the real registry, on a simulated clock, for jobs that no host could run. `--nocapture` shows
//! the counts.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::{Subtree, parent, subtree_size};
use crate::rendezvous::message::{Batch, Body, Identity, JoinRequest, Message};
use crate::rendezvous::registry::Registry;

/// About as many as a job across hosts has. The first is of profiles, and in the others most ranks offer nothing.
const EXCHANGES: usize = 12;
const PROFILE_BYTES: usize = 400;

fn nonce(place: u32) -> [u8; 16] {
    u128::from(place).to_le_bytes()
}

/// Runs a start-up whose ranks arrive over `spread`, and returns how many messages each sent and received.
fn start_up(size: u32, spread: Duration) -> Vec<usize> {
    let subtree = |place| Subtree::new(nonce(place), subtree_size(place.max(1), size));
    let mut subtrees = Vec::from_iter((0..size).map(subtree));
    let mut registry = Registry::new(Identity::here(0), size, Vec::new());
    let (mut counts, mut now) = (vec![0; size as usize], Instant::now());
    let offer = |round, rank: u32| {
        if round == 0 { rank.to_le_bytes().repeat(PROFILE_BYTES / 4) } else { vec![rank as u8] }
    };
    // The ranks do not arrive in order.
    let rank_at = |place: u32| (size - place) % size;
    for round in 0..EXCHANGES {
        let spread = if round == 0 { spread } else { Duration::from_millis(50) };
        // When a place is next looked at, and whether its own offer comes then.
        let mut timeline =
            BTreeSet::from_iter((1..size).map(|place| (now + spread * place / size, place, true)));
        registry.accept(&Identity::here(0), Ok(offer(round, 0))).unwrap();
        while let Some((when, place, is_own)) = timeline.pop_first() {
            now = when;
            if is_own {
                let (who, offer) =
                    (Identity::here(rank_at(place)), Ok(offer(round, rank_at(place))));
                let body = match round {
                    0 => Body::Join(JoinRequest {
                        who,
                        size,
                        agreed: Vec::new(),
                        offer,
                        secret_request: Vec::new(),
                    }),
                    _ => Body::Offer(offer),
                };
                subtrees[place as usize].push(Message { from: nonce(place), body }, now);
            }
            for Batch { sender, messages } in subtrees[place as usize].take(now) {
                let above = parent(place);
                [place, above].into_iter().for_each(|end| counts[end as usize] += 1);
                for message in messages {
                    match message.body {
                        _ if above > 0 => subtrees[above as usize].push(message, now),
                        Body::Join(request) => {
                            assert!(registry.register(
                                message.from,
                                &request,
                                message.from == sender
                            ));
                            registry.admit(request).unwrap();
                        }
                        Body::Offer(offer) => {
                            registry.accept(&registry.who(message.from).unwrap(), offer).unwrap()
                        }
                        body => panic!("{body:?}"),
                    }
                }
                timeline.extend(subtrees[above as usize].due().map(|due| (due, above, false)));
            }
            timeline.extend(subtrees[place as usize].due().map(|due| (due, place, false)));
        }
        assert!(
            registry
                .take_offers()
                .unwrap()
                .into_iter()
                .eq((0..size).map(|rank| offer(round, rank)))
        );
        counts[0] += registry.direct().count();
        for place in 1..size {
            counts[place as usize] += 1;
            counts[parent(place) as usize] += usize::from(parent(place) > 0);
            subtrees[place as usize].next_round();
        }
    }
    counts
}

#[test]
fn a_rank_of_a_larger_job_handles_hardly_more_messages() {
    for size in [1024, 4096, 16_384] {
        let counts = start_up(size, Duration::from_secs(5));
        let (mean, most) =
            (counts.iter().sum::<usize>() / counts.len(), *counts[1..].iter().max().unwrap());
        println!(
            "{size} ranks, start-up: {mean} messages a rank, at most {most}, and {} on rank 0",
            counts[0]
        );
        assert!(most <= 40 * EXCHANGES && counts[0] <= 180 * EXCHANGES);
    }
}
