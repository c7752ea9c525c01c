//! Keys and values that all ranks can reach before they can reach each other.

mod memory;
pub mod tcp;

use std::io;
use std::time::Duration;

pub use memory::MemoryStore;

/// A key-value store that every rank of a job can reach. Ranks use it to find each other, and not
/// after that.
///
/// Keys are ASCII, under 128 bytes long, and begin with `ringway/`. Values are at most 8 MiB. A
/// write must be visible to all ranks once its call has returned. Keys left by earlier attempts do
/// no harm, but two jobs that start at the same time need different tokens or different stores.
///
/// # Example
///
/// A store that keeps one job's keys apart from another's:
///
/// ```
/// # use ringway_bootstrap::{MemoryStore, Store};
/// use std::{io, time::Duration};
///
/// struct Scoped<S>(&'static str, S);
///
/// impl<S: Store> Store for Scoped<S> {
///     fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
///         self.1.set(&format!("{}/{key}", self.0), value)
///     }
///     fn get(&self, key: &str, wait: Duration) -> io::Result<Option<Vec<u8>>> {
///         self.1.get(&format!("{}/{key}", self.0), wait)
///     }
///     fn add(&self, key: &str, amount: i64) -> io::Result<i64> {
///         self.1.add(&format!("{}/{key}", self.0), amount)
///     }
/// }
///
/// let store = Scoped("evaluation", MemoryStore::default());
/// assert_eq!(store.add("arrived", 1)?, 1);
/// assert_eq!(store.get("missing", Duration::ZERO)?, None);
/// # Ok::<(), io::Error>(())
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
}
