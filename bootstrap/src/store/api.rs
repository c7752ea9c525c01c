//! The interface that every store provides.

use std::io;
use std::time::Duration;

/// A key-value store that every rank of a job can reach. Ranks use it to find each other, and not
/// after that.
///
/// Keys are ASCII, under 128 bytes long, and begin with `ringway/`. Values are at most 8 MiB. A
/// write must be visible to all ranks once its call has returned. Keys left by earlier attempts do
/// no harm, but two jobs that start within a minute of each other need different names, tokens or stores.
///
/// # Example
///
/// The least that a store must do. A real one would call the framework's own key-value service,
/// and each rank would pass it to `Group::builder().store(..)`.
///
/// ```
/// # use ringway_bootstrap as ringway;
/// use std::collections::HashMap;
/// use std::sync::{Arc, Mutex};
/// use std::{io, time::Duration};
///
/// #[derive(Default)]
/// struct Table {
///     values: Mutex<HashMap<String, Vec<u8>>>,
///     counters: Mutex<HashMap<String, i64>>,
/// }
///
/// impl ringway::Store for Table {
///     fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
///         self.values.lock().unwrap().insert(key.into(), value.into());
///         Ok(())
///     }
///
///     // It does not wait, so ringway polls it.
///     fn get(&self, key: &str, _wait: Duration) -> io::Result<Option<Vec<u8>>> {
///         Ok(self.values.lock().unwrap().get(key).cloned())
///     }
///
///     fn add(&self, key: &str, amount: i64) -> io::Result<i64> {
///         let mut counters = self.counters.lock().unwrap();
///         let counter = counters.entry(key.into()).or_default();
///         *counter += amount;
///         Ok(*counter)
///     }
/// }
///
/// let store: Arc<dyn ringway::Store> = Arc::new(Table::default());
/// # assert_eq!(store.add("arrived", 1).unwrap(), 1);
/// ```
pub trait Store: Send + Sync {
    /// Sets `key`, replacing any value that it had. A reader sees all of the value or none of it.
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()>;

    /// The value of `key`, after waiting up to `wait` for it to exist. A store that cannot wait
    /// may return `None` early, and is then polled.
    fn get(&self, key: &str, wait: Duration) -> io::Result<Option<Vec<u8>>>;

    /// Adds `amount` to the counter `key` atomically, and returns the sum. A counter starts at 0,
    /// and is never passed to `set` or `get`.
    fn add(&self, key: &str, amount: i64) -> io::Result<i64>;

    /// Removes `key`, if it exists. This only saves space, so by default it does nothing.
    fn remove(&self, key: &str) -> io::Result<()> {
        let _ = key;
        Ok(())
    }

    /// Whether every rank is known to reach the store over loopback. The job then stays on loopback too.
    fn is_loopback(&self) -> bool {
        false
    }
}
