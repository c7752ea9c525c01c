//! What the black-box tests share: ranks as [`threads`], ranks as processes in a [`job`], and
//! inputs whose right result is known.

#![allow(dead_code, reason = "each test binary uses a part of this")]

pub mod every;
pub mod job;
pub mod process;
pub mod survival;
pub mod threads;

use std::io::{self, Write};
use std::thread;
use std::time::{Duration, Instant};

use ringway::{Algorithm, Group, Op, OutOfPlace, Result};

/// How long anything may take before it counts as a hang.
pub const DEADLINE: Duration = Duration::from_secs(120);

pub const MIB: usize = 1 << 20;

/// Every algorithm, with its name in `RINGWAY_ALGO`.
pub const ALGORITHMS: [(Algorithm, &str); 9] = [
    (Algorithm::Auto, "auto"),
    (Algorithm::Ring, "ring"),
    (Algorithm::Tree, "tree"),
    (Algorithm::Doubling, "doubling"),
    (Algorithm::Circulant, "circulant"),
    (Algorithm::Star, "star"),
    (Algorithm::Nested, "nested"),
    (Algorithm::Leaders, "leaders"),
    (Algorithm::Radix, "radix"),
];

/// Whether this run keeps ranks of one host from sharing memory. `.ci/run` makes one that does.
pub fn only_tcp() -> bool {
    std::env::var("TEST_TRANSPORT").is_ok_and(|kind| kind == "tcp")
}

/// Says that the current test is skipped, or fails if `CI` is set.
pub fn skip(why: &str) {
    assert!(std::env::var_os("CI").is_none(), "CI is set, but {why}");
    let test = thread::current().name().unwrap_or("a test").to_owned();
    // `eprintln` would be captured, and the test would pass in silence.
    let _ = writeln!(io::stderr(), "SKIPPED {test}: {why}");
}

/// Bits that vary with every argument, so that a misplaced or stale block cannot pass.
pub fn noise(rank: usize, index: usize, iteration: usize) -> u64 {
    let seed = (rank as u64 + 1) << 52 ^ (iteration as u64) << 32 ^ index as u64;
    let mixed = (seed ^ seed >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    mixed ^ mixed >> 29
}

/// One rank's input.
pub fn words(rank: usize, count: usize, iteration: usize) -> Vec<u32> {
    (0..count).map(|index| noise(rank, index, iteration) as u32).collect()
}

/// The wrapping sum of all ranks' [`words`].
pub fn sum_of_words(size: usize, count: usize, iteration: usize) -> Vec<u32> {
    let sum =
        |at| (0..size).map(|rank| noise(rank, at, iteration) as u32).fold(0, u32::wrapping_add);
    (0..count).map(sum).collect()
}

/// Sums `count` words in place and then out of place, and checks every element.
pub fn check_all_reduce(group: &Group, count: usize, iteration: usize) -> Result<()> {
    let what = format!("all_reduce of {count} on {group:?}");
    let input = words(group.rank(), count, iteration);
    let expected = sum_of_words(group.size(), count, iteration);
    let mut values = input.clone();
    group.all_reduce(&mut values, Op::Sum)?;
    assert_same(&values, &expected, &what);

    let mut lent = input.clone();
    values.fill(0xdead_beef);
    group.all_reduce(&mut OutOfPlace(&mut lent, &mut values), Op::Sum)?;
    assert_same(&values, &expected, &format!("out-of-place {what}"));
    assert_same(&lent, &input, &format!("the input of {what}"));
    Ok(())
}

/// Sums `count` floats in place, and checks every element. They are small whole numbers, so in a
/// group of up to 256 the sum is exact in any order.
pub fn check_float_sum(group: &Group, count: usize) -> Result<()> {
    let times = |factor: usize| -> Vec<f32> {
        (0..count).map(|index| ((noise(0, index, 0) % 251 + 1) * factor as u64) as f32).collect()
    };
    let mut values = times(group.rank() + 1);
    group.all_reduce(&mut values, Op::Sum)?;
    let expected = times((1..=group.size()).sum());
    assert_same(&values, &expected, &format!("all_reduce of {count} floats on {group:?}"));
    Ok(())
}

/// Broadcasts `count` words in place and then out of place, and checks every element.
pub fn check_broadcast(group: &Group, count: usize, root: usize) -> Result<()> {
    let what = format!("broadcast of {count} from {root} on {group:?}");
    let mut values = words(group.rank(), count, 0);
    group.broadcast(&mut values, root)?;
    assert_same(&values, &words(root, count, 0), &what);

    group.broadcast(&mut OutOfPlace(words(group.rank(), count, 1), &mut values), root)?;
    assert_same(&values, &words(root, count, 1), &format!("out-of-place {what}"));
    Ok(())
}

/// As `assert_eq`, but shows only the first difference.
#[track_caller]
pub fn assert_same<T: PartialEq + std::fmt::Debug>(found: &[T], expected: &[T], what: &str) {
    assert_eq!(found.len(), expected.len(), "{what}");
    if let Some(index) = found.iter().zip(expected).position(|(a, b)| a != b) {
        panic!("{what}: element {index} is {:?}, not {:?}", found[index], expected[index]);
    }
}

/// Asserts that `text` has every one of `parts`.
#[track_caller]
pub fn assert_mentions(text: impl std::fmt::Display, parts: &[&str]) {
    let text = text.to_string();
    for part in parts {
        assert!(text.contains(part), "{part:?} is missing from:\n{text}");
    }
}

/// Waits for something that gives no other sign, and panics at the [`DEADLINE`].
#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + DEADLINE;
    while !holds() {
        assert!(Instant::now() < deadline, "the deadline passed while waiting until {what}");
        thread::sleep(Duration::from_millis(5));
    }
}
