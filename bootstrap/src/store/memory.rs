//! A store in this process's memory, on which both threads and tasks can wait.
//!
//! Values are shared, not copied, so that a server can send one to thousands of ranks at once.

use std::collections::HashMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use ringway_base::codec::invalid;
use tokio::sync::Notify;

use crate::deadline::FOREVER;
use crate::store::api::Store;

/// A [`Store`] for ranks that are threads of one process.
#[derive(Default)]
pub struct MemoryStore {
    state: Mutex<State>,
    written: Condvar,
}

#[derive(Default)]
struct State {
    values: HashMap<String, Arc<[u8]>>,
    value_bytes: usize,
    /// An entry for each key that a task waits for, so that a write wakes no other.
    watched: HashMap<String, Arc<Notify>>,
}

impl MemoryStore {
    /// Whether it holds no key.
    pub fn is_empty(&self) -> bool {
        self.state.lock().values.is_empty()
    }

    /// The number of keys, and the bytes in their values.
    pub(crate) fn usage(&self) -> (usize, usize) {
        let state = self.state.lock();
        (state.values.len(), state.value_bytes)
    }

    /// The value of `key`, once it has one. Dropping the future leaves nothing behind.
    pub(crate) async fn watch(&self, key: &str) -> Arc<[u8]> {
        let notify = Some(self.state.lock().watched.entry(key.into()).or_default().clone());
        let watch = Watch { store: self, key, notify };
        loop {
            let written = watch.notify.as_deref().map(Notify::notified);
            if let Some(value) = self.state.lock().values.get(key) {
                return value.clone();
            }
            written.expect("it is taken only on drop").await;
        }
    }

    fn write(&self, state: &mut State, key: &str, value: Arc<[u8]>) {
        state.value_bytes += value.len();
        state.value_bytes -= state.values.insert(key.into(), value).map_or(0, |old| old.len());
        if let Some(notify) = state.watched.get(key) {
            notify.notify_waiters();
        }
        self.written.notify_all();
    }
}

impl Store for MemoryStore {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        let value = value.into();
        self.write(&mut self.state.lock(), key, value);
        Ok(())
    }

    fn get(&self, key: &str, wait: Duration) -> io::Result<Option<Vec<u8>>> {
        let mut state = self.state.lock();
        let absent = |state: &mut State| !state.values.contains_key(key);
        self.written.wait_while_for(&mut state, absent, wait.min(FOREVER));
        let value = state.values.get(key).cloned();
        drop(state);
        Ok(value.map(|value| value.to_vec()))
    }

    fn add(&self, key: &str, amount: i64) -> io::Result<i64> {
        let mut state = self.state.lock();
        let before = match state.values.get(key) {
            Some(value) => value[..].try_into().ok().map(i64::from_le_bytes),
            None => Some(0),
        };
        let sum = before.and_then(|before| before.checked_add(amount));
        let sum = sum.ok_or_else(|| invalid("the key is no counter, or would overflow"))?;
        self.write(&mut state, key, sum.to_le_bytes().into());
        Ok(sum)
    }

    fn remove(&self, key: &str) -> io::Result<()> {
        let mut state = self.state.lock();
        state.value_bytes -= state.values.remove(key).map_or(0, |old| old.len());
        Ok(())
    }
}

/// One task's reference to an entry in `watched`. Dropping the last one removes the entry.
struct Watch<'a> {
    store: &'a MemoryStore,
    key: &'a str,
    notify: Option<Arc<Notify>>,
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        let mut state = self.store.state.lock();
        // Counts change only under the lock.
        self.notify = None;
        if state.watched.get(self.key).is_some_and(|notify| Arc::strong_count(notify) == 1) {
            state.watched.remove(self.key);
        }
    }
}
