//! One job makes every kind of call for a long time, and holds no more at the end than early on.

use std::thread;
use std::time::{Duration, Instant};

use ringway::{Group, Op, OutOfPlace, Result};

use crate::common::job::{Job, parameter};
use crate::common::{assert_same, check_all_reduce, check_broadcast, sum_of_words, words};
use crate::holdings::Holdings;
use crate::{Rng, setting};

const RANKS: usize = 8;
/// A whole buffer has under `2^BITS` words, which is 2 MiB.
const BITS: usize = 19;
pub const ROUNDS_PER_LAP: usize = 40;
const WARM_UP_LAPS: usize = 4;
/// A rank's own buffers become resident as far as the timing of its peers makes it use them.
pub const RESIDENT_SLACK_KIB: usize = 8 << 10;
const HEAP_SLACK_KIB: usize = 512;

#[test]
fn mixed_calls_stay_right_and_hold_no_more_as_time_passes() {
    let seconds = setting("SOAK_SECONDS", 8);
    let job = Job::new(RANKS).env("SECONDS", seconds).env("SEED", setting("SOAK_SEED", 0));
    // Otherwise glibc raises the threshold, and the test's freed buffers stay resident.
    let mut ranks = job.env("MALLOC_MMAP_THRESHOLD_", 256 << 10).start(soak);
    ranks.allow(Duration::from_secs(seconds as u64));
    for exit in ranks.finish() {
        assert_eq!(exit.stderr, "", "rank {} warned", exit.rank);
    }
}

fn soak(world: Group) -> Result<()> {
    let mut rng = Rng::new(parameter("SEED"));
    let warm = warm_up(&world, &mut rng, Duration::ZERO)?;
    println!("warm: {warm:?}");

    let (began, length) = (Instant::now(), Duration::from_secs(parameter("SECONDS") as u64));
    for laps in 1usize.. {
        let now = lap(&world, &mut rng, Duration::ZERO)?;
        let mut over = [u8::from(began.elapsed() >= length)];
        world.broadcast(&mut over, 0)?;
        if over == [1] || laps.is_power_of_two() {
            println!("{:.0?}, {} rounds: {now:?}", began.elapsed(), laps * ROUNDS_PER_LAP);
        }
        assert_eq!((now.descriptors, now.threads), (warm.descriptors, warm.threads), "lap {laps}");
        assert!(now.resident_kib <= warm.resident_kib + RESIDENT_SLACK_KIB, "lap {laps}: {now:?}");
        assert!(now.heap_kib <= warm.heap_kib + HEAP_SLACK_KIB, "lap {laps}: {now:?}");
        if over == [1] {
            break;
        }
    }
    world.close()
}

/// Returns what the rank holds once its links and buffers exist.
pub fn warm_up(world: &Group, rng: &mut Rng, rest: Duration) -> Result<Holdings> {
    // At the largest size they make every link.
    (0..KINDS).try_for_each(|kind| call(world, kind, 1 << BITS, rng))?;
    // The scratch that a rank needs, and then keeps, depends on how far it is from the root.
    (0..world.size())
        .try_for_each(|root| world.reduce(&mut vec![0u32; 1 << BITS], Op::Sum, root))?;
    (0..WARM_UP_LAPS).try_for_each(|_| lap(world, rng, rest).map(drop))?;
    lap(world, rng, rest)
}

/// Makes random calls, and sleeps for `rest` before each. Returns what the rank holds after them, while no other
/// rank is ahead.
pub fn lap(world: &Group, rng: &mut Rng, rest: Duration) -> Result<Holdings> {
    let size = world.size();
    for _ in 0..ROUNDS_PER_LAP {
        thread::sleep(rest);
        let (kind, count) = (rng.below(KINDS), rng.count(BITS));
        let mut own = Rng::new(rng.below(1 << 30));
        if rng.below(3) > 0 {
            call(world, kind, count, &mut own)?;
            continue;
        }
        let colors: Vec<_> = (0..size).map(|_| rng.below(3)).collect();
        let keys: Vec<_> = (0..size).map(|_| rng.below(size)).collect();
        let part = world.split(colors[world.rank()], keys[world.rank()])?;
        call(&part, kind, count, &mut own)?;
        if rng.below(2) == 0 {
            part.close()?;
        }
    }
    world.barrier()?;
    let holdings = Holdings::now();
    world.barrier()?;
    Ok(holdings)
}

