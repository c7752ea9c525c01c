//! The latest jobs that this process has joined at a rendezvous.
//!
//! When it comes to the same rendezvous again, for a second group, their keys show that it is no rank of another job.

use std::collections::VecDeque;

use parking_lot::Mutex;
use ringway_base::os::fork::PerProcess;
use ringway_control::key::Key;

const MAX_JOBS: usize = 1024;
/// Only the latest job keeps a port, but the same number may be a rendezvous on several hosts.
const MAX_JOBS_AT_A_PORT: usize = 32;

/// Newest first.
#[derive(Default)]
struct Jobs {
    at_ports: VecDeque<(u16, Key)>,
    at_stores: VecDeque<[u8; 16]>,
}

static JOBS: PerProcess<Mutex<Jobs>> = PerProcess::new();

/// Notes the `key` of a job whose rank 0 keeps `port`.
pub fn remember_port(port: u16, key: &Key) {
    let (jobs, mut count) = (&mut JOBS.get().lock().at_ports, 0);
    remember(jobs, (port, key.clone()));
    jobs.retain(|(known, _)| {
        count += usize::from(*known == port);
        *known != port || count <= MAX_JOBS_AT_A_PORT
    });
}

/// Notes a job that has met at a shared store, by the id of its attempt.
pub fn remember_attempt(id: [u8; 16]) {
    remember(&mut JOBS.get().lock().at_stores, id);
}

pub fn has_attempt(id: [u8; 16]) -> bool {
    JOBS.get().lock().at_stores.contains(&id)
}

/// The keys of the jobs that have met at `port`, newest first.
pub fn keys(port: u16) -> Vec<Key> {
    let jobs = JOBS.get().lock();
    jobs.at_ports.iter().filter(|(known, _)| *known == port).map(|(_, key)| key.clone()).collect()
}

fn remember<T: PartialEq>(jobs: &mut VecDeque<T>, job: T) {
    if !jobs.contains(&job) {
        jobs.push_front(job);
        jobs.truncate(MAX_JOBS);
    }
}
