//! Two jobs at one rendezvous, and further claims to the ranks of a job that has started.

use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use nix::sys::signal::Signal;
use ringway::{ErrorKind, Group, Op, Result, Store};
use ringway_control::claim::FIRST_MINUTE;
use tempfile::TempDir;

use crate::common::assert_mentions;
use crate::common::job::{JOINING, Job, Ranks, parameter, pause};

/// The processes of two jobs of two ranks, A and B.
const A0: usize = 0;
const A1: usize = 1;
const B0: usize = 2;
const B1: usize = 3;

fn two_jobs() -> Job {
    let job = Job::new(4).env("WORLD_SIZE", 2).env("RINGWAY_INIT_TIMEOUT", "20s");
    (0..4).fold(job, |job, index| {
        job.rank_env(index, "RANK", index % 2).rank_env(index, "VALUE", [1, 1000][index / 2])
    })
}

/// Sums until some rank is resumed, and prints the sum only after the last one.
fn sum_until_resumed(world: Group) -> Result<()> {
    let (resumed, mut values) = (thread::spawn(pause), [0, 0]);
    println!("started");
    while values[1] == 0 {
        values = [parameter("VALUE"), resumed.is_finished().into()].map(|value| value as u64);
        world.all_reduce(&mut values, Op::Sum)?;
        thread::sleep(Duration::from_millis(10));
    }
    println!("sum {}", values[0]);
    Ok(())
}

fn start(job: Job, first: [usize; 2]) -> Ranks {
    let mut ranks = job.prepare(sum_until_resumed);
    first.into_iter().for_each(|index| ranks.spawn(index));
    first.into_iter().for_each(|index| ranks.wait_for(index, "started"));
    ranks
}

#[track_caller]
fn assert_refused(ranks: &mut Ranks, claimant: usize, holder: u32) -> [String; 2] {
    ranks.spawn(claimant);
    let names = [holder, ranks.pid(claimant)].map(|pid| format!("pid {pid})"));
    let words = format!("two processes claim rank {}", claimant % 2);
    ranks.wait(claimant).assert_error(ErrorKind::Mismatch, &[&words, &names[0], &names[1]]);
    names
}

#[track_caller]
fn assert_finishes(mut ranks: Ranks, indexes: [usize; 2], sum: u32) {
    ranks.resume(indexes[0]);
    indexes
        .into_iter()
        .for_each(|index| assert_mentions(ranks.wait(index).stdout, &[&format!("sum {sum}\n")]));
}

#[test]
fn a_job_that_has_taken_anothers_rank_fails_whichever_process_comes_next() {
    for (claimant, holder) in [(A1, B1), (B0, A0)] {
        let mut ranks = start(two_jobs(), [A0, B1]);
        let holder = ranks.pid(holder);
        let [first, second] = assert_refused(&mut ranks, claimant, holder);
        for exit in ranks.wait_for_all() {
            exit.assert_error(ErrorKind::Mismatch, &[&first, &second, "first minute"]);
        }
    }
}

#[test]
fn no_part_of_such_a_job_can_shrink_and_go_on() {
    let mut ranks = Job::new(4).env("WORLD_SIZE", 3).rank_env(3, "RANK", 2).prepare(|world| {
        println!("started");
        let error = std::iter::repeat_with(|| world.barrier()).find_map(Result::err).unwrap();
        assert!(world.shrink().is_err());
        Err(error)
    });
    (0..3).for_each(|rank| ranks.spawn(rank));
    (0..3).for_each(|rank| ranks.wait_for(rank, "started"));
    ranks.spawn(3);
    for exit in ranks.wait_for_all() {
        exit.assert_error(ErrorKind::Mismatch, &["two processes claim rank 2"]);
    }
}

