//! Logs that cannot be written, or only slowly.

use std::io::{self, Write};
use std::process::exit;
use std::time::Duration;
use std::{mem, thread};

use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::signal::{Signal, raise};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{dup, dup2_stderr};
use ringway::{ErrorKind, Group, Result};
use ringway_base::log::{Filter, Log};
use tracing::{Event, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::registry::Registry;

use crate::common::job::{Job, in_a_rank, pause};
use crate::common::{assert_mentions, check_all_reduce, process, wait_until};

const SLOW: Slow = Slow(Duration::from_millis(100));

/// Puts stderr on a pipe that is full, and that nobody reads.
fn block_stderr() {
    let (reader, mut writer) = io::pipe().unwrap();
    let capacity = fcntl(&writer, FcntlArg::F_GETPIPE_SZ).unwrap();
    writer.write_all(&vec![0; capacity as usize]).unwrap();
    dup2_stderr(&writer).unwrap();
    mem::forget(reader);
}

/// A subscriber that takes this long over each event, and then prints it.
struct Slow(Duration);

impl Slow {
    fn install(self) {
        tracing::subscriber::set_global_default(Registry::default().with(self)).unwrap();
    }
}

impl<S: Subscriber> Layer<S> for Slow {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        thread::sleep(self.0);
        println!("{event:?}");
    }
}

#[test]
fn a_call_whose_warning_cannot_be_written_still_fails_at_its_deadline() {
    let mut ranks = Job::new(2).start(|world| {
        block_stderr();
        if world.rank() == 1 {
            pause();
        }
        // The first warning is due after 10 s.
        world.with_timeout(Duration::from_secs(12)).barrier()
    });
    ranks.wait(0).assert_error(ErrorKind::Timeout, &["had not made the call"]).assert_blames(1);
}

/// The control thread logs each connection and link, and must still send heartbeats afterwards.
fn outlast_the_limit_on_silence(world: Group) -> Result<()> {
    check_all_reduce(&world, 1000, 0)?;
    thread::sleep(Duration::from_secs(3));
    check_all_reduce(&world, 1000, 1)?;
    world.close()
}

#[test]
fn a_job_runs_and_exits_with_its_debug_log_on_a_full_pipe() {
    if in_a_rank() {
        block_stderr();
    }
    let job = Job::new(3).env("RINGWAY_LOG", "debug").env("RINGWAY_DEAD_AFTER", "2s");
    job.run(outlast_the_limit_on_silence);
}

#[test]
fn a_job_runs_and_exits_with_a_subscriber_that_never_returns() {
    if in_a_rank() {
        Slow(Duration::MAX).install();
    }
    Job::new(3).env("RINGWAY_DEAD_AFTER", "2s").run(outlast_the_limit_on_silence);
}

fn warn(message: &str) {
    Log::new(&Filter::default(), 0).warn(message);
}

#[test]
fn a_warning_just_before_exit_is_written() {
    let exits = Job::new(1).run(|_world| {
        SLOW.install();
        warn("about to exit");
        exit(0)
    });
    assert_mentions(&exits[0].stdout, &["about to exit"]);
}

#[test]
fn start_up_and_closing_wait_for_the_log_so_that_a_kill_afterwards_loses_nothing() {
    if in_a_rank() {
        SLOW.install();
    }
    let ranks = Job::new(1).env("RINGWAY_TIMEOUTT", "1s").start(|world| {
        println!("started");
        warn("about to close");
        world.close()?;
        raise(Signal::SIGKILL).unwrap();
        Ok(())
    });
    let exits = ranks.wait_for_all();
    let (before, after) = exits[0].stdout.split_once("\nstarted\n").unwrap();
    assert_mentions(before, &["RINGWAY_TIMEOUTT"]);
    assert_mentions(after, &["about to close"]);
}

#[test]
fn a_child_that_is_forked_while_the_log_is_blocked_writes_its_own_lines_only() {
    let exits = Job::new(1).run(|_world| {
        let stderr = dup(io::stderr()).unwrap();
        block_stderr();
        warn("from the parent, being written");
        warn("from the parent, queued");
        wait_until("the log's thread is blocked", || process::is_asleep("ringway-log"));
        let Some(child) = process::fork() else {
            dup2_stderr(stderr).unwrap();
            eprintln!("printed by the child");
            warn("logged by the child");
            exit(0)
        };
        assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
        Ok(())
    });
    assert_mentions(&exits[0].stderr, &["printed by the child", "logged by the child"]);
    assert!(!exits[0].stderr.contains("parent"), "{}", exits[0].stderr);
}
