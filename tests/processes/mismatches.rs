//! Ranks that make different calls.

use ringway::{ErrorKind, Group, Op, Result};

use crate::common::MIB;
use crate::common::job::{Job, parameter, pause};

const ODD: usize = 3;

type Call = fn(&Group) -> Result<()>;

/// What differs, and then the usual call and the odd one, each as an error shows it.
const CASES: [(&str, [(Call, &str); 2]); 6] = [
    (
        "type",
        [
            (|g| g.all_reduce(&mut [0f32; 9], Op::Sum), "all_reduce of 9 f32 with sum"),
            (|g| g.all_reduce(&mut [0i32; 9], Op::Sum), "all_reduce of 9 i32 with sum"),
        ],
    ),
    (
        "operation",
        [
            (|g| g.all_reduce(&mut [0f32; 9], Op::Sum), "all_reduce of 9 f32 with sum"),
            (|g| g.all_reduce(&mut [0f32; 9], Op::Max), "all_reduce of 9 f32 with max"),
        ],
    ),
    (
        "buffer length",
        [
            (|g| g.all_reduce(&mut [0u8; 1], Op::Sum), "all_reduce of 1 u8"),
            (|g| g.all_reduce(&mut [0u8; 0], Op::Sum), "all_reduce of 0 u8"),
        ],
    ),
    (
        "buffer length",
        [
            (|g| g.all_reduce(&mut [0u8; 8], Op::Sum), "all_reduce of 8 u8"),
            (|g| g.all_reduce(&mut vec![0u8; 64 * MIB], Op::Sum), "all_reduce of 67108864 u8"),
        ],
    ),
    (
        "root",
        [
            (|g| g.broadcast(&mut [0u8; 8], 0), "broadcast of 8 u8 with root 0"),
            (|g| g.broadcast(&mut [0u8; 8], ODD), "broadcast of 8 u8 with root 3"),
        ],
    ),
    (
        "collective",
        [
            (|g| g.all_reduce(&mut [0u8; 8], Op::Sum), "all_reduce of 8 u8"),
            (|g| g.barrier(), "barrier"),
        ],
    ),
];

/// The ranks in the row of an error's table that shows `call`.
fn row<'a>(error: &'a str, call: &str) -> &'a str {
    let found = error.lines().find_map(|line| line.split_once(&format!(" called {call}")));
    found.unwrap_or_else(|| panic!("no rank called {call} in:\n{error}")).0.trim()
}

#[test]
fn every_rank_shows_both_calls_with_the_ranks_that_made_them() {
    for (case, (difference, [(_, usual), (_, odd)])) in CASES.into_iter().enumerate() {
        let ranks = Job::new(5).env("CASE", case).start(|world| {
            world.barrier()?;
            CASES[parameter("CASE")].1[usize::from(world.rank() == ODD)].0(&world)?;
            world.barrier()
        });
        let heading = format!("differ in the {difference} of call #2");
        for exit in ranks.wait_for_all() {
            exit.assert_error(ErrorKind::Mismatch, &[&heading, "#1 barrier"]).assert_blames(ODD);
            assert!(row(&exit.stdout, usual).starts_with("ranks 0-2 and 4"));
            assert!(row(&exit.stdout, odd).starts_with("rank 3 ("));
        }
    }
}

#[test]
fn a_root_that_has_returned_learns_from_its_next_call_or_from_close() {
    for closes in [0, 1] {
        let mut ranks = Job::new(4).env("CLOSES", closes).start(|world| {
            world.broadcast(&mut [0u32; 4], 0)?;
            world.barrier()?;
            if world.rank() > 0 {
                pause();
            }
            match world.rank() {
                ODD => world.broadcast(&mut [0f32; 4], 0)?,
                _ => world.broadcast(&mut [0u32; 4], 0)?,
            }
            println!("returned");
            if world.rank() == 0 {
                pause();
                if parameter("CLOSES") == 1 {
                    return world.close();
                }
            }
            world.barrier()
        });
        ranks.wait_for(0, "returned");
        (1..4).for_each(|rank| ranks.resume(rank));
        ranks.wait_for(ODD, "error kind");
        ranks.resume(0);
        for exit in ranks.wait_for_all() {
            exit.assert_error(ErrorKind::Mismatch, &["type of call #3"]).assert_blames(ODD);
            assert!(row(&exit.stdout, "broadcast of 4 u32").starts_with("ranks 0-2"));
            assert!(row(&exit.stdout, "broadcast of 4 f32").starts_with("rank 3 ("));
        }
    }
}
