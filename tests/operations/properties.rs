//! Seeded calls of every collective, against a plain reference.

use std::fmt::Debug;

use ringway::{Buffers, Element, Group, Joined, Op, OutOfPlace, Result, Uneven, bf16, f16};

use crate::common::threads::{config, each, local};
use crate::common::{ALGORITHMS, MIB, assert_same, noise};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    AllReduce,
    Broadcast,
    Reduce,
    AllGather,
    ReduceScatter,
    Gather,
    Scatter,
    AllToAll,
}
use Kind::*;

const KINDS: [Kind; 8] =
    [AllReduce, Broadcast, Reduce, AllGather, ReduceScatter, Gather, Scatter, AllToAll];

#[derive(Debug)]
struct Case {
    seed: usize,
    kind: Kind,
    size: usize,
    root: usize,
    count: usize,
    in_place: bool,
    uneven: bool,
}

/// How to make values of a type, and an operation on them that is exact in any order.
struct Values<T> {
    make: fn(u64) -> T,
    op: Op,
    fold: fn(T, T) -> T,
}

const WORDS: Values<u32> =
    Values { make: |bits| bits as u32, op: Op::Sum, fold: u32::wrapping_add };

/// Makes the call, given an input unless it is in place, and returns both buffers.
type Caller<T> = fn(&Group, &Case, Op, Vec<T>, Vec<T>) -> Result<(Vec<T>, Vec<T>)>;

impl Case {
    fn new(seed: usize, kind: Kind, size: usize, count: usize, form: usize) -> Self {
        let uneven = form & 2 != 0 && !matches!(kind, AllReduce | Broadcast | Reduce);
        let root = noise(20, 0, seed) as usize % size;
        Self { seed, kind, size, root, count, in_place: form & 1 != 0, uneven }
    }

    /// The length of block `block` of the input of `rank`.
    fn block(&self, rank: usize, block: usize) -> usize {
        let (a, b) = match self.kind {
            // One buffer has one list of counts.
            AllToAll if self.in_place => (rank.min(block), rank.max(block)),
            AllToAll => (rank, block),
            _ => (0, block),
        };
        let bits = noise(30 + a, b, self.seed) as usize;
        match (self.uneven, bits % 4) {
            (false, _) => self.count,
            (true, 0) => 0,
            (true, _) => (bits >> 8) % (2 * self.count + 1),
        }
    }

    fn counts(&self, rank: usize) -> [Vec<usize>; 2] {
        let sent: Vec<_> = (0..self.size).map(|to| self.block(rank, to)).collect();
        match self.kind {
            AllToAll => [sent, (0..self.size).map(|from| self.block(from, rank)).collect()],
            _ => [sent.clone(), sent],
        }
    }

    /// The buffer that the call writes, as it is before and after, and the input if there is one.
    fn reference<T: Copy>(&self, me: usize, values: &Values<T>) -> [Vec<T>; 3] {
        let fill = |rank, block: usize, len: usize| -> Vec<T> {
            (0..len).map(|at| (values.make)(noise(rank * 10 + block, at, self.seed))).collect()
        };
        let block = |rank, block| fill(rank, block, self.block(rank, block));
        let all =
            |part: &dyn Fn(usize) -> Vec<T>| (0..self.size).flat_map(part).collect::<Vec<_>>();
        let reduced = |index| {
            let fold = |a: Vec<T>, b: Vec<T>| {
                a.into_iter().zip(b).map(|(a, b)| (values.fold)(a, b)).collect()
            };
            (0..self.size).map(|rank| block(rank, index)).reduce(fold).unwrap()
        };
        let junk = |len| fill(99, 0, len);
        let (root, whole) = (me == self.root, || all(&|index| block(me, index)));
        let (input, output) = match self.kind {
            AllReduce => (Some(block(me, 0)), Some(reduced(0))),
            Broadcast => (root.then(|| block(me, 0)), Some(block(self.root, 0))),
            Reduce => (Some(block(me, 0)), root.then(|| reduced(0))),
            AllGather | Gather => {
                let gets = root || self.kind == AllGather;
                (Some(block(me, me)), gets.then(|| all(&|rank| block(rank, rank))))
            }
            ReduceScatter => (Some(whole()), Some(reduced(me))),
            Scatter => (root.then(whole), Some(block(self.root, me))),
            AllToAll => (Some(whole()), Some(all(&|rank| block(rank, me)))),
        };
        if !self.in_place {
            // A side that the rank has no use for is empty or of any length, and is left alone.
            let unused = || junk(self.seed % 3);
            let before = output.as_ref().map_or_else(unused, |output| junk(output.len()));
            return [before.clone(), output.unwrap_or(before), input.unwrap_or_else(unused)];
        }
        let with_mine = |mut all: Vec<T>, mine: &[T]| {
            let start: usize = (0..me).map(|index| self.block(me, index)).sum();
            all[start..][..mine.len()].copy_from_slice(mine);
            all
        };
        let (before, after) = match (self.kind, input, output) {
            (AllGather | Gather, Some(input), Some(output)) => {
                (with_mine(junk(output.len()), &input), output)
            }
            (ReduceScatter | Scatter, Some(input), Some(output)) => {
                (input.clone(), with_mine(input, &output))
            }
            (_, Some(input), Some(output)) => (input, output),
            (_, Some(input), None) => (input.clone(), input),
            (_, None, output) => (junk(output.as_ref().unwrap().len()), output.unwrap()),
        };
        [before, after, Vec::new()]
    }

