//! What a launcher starts, and how a test reads its output.
//!
//! | Variable | Effect |
//! |---|---|
//! | `TEST_ABSENT` | `NAME=VALUE`: a process with that in its environment never joins |
//! | `TEST_CRASHES` | in that many of torchrun's attempts, the last rank fails after its sum |

use std::io::{self, Write};
use std::{env, fs, process};

use ringway::{Group, Result};

use crate::common::check_all_reduce;

/// Where a job listens, apart from its rendezvous.
#[derive(Clone, Copy, Debug)]
pub enum Listens {
    Loopback,
    Network,
}

pub fn main() -> ! {
    let absent = env::var("TEST_ABSENT").unwrap_or_default();
    if !env::vars().any(|(name, value)| format!("{name}={value}") == absent) {
        // The second group checks that start-up works again after the launcher's resources have been used once.
        if let Err(error) = sum(1).and_then(|()| sum(2)) {
            say(&format!("{:?}: {error}", error.kind()));
            // Some launchers would end the other ranks before those have printed their errors.
            process::exit(i32::from(absent.is_empty()));
        }
    }
    process::exit(0)
}

/// Asserts that `output` comes from one job of `size` ranks, each of which got its sums right.
#[track_caller]
pub fn assert_one_job(output: &str, size: usize, listens: Listens) {
    let mut found: Vec<_> = output.lines().filter(|line| line.starts_with("group 2: ")).collect();
    let mut expected: Vec<_> = (0..size).map(|rank| report(2, rank, size, listens)).collect();
    found.sort_unstable();
    expected.sort_unstable();
    assert_eq!(found, expected);
}

/// Asserts that `count` ranks timed out for want of `rank`, which is a number and perhaps a host.
#[track_caller]
pub fn assert_missed(output: &str, rank: impl std::fmt::Display, count: usize) {
    let names = |line: &&str| line.ends_with(&format!("waiting for rank {rank}"));
    let timeouts = output.lines().filter(|line| line.starts_with("Timeout: "));
    assert_eq!(timeouts.filter(names).count(), count);
}

fn sum(group: usize) -> Result<()> {
    let world = Group::from_env()?;
    let listens = listens();
    check_all_reduce(&world, 1000, group)?;
    let number = |name| env::var(name).map_or(0, |text| text.parse::<u32>().unwrap());
    if number("TORCHELASTIC_RESTART_COUNT") < number("TEST_CRASHES") {
        if world.rank() + 1 == world.size() {
            say("crashing");
            process::exit(1);
        }
        // Leaves the store as a job does that is ended in the middle of start-up.
        Group::from_env()?;
    }
    say(&report(group, world.rank(), world.size(), listens));
    world.close()
}

fn report(group: usize, rank: usize, size: usize, listens: Listens) -> String {
    format!("group {group}: rank {rank} of {size}, on {listens:?}")
}

/// Whether this process listens at its host's address in 10.9.0.0/24.
fn listens() -> Listens {
    let descriptors = fs::read_dir("/proc/self/fd").unwrap();
    let ours: Vec<_> = descriptors.filter_map(|fd| fs::read_link(fd.ok()?.path()).ok()).collect();
    let listens = fs::read_to_string("/proc/self/net/tcp").unwrap().lines().any(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let socket = format!("socket:[{}]", fields[9]).into();
        fields[1].contains("00090A:") && fields[3] == "0A" && ours.contains(&socket)
    });
    if listens { Listens::Network } else { Listens::Loopback }
}

/// In one write, so that the lines of ranks that share a pipe do not mix.
fn say(text: &str) {
    io::stderr().write_all(format!("\n{text}\n").as_bytes()).unwrap();
}
