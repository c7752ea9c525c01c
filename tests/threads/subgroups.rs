//! Groups within groups.

use std::thread;

use ringway::{ErrorKind, Group, Op};

use crate::common::threads::{each, local};
use crate::common::{check_all_reduce, check_broadcast};

fn world_ranks(group: &Group) -> Vec<usize> {
    (0..group.size()).map(|rank| group.member(rank).unwrap().world_rank()).collect()
}

#[test]
fn overlapping_groups_work_at_once_from_different_threads() {
    let lists: [&[usize]; 5] = [&[0, 1, 2], &[4, 2, 0], &[1, 2, 3, 4], &[3], &[0, 1, 2]];
    each(local(5), |world| {
        let mine = lists.iter().filter(|list| list.contains(&world.rank()));
        let mut groups: Vec<_> =
            mine.map(|list| (world.subgroup(list).unwrap(), list.to_vec())).collect();
        groups.push((world, Vec::from_iter(0..5)));
        thread::scope(|scope| {
            for (group, list) in groups {
                scope.spawn(move || {
                    assert_eq!(world_ranks(&group), list);
                    for (round, count) in [1, 300_001, 7, 70_000].repeat(3).into_iter().enumerate()
                    {
                        check_all_reduce(&group, count, round).unwrap();
                        check_broadcast(&group, count, round % group.size()).unwrap();
                    }
                });
            }
        });
    });
}

#[test]
fn split_orders_by_key_then_rank_and_nests() {
    let found = each(local(6), |world| {
        let half = world.split(world.rank() % 2, usize::from(world.rank() < 2)).unwrap();
        let pair = half.split(half.rank() / 2, 0).unwrap();
        check_all_reduce(&pair, 1000, 0).unwrap();
        (world_ranks(&half), world_ranks(&pair))
    });
    assert_eq!(found[0], (vec![2, 4, 0], vec![0]));
    assert_eq!(found[5], (vec![3, 5, 1], vec![3, 5]));
}

#[test]
fn threads_that_split_groups_of_the_same_ranks_keep_their_data_apart() {
    each(local(4), |world| {
        let parents = [1, 1000].map(|value| (value, world.subgroup(&[0, 1, 2, 3]).unwrap()));
        each(parents, |(value, parent)| {
            for _ in 0..200 {
                for child in [parent.split(world.rank() % 2, 0), parent.subgroup(&[0, 1, 2, 3])] {
                    let (child, mut sum) = (child.unwrap(), [value]);
                    child.all_reduce(&mut sum, Op::Sum).unwrap();
                    assert_eq!(sum, [value * child.size()]);
                }
            }
        });
    });
}

#[test]
fn a_rank_may_use_thousands_of_groups_before_its_peer_has_made_them() {
    let worlds = local(2);
    let pair = |rank: usize| worlds[rank].subgroup(&[0, 1]).unwrap();
    let sums: Vec<_> = (0..3000).map(|at| pair(0).start().all_reduce([at], Op::Sum)).collect();
    each(&worlds, |world| world.barrier().unwrap());
    for (at, sum) in (0..).zip(sums) {
        assert_eq!(pair(1).start().all_reduce([1], Op::Sum).wait().unwrap(), [at + 1]);
        assert_eq!(sum.wait().unwrap(), [at + 1]);
    }
}

#[test]
fn a_bad_list_is_refused_with_its_cause() {
    let world = &local(3)[0];
    let cases: [(&[usize], &str); 4] = [
        (&[0, 3], "rank 3 is outside a group of 3"),
        (&[0, 1, 1], "rank 1 is listed twice"),
        (&[1, 2], "rank 0 is not in the list"),
        (&[], "rank 0 is not in the list"),
    ];
    for (list, cause) in cases {
        let error = world.subgroup(list).unwrap_err();
        assert!(
            error.kind() == ErrorKind::Argument && error.to_string().contains(cause),
            "{error}"
        );
    }
}

#[test]
fn lists_in_different_orders_are_a_mismatch() {
    for error in each(&local(2), |world| {
        world.subgroup(&[world.rank(), 1 - world.rank()]).unwrap().barrier().unwrap_err()
    }) {
        assert_eq!(error.kind(), ErrorKind::Mismatch);
        assert!(error.to_string().contains("in different orders"), "{error}");
    }
}

/// The failures are spread to rank 2 as well, which must not keep something for each.
#[test]
fn failed_subgroups_leave_the_world_alone() {
    each(local(3), |world| {
        for _ in (0..1500).filter(|_| world.rank() < 2) {
            let pair = world.subgroup(&[0, 1]).unwrap();
            let error = pair.all_reduce(&mut vec![0u8; 1 + world.rank()], Op::Sum).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
        }
        check_all_reduce(&world, 100_000, 0).unwrap();
        check_all_reduce(&world.subgroup(&[2, 1, 0]).unwrap(), 10, 0).unwrap();
    });
}

#[test]
fn a_subgroup_outlives_its_parent_but_a_closed_group_has_no_children() {
    each(local(3), |world| {
        let (handle, all) = (world.clone(), world.subgroup(&[2, 0, 1]).unwrap());
        world.close().unwrap();
        assert_eq!(handle.subgroup(&[0, 1, 2]).unwrap_err().kind(), ErrorKind::Closed);
        check_all_reduce(&all, 100_000, 0).unwrap();
        all.close().unwrap();
    });
}

#[test]
fn a_member_that_dropped_the_subgroup_is_named_by_its_number_in_the_world() {
    each(local(3), |world| {
        if world.rank() > 0 {
            let pair = world.subgroup(&[2, 1]).unwrap();
            if world.rank() == 1 {
                let error = pair.barrier().unwrap_err();
                assert_eq!((error.kind(), error.rank()), (ErrorKind::RankLeft, Some(2)), "{error}");
            }
        }
        world.barrier().unwrap();
    });
}
