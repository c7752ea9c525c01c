//! What closing reports, and what it tells the others.

use std::thread;

use ringway::{ErrorKind, Op, OutOfPlace};

use crate::common::threads::{each, local};

#[test]
fn two_roots_cannot_both_get_away_with_their_last_broadcast() {
    for _ in 0..30 {
        let errors = each(local(2), |world| {
            world.broadcast(&mut [world.rank()], world.rank()).and(world.close()).err()
        });
        assert!(errors.iter().any(Option::is_some));
    }
}

#[test]
fn every_handle_gets_the_same_answer_from_close() {
    each(local(2), |world| {
        world.all_reduce(&mut vec![0u8; 1 + world.rank()], Op::Sum).unwrap_err();
        assert_eq!(world.clone().close().unwrap_err().kind(), ErrorKind::Mismatch);
        assert_eq!(world.close().unwrap_err().kind(), ErrorKind::Mismatch);
    });
}

#[test]
fn a_rank_that_left_in_a_panic_is_said_to_have() {
    let [stays, leaves] = local(2).try_into().unwrap();
    thread::spawn(move || panic!("on purpose, holding {leaves:?}")).join().unwrap_err();
    let error = stays.barrier().unwrap_err();
    assert_eq!((error.kind(), error.rank()), (ErrorKind::RankLeft, Some(1)));
    assert!(error.to_string().contains("it panicked"), "{error}");
}

#[test]
fn a_rank_that_left_over_its_own_arguments_has_them_shown() {
    let [stays, leaves] = local(2).try_into().unwrap();
    leaves.all_reduce(&mut OutOfPlace([1u8; 3], [0; 2]), Op::Sum).unwrap_err();
    drop(leaves);
    let error = stays.all_reduce(&mut [1u8; 3], Op::Sum).unwrap_err();
    assert!(error.to_string().contains("the input has 3 elements and the output 2"), "{error}");
}

#[test]
#[ignore = "it waits for over half a minute; .ci/slow runs it"]
fn closing_waits_for_a_peer_that_is_over_30_s_late() {
    each(local(2), |world| {
        let world = world.with_timeout(crate::common::DEADLINE);
        if world.rank() == 0 {
            world.start().all_reduce([1u8], Op::Sum).detach();
            world.start().lazy_deadline().send(vec![7u8; 1 << 20], 1, 0).detach();
            return world.close().unwrap();
        }
        thread::sleep(std::time::Duration::from_secs(33));
        assert_eq!(world.start().all_reduce([2u8], Op::Sum).wait().unwrap(), [3]);
        assert_eq!(world.start().recv(vec![0u8; 1 << 20], 0, 0).wait().unwrap(), vec![7; 1 << 20]);
    });
}

#[test]
fn the_longest_limits_overflow_no_deadline() {
    let config = ringway::Group::builder().dead_after(Some(std::time::Duration::MAX));
    let ranks = config.build_local(2).unwrap();
    std::thread::scope(|scope| {
        for rank in ranks {
            scope.spawn(|| rank.barrier().and_then(|()| rank.close()).unwrap());
        }
    });
}
