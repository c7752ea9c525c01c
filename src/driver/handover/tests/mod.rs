//! The hand-over protocol under loom, which tries the orders of a model's threads.
//!
//! No wait times out unless a model allows an idle interval to, so loom reports a lost wake-up as a deadlock.
//! In every model the fake engine also checks that no thread drives while a caller sleeps as the driver, and
//! that nothing touches the engine after a panic. `.ci/planted-bugs.sh handover` shows that the models can
//! fail.

mod fake;
mod primitives;
mod rank;

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use fake::{Op, panic_quietly};
use rank::{Latch, Rank, explore};

#[test]
fn events_wake_a_sleeping_caller() {
    explore(4, |rank| {
        let caller = rank.spawn(|rank| rank.call(Op::Event(1)).unwrap());
        rank.post(0);
        rank.post(1);
        caller.join().unwrap();
    });
}

#[test]
fn a_sleeping_caller_drives_what_another_submits() {
    explore(4, |rank| {
        let caller = rank.spawn(|rank| rank.call(Op::Receive).unwrap());
        rank.call(Op::Send).unwrap();
        rank.connection.write_from_peer();
        caller.join().unwrap();
    });
}

#[test]
fn a_waiting_caller_takes_over_from_one_that_leaves() {
    explore(2, |rank| {
        let first = rank.spawn(|rank| {
            rank.call(Op::Event(0)).unwrap();
            rank.connection.write_from_peer();
        });
        let second = rank.spawn(|rank| rank.call(Op::Receive).unwrap());
        rank.post(0);
        first.join().unwrap();
        second.join().unwrap();
    });
}

/// The driver leaves with no operation having ended, so only its leaving can wake the other caller.
#[test]
fn a_waiting_caller_takes_over_from_one_that_gives_up() {
    explore(5, |rank| {
        let caller = rank.spawn(|rank| rank.call(Op::Receive).unwrap());
        let gave_up = rank.lock.with(|guard| {
            // Only a driver sees its deadline pass here, since no wait on the condvar times out.
            let limit =
                if guard.state.caller_drives { Duration::ZERO } else { guard.lock.spin.limit };
            guard.wait_until(|_| false, Some(guard.now() + limit))
        });
        gave_up.unwrap();
        rank.connection.write_from_peer();
        caller.join().unwrap();
    });
}

#[test]
fn an_unattended_operation_ends_with_no_caller() {
    explore(3, |rank| {
        rank.with_progress_thread(|| {
            let received = rank.start_latched(Op::Receive);
            rank.start_latched(Op::Send).wait();
            rank.connection.write_from_peer();
            received.wait();
        });
    });
}

#[test]
fn a_driving_caller_leaves_an_unattended_operation_to_the_progress_thread() {
    explore(1, |rank| {
        rank.with_progress_thread(|| {
            let caller = rank.spawn(|rank| rank.call(Op::Event(0)).unwrap());
            let received = rank.start_latched(Op::Receive);
            rank.post(0);
            caller.join().unwrap();
            rank.connection.write_from_peer();
            received.wait();
        });
    });
}

/// The preempted thread may wake late, and must not consume the caller's wake-up.
fn preempt_the_progress_thread(rank: &Rc<Rank>, op: Op, end_it: fn(&Rank)) {
    rank.with_progress_thread(|| {
        rank.start_latched(Op::Send).wait();
        let peer = rank.spawn(end_it);
        rank.call(op).unwrap();
        peer.join().unwrap();
    });
}

#[test]
fn a_caller_that_preempts_the_progress_thread_gets_its_event() {
    explore(2, |rank| preempt_the_progress_thread(rank, Op::Event(0), |rank| rank.post(0)));
}

#[test]
fn a_caller_that_preempts_the_progress_thread_gets_its_bytes() {
    explore(2, |rank| {
        preempt_the_progress_thread(rank, Op::Receive, |rank| rank.connection.write_from_peer());
    });
}

#[test]
fn a_caller_that_preempts_the_progress_thread_drives_what_another_submits() {
    explore(1, |rank| {
        rank.with_progress_thread(|| {
            let handled = rank.start_latched(Op::Event(0));
            rank.post(0);
            handled.wait();
            let caller = rank.spawn(|rank| {
                rank.call(Op::Send).unwrap();
                rank.connection.write_from_peer();
            });
            rank.call(Op::Receive).unwrap();
            caller.join().unwrap();
        });
    });
}

/// Runs a model of the suspended progress thread, and checks that some order of the threads suspends it.
fn explore_suspension(preemptions: usize, model: fn(&Rc<Rank>)) {
    let reached = Arc::new(AtomicBool::new(false));
    let seen = Arc::clone(&reached);
    explore(preemptions, move |rank| {
        model(rank);
        seen.fetch_or(rank.lock.parker.update(|wakes| wakes.was_suspended), Relaxed);
    });
    assert!(reached.load(Relaxed), "the progress thread was never suspended");
}

