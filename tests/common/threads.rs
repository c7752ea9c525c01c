//! Ranks as threads of the test's process.

use std::io::Write;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::{panic, process, thread};

use ringway::{Config, Group, Transport};

use super::{DEADLINE, only_tcp};

/// Settings that ignore the environment, and under which a stuck call fails before the deadline.
pub fn config() -> Config {
    let config = Group::builder().ignore_env().init_timeout(DEADLINE / 4).timeout(DEADLINE / 4);
    if only_tcp() { config.transports([Transport::Tcp]) } else { config }
}

/// All the ranks of a job with the usual [`config`].
pub fn local(size: usize) -> Vec<Group> {
    config().build_local(size).unwrap()
}

/// Runs `body` for all `groups` at once, a thread each, and returns the results in order. Lend the
/// groups to keep them open afterwards; give them to have each thread drop its own.
///
/// A thread cannot be killed, so one that outlasts the deadline ends the whole process.
pub fn each<G: Send, T: Send>(
    groups: impl IntoIterator<Item = G>,
    body: impl Fn(G) -> T + Sync,
) -> Vec<T> {
    let (body, test) = (&body, thread::current());
    let (running, ended) = mpsc::channel::<()>();
    thread::scope(|scope| {
        let spawn = |group| {
            let running = running.clone();
            scope.spawn(move || {
                let _running = running;
                body(group)
            })
        };
        let threads: Vec<_> = groups.into_iter().map(spawn).collect();
        drop(running);
        if ended.recv_timeout(DEADLINE) == Err(RecvTimeoutError::Timeout) {
            // `eprintln` would be captured, and lost with the process.
            let _ = writeln!(std::io::stderr(), "{} hangs", test.name().unwrap_or("a test"));
            process::exit(101);
        }
        let outcomes = threads.into_iter().map(|thread| thread.join());
        outcomes.map(|outcome| outcome.unwrap_or_else(|why| panic::resume_unwind(why))).collect()
    })
}