const KINDS: usize = 11;

/// Makes one kind of call on about `count` words, and checks its result.
fn call(group: &Group, kind: usize, count: usize, rng: &mut Rng) -> Result<()> {
    let (me, size, salt) = (group.rank(), group.size(), rng.below(1 << 20));
    let (root, block) = (rng.below(size), count / size);
    let (next, previous) = ((me + root) % size, (me + size - root) % size);
    let what = &format!("kind {kind} of {count} with root {root} on {group:?}");
    let mine = me * block..(me + 1) * block;
    let of = |rank, count| words(rank, count, salt);
    let blocks = || (0..size).flat_map(|rank| of(rank, block)).collect::<Vec<_>>();
    match kind {
        0 => check_all_reduce(group, count, salt)?,
        1 => check_broadcast(group, count, root)?,
        2 => {
            let mut values = of(me, count);
            group.reduce(&mut values, Op::Sum, root)?;
            let expected = if me == root { sum_of_words(size, count, salt) } else { of(me, count) };
            assert_same(&values, &expected, what);
        }
        3 => {
            let mut all = vec![0; block * size];
            group.all_gather(&mut OutOfPlace(of(me, block), &mut all))?;
            assert_same(&all, &blocks(), what);
        }
        4 => {
            let mut share = vec![0; block];
            group.reduce_scatter(&mut OutOfPlace(of(me, block * size), &mut share), Op::Sum)?;
            assert_same(&share, &sum_of_words(size, block * size, salt)[mine], what);
        }
        5 => {
            let mut all = vec![0; if me == root { block * size } else { 0 }];
            group.gather(&mut OutOfPlace(of(me, block), &mut all), root)?;
            if me == root {
                assert_same(&all, &blocks(), what);
            }
            let mut share = vec![0; block];
            group.scatter(&mut OutOfPlace(&all, &mut share), root)?;
            assert_same(&share, &of(me, block), what);
        }
        6 => {
            let mut all: Vec<_> = (0..size).flat_map(|to| of(me * size + to, block)).collect();
            group.all_to_all(&mut all)?;
            let expected: Vec<_> = (0..size).flat_map(|from| of(from * size + me, block)).collect();
            assert_same(&all, &expected, what);
        }
        7 => {
            let bytes = |rank| vec![(salt + rank) as u8; block * rank];
            let all = group.all_gather_bytes(&bytes(me))?;
            assert!(all == (0..size).map(bytes).collect::<Vec<_>>(), "{what}");
        }
        8 if root > 0 => {
            let mut received = vec![0; count];
            let mut buffers = OutOfPlace(of(me, count), &mut received);
            group.send_recv(&mut buffers, next, previous, salt as u64)?;
            assert_same(&received, &of(previous, count), what);
        }
        9 if root > 0 => {
            let sending = group.start().send(of(me, count), next, salt as u64);
            let mut received = vec![0; count];
            assert_eq!(group.recv_any(&mut received, salt as u64)?, previous, "{what}");
            assert_same(&received, &of(previous, count), what);
            sending.wait()?;
        }
        10 => {
            let sum = group.start().all_reduce(of(me, count), Op::Sum);
            drop(group.start().all_reduce(of(me, block), Op::Max));
            let copy = group.start().broadcast(of(me, block), root);
            let _busy = group.busy(what);
            group.barrier()?;
            assert_same(&copy.wait()?, &of(root, block), what);
            assert_same(&sum.wait()?, &sum_of_words(size, count, salt), what);
        }
        _ => group.barrier()?,
    }
    Ok(())
}
