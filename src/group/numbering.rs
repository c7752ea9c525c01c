//! The numbers that newcomers get. A member keeps its number for life, and the ranks are in order of their numbers.

use std::collections::{BTreeMap, HashSet};

use ringway_base::{Fault, FaultKind, MAX_WORLD};
use ringway_bootstrap::Handle;
use ringway_bootstrap::newcomers::{Invitee, Request};

/// The ranks of the larger group, and for each of `requests` why it is refused, if it is. `members` are in order of
/// rank, each with its number.
pub(super) fn assign(
    members: Vec<(Handle, u32)>,
    requests: &[Request],
) -> (Vec<Invitee>, Vec<Option<Fault>>) {
    let mut known: HashSet<_> = members.iter().map(|(handle, _)| handle.identity()).collect();
    let member =
        |(rank, (handle, number))| (number, Invitee { handle, number, old_rank: Some(rank) });
    let mut ranks: BTreeMap<u32, Invitee> = (0..).zip(members).map(member).collect();
    let mut refusals = vec![None; requests.len()];
    // Those that ask for a number come first, so that no other takes it.
    let mut order = Vec::from_iter(0..requests.len());
    order.sort_by_key(|&index| requests[index].number.is_none());
    let mut free = 0..MAX_WORLD;
    for index in order {
        let Request { handle, number } = requests[index].clone();
        let number = number.or_else(|| free.find(|number| !ranks.contains_key(number)));
        let refusal = |text: String| Some(Fault::new(FaultKind::Mismatch, text));
        refusals[index] = match number.filter(|&number| number < MAX_WORLD) {
            _ if known.contains(&handle.identity()) => {
                refusal("this endpoint is in the group already, or has asked twice".into())
            }
            None => refusal(format!("a group has at most {MAX_WORLD} ranks")),
            Some(number) if ranks.contains_key(&number) => refusal(format!(
                "rank {number} cannot be replaced: a process that is alive has that number"
            )),
            Some(number) => {
                known.insert(handle.identity());
                ranks.insert(number, Invitee { handle, number, old_rank: None });
                None
            }
        };
    }
    (ranks.into_values().collect(), refusals)
}

#[test]
fn newcomers_fill_the_gaps_and_none_takes_a_number_that_is_held_or_asked_for() {
    let location = ringway_bootstrap::Location::here(1, &[], &[]);
    let handle = |serial| Handle { location: location.clone(), secret: [0; 16], serial };
    let asked = [
        (10, None),
        (11, Some(0)),
        (12, Some(1)),
        (13, Some(0)),
        (14, None),
        (10, None),
        (1, None),
    ];
    let requests = asked.map(|(serial, number)| Request { handle: handle(serial), number });
    let (ranks, refusals) = assign(vec![(handle(1), 1), (handle(3), 3)], &requests);
    let ranks =
        Vec::from_iter(ranks.iter().map(|one| (one.number, one.handle.serial, one.old_rank)));
    assert_eq!(
        ranks,
        [(0, 11, None), (1, 1, Some(0)), (2, 10, None), (3, 3, Some(1)), (4, 14, None)]
    );
    let refused = Vec::from_iter(refusals.iter().map(Option::is_some));
    assert_eq!(refused, [false, false, true, true, false, true, true]);
}
