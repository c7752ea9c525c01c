//! Sends and receives.

use std::time::Duration;

use ringway::{ErrorKind, Group, Joined, OutOfPlace};

use crate::assert_error;
use crate::common::threads::{each, local};
use crate::common::{MIB, assert_same, check_all_reduce, words};

fn length(index: usize) -> usize {
    [1, 300_000, 0, 17, 2048, 65_537, 3][index % 7]
}

fn expect(group: &Group, from: usize, tag: u64, index: usize) {
    let mut values = vec![0; length(index)];
    group.recv(&mut values, from, tag).unwrap();
    assert_same(
        &values,
        &words(from, length(index), index),
        &format!("message {index} from {from}"),
    );
}

#[test]
fn order_holds_per_pair_and_tag_while_tags_are_taken_in_any_order() {
    const TAGS: [u64; 3] = [0, 1 << 32, u64::MAX];
    each(&local(3), |group| {
        let send = |index: usize, to| {
            group.start().send(words(group.rank(), length(index), index), to, TAGS[index % 3])
        };
        let sends: Vec<_> = (0..90).map(|at| send(at / 3, at % 3)).collect();
        check_all_reduce(group, 1000, 0).unwrap();
        for from in 0..3 {
            for tag in [2, 0, 1] {
                (tag..30).step_by(3).for_each(|index| expect(group, from, TAGS[tag], index));
            }
        }
        sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
    });
}

#[test]
fn a_receive_may_take_shorter_messages_and_never_a_longer_one() {
    const ROOM: usize = 300_000;
    let groups = local(2);
    let receive = |from| groups[0].start().take_shorter().recv(vec![9; ROOM], from, 0);
    for (index, from) in (0..14).flat_map(|index| [(index, 0), (index, 1)]) {
        let mut expected = words(from, length(index), index);
        let posted = (index < 7).then(|| receive(from));
        let sending = groups[from].start().send(expected.clone(), 0, 0);
        expected.resize(ROOM, 9);
        let received = posted.unwrap_or_else(|| receive(from)).wait().unwrap();
        assert_same(&received, &expected, &format!("message {index} from {from}"));
        sending.wait().unwrap();
    }
    let _sending = groups[1].start().send(words(1, ROOM + 1, 0), 0, 0);
    assert_eq!(receive(1).wait().unwrap_err().kind(), ringway::ErrorKind::Mismatch);
}

#[test]
fn a_small_message_overtakes_thousands_with_another_tag() {
    let groups = local(2);
    let sends: Vec<_> =
        (0..3000u32).map(|at| groups[0].start().send(vec![at; 1000], 1, 0)).collect();
    let last = groups[0].start().send(vec![7u32], 1, 1);
    let mut values = vec![0u32; 1000];
    groups[1].recv(&mut values[..1], 0, 1).unwrap();
    assert_eq!(values[..1], last.wait().unwrap());
    for send in sends {
        groups[1].recv(&mut values, 0, 0).unwrap();
        assert_same(&values, &send.wait().unwrap(), "a message that waited");
    }
}

#[test]
fn recv_any_names_the_sender_by_its_rank_in_the_group() {
    each(&local(4), |world| {
        let group = world.subgroup(&[2, 3, 1, 0]).unwrap();
        for count in [2, 200_000] {
            if group.rank() > 0 {
                (0..5).for_each(|at| {
                    group.send(&words(group.rank(), count, at), 0, count as u64).unwrap()
                });
                continue;
            }
            let mut seen = [0; 4];
            for _ in 0..15 {
                let (values, from) =
                    group.start().recv_any(vec![0u32; count], count as u64).wait().unwrap();
                assert_same(&values, &words(from, count, seen[from]), "recv_any");
                seen[from] += 1;
            }
            assert_eq!(seen, [0, 5, 5, 5]);
        }
        group.barrier().unwrap();
    });
}

