//! A store in a folder that all ranks share, written for NFS.
//!
//! Nothing is locked. A value appears whole, by `rename`. A counter is a folder of symlinks numbered from 1, each
//! of which holds the sum so far. Creating the next symlink is atomic, because the NFS server lets only one client
//! do it. A client caches the absence of a name until it sees the folder change. Opening the folder makes the
//! client ask the server, so every read does that first.
//!
//! Everything is in a subfolder that only this user can open. A rank that leaves removes the subfolder if it is
//! empty, so every write must be able to create it again.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use nix::libc::{O_DIRECTORY, O_NOFOLLOW, O_NONBLOCK};
use parking_lot::Mutex;
use ringway_base::codec::invalid;
use ringway_base::os;

use crate::deadline::{Backoff, Deadline};
use crate::limits::MAX_RESULT_BYTES;
use crate::store::api::Store;

/// How long a write goes on while the subfolder keeps vanishing, or other ranks keep winning.
const WRITE_TIMEOUT: Duration = Duration::from_secs(60);

/// One rank's view of the folder.
pub struct Folder {
    shared: PathBuf,
    private: PathBuf,
    /// This user's id as the file system records it, which NFS's id squashing may change.
    owner: u32,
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
        let private = shared.join(format!("ringway-{}", nix::unistd::geteuid()));
        let folder = Self { shared, private, owner: owner?, known: Mutex::default() };
        folder.with_subfolder(|| Ok(()))?;
        Ok(folder)
    }

    /// Brings this host's view of the subfolder up to date, and checks that it is ours.
    fn refresh(&self) -> io::Result<()> {
        let folder = open_folder(&self.private).or_else(|_| {
            File::open(&self.shared)?;
            open_folder(&self.private)
        })?;
        let metadata = folder.metadata()?;
        if metadata.uid() != self.owner {
            let text = format!("{} belongs to another user", self.private.display());
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, text));
        }
        if metadata.mode() & 0o077 != 0 {
            // Some file systems have no modes to set.
            let _ = folder.set_permissions(Permissions::from_mode(0o700));
        }
        Ok(())
    }

    /// Runs `write` with the subfolder in place.
    fn with_subfolder<T>(&self, write: impl Fn() -> io::Result<T>) -> io::Result<T> {
        let (deadline, mut pause) = (Deadline::after(WRITE_TIMEOUT), Backoff::millis(1, 250));
        loop {
            match self.refresh().and_then(|()| write()) {
                Err(error) if is_gone(&error) && !deadline.has_passed() => {}
                outcome => return outcome,
            }
            make_folder(&self.private)?;
            thread::sleep(pause.step());
        }
    }

    fn path(&self, key: &str) -> PathBuf {
        self.private.join(key.replace('/', "+"))
    }

    fn read(&self, key: &str) -> io::Result<Vec<u8>> {
        self.refresh()?;
        let mut options = OpenOptions::new();
        let file = options.read(true).custom_flags(O_NOFOLLOW | O_NONBLOCK).open(self.path(key))?;
        let mut value = Vec::new();
        if file.take(MAX_RESULT_BYTES as u64 + 1).read_to_end(&mut value)? > MAX_RESULT_BYTES {
            return Err(invalid(format!("a value of more than {MAX_RESULT_BYTES} bytes")));
        }
        Ok(value)
    }
}

impl Store for Folder {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.with_subfolder(|| {
            let temporary = self.private.join(unique_name()?);
            let written = create(&temporary).and_then(|mut file| {
                file.write_all(value)?;
                // NFS sends the bytes only now, so this is where a full disk shows.
                Ok(nix::unistd::close(file)?)
            });
            written.and_then(|()| fs::rename(&temporary, self.path(key))).inspect_err(|_| {
                let _ = fs::remove_file(&temporary);
            })
        })
    }

    fn get(&self, key: &str, _: Duration) -> io::Result<Option<Vec<u8>>> {
        unless_gone(self.read(key))
    }

    fn add(&self, key: &str, amount: i64) -> io::Result<i64> {
        let counter = self.path(key);
        let mut known = self.known.lock();
        let start = if known.0 == key { known.1 } else { Increment::default() };
        let last = if amount == 0 {
            unless_gone(self.refresh().and_then(|()| newest(&counter, start)))?.unwrap_or(start)
        } else {
            self.with_subfolder(|| {
                make_folder(&counter).and_then(|()| append(&counter, start, amount))
            })?
        };
        *known = (key.into(), last);
        Ok(last.sum)
    }

    fn remove(&self, key: &str) -> io::Result<()> {
        let path = self.path(key);
        let removed = self.refresh().and_then(|()| match fs::symlink_metadata(&path)?.is_dir() {
            true => fs::remove_dir_all(&path),
            false => fs::remove_file(&path),
        });
        unless_gone(removed).map(drop)
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.private);
    }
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

fn open_folder(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).custom_flags(O_DIRECTORY | O_NOFOLLOW).open(path)
}

fn make_folder(path: &Path) -> io::Result<()> {
    match DirBuilder::new().mode(0o700).create(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        outcome => outcome,
    }
}

fn create(path: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)
}

fn unique_name() -> io::Result<String> {
    Ok(format!(".ringway-{:x}", u128::from_le_bytes(os::random()?)))
}

fn is_gone(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::StaleNetworkFileHandle)
}

fn unless_gone<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if is_gone(&error) => Ok(None),
        outcome => outcome.map(Some),
    }
}

#[cfg(test)]
mod tests {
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
        assert_eq!(fs::metadata(&folder.private).unwrap().mode() & 0o777, 0o700);
        assert_eq!(folder.get("key", Duration::ZERO).unwrap(), Some(Vec::new()));
    }

    #[test]
    fn a_subfolder_that_is_not_ours_is_refused() {
        let shared = tempfile::tempdir().unwrap();
        let mut folder = Folder::open(shared.path()).unwrap();
        folder.owner += 1;
        assert!(folder.set("key", b"").unwrap_err().to_string().contains("another user"));
        fs::remove_dir(&folder.private).unwrap();
        symlink(shared.path(), &folder.private).unwrap();
        assert!(Folder::open(shared.path()).is_err());
    }
}
