//! The latest jobs that this process has joined at a rendezvous.
//!
//! When it comes to the same rendezvous again, for a second group, their keys show that it is no rank of another job.

use std::collections::VecDeque;

use parking_lot::Mutex;
use ringway_base::os::fork::PerProcess;
use ringway_control::key::Key;

const MAX_JOBS: usize = 16;

type Membership = ([u8; 16], Key);

static JOBS: PerProcess<Mutex<VecDeque<Membership>>> = PerProcess::new();

pub fn remember(id: [u8; 16], key: &Key) {
    let mut jobs = JOBS.get().lock();
    jobs.push_front((id, key.clone()));
    jobs.truncate(MAX_JOBS);
}

pub fn contains(id: [u8; 16]) -> bool {
    JOBS.get().lock().iter().any(|(known, _)| *known == id)
}

/// Newest first.
pub fn keys() -> Vec<Key> {
    JOBS.get().lock().iter().map(|(_, key)| key.clone()).collect()
}