#[test]
fn a_job_whose_start_up_was_closed_refuses_the_claim_and_goes_on() {
    let folder = tempfile::tempdir().unwrap();
    let shared = format!("file://{}", folder.path().display());
    for (name, value) in [("RINGWAY_TOKEN", "secret"), ("RINGWAY_RENDEZVOUS", &shared)] {
        let mut ranks = start(two_jobs().env(name, value), [A0, A1]);
        for (claimant, holder) in [(B1, ranks.pid(A1)), (B0, ranks.pid(A0))] {
            assert_refused(&mut ranks, claimant, holder);
        }
        ranks.wait_for_log(A0, "refused a process from 127.0.0.1");
        assert_finishes(ranks, [A0, A1], 2);
    }
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[test]
#[ignore = "it waits for a minute"]
fn a_job_that_is_over_a_minute_old_cannot_be_ended() {
    let (mut ranks, began) = (start(two_jobs(), [A0, A1]), Instant::now());
    thread::sleep(FIRST_MINUTE.saturating_sub(began.elapsed()));
    for (claimant, holder) in [(B1, ranks.pid(A1)), (B0, ranks.pid(A0))] {
        assert_refused(&mut ranks, claimant, holder);
    }
    assert_finishes(ranks, [A0, A1], 2);
}

#[test]
fn a_schedulers_id_keeps_two_jobs_apart_unless_the_user_names_one_job() {
    let job = || {
        (0..4).fold(two_jobs(), |job, index| job.rank_env(index, "SLURM_JOB_ID", 70 + index / 2))
    };
    let mut ranks = job().prepare(sum_until_resumed);
    [A0, B1].into_iter().for_each(|index| ranks.spawn(index));
    let words = ["it belongs to Slurm job 70, and this rank to Slurm job 71", "RINGWAY_JOB"];
    ranks.wait(B1).assert_error(ErrorKind::Mismatch, &words);
    ranks.spawn(A1);
    ranks.wait_for(A0, "started");
    ranks.spawn(B0);
    let refused = ranks.wait(B0);
    refused.assert_error(ErrorKind::System, &["is in use", "another job"]);
    assert!(!refused.stdout.contains("job 70"), "{}", refused.stdout);
    assert_finishes(ranks, [A0, A1], 2);
}

#[test]
fn one_job_may_span_allocations_by_name_or_have_ranks_that_no_scheduler_started() {
    let job = || two_jobs().rank_env(A0, "SLURM_JOB_ID", 70);
    assert_finishes(start(job(), [A0, A1]), [A0, A1], 2);
    let named = job().rank_env(A1, "SLURM_JOB_ID", 71).env("RINGWAY_JOB", "both");
    assert_finishes(start(named, [A0, A1]), [A0, A1], 2);
}

#[test]
fn rank_0_says_which_job_it_has_turned_away() {
    let job =
        Job::new(2).rank_env(0, "RINGWAY_JOB", "first").rank_env(0, "RINGWAY_INIT_TIMEOUT", "4s");
    let mut ranks = job.prepare(|_| Ok(()));
    ranks.spawn(1);
    ranks.wait_for(1, JOINING);
    ranks.spawn(0);
    let words = ["rank 1 came from 127.0.0.1, but as part of a job with no label", "RINGWAY_JOB"];
    ranks.wait(0).assert_error(ErrorKind::Timeout, &words);
}

#[test]
fn a_ranks_own_child_is_refused_and_ends_nothing() {
    Job::new(2).run(|world| {
        world.barrier()?;
        let child = Command::new(std::env::current_exe().unwrap())
            .args(std::env::args().skip(1))
            .output()
            .unwrap();
        assert_mentions(String::from_utf8_lossy(&child.stdout), &["two processes claim rank"]);
        world.barrier()?;
        world.close()
    });
}

#[test]
fn a_restarted_rank_waits_while_the_old_rank_0_lives() {
    let mut ranks = two_jobs().env("RINGWAY_LOG", "info").prepare(|world| {
        world.barrier()?;
        println!("started");
        pause();
        world.barrier().or(Ok(()))
    });
    [A0, A1].into_iter().for_each(|index| ranks.spawn(index));
    [A0, A1].into_iter().for_each(|index| ranks.wait_for(index, "started"));
    ranks.signal(A1, Signal::SIGKILL);
    ranks.wait(A1);
    ranks.spawn(B1);
    ranks.wait_for_log(B1, "a job that has started holds the port");
    ranks.resume(A0);
    assert!(!ranks.wait(A0).stderr.contains("two processes"));
    ranks.spawn(B0);
    [B0, B1].into_iter().for_each(|index| ranks.resume(index));
    ranks.finish();
}

/// A framework's store, which every process of the test can reach.
struct Files(std::path::PathBuf);

impl Store for Files {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        let draft = tempfile::NamedTempFile::new_in(&self.0)?;
        fs::write(&draft, value)?;
        Ok(draft.persist(self.0.join(key.replace('/', "+"))).map(drop)?)
    }

    fn get(&self, key: &str, _: Duration) -> io::Result<Option<Vec<u8>>> {
        Ok(fs::read(self.0.join(key.replace('/', "+"))).ok())
    }

    fn add(&self, key: &str, amount: i64) -> io::Result<i64> {
        let file = fs::File::options()
            .create(true)
            .append(true)
            .open(self.0.join(key.replace('/', "+")))?;
        file.lock()?;
        file.set_len(file.metadata()?.len() + amount as u64)?;
        Ok(file.metadata()?.len() as i64)
    }

    fn is_loopback(&self) -> bool {
        true
    }
}

fn at_a_frameworks_store(
    folder: &TempDir,
    first: [usize; 2],
    prepare: impl FnOnce(Job) -> Job,
) -> Ranks {
    let job = (0..4).fold(two_jobs(), |job, index| job.rank_env(index, "OWN_RANK", index % 2));
    let job = job.env("WORLD_SIZE", 1).env("RANK", 0).env("STORE", folder.path().display());
    let mut ranks = prepare(job).prepare(|_alone| {
        let store = Arc::new(Files(std::env::var("STORE").unwrap().into()));
        let config = Group::builder().rank(parameter("OWN_RANK"), 2).store(store);
        let _first = config.build()?;
        // Rank 1 waits for long enough to look at the first group's entry.
        thread::sleep(Duration::from_millis(500) * (1 - parameter("OWN_RANK") as u32));
        sum_until_resumed(config.build()?)
    });
    first.into_iter().for_each(|index| ranks.spawn(index));
    first.into_iter().for_each(|index| ranks.wait_for(index, "started"));
    ranks
}

#[test]
fn a_job_that_has_mixed_at_a_frameworks_store_fails_too_but_may_make_a_second_group() {
    for (claimant, holder) in [(A1, B1), (B0, A0)] {
        let folder = tempfile::tempdir().unwrap();
        let mut ranks = at_a_frameworks_store(&folder, [A0, B1], |job| job);
        let holder = ranks.pid(holder);
        assert_refused(&mut ranks, claimant, holder);
        for exit in ranks.wait_for_all() {
            exit.assert_error(ErrorKind::Mismatch, &["first minute"]);
        }
    }
}

#[test]
fn a_second_run_of_a_script_does_not_end_the_first_at_a_frameworks_store() {
    let folder = tempfile::tempdir().unwrap();
    let from_another_parent = |job: Job| job.wrap(B1, &["sh", "-c", "\"$@\"; exit", "sh"]);
    let mut ranks = at_a_frameworks_store(&folder, [A0, A1], from_another_parent);
    ranks.spawn(B1);
    ranks.wait(B1).assert_error(ErrorKind::Mismatch, &["two processes claim rank 1"]);
    assert_finishes(ranks, [A0, A1], 2);
}
