//! What a rank allocates, and how much it keeps resident. Ranks are processes, so that each is
//! measured alone, background threads included.

mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use common::job::{Job, parameter, pause};
use common::process::status;
use common::{ALGORITHMS, MIB};
use ringway::{Group, Op, OutOfPlace, Result};

#[test]
fn calls_do_not_allocate_in_the_steady_state() {
    for (_, name) in ALGORITHMS {
        Job::new(3).env("RINGWAY_ALGO", name).run(|world| {
            assert_steady("barrier", 2000, || world.barrier())?;
            for (count, calls) in [(2, 2000), (MIB / 4, 200)] {
                let (input, mut values) = (vec![1f32; count], vec![0f32; count]);
                assert_steady("all_reduce", calls, || world.all_reduce(&mut values, Op::Sum))?;
                assert_steady("out-of-place all_reduce", calls, || {
                    world.all_reduce(&mut OutOfPlace(&input, &mut values), Op::Avg)
                })?;
                assert_steady("broadcast", calls, || world.broadcast(&mut values, 1))?;
            }
            world.close()
        });
    }
}

#[test]
fn a_rank_needs_at_most_16_mib_beyond_a_buffer_of_1_mib() {
    assert_bounded(4, MIB);
}

#[test]
fn a_rank_needs_at_most_16_mib_beyond_a_buffer_of_256_mib() {
    assert_bounded(4, 256 * MIB);
}

#[test]
#[ignore = "needs 2 GiB; .ci/slow runs it"]
fn a_rank_needs_at_most_16_mib_beyond_a_buffer_of_1_gib() {
    assert_bounded(2, 1024 * MIB);
}

#[test]
fn even_collectives_and_messages_do_not_allocate_in_the_steady_state() {
    Job::new(3).env("RINGWAY_ALGO", "auto").run(|world| {
        let (next, previous) = ((world.rank() + 1) % 3, (world.rank() + 2) % 3);
        for (count, calls) in [(2, 2000), (MIB / 8, 200)] {
            let (mut all, mut mine) = (vec![0f32; 3 * count], vec![0f32; count]);
            // The barrier keeps a rank that only sends from running ahead, and filling queues.
            let steady = |name, call: &mut dyn FnMut() -> Result<()>| {
                assert_steady(name, calls, || call().and_then(|()| world.barrier()))
            };
            steady("reduce", &mut || world.reduce(&mut mine, Op::Sum, 1))?;
            steady("all_gather", &mut || world.all_gather(&mut all))?;
            steady("reduce_scatter", &mut || world.reduce_scatter(&mut all, Op::Sum))?;
            steady("gather", &mut || world.gather(&mut OutOfPlace(&mine, &mut all), 1))?;
            steady("scatter", &mut || world.scatter(&mut OutOfPlace(&all, &mut mine), 1))?;
            steady("all_to_all", &mut || world.all_to_all(&mut all))?;
            steady("send_recv", &mut || {
                world.send_recv(&mut OutOfPlace(&all[..count], &mut mine), next, previous, 0)
            })?;
            steady("send and recv", &mut || match world.rank() {
                0 => world.send(&mine, 1, 0),
                1 => world.recv(&mut mine, 0, 0),
                _ => Ok(()),
            })?;
        }
        world.close()
    });
}

#[test]
fn a_receiver_that_makes_no_call_holds_little_of_what_a_fast_sender_sends() {
    for (bytes, messages) in [(16 << 10, 4000), (4 * MIB, 64)] {
        let mut ranks = Job::new(2).env("BYTES", bytes).env("MESSAGES", messages).start(|world| {
            let (bytes, messages) = (parameter("BYTES"), parameter("MESSAGES"));
            let (mut values, side) = (vec![1u8; bytes], world.subgroup(&[0, 1])?);
            if world.rank() == 0 {
                let sends: Vec<_> = (0..messages)
                    .map(|at| world.start().send(vec![at as u8; bytes], 1, 0))
                    .collect();
                // This ends once the receiver has read what went before it on the link.
                side.send(&vec![0u8; MIB], 1, 0)?;
                println!("all are started");
                sends.into_iter().try_for_each(|send| send.wait().map(drop))?;
            } else {
                let marker = side.start().recv(vec![0u8; MIB], 0, 0);
                pause();
                marker.wait()?;
                for at in 0..messages {
                    world.recv(&mut values, 0, 0)?;
                    assert!(values == vec![at as u8; bytes], "message {at}");
                }
                let beyond_kib = peak_data_kib() - (2 * bytes + MIB) / 1024;
                println!("{beyond_kib} KiB beyond the buffers");
                assert!(beyond_kib <= 8 * 1024);
            }
            side.close()?;
            world.close()
        });
        ranks.wait_for(0, "all are started");
        ranks.resume(1);
        ranks.finish();
    }
}

#[test]
#[ignore = "needs 9 GiB; .ci/slow runs it"]
fn every_operation_moves_more_than_4_gib() {
    // Faulting a buffer in takes longer than moving it, so operations share one. Two jobs keep each
    // well within the deadline.
    for first in [0, 5] {
        Job::new(2).env("FIRST", first).run(|world| {
            let mut all = vec![0u8; 2 * HALF];
            for operation in (parameter("FIRST")..).take(5) {
                move_more_than_4_gib(&world, &mut all, operation)?;
            }
            world.close()
        });
    }
}

