//! Started operations on borrowed memory.

use std::panic::{self, AssertUnwindSafe};

use ringway::{ErrorKind, Op, OutOfPlace};

use crate::assert_error;
use crate::common::threads::{each, local};
use crate::common::{MIB, assert_same, sum_of_words, wait_until, words};

#[test]
fn buckets_are_reduced_while_the_rest_is_filled_whatever_becomes_of_their_handles() {
    each(&local(3), |group| {
        let (input, mut flat) = (words(group.rank(), MIB, 0), vec![0; MIB]);
        let reduced = group.scope(|scope| {
            for (index, (bucket, input)) in
                flat.chunks_mut(100_000).zip(input.chunks(100_000)).enumerate()
            {
                bucket.copy_from_slice(input);
                let handle = scope.all_reduce(bucket, Op::Sum);
                match index % 4 {
                    0 => std::mem::forget(handle),
                    1 => wait_until("it has ended with no call", || handle.is_finished()),
                    2 => assert_eq!(handle.wait().unwrap().len(), input.len()),
                    _ => {}
                }
            }
        });
        reduced.unwrap();
        assert_same(&flat, &sum_of_words(3, MIB, 0), "the buckets");
    });
}

#[test]
fn every_operation_can_be_scoped_and_a_dropped_receive_is_completed() {
    each(&local(2), |group| {
        let (me, mine) = (group.rank(), [group.rank() + 1]);
        let (mut one, mut two) = ([mine; 5], [[10 * mine[0], 10 * mine[0] + 1]; 4]);
        let (
            [broadcast, reduced, scattered, share, received],
            [gathered, everywhere, exchanged, blocks],
        ) = (&mut one, &mut two);
        let done = group.scope(|scope| {
            scope.recv(received, 1 - me, 0);
            scope.broadcast(broadcast, 1);
            scope.reduce(reduced, Op::Sum, 0);
            scope.scatter(OutOfPlace(&*blocks, scattered), 0);
            scope.reduce_scatter(OutOfPlace(&*blocks, share), Op::Sum);
            scope.gather(OutOfPlace(&mine, gathered), 1);
            scope.all_gather(OutOfPlace(&mine, everywhere));
            scope.all_to_all(exchanged);
            scope.send(&mine, 1 - me, 0);
        });
        done.unwrap();
        assert_eq!(one.concat(), [[2, 3, 10, 30, 2], [2, 2, 11, 32, 1]][me]);
        assert_eq!(two[..3], [[[10, 11], [1, 2], [10, 20]], [[1, 2], [1, 2], [11, 21]]][me]);
    });
}

#[test]
fn a_failure_is_reported_by_its_handle_or_else_by_the_scope() {
    let (group, mut values) = (local(1).remove(0), [1.0f32]);
    let seen = group.scope(|scope| scope.broadcast(&mut values, 7).wait().map(drop)).unwrap();
    assert_error(&seen.unwrap_err(), ErrorKind::Argument, &["root"]);
    assert_error(
        &group.scope(|scope| _ = scope.broadcast(&mut values, 7)).unwrap_err(),
        ErrorKind::Argument,
        &["root"],
    );
}

#[test]
fn a_panic_aborts_the_group_and_leaves_no_operation_on_the_buffers() {
    let ([first, second], mut values) = (<[_; 2]>::try_from(local(2)).unwrap(), vec![1u8; MIB]);
    let body = AssertUnwindSafe(|| {
        first.scope(|scope| {
            scope.recv(&mut values, 1, 0);
            panic!("the loss is NaN");
        })
    });
    assert_eq!(panic::catch_unwind(body).unwrap_err().downcast_ref(), Some(&"the loss is NaN"));
    assert_error(
        &second.send(&vec![2u8; MIB], 0, 0).unwrap_err(),
        ErrorKind::Aborted,
        &["rank 0", "panicked in a scope"],
    );
    assert_same(&values, &vec![1; MIB], "the buffer");
}

#[test]
fn destructors_that_panic_do_not_end_a_scope_before_its_operations() {
    struct Panics([u8; 1]);
    impl AsMut<[u8]> for Panics {
        fn as_mut(&mut self) -> &mut [u8] {
            &mut self.0
        }
    }
    impl Drop for Panics {
        fn drop(&mut self) {
            assert!(std::thread::panicking(), "in a destructor");
        }
    }
    let (group, mut values) = (local(1).remove(0), [1u8]);
    let body = AssertUnwindSafe(|| {
        group.scope(|scope| {
            scope.broadcast(Panics([0]), 0);
            scope.recv(&mut values, 0, 0);
            Panics([0])
        })
    });
    assert!(panic::catch_unwind(body).is_err());
    assert_error(&group.check().unwrap_err(), ErrorKind::Aborted, &["panicked in a scope"]);
}
