//! What a rank allocates, and how much it keeps resident. Ranks are processes, so that each is
//! measured alone, background threads included.

mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use common::job::{Job, parameter};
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
#[ignore = "needs 2 GiB; .ci/run runs it"]
fn a_rank_needs_at_most_16_mib_beyond_a_buffer_of_1_gib() {
    assert_bounded(2, 1024 * MIB);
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

/// The figure is the whole process's, so it includes the test binary's own pages.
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

    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    let peak_kib: usize = peak.trim_end_matches("kB").trim().parse().unwrap();
    let beyond_kib = peak_kib - bytes / 1024;
    println!("{}: {beyond_kib} KiB beyond a buffer of {} MiB", algorithm(), bytes / MIB);
    assert!(beyond_kib <= 16 * 1024);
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