#[test]
fn send_recv_shifts_around_a_ring() {
    for size in [1, 2, 5] {
        each(&local(size), |group| {
            let (me, next, from) =
                (group.rank(), (group.rank() + 1) % size, (group.rank() + size - 1) % size);
            for round in 0..7 {
                let (mine, mut theirs) =
                    (words(me, length(me + round), round), vec![0; length(from + round)]);
                let (head, tail) = mine.split_at(mine.len() / 3);
                group
                    .send_recv(
                        &mut OutOfPlace(Joined(vec![head, tail]), &mut theirs),
                        next,
                        from,
                        0,
                    )
                    .unwrap();
                assert_same(&theirs, &words(from, theirs.len(), round), "send_recv");
                let flags = |rank| {
                    words(rank, length(round), 0)
                        .iter()
                        .map(|word| word & 1 == 1)
                        .collect::<Vec<_>>()
                };
                let both = OutOfPlace(flags(me), vec![false; length(round)]);
                assert_same(
                    &group.start().send_recv(both, next, from, 1).wait().unwrap().1,
                    &flags(from),
                    "bools",
                );
            }
        });
    }
}

#[test]
fn a_message_of_another_type_or_length_is_a_mismatch() {
    for (from, count) in [(0, 5), (0, MIB), (1, 5)] {
        let groups = local(2);
        let _sending = groups[from].start().send(vec![0u32; count], 1, 0);
        let error = groups[1].recv(&mut vec![0f32; count], from, 0).unwrap_err();
        assert_error(&error, ErrorKind::Mismatch, &["u32", "f32"]);
        let groups = local(2);
        let _sending = groups[from].start().send(vec![0u32; count], 1, 0);
        let error = groups[1].recv(&mut vec![0u32; count + 2], from, 0).unwrap_err();
        assert_error(&error, ErrorKind::Mismatch, &[&count.to_string(), &(count + 2).to_string()]);
        assert_error(&groups[0].barrier().unwrap_err(), ErrorKind::Mismatch, &[]);
    }
}

#[test]
fn a_peer_that_left_is_named_after_its_last_message() {
    for subgroup in [false, true] {
        let mut worlds = local(2);
        let mut groups = match subgroup {
            true => worlds.iter().map(|world| world.subgroup(&[0, 1]).unwrap()).collect(),
            false => std::mem::take(&mut worlds),
        };
        each(&groups, |group| group.barrier().unwrap());
        groups[1].send(&words(1, length(0), 0), 0, 0).unwrap();
        groups.pop();
        expect(&groups[0], 1, 0, 0);
        let error = groups[0].recv(&mut [0u8], 1, 0).unwrap_err();
        assert_error(&error, ErrorKind::RankLeft, &["rank 1"]);
    }
}

#[test]
fn a_large_send_and_a_recv_any_end_when_the_only_peer_leaves() {
    for sends in [true, false] {
        let mut groups = local(2);
        groups.pop();
        let error = match sends {
            true => groups[0].send(&vec![0u8; 16 * MIB], 1, 0).unwrap_err(),
            false => groups[0].recv_any(&mut [0u8], 0).unwrap_err(),
        };
        assert_error(&error, ErrorKind::RankLeft, &[]);
    }
}

#[test]
fn a_receive_that_times_out_names_its_peer_and_tag() {
    let groups = local(2);
    let error =
        groups[0].with_timeout(Duration::from_millis(50)).recv(&mut [0u8], 1, 4711).unwrap_err();
    assert_error(&error, ErrorKind::Timeout, &["rank 1", "4711"]);
}

#[test]
fn two_ranks_each_start_a_send_of_256_mib_and_then_receive() {
    each(&local(2), |group| {
        let (me, peer) = (group.rank() as u64, 1 - group.rank());
        let sending = group.start().send(Vec::from_iter(me..me + 32 * MIB as u64), peer, 0);
        let mut theirs = vec![0u64; 32 * MIB];
        group.recv(&mut theirs, peer, 0).unwrap();
        sending.wait().unwrap();
        assert!(theirs.into_iter().zip(peer as u64..).all(|(found, due)| found == due));
    });
}
