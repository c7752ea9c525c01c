//! Very many operations in progress at once. A search through them for each would outlast the deadline.

use std::time::Duration;

use ringway::{ErrorKind, Op};

use crate::assert_error;
use crate::common::threads::{each, local};
use crate::common::{DEADLINE, MIB, assert_same, sum_of_words, words};

const MANY: u64 = 100_000;

#[test]
fn sends_that_pile_up_arrive_in_order() {
    let [sender, receiver] = local(2).try_into().unwrap();
    let sender = sender.with_timeout(DEADLINE);
    let sends: Vec<_> = (0..MANY).map(|at| sender.start().send([at], 1, 0)).collect();
    for at in 0..MANY {
        let mut value = [0u64];
        receiver.recv(&mut value, 0, 0).unwrap();
        assert_eq!(value, [at]);
    }
    assert!(sends.into_iter().all(|send| send.wait().is_ok()));
}

#[test]
fn messages_with_a_tag_each_are_matched_in_the_opposite_order() {
    for receives_first in [false, true] {
        let groups: Vec<_> = local(2).iter().map(|group| group.with_timeout(DEADLINE)).collect();
        let send_all = || (0..MANY).for_each(|tag| drop(groups[0].start().send([tag], 1, tag)));
        if !receives_first {
            send_all();
            each(&groups, |group| group.barrier().unwrap());
        }
        let tags = (0..MANY).rev();
        let receives: Vec<_> = tags.map(|tag| (tag, groups[1].start().recv([0], 0, tag))).collect();
        if receives_first {
            send_all();
        }
        receives.into_iter().for_each(|(tag, one)| assert_eq!(one.wait().unwrap(), [tag]));
    }
}

#[test]
fn collectives_pile_up_before_a_late_rank() {
    let groups: Vec<_> = local(2).iter().map(|group| group.with_timeout(DEADLINE)).collect();
    let sums: Vec<_> = (0..MANY).map(|at| groups[0].start().all_reduce([at], Op::Sum)).collect();
    for at in 0..MANY {
        let mut value = [2 * at];
        groups[1].all_reduce(&mut value, Op::Sum).unwrap();
        assert_eq!(value, [3 * at]);
    }
    (0..).zip(sums).for_each(|(at, sum)| assert_eq!(sum.wait().unwrap(), [3 * at]));
}

#[test]
fn one_operation_over_the_limit_fails_the_group_and_no_message_is_matched_amiss() {
    let groups = local(2);
    let sender = groups[0].with_timeout(DEADLINE);
    (0..1 << 20).for_each(|_| sender.start().recv([0u8], 1, 9).detach());
    let error = sender.send(&[1u8], 1, 0).unwrap_err();
    assert_error(&error, ErrorKind::System, &["over 1048576 operations"]);
    assert!(sender.send(&[2u8], 1, 0).is_err());
    let error = groups[1].recv(&mut [0u8], 0, 0).unwrap_err();
    assert_error(&error, ErrorKind::System, &["rank 0 (", "over 1048576 operations"]);
}

#[test]
fn a_refusal_far_back_in_a_queue_is_still_named() {
    let groups = local(2);
    groups[0].start().barrier().detach();
    groups[0].refuse("the tensor is sparse");
    (0..1000).for_each(|_| groups[0].start().barrier().detach());
    let error = groups[1].barrier().and_then(|()| groups[1].barrier()).unwrap_err();
    assert_error(&error, ErrorKind::Mismatch, &["the tensor is sparse"]);
}

#[test]
fn a_barrier_completes_the_collectives_before_it() {
    each(&local(3), |group| {
        for round in 0..5 {
            let sum = group.start().all_reduce(words(group.rank(), MIB, round), Op::Sum);
            group.barrier().unwrap();
            assert!(sum.is_finished());
            assert_same(&sum.wait().unwrap(), &sum_of_words(3, MIB, round), "the sum");
        }
    });
}

#[test]
fn a_lazy_deadline_runs_from_the_wait() {
    let groups = local(2);
    let hasty = groups[0].with_timeout(Duration::from_millis(50));
    let [answered, unanswered] =
        [0, 1].map(|tag| hasty.start().lazy_deadline().recv([0u8], 1, tag));
    assert!(!answered.wait_for(Duration::from_millis(300)));
    groups[1].send(&[7u8], 0, 0).unwrap();
    assert!(answered.wait_for(DEADLINE));
    assert_eq!(answered.wait().unwrap(), [7]);
    assert_error(&unanswered.wait().unwrap_err(), ErrorKind::Timeout, &["rank 1", "tag 1"]);
}

#[test]
fn a_lazy_receive_that_nobody_waits_for_does_not_fail_the_group_when_its_peer_leaves() {
    let mut groups = local(3);
    let posted = groups[0].start().lazy_deadline().recv([0u8], 2, 0);
    groups.pop().unwrap().close().unwrap();
    assert!(posted.wait_for(DEADLINE));
    groups[1].send(&[5u8], 0, 0).unwrap();
    assert_eq!(groups[0].start().recv([0u8], 1, 0).wait().unwrap(), [5]);
    assert_error(&posted.wait().unwrap_err(), ErrorKind::RankLeft, &["rank 2"]);
}
