//! A store in a folder that all ranks share, written for NFS.
//!
//! Everything is in a [`PrivateFolder`] there. A value is a file. A counter is a folder of symlinks numbered from 1,
//! each of which holds the sum so far. Creating the next symlink is atomic, because the NFS server lets only one
//! client do it.

use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use parking_lot::Mutex;
use ringway_base::codec::invalid;

use crate::deadline::{Deadline, FOREVER};
use crate::kept_file::{KeptFile, Upkeep};
use crate::limits::MAX_RESULT_BYTES;
use crate::private_folder::{
    PrivateFolder, WRITE_TIMEOUT, create, make_folder, open_folder, unique_name, unless_gone,
};
use crate::store::api::Store;

/// One rank's view of the folder.
pub struct Folder {
    private: PrivateFolder,
    /// The counter that was used last, and its newest increment at that time.
    known: Mutex<(String, Increment)>,
}

/// One symlink of a counter.
#[derive(Clone, Copy, Default)]
struct Increment {
    number: u64,
    sum: i64,
}

impl Folder {
    /// Makes `shared` if it is missing.
    pub fn open(shared: &Path) -> io::Result<Self> {
        let shared = std::path::absolute(shared)?;
        fs::create_dir_all(&shared).map_err(|error| match error.kind() {
            io::ErrorKind::AlreadyExists => io::ErrorKind::NotADirectory.into(),
            _ => error,
        })?;
        let probe = shared.join(unique_name()?);
        let owner = create(&probe)?.metadata().map(|probe| probe.uid());
        fs::remove_file(probe)?;
        let path = shared.join(format!("ringway-{}", nix::unistd::geteuid()));
        let folder =
            Self { private: PrivateFolder { path, owner: owner? }, known: Mutex::default() };
        folder.private.in_place(|| Ok(()))?;
        Ok(folder)
    }

    /// Removes `key` when the result is dropped or the process exits, unless it no longer has `value` by then.
    pub fn remove_later(&self, key: &str, value: Vec<u8>) -> KeptFile {
        KeptFile::start(
            Leftover { folder: self.private.clone(), name: file_name(key), value },
            true,
        )
    }

    fn path(&self, key: &str) -> PathBuf {
        self.private.path.join(file_name(key))
    }
}

impl Store for Folder {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.private.write(&file_name(key), value)
    }

    fn get(&self, key: &str, _: Duration) -> io::Result<Option<Vec<u8>>> {
        self.private.read(&file_name(key), MAX_RESULT_BYTES)
    }

    fn add(&self, key: &str, amount: i64) -> io::Result<i64> {
        let counter = self.path(key);
        let mut known = self.known.lock();
        let start = if known.0 == key { known.1 } else { Increment::default() };
        let last = if amount == 0 {
            unless_gone(self.private.refresh().and_then(|()| newest(&counter, start)))?
                .unwrap_or(start)
        } else {
            self.private
                .in_place(|| make_folder(&counter).and_then(|()| append(&counter, start, amount)))?
        };
        *known = (key.into(), last);
        Ok(last.sum)
    }

    fn remove(&self, key: &str) -> io::Result<()> {
        let path = self.path(key);
        let removed =
            self.private.refresh().and_then(|()| match fs::symlink_metadata(&path)?.is_dir() {
                true => fs::remove_dir_all(&path),
                false => fs::remove_file(&path),
            });
        unless_gone(removed).map(drop)
    }
}

/// A value that outlasts the store.
struct Leftover {
    folder: PrivateFolder,
    name: String,
    value: Vec<u8>,
}

impl Upkeep for Leftover {
    const PAUSES: (Duration, Duration) = (FOREVER, FOREVER);

    fn update(&self, _: &dyn Fn() -> io::Result<()>) -> io::Result<()> {
        Ok(())
    }

    fn remove(&self) {
        if self
            .folder
            .read(&self.name, self.value.len())
            .is_ok_and(|found| found.as_ref() == Some(&self.value))
        {
            self.folder.remove(&self.name);
        }
        self.folder.remove_if_empty();
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        self.private.remove_if_empty();
    }
}