    fn check<T: Element + PartialEq + Debug>(
        &self,
        group: &Group,
        values: &Values<T>,
        call: Caller<T>,
    ) {
        let what = format!("{self:?} of {} on {group:?}", std::any::type_name::<T>());
        let [before, after, input] = self.reference(group.rank(), values);
        let result = call(group, self, values.op, input.clone(), before);
        let (lent, found) = result.unwrap_or_else(|error| panic!("{what}: {error}"));
        assert_same(&found, &after, &what);
        assert_same(&lent, &input, &format!("the input of {what}"));
    }
}

fn blocking<T: Element, B: Buffers<T>>(
    group: &Group,
    case: &Case,
    op: Op,
    mut buffers: B,
) -> Result<B> {
    match case.kind {
        AllReduce => group.all_reduce(&mut buffers, op),
        Broadcast => group.broadcast(&mut buffers, case.root),
        Reduce => group.reduce(&mut buffers, op, case.root),
        AllGather => group.all_gather(&mut buffers),
        ReduceScatter => group.reduce_scatter(&mut buffers, op),
        Gather => group.gather(&mut buffers, case.root),
        Scatter => group.scatter(&mut buffers, case.root),
        AllToAll => group.all_to_all(&mut buffers),
    }?;
    Ok(buffers)
}

/// Each rank draws for itself whether to block or to start.
fn either<B: Buffers<u32> + Send + 'static>(
    group: &Group,
    case: &Case,
    op: Op,
    buffers: B,
) -> Result<B> {
    if noise(group.rank(), 77, case.seed) & 16 == 0 {
        return blocking(group, case, op, buffers);
    }
    let start = group.start();
    let pending = match case.kind {
        AllReduce => start.all_reduce(buffers, op),
        Broadcast => start.broadcast(buffers, case.root),
        Reduce => start.reduce(buffers, op, case.root),
        AllGather => start.all_gather(buffers),
        ReduceScatter => start.reduce_scatter(buffers, op),
        Gather => start.gather(buffers, case.root),
        Scatter => start.scatter(buffers, case.root),
        AllToAll => start.all_to_all(buffers),
    };
    pending.wait()
}

fn plain<T: Element>(
    group: &Group,
    case: &Case,
    op: Op,
    input: Vec<T>,
    output: Vec<T>,
) -> Result<(Vec<T>, Vec<T>)> {
    if case.in_place {
        return Ok((input, blocking(group, case, op, output)?));
    }
    blocking(group, case, op, OutOfPlace(input, output)).map(|OutOfPlace(a, b)| (a, b))
}

/// Cuts both buffers, in places that differ between ranks.
fn joined(
    group: &Group,
    case: &Case,
    op: Op,
    input: Vec<u32>,
    output: Vec<u32>,
) -> Result<(Vec<u32>, Vec<u32>)> {
    let cut = |values: Vec<u32>, side: usize| {
        let draw = |index| noise(group.rank() * 2 + side + 200, index, case.seed) as usize;
        let mut edges: Vec<_> = (0..[0, 1, 5, 90][draw(999) % 4])
            .map(|index| draw(index) % (values.len() + 1))
            .collect();
        edges.extend([0, values.len()]);
        edges.sort_unstable();
        Joined(edges.windows(2).map(|edge| values[edge[0]..edge[1]].to_vec()).collect())
    };
    let (input, output, [sent, received]) =
        (cut(input, 0), cut(output, 1), case.counts(group.rank()));
    let (input, output) = match (case.in_place, case.uneven) {
        (true, false) => (input, either(group, case, op, output)?),
        (true, true) => (input, either(group, case, op, Uneven(output, received))?.0),
        (false, false) => {
            either(group, case, op, OutOfPlace(input, output)).map(|both| (both.0, both.1))?
        }
        (false, true) => {
            let both =
                either(group, case, op, OutOfPlace(Uneven(input, sent), Uneven(output, received)))?;
            (both.0.0, both.1.0)
        }
    };
    Ok((input.0.concat(), output.0.concat()))
}

