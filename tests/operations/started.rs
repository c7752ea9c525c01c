//! Operations that go on while the caller does something else.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use ringway::{Custom, ErrorKind, Group, Op, Pending};

use crate::assert_error;
use crate::common::threads::{each, local};
use crate::common::{MIB, assert_same, check_all_reduce, noise, sum_of_words, wait_until, words};

fn sum(group: &Group, count: usize, iteration: usize) -> Pending<Vec<u32>> {
    group.start().all_reduce(words(group.rank(), count, iteration), Op::Sum)
}

/// Polls only when woken.
fn block_on<F: Future>(future: F) -> F::Output {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let (mut future, waker) = (pin!(future), Waker::from(Arc::new(Unpark(thread::current()))));
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return output;
        }
        thread::park();
    }
}

#[test]
fn hundreds_are_waited_for_in_any_order() {
    let count = |at: usize| [1, 0, 700, 5, 90_000, 33, 4000][at % 7];
    each(&local(4), |group| {
        let mut flights: Vec<_> = (0..400).map(|at| (at, sum(group, count(at), at))).collect();
        flights.sort_by_key(|(at, _)| noise(group.rank(), *at, 0));
        for (at, pending) in flights {
            assert_same(&pending.wait().unwrap(), &sum_of_words(4, count(at), at), "one of many");
        }
    });
}

#[test]
fn an_operation_ends_while_no_rank_makes_a_call() {
    let groups = local(3);
    let flights: Vec<_> = groups.iter().map(|group| sum(group, MIB, 0)).collect();
    wait_until("all have ended", || flights.iter().all(Pending::is_finished));
    for pending in flights {
        assert_same(&pending.wait().unwrap(), &sum_of_words(3, MIB, 0), "in the background");
    }
}

#[test]
fn any_executor_can_await() {
    each(&local(2), |group| {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        for at in 0..200 {
            let count = [3, 3, 50_000][at % 3];
            let values = match group.rank() {
                0 => runtime.block_on(runtime.spawn(sum(group, count, at))).unwrap(),
                _ => block_on(sum(group, count, at)),
            };
            assert_same(&values.unwrap(), &sum_of_words(2, count, at), "awaited");
        }
    });
}

#[test]
fn dropped_and_forgotten_handles_leave_the_group_in_step() {
    struct Owner {
        values: Box<[u32]>,
        _alive: Arc<()>,
    }
    impl AsMut<[u32]> for Owner {
        fn as_mut(&mut self) -> &mut [u32] {
            &mut self.values
        }
    }
    each(&local(3), |group| {
        let alive = Arc::new(());
        for (at, count) in [1, 200_000, 0, 50].into_iter().enumerate() {
            let owner = || Owner {
                values: words(group.rank(), count, at).into(),
                _alive: Arc::clone(&alive),
            };
            drop(group.start().all_reduce(owner(), Op::Sum));
            drop(group.start().all_gather_bytes(vec![1; count]));
            std::mem::forget(sum(group, count, at));
            let kept = group.start().all_reduce(owner(), Op::Sum).wait().unwrap();
            assert_same(&kept.values, &sum_of_words(3, count, at), "after lost handles");
        }
        wait_until("the buffers are freed", || Arc::strong_count(&alive) == 1);
    });
}

#[test]
fn dropping_the_handle_and_the_group_at_once_still_delivers() {
    each(local(2), |group| {
        if group.rank() == 0 {
            drop(group.start().send(words(0, 4 * MIB, 0), 1, 0));
            drop(sum(&group, MIB, 1));
            return;
        }
        let mut values = vec![0; 4 * MIB];
        group.recv(&mut values, 0, 0).unwrap();
        assert_same(&values, &words(0, 4 * MIB, 0), "the message");
        assert_same(&sum(&group, MIB, 1).wait().unwrap(), &sum_of_words(2, MIB, 1), "the sum");
    });
}

#[test]
fn several_groups_work_from_several_threads() {
    each(&local(3), |world| {
        let groups = [[0, 1, 2], [2, 1, 0], [0, 1, 2]].map(|ranks| world.subgroup(&ranks).unwrap());
        each(groups.iter().enumerate(), |(index, group)| {
            for at in index * 40..(index + 1) * 40 {
                let pending = sum(group, 30_000, at);
                check_all_reduce(group, 5, at).unwrap();
                assert_same(&pending.wait().unwrap(), &sum_of_words(3, 30_000, at), "started");
            }
        });
    });
}