fn file_name(key: &str) -> String {
    key.replace('/', "+")
}

/// Appends an increment to `counter`, which is known to contain `last`.
fn append(counter: &Path, mut last: Increment, amount: i64) -> io::Result<Increment> {
    let (deadline, writer) = (Deadline::after(WRITE_TIMEOUT), unique_name()?);
    while !deadline.has_passed() {
        last = newest(counter, last)?;
        let next = last.number.checked_add(1).zip(last.sum.checked_add(amount));
        let (number, sum) = next.ok_or_else(|| invalid("a counter would overflow"))?;
        let (path, target) = (counter.join(number.to_string()), format!("{sum} {writer}"));
        match symlink(&target, &path) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            // NFS repeats a request whose reply was lost, so the symlink that exists may be our own.
            Err(_) if fs::read_link(&path)? != Path::new(&target) => {}
            _ => return Ok(Increment { number, sum }),
        }
    }
    Err(io::ErrorKind::TimedOut.into())
}

/// The last increment of `counter`, which is known to contain `last`. Increments are numbered without gaps, so an
/// exponential search finds it in a logarithmic number of reads.
fn newest(counter: &Path, mut last: Increment) -> io::Result<Increment> {
    open_folder(counter)?;
    let (mut stride, mut growing) = (1u64, true);
    while let Some(number) = last.number.checked_add(stride).filter(|_| stride > 0) {
        match unless_gone(fs::read_link(counter.join(number.to_string())))? {
            Some(target) => {
                last = Increment { number, sum: sum_in(target.as_os_str().as_encoded_bytes())? };
            }
            None => growing = false,
        }
        stride = if growing { stride.saturating_mul(2) } else { stride / 2 };
    }
    Ok(last)
}

/// Parses the sum in the target of a counter's symlink.
pub fn sum_in(target: &[u8]) -> io::Result<i64> {
    let sum = str::from_utf8(target).ok().and_then(|text| text.split(' ').next()?.parse().ok());
    sum.ok_or_else(|| invalid("a malformed counter"))
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn ranks_that_add_at_once_each_get_a_number_of_their_own() {
        let shared = tempfile::tempdir().unwrap();
        let count = || {
            let folder = Folder::open(shared.path()).unwrap();
            (0..50).map(|_| folder.add("a/count", 1).unwrap()).collect::<Vec<_>>()
        };
        let mut sums = thread::scope(|scope| {
            [(); 8].map(|()| scope.spawn(count)).map(|thread| thread.join().unwrap()).concat()
        });
        sums.sort_unstable();
        assert!(sums.into_iter().eq(1..=400));
        assert_eq!(Folder::open(shared.path()).unwrap().add("a/count", 0).unwrap(), 400);
    }

    #[test]
    fn the_subfolder_is_private_and_comes_back_after_another_rank_removed_it() {
        let shared = tempfile::tempdir().unwrap();
        let folder = Folder::open(shared.path()).unwrap();
        drop(Folder::open(shared.path()));
        assert_eq!(folder.get("key", Duration::ZERO).unwrap(), None);
        folder.set("key", b"").unwrap();
        assert_eq!(fs::metadata(&folder.private.path).unwrap().mode() & 0o777, 0o700);
        assert_eq!(folder.get("key", Duration::ZERO).unwrap(), Some(Vec::new()));
    }

    #[test]
    fn a_subfolder_that_is_not_ours_is_refused() {
        let shared = tempfile::tempdir().unwrap();
        let mut folder = Folder::open(shared.path()).unwrap();
        folder.private.owner += 1;
        assert!(folder.set("key", b"").unwrap_err().to_string().contains("another user"));
        fs::remove_dir(&folder.private.path).unwrap();
        symlink(shared.path(), &folder.private.path).unwrap();
        assert!(Folder::open(shared.path()).is_err());
    }
}