const HALF: usize = (1 << 31) + 4099;

fn move_more_than_4_gib(world: &Group, all: &mut Vec<u8>, operation: usize) -> Result<()> {
    /// A prime, so that bytes that are misplaced by a power of two cannot pass.
    const PERIOD: usize = 65_521;
    let pattern = |rank, half| -> Vec<u8> {
        (0..PERIOD).map(|at| common::noise(rank, at, half) as u8).collect()
    };
    let sum = |half| -> Vec<u8> {
        pattern(0, half).iter().zip(pattern(1, half)).map(|(a, b)| a.wrapping_add(b)).collect()
    };
    let me = world.rank();
    for (half, bytes) in all.chunks_mut(HALF).enumerate() {
        let pattern = pattern(me, half);
        bytes.chunks_mut(PERIOD).for_each(|run| run.copy_from_slice(&pattern[..run.len()]));
    }
    match (operation, me) {
        (0, _) => world.all_reduce(all, Op::Sum),
        (1, _) => world.broadcast(all, 0),
        (2, _) => world.reduce(all, Op::Sum, 0),
        (3, _) => world.all_gather(all),
        (4, _) => world.reduce_scatter(all, Op::Sum),
        (5, 0) => world.gather(all, 0),
        (5, _) => world.gather(&mut all[HALF..], 0),
        (6, 0) => world.scatter(all, 0),
        (6, _) => world.scatter(&mut all[HALF..], 0),
        (7, _) => world.all_to_all(all),
        (8, 0) => world.send(all, 1, 0),
        (8, _) => world.recv(all, 0, 0),
        (_, 0) => world.broadcast_bytes(all, 0),
        (_, _) => {
            *all = Vec::new();
            world.broadcast_bytes(all, 0)
        }
    }?;
    assert_eq!(all.len(), 2 * HALF);
    for (half, bytes) in all.chunks(HALF).enumerate() {
        let due = match (operation, me) {
            (0, _) | (2, 0) => sum(half),
            (4, _) if half == me => sum(half),
            (1 | 8 | 9, _) => pattern(0, half),
            (6, _) if half == me => pattern(0, half),
            (3, _) | (5, 0) => pattern(half, half),
            (7, _) => pattern(half, me),
            _ => pattern(me, half),
        };
        let right = bytes.chunks(PERIOD).all(|run| run == &due[..run.len()]);
        assert!(right, "operation {operation}, half {half}");
    }
    Ok(())
}

/// Heartbeats allocate, and so does a queue that reaches a new high-water mark, but both are rare.
/// So this counts the calls during which any thread allocated, and allows one in ten.
fn assert_steady(name: &str, calls: usize, mut call: impl FnMut() -> Result<()>) -> Result<()> {
    (0..10).try_for_each(|_| call())?;
    let mut allocating = 0;
    for _ in 0..calls {
        let before = ALLOCATIONS.load(Relaxed);
        call()?;
        allocating += usize::from(ALLOCATIONS.load(Relaxed) != before);
    }
    println!("{}, {name}: {allocating} of {calls} calls saw an allocation", algorithm());
    assert!(allocating <= calls / 10, "{name} allocates");
    Ok(())
}

fn assert_bounded(size: usize, bytes: usize) {
    for (_, name) in ALGORITHMS {
        Job::new(size).env("RINGWAY_ALGO", name).env("BYTES", bytes).run(measure_peak);
    }
}

/// The peak of the whole process, apart from the test binary's code. A release has under 8 MiB of code, so the rest must
/// fit in the other 8 of the 16 that a rank may take.
fn peak_data_kib() -> usize {
    let [peak, code] = ["VmHWM", "RssFile"].map(|name| status(std::process::id(), name));
    peak - code
}

fn measure_peak(world: Group) -> Result<()> {
    let (bytes, size) = (parameter("BYTES"), world.size());
    let mut values = vec![world.rank() as u32 + 1; bytes / 4];
    for _ in 0..(32 * MIB / bytes).max(1) {
        values.fill(world.rank() as u32 + 1);
        world.all_reduce(&mut values, Op::Sum)?;
        world.broadcast(&mut values, size - 1)?;
    }
    assert!(values.iter().all(|&value| value as usize == size * (size + 1) / 2));
    world.close()?;

    let beyond_kib = peak_data_kib() - bytes / 1024;
    println!("{}: {beyond_kib} KiB beyond a buffer of {} MiB", algorithm(), bytes / MIB);
    assert!(beyond_kib <= 8 * 1024);
    Ok(())
}

fn algorithm() -> String {
    std::env::var("RINGWAY_ALGO").unwrap()
}

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The default `realloc` and `alloc_zeroed` go through `alloc`, so they are counted too. The latter
/// also touches every page, so resident sizes here are on the high side.
struct Counting;

#[allow(unsafe_code)]
// SAFETY: every request goes unchanged to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the caller's promises are the ones that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `pointer` came from `System`, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}