#[test]
fn a_group_goes_on_while_another_waits_for_a_late_rank() {
    each(&local(3), |world| {
        let stalled = world.subgroup(&[0, 1, 2]).unwrap();
        let start = || (0..4).map(|at| sum(&stalled, MIB, at)).collect::<Vec<_>>();
        let early = (world.rank() > 0).then(start);
        (0..5).for_each(|at| check_all_reduce(world, MIB / 4, at).unwrap());
        assert!(!early.iter().flatten().any(Pending::is_finished));
        world.barrier().unwrap();
        for (at, pending) in early.unwrap_or_else(start).into_iter().enumerate() {
            assert_same(&pending.wait().unwrap(), &sum_of_words(3, MIB, at), "the late sum");
        }
    });
}

#[test]
fn a_deadline_passes_while_nobody_waits() {
    let groups = local(2);
    let patient = groups[0].with_timeout(None).start().barrier();
    let hasty = groups[0].with_timeout(Duration::from_millis(50)).start().barrier();
    wait_until("the deadline has passed", || hasty.is_finished());
    assert_error(&hasty.wait().unwrap_err(), ErrorKind::Timeout, &["rank 1"]);
    assert_error(&patient.wait().unwrap_err(), ErrorKind::Timeout, &[]);
}

#[test]
fn abort_wakes_blocked_callers_and_futures_on_all_ranks() {
    let worlds = local(3);
    let groups: Vec<_> = worlds.iter().map(|world| world.subgroup(&[0, 1, 2]).unwrap()).collect();
    each(0..7, |thread| {
        let (group, from) = (&groups[thread % 3], (thread + 1) % 3);
        let error = match thread {
            0..3 => group.recv(&mut [0u8], from, 0).unwrap_err(),
            3..6 => block_on(group.start().recv([0u8], from, 1)).unwrap_err(),
            _ => {
                wait_until("all have called", || {
                    groups.iter().all(|group| group.counters().unwrap().calls == 2)
                });
                return group.abort("the loss is NaN");
            }
        };
        assert_error(&error, ErrorKind::Aborted, &["the loss is NaN", "rank 0"]);
    });
    each(&worlds, |world| check_all_reduce(world, 10, 0).unwrap());
}

#[test]
fn a_group_of_one_keeps_a_deadline_while_it_is_only_awaited() {
    let alone = local(1).remove(0).with_timeout(Duration::from_millis(50));
    assert_error(&block_on(alone.start().recv([0u8], 0, 0)).unwrap_err(), ErrorKind::Timeout, &[]);
}

#[test]
fn a_receive_that_nothing_met_does_not_spoil_closing() {
    each(local(2), |group| {
        let posted = group.start().recv_any([0u8], 3);
        group.barrier().unwrap();
        group.close().unwrap();
        assert_error(&posted.wait().unwrap_err(), ErrorKind::Closed, &[]);
    });
}

/// The function is freed by whichever thread drives, and closing the subgroup then needs a driver.
#[test]
fn a_freed_operation_may_hold_the_last_handle_of_a_group_that_has_others_in_progress() {
    let worlds = local(2);
    let [first, second] = [0, 1].map(|rank| worlds[rank].subgroup(&[0, 1]).unwrap());
    let held = first.clone();
    let add = move |a: u32, b: u32| a + b + held.rank() as u32;
    drop(first.start().all_reduce(vec![1u32], Custom::new(add)));
    drop(sum(&first, 4 * MIB, 0));
    drop(first);
    thread::scope(|scope| {
        scope.spawn(|| worlds[0].barrier().unwrap());
        wait_until("rank 0 drives", || !worlds[0].counters().unwrap().waiting.is_zero());
        second.all_reduce(&mut [1u32], Custom::new(|a: u32, b: u32| a + b)).unwrap();
        assert_same(
            &sum(&second, 4 * MIB, 0).wait().unwrap(),
            &sum_of_words(2, 4 * MIB, 0),
            "the sum",
        );
        worlds[1].barrier().unwrap();
    });
}

#[test]
fn a_wait_with_a_limit_leaves_the_operation_going() {
    let [early, late] = local(2).try_into().unwrap();
    let pending = sum(&early, 1000, 0);
    assert!(!pending.wait_for(Duration::ZERO) && !pending.wait_for(Duration::from_millis(20)));
    let other = sum(&late, 1000, 0);
    assert!(pending.wait_for(Duration::MAX) && pending.wait_for(Duration::ZERO));
    for pending in [pending, other] {
        assert_same(&pending.wait().unwrap(), &sum_of_words(2, 1000, 0), "after a limit");
    }
}

#[test]
fn an_attended_operation_goes_on_though_nobody_comes() {
    let [absent, present] = local(2).try_into().unwrap();
    let left = absent.start().attended().all_reduce(words(0, 4 * MIB, 0), Op::Sum);
    let sums = sum(&present, 4 * MIB, 0).wait().unwrap();
    assert_same(&sums, &sum_of_words(2, 4 * MIB, 0), "with an absent peer");
    assert_same(&left.wait().unwrap(), &sums, "on the absent peer");
}
