//! Threads that are started when there is work for them, and end when there has been none for a while.

use std::thread;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use ringway_base::{Fault, os};

const IDLE: Duration = Duration::from_secs(5);

/// A queue of tasks `T` for each key `K`, and a thread for each queue.
pub(crate) struct Workers<K, T> {
    name: &'static str,
    queues: Mutex<Vec<(K, Vec<T>)>>,
    changed: Condvar,
}

impl<K: Copy + PartialEq + Send + Sync, T: Send> Workers<K, T> {
    pub(crate) const fn new(name: &'static str) -> Self {
        Self { name, queues: Mutex::new(Vec::new()), changed: Condvar::new() }
    }

    /// Queues `task`. The queue's thread passes all waiting tasks to `work`, with a state that the thread keeps.
    pub(crate) fn push<S: Default + 'static>(
        &'static self,
        key: K,
        task: T,
        work: fn(&mut S, Vec<T>),
    ) -> Result<(), Fault> {
        let mut queues = self.queues.lock();
        if let Some((_, tasks)) = queues.iter_mut().find(|(known, _)| *known == key) {
            tasks.push(task);
            drop(queues);
            self.changed.notify_all();
            return Ok(());
        }
        let serve = move || {
            let mut state = S::default();
            while let Some(tasks) = self.next(key) {
                work(&mut state, tasks);
            }
        };
        let started = thread::Builder::new().name(self.name.into()).spawn(serve);
        started.map_err(|error| os::refused("start a thread", &error))?;
        queues.push((key, vec![task]));
        Ok(())
    }

    fn next(&self, key: K) -> Option<Vec<T>> {
        let mut queues = self.queues.lock();
        let idle = |queues: &mut Vec<(K, Vec<T>)>| {
            queues.iter().any(|(k, tasks)| *k == key && tasks.is_empty())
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
