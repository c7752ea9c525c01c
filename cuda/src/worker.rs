//! Threads that are started when there is work for them, and end when there has been none for a while.

use std::thread;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use ringway_base::{Fault, os};

const IDLE: Duration = Duration::from_secs(5);

/// A queue of jobs `J` for each key `K`, and a thread for each queue.
pub(crate) struct Workers<K, J> {
    name: &'static str,
    queues: Mutex<Vec<(K, Vec<J>)>>,
    changed: Condvar,
}

impl<K: Copy + PartialEq + Send + Sync, J: Send> Workers<K, J> {
    pub(crate) const fn new(name: &'static str) -> Self {
        Self { name, queues: Mutex::new(Vec::new()), changed: Condvar::new() }
    }

    /// Queues `job`. A thread hands all that have gathered to `work`, with a state of its own.
    pub(crate) fn push<S: Default + 'static>(
        &'static self,
        key: K,
        job: J,
        work: fn(&mut S, Vec<J>),
    ) -> Result<(), Fault> {
        let mut queues = self.queues.lock();
        if let Some((_, jobs)) = queues.iter_mut().find(|(known, _)| *known == key) {
            jobs.push(job);
            drop(queues);
            self.changed.notify_all();
            return Ok(());
        }
        let serve = move || {
            let mut state = S::default();
            while let Some(jobs) = self.next(key) {
                work(&mut state, jobs);
            }
        };
        let started = thread::Builder::new().name(self.name.into()).spawn(serve);
        started.map_err(|error| os::refused("start a thread", &error))?;
        queues.push((key, vec![job]));
        Ok(())
    }

    fn next(&self, key: K) -> Option<Vec<J>> {
        let mut queues = self.queues.lock();
        let idle = |queues: &mut Vec<(K, Vec<J>)>| {
            queues.iter().any(|(k, jobs)| *k == key && jobs.is_empty())
        };
        self.changed.wait_while_for(&mut queues, idle, IDLE);
        let index = queues.iter().position(|(known, _)| *known == key)?;
        if queues[index].1.is_empty() {
            queues.swap_remove(index);
            return None;
        }
        Some(std::mem::take(&mut queues[index].1))
    }
}
