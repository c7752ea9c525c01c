//! One rank of the elastic benchmark, with `shrink` and `admit`. elastic.py says what is measured.
//!
//! Usage: ringway run --ranks N --restarts ROUNDS -- ringway_elastic ROUNDS

use std::env;
use std::time::{SystemTime, UNIX_EPOCH};

use nix::sys::signal::{Signal, raise};
use ringway::{Group, Op, Result};

const WARM_UP: usize = 50;

fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).expect("it is after 1970").as_secs_f64()
}

/// Returns the greatest of the ranks' `value`s.
fn step(group: &Group, value: usize) -> Result<usize> {
    let mut values = [value as u64];
    group.all_reduce(&mut values, Op::Max).map(|()| values[0] as usize)
}

fn main() -> Result<()> {
    let rounds =
        env::args().nth(1).and_then(|count| count.parse().ok()).expect("a number of rounds");
    let mut group = Group::from_env()?;
    // A newcomer learns the round from the step that ends the members' pause.
    let mut round = step(&group, 0)?;
    while round < rounds {
        let failed = (0..).find_map(|count| {
            if count == WARM_UP && group.rank() == round % group.size() {
                println!("killed {round} {}", now());
                raise(Signal::SIGKILL).expect("a process may kill itself");
            }
            step(&group, 0).err()
        });
        assert_eq!(failed.map(|error| error.kind()), Some(ringway::ErrorKind::RankLost));
        group = group.shrink()?.group;
        step(&group, 0)?;
        println!("recovered {round} {}", now());

        while group.waiting()? == 0 {}
        let paused = now();
        group = group.admit()?.group;
        step(&group, round + 1)?;
        println!("resumed {round} {}\npaused {round} {paused}", now());
        round += 1;
    }
    group.close()
}