/// Every collective in its four forms, with about this many elements in a block.
fn check_forms(group: &Group, count: usize, round: usize) {
    for (index, kind) in KINDS.into_iter().enumerate() {
        for form in 0..4 {
            Case::new(round * 32 + index * 4 + form, kind, group.size(), count, form)
                .check(group, &WORDS, joined);
        }
    }
}

#[test]
fn every_form_is_right_under_every_algorithm_on_1_to_9_ranks() {
    for (index, (algorithm, name)) in ALGORITHMS.into_iter().enumerate() {
        for size in 1..=9 {
            println!("{name} on {size} ranks");
            each(config().algorithm(algorithm).build_local(size).unwrap(), |group| {
                for (round, count) in [0, 1, size - 1, 37, 2500].into_iter().enumerate() {
                    check_forms(&group, count, (index * 10 + size) * 5 + round);
                }
                group.barrier().unwrap();
            });
        }
    }
}

#[test]
fn every_form_is_right_with_mebibytes() {
    for ((algorithm, name), size) in ALGORITHMS.into_iter().zip([4, 3, 5, 3, 6, 2]) {
        println!("{name} on {size} ranks");
        each(&config().algorithm(algorithm).build_local(size).unwrap(), |group| {
            check_forms(group, 3 * MIB / 4 / size + 1, size);
        });
    }
}

fn check_type<T: Element + PartialEq + Debug>(group: &Group, values: Values<T>) {
    for (round, count) in [1, 33, 9001 / group.size()].into_iter().enumerate() {
        for (index, kind) in KINDS.into_iter().enumerate() {
            let seed = round * 8 + index;
            Case::new(seed, kind, group.size(), count, (round + index) % 2)
                .check(group, &values, plain);
        }
    }
}

#[test]
fn every_collective_is_right_for_every_element_type_on_1_to_9_ranks() {
    (1..=9).for_each(check_types);
}

fn check_types(size: usize) {
    each(&local(size), |group| {
        macro_rules! check {
            ($($type:ty),*) => {$(
                check_type(group, Values { make: |bits| bits as $type, op: Op::Sum, fold: <$type>::wrapping_add });
            )*};
        }
        check!(i8, i16, i32, i64, isize, u8, u16, u32, u64, usize);
        let op = Op::Sum;
        check_type(group, Values { make: |bits| (bits % 999) as f32, op, fold: |a, b| a + b });
        check_type(group, Values { make: |bits| (bits % 999) as f64, op, fold: |a, b| a + b });
        check_type(
            group,
            Values { make: |bits| f16::from((bits % 199) as u8), op, fold: |a, b| a + b },
        );
        check_type(
            group,
            Values { make: |bits| bf16::from((bits % 28) as u8), op, fold: |a, b| a + b },
        );
        check_type(group, Values { make: |bits| bits % 5 == 0, op: Op::Or, fold: |a, b| a | b });
    });
}

#[test]
fn ranks_gather_0_1_and_5_elements_with_or_without_counts() {
    each(&local(3), |group| {
        let (counts, mut all) = ([0, 1, 5], [9u8; 6]);
        let mine = vec![group.rank() as u8; counts[group.rank()]];
        group.all_gather(&mut OutOfPlace(&mine, Uneven(&mut all, counts))).unwrap();
        assert_eq!(all, [1, 2, 2, 2, 2, 2]);
        assert_eq!(group.all_gather_bytes(&mine).unwrap(), [vec![], vec![1], vec![2; 5]]);
    });
}

#[test]
fn bytes_of_unknown_length_arrive_whole() {
    let bytes = |rank: usize, round: usize| -> Vec<u8> {
        let len = [0, 1, 300, 0, 300_001][(rank * (round % 3) + round) % 5];
        (0..len).map(|at| noise(rank, at, round) as u8).collect()
    };
    for size in [1, 2, 5] {
        each(&local(size), |group| {
            for round in 0..10 {
                let (mut mine, root) = (bytes(group.rank(), round), round % size);
                let gathering = group.start().all_gather_bytes(mine.clone());
                group.broadcast_bytes(&mut mine, root).unwrap();
                assert_same(&mine, &bytes(root, round), "broadcast_bytes");
                let expected: Vec<_> = (0..size).map(|rank| bytes(rank, round)).collect();
                assert!(gathering.wait().unwrap() == expected, "round {round} on {group:?}");
            }
        });
    }
}
