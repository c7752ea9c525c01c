//! Arguments that are wrong on their face, and counts on which ranks disagree.

use ringway::{ErrorKind, Group, Op, OutOfPlace, Result, ScaledSum, Uneven};

use crate::assert_error;
use crate::common::check_all_reduce;
use crate::common::threads::{each, local};

type Call = fn(&Group) -> Result<()>;

/// Wrong in a group of three, and what the error should mention.
const COLLECTIVES: [(Call, &str); 15] = [
    (|group| group.reduce(&mut [1u8], Op::Sum, 3), "root 3"),
    (|group| group.gather(&mut [1u8; 3], 3), "root 3"),
    (|group| group.start().scatter([1u8; 3], 7).wait().map(drop), "root 7"),
    (|group| group.all_gather(&mut [1u8; 4]), "evenly"),
    (|group| group.all_gather(&mut OutOfPlace([1u8; 2], [0; 5])), "output must be 3 times"),
    (|group| group.reduce_scatter(&mut OutOfPlace([1u8; 3], [0; 9]), Op::Sum), "input must be 3"),
    (|group| group.all_to_all(&mut OutOfPlace([1u8; 3], [0; 6])), "equally long"),
    (|group| group.all_gather(&mut OutOfPlace([1u8; 3], Uneven([0; 3], [1; 3]))), "rank's block"),
    (|group| group.all_gather(&mut Uneven([1u8; 5], [1, 2, 3])), "counts give it 6"),
    (|group| group.all_gather(&mut Uneven([1u8; 3], [1, 2])), "2 counts"),
    (|group| group.all_gather(&mut Uneven([1u8; 3], [usize::MAX, 2, 2])), "add up"),
    (|group| group.all_reduce(&mut Uneven([1u8; 3], [1; 3]), Op::Sum), "no counts"),
    (|group| group.all_to_all(&mut OutOfPlace(Uneven([1u8; 3], [1; 3]), [0; 3])), "both"),
    (|group| group.reduce_scatter(&mut [1u8; 3], ScaledSum(0.5)), "floats"),
    (|group| group.broadcast_bytes(&mut vec![1], 3), "root 3"),
];

#[test]
fn a_collective_refused_on_all_ranks_names_the_cause_and_leaves_the_group_usable() {
    each(&local(3), |group| {
        for (at, (call, cause)) in COLLECTIVES.into_iter().enumerate() {
            assert_error(&call(group).unwrap_err(), ErrorKind::Argument, &[cause]);
            check_all_reduce(group, 10, at).unwrap();
        }
    });
}

#[test]
fn the_other_ranks_hear_of_a_refusal_instead_of_timing_out() {
    for (call, cause) in COLLECTIVES {
        each(&local(3), |group| match group.rank() {
            1 => assert_error(&call(group).unwrap_err(), ErrorKind::Argument, &[cause]),
            _ => {
                let error = group.all_gather(&mut [0u8; 3]).unwrap_err();
                assert_error(&error, ErrorKind::Mismatch, &["rank 1", cause]);
            }
        });
    }
}

#[test]
fn a_refused_message_sends_nothing() {
    let groups = local(2);
    let refused: [(Call, &str); 4] = [
        (|group| group.send(&[1u8], 2, 0), "rank 2"),
        (|group| group.recv(&mut [1u8], 2, 0), "rank 2"),
        (|group| group.send(&Uneven([1u8], [1, 0]), 1, 0), "no counts"),
        (|group| group.send_recv(&mut OutOfPlace([1u8], [0]), 2, 2, 0), "rank 2"),
    ];
    for (call, cause) in refused {
        assert_error(&call(&groups[0]).unwrap_err(), ErrorKind::Argument, &[cause]);
    }
    let sending = groups[0].start().send([9u8], 1, 0);
    assert_eq!(groups[1].start().recv([0u8], 0, 0).wait().unwrap(), sending.wait().unwrap());
}

#[test]
fn a_peer_does_not_wait_for_its_half_of_a_refused_send_recv() {
    let groups = local(2);
    let refusal = groups[0].send_recv(&mut OutOfPlace([1u8], [0]), 1, 2, 0).unwrap_err();
    assert_error(&refusal, ErrorKind::Argument, &["rank 2"]);
    let error = groups[1].recv(&mut [0u8], 0, 0).unwrap_err();
    assert_error(&error, ErrorKind::Aborted, &["rank 0 (", "send_recv was refused"]);
}

#[test]
fn a_message_never_takes_the_place_of_one_whose_refusal_has_not_been_read() {
    for dropped in [false, true] {
        let groups = local(2);
        let refused = groups[0].start().send(Uneven([1u8], [1, 0]), 1, 0);
        let _unread = Some(refused).filter(|_| !dropped);
        let _next = groups[0].start().send([2u8], 1, 0);
        let error = groups[1].recv(&mut [0u8], 0, 0).unwrap_err();
        assert_error(&error, ErrorKind::Aborted, &["refused", "no counts"]);
    }
}

#[test]
fn a_refused_message_holds_up_no_other_tag_and_can_be_corrected_once_it_has_been_read() {
    let groups = local(2);
    let refused = groups[0].start().send(Uneven([1u8], [1, 0]), 1, 0);
    groups[0].send(&[2u8], 1, 1).unwrap();
    assert_error(&refused.wait().unwrap_err(), ErrorKind::Argument, &["no counts"]);
    groups[0].send(&[1u8], 1, 0).unwrap();
    for tag in 0..2 {
        assert_eq!(groups[1].start().recv([0u8], 0, tag).wait().unwrap(), [1 + tag as u8]);
    }
}

#[test]
fn counts_that_differ_between_ranks_are_a_mismatch() {
    for scale in [1, 100_000] {
        each(&local(3), |group| {
            let counts = if group.rank() == 2 { [2, 1, 3] } else { [1, 2, 3] };
            let mut all = Uneven(vec![0u8; 6 * scale], counts.map(|count| count * scale));
            assert_error(&group.all_gather(&mut all).unwrap_err(), ErrorKind::Mismatch, &[]);
        });
    }
}

#[test]
fn a_pair_that_disagrees_in_an_all_to_all_is_a_mismatch() {
    for (sent, expected) in [(2, 3), (3, 2), (0, 2), (2, 0), (MANY, MANY + 1), (MANY, 0)] {
        each(&local(3), |group| {
            let mut counts = [[1; 3]; 2];
            match group.rank() {
                0 => counts[0][2] = sent,
                2 => counts[1][0] = expected,
                _ => (),
            }
            let [input, output] =
                counts.map(|counts| Uneven(vec![0u8; counts.iter().sum()], counts));
            let result = group.all_to_all(&mut OutOfPlace(input, output));
            assert!(group.rank() != 2 || result.is_err(), "{sent} passed for {expected}");
            assert_error(
                &result.and_then(|()| group.barrier()).unwrap_err(),
                ErrorKind::Mismatch,
                &[],
            );
        });
    }
}

const MANY: usize = 1 << 20;
