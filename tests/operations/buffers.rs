//! The ways to hand over memory, and types that are only moved.

use std::fmt::Debug;

use ringway::{Group, Joined, Op, OutOfPlace, Plain, Target, Uneven};

use crate::common::threads::{config, each, local};
use crate::common::{ALGORITHMS, assert_same, noise};

#[test]
fn joined_and_uneven_buffers_can_be_lent_and_used_again() {
    each(&local(2), |group| {
        let me = group.rank() as u32;
        let input = Joined(vec![vec![me], vec![10, 20]]);
        let mut output = Joined(vec![vec![0, 0], vec![0]]);
        group.all_reduce(&mut OutOfPlace(&input, &mut output), Op::Sum).unwrap();
        assert_eq!(output.0.concat(), [1, 20, 40]);

        let (mine, mut all) = (vec![me + 5; group.rank() + 1], Uneven(&mut output, [1, 2]));
        group.all_gather(&mut OutOfPlace(&mine, &mut all)).unwrap();
        let mut shard = vec![0; mine.len()];
        group.reduce_scatter(&mut OutOfPlace(&all, &mut shard), Op::Sum).unwrap();
        assert_eq!(shard, vec![2 * (me + 5); mine.len()]);
    });
}

#[test]
fn any_target_serves_in_place() {
    fn sum(group: &Group, values: &mut (impl Target<u8> + ?Sized)) {
        group.all_reduce(values, Op::Sum).unwrap();
    }
    each(&local(2), |group| {
        let mut values = [1, 2, 3];
        sum(group, &mut values[1..]);
        sum(group, &mut Joined(values.chunks_mut(2).collect()));
        assert_eq!(values, [2, 8, 12]);
    });
}

/// Blocks of `count`, cut into slices of 7 elements, through the collectives that relay them.
fn check_moves<T: Plain + PartialEq + Debug>(group: &Group, count: usize, make: fn(u64) -> T) {
    let (me, size) = (group.rank(), group.size());
    let what = format!("{count} of {} on {group:?}", std::any::type_name::<T>());
    let block = |from, to| (0..count).map(move |at| make(noise(from, at, to)));
    let sent_by = |rank| Vec::from_iter((0..size).flat_map(|to| block(rank, to)));
    let sent_to = |rank| Vec::from_iter((0..size).flat_map(|from| block(from, rank)));

    let mut all = sent_by(me);
    group.all_to_all(&mut Joined(all.chunks_mut(7).collect())).unwrap();
    assert_same(&all, &sent_to(me), &format!("all_to_all of {what}"));
    group.broadcast(&mut all, 1).unwrap();
    assert_same(&all, &sent_to(1), &format!("broadcast of {what}"));

    let mut mine = Vec::from_iter(block(size, 0));
    group.scatter(&mut OutOfPlace(sent_by(me), &mut mine), 2).unwrap();
    group.gather(&mut OutOfPlace(&mine, &mut all), 3).unwrap();
    assert_same(&all, &if me == 3 { sent_by(2) } else { sent_to(1) }, &format!("gather of {what}"));
    group.all_gather(&mut OutOfPlace(block(me, 0).collect::<Vec<_>>(), &mut all)).unwrap();
    assert_same(&all, &sent_to(0), &format!("all_gather of {what}"));

    let (next, previous) = ((me + 1) % size, (me + size - 1) % size);
    let mut both = OutOfPlace(sent_by(me), Joined(all.chunks_mut(7).collect()));
    group.send_recv(&mut both, next, previous, 0).unwrap();
    assert_same(&all, &sent_by(previous), &format!("send_recv of {what}"));
}

#[test]
fn odd_huge_and_checked_types_are_moved_whole() {
    for (algorithm, _) in ALGORITHMS {
        each(&config().algorithm(algorithm).build_local(5).unwrap(), |group| {
            for count in [1, 100_003] {
                check_moves(group, count, |bits| {
                    [bits as u8, (bits >> 8) as u8, (bits >> 16) as u8]
                });
                check_moves(group, count, |bits| char::from(bits as u8));
            }
            check_moves(group, 5, |bits| [bits; 8191]);
        });
    }
}