#[test]
fn the_progress_thread_takes_over_after_suspension() {
    explore_suspension(2, |rank| {
        rank.with_progress_thread(|| {
            let caller = rank.spawn(|rank| rank.call(Op::Receive).unwrap());
            rank.allow_intervals(2);
            rank.connection.write_from_peer();
            caller.join().unwrap();
            // Unlike `start`, `peek` does not request the progress thread.
            let handled = Latch::default();
            rank.lock.peek(|engine| engine.submit(Op::Event(0), Some(Box::new(handled.opener()))));
            rank.post(0);
            // The first interval may have begun before the caller left.
            rank.allow_intervals(2);
            handled.wait();
        });
    });
}

#[test]
fn stop_ends_the_progress_thread_while_a_caller_drives() {
    explore_suspension(2, |rank| {
        let caller = rank.spawn(|rank| rank.call(Op::Receive).unwrap());
        rank.with_progress_thread(|| rank.allow_intervals(2));
        rank.connection.write_from_peer();
        caller.join().unwrap();
    });
}

#[test]
fn stop_ends_the_progress_thread_while_it_is_parked_or_drives() {
    explore(4, |rank| {
        rank.with_progress_thread(|| {
            rank.allow_intervals(1);
            rank.start(Op::Stalled, || {});
        });
    });
}

/// Starts an operation whose callback makes a blocking call, and returns a latch for the end of that call.
fn start_with_calling_callback(rank: &Rc<Rank>) -> Latch {
    let (inner, called) = (Rc::clone(rank), Latch::default());
    let open = called.opener();
    rank.start(Op::Send, move || {
        inner.call(Op::Event(0)).unwrap();
        open();
    });
    called
}

#[test]
fn a_callback_on_the_progress_thread_may_make_a_blocking_call() {
    explore(3, |rank| {
        rank.with_progress_thread(|| {
            let called = start_with_calling_callback(rank);
            rank.post(0);
            called.wait();
        });
    });
}

#[test]
fn a_callback_on_a_caller_may_make_a_blocking_call() {
    explore(4, |rank| {
        let caller = rank.spawn(|rank| rank.call(Op::Receive).unwrap());
        let called = start_with_calling_callback(rank);
        rank.post(0);
        called.wait();
        rank.connection.write_from_peer();
        caller.join().unwrap();
    });
}

#[test]
fn a_panic_in_a_callback_harms_neither_the_engine_nor_other_callbacks() {
    explore(2, |rank| {
        rank.with_progress_thread(|| {
            rank.start(Op::Event(0), || panic_quietly());
            let handled = rank.start_latched(Op::Event(1));
            rank.post(0);
            rank.post(1);
            handled.wait();
            rank.call(Op::Send).unwrap();
        });
    });
}

/// Makes a call that only a panic can end, and checks that the hook ran first.
fn call_until_panic(rank: &Rank, op: Op) {
    assert_eq!(rank.call(op).unwrap_err().to_string(), super::panic_fault().to_string());
    assert_eq!(rank.record.panic_hooks.get(), 1, "a waiter returned before the hook ran");
}

#[test]
fn a_panic_in_a_call_releases_the_driver_and_the_waiter() {
    explore(5, |rank| {
        rank.lock.peek(|engine| engine.hook_panics = true);
        let callers =
            [Op::Stalled, Op::Receive].map(|op| rank.spawn(move |rank| call_until_panic(rank, op)));
        rank.lock.with::<()>(|_| panic_quietly()).unwrap_err();
        callers.into_iter().for_each(|caller| caller.join().unwrap());
        assert!(rank.lock.peek(|engine| engine.has_ended(Op::Stalled)).is_none());
    });
}

#[test]
fn a_second_panic_does_not_run_the_hook_again() {
    explore(5, |rank| {
        let caller = rank.spawn(|rank| {
            let outcome = rank.lock.with::<()>(|guard| {
                let _ = guard.wait_until(|_| false, None);
                panic_quietly()
            });
            outcome.unwrap_err();
        });
        call_until_panic(rank, Op::Panic);
        caller.join().unwrap();
    });
}

#[test]
fn a_panic_in_any_driver_runs_the_hook_and_its_callbacks() {
    explore(2, |rank| {
        let hooked = Latch::default();
        rank.lock.peek(|engine| engine.after_panic = Some(Box::new(hooked.opener())));
        rank.with_progress_thread(|| {
            let caller = rank.spawn(|rank| call_until_panic(rank, Op::Stalled));
            rank.start(Op::Panic, || {});
            hooked.wait();
            caller.join().unwrap();
        });
    });
}

#[test]
fn a_panic_in_a_call_leaves_the_progress_thread_off_the_engine() {
    explore(3, |rank| {
        rank.with_progress_thread(|| {
            rank.start(Op::Stalled, || {});
            call_until_panic(rank, Op::Panic);
        });
    });
}
