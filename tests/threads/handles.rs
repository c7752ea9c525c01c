//! `Group` as a Rust value: cloned, sent, dropped, closed, and used under a runtime.

use ringway::{Error, ErrorKind, Group, Op, OutOfPlace};

use crate::common::threads::{config, each, local};
use crate::common::{ALGORITHMS, MIB, check_all_reduce, check_broadcast};

const _: () = {
    const fn shareable<T: Clone + Send + Sync + 'static>() {}
    const fn error<T: std::error::Error>() {}
    shareable::<Group>();
    shareable::<Error>();
    error::<Error>();
};

#[test]
fn a_clone_works_from_another_thread_and_outlives_the_original() {
    each(local(3), |group| {
        for iteration in 0..10 {
            check_all_reduce(&group, 1000, 2 * iteration).unwrap();
            each([group.clone()], |clone| {
                check_all_reduce(&clone, 1000, 2 * iteration + 1).unwrap()
            });
        }
        let clone = group.clone();
        drop(group);
        check_all_reduce(&clone, 1000, 20).unwrap();
    });
}

#[test]
fn threads_may_call_one_group_at_once() {
    each(&local(3), |group| {
        each([group; 3], |group| {
            for _ in 0..200 {
                let mut values = [group.rank() + 1; 50];
                group.all_reduce(&mut values, Op::Sum).unwrap();
                assert_eq!(values, [6; 50]);
            }
        });
    });
}

#[test]
fn close_ends_every_handle_and_does_not_wait_for_the_peers_to_close() {
    let groups = local(3);
    each(&groups, |group| group.barrier().unwrap());
    for group in groups {
        let other_handle = group.clone();
        group.close().unwrap();
        assert_eq!(other_handle.barrier().unwrap_err().kind(), ErrorKind::Closed);
        other_handle.close().unwrap();
    }
}

#[test]
fn what_a_returned_call_sent_survives_the_senders_drop() {
    for (algorithm, _) in ALGORITHMS {
        for count in [1, 3000, MIB] {
            let job = || config().algorithm(algorithm).build_local(5).unwrap();
            each(job(), |group| check_broadcast(&group, count, 2).unwrap());
            each(job(), |group| check_all_reduce(&group, count, 0).unwrap());
        }
    }
}

#[test]
fn a_small_broadcast_is_received_after_its_root_has_gone() {
    let groups = local(2);
    each(&groups, |group| group.barrier().unwrap());
    for group in groups {
        each([group], |group| check_broadcast(&group, 4, 0).unwrap());
    }
}

#[test]
fn a_group_is_built_used_and_dropped_inside_a_runtime() {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let groups = runtime().block_on(async { local(3) });
    each(groups, |group| {
        runtime().block_on(async {
            check_all_reduce(&group, 100_000, 0).unwrap();
            let clone = group.clone();
            tokio::task::spawn_blocking(move || clone.barrier()).await.unwrap().unwrap();
            tokio::spawn(async move { check_broadcast(&group, 10, 1) }).await.unwrap().unwrap();
        });
    });
}

#[test]
fn slice_arguments_reborrow() {
    fn step(group: &Group, values: &mut [u32], total: &mut [u32]) -> ringway::Result<()> {
        group.broadcast(values, 1)?;
        group.all_reduce(values, Op::Sum)?;
        group.all_reduce(&mut values[1..], Op::Sum)?;
        group.all_reduce(&mut OutOfPlace(&*values, &mut *total), Op::Sum)?;
        group.all_reduce(total, Op::Sum)
    }
    each(&local(2), |group| {
        let (mut values, mut total) = ([group.rank() as u32; 2], [0; 2]);
        step(group, &mut values, &mut total).unwrap();
        assert_eq!((values, total), ([2, 4], [8, 16]));
    });
}
