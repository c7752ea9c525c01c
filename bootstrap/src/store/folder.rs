//! A store in a folder that all ranks share, written for NFS.
//!
//! Nothing is locked. A value appears whole, by `rename`. A counter is a folder of links numbered
//! from 1, each of which points at the sum so far: creating the next link is the atomic step, and
//! the server alone decides who wins it. A client caches that a name is missing until it sees the
//! folder change, and opening the folder makes it ask the server, so every read does that first.
//!
//! All of it lies in a subfolder for this user alone. Whoever leaves that empty removes it, so
//! every write is ready to make it again.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use nix::libc::{O_DIRECTORY, O_NOFOLLOW, O_NONBLOCK};
use parking_lot::Mutex;
use ringway_base::os;

use crate::clock::{Backoff, Deadline};
use crate::{MAX_RESULT_BYTES, Store};

/// How long a write goes on while the subfolder keeps vanishing, or other ranks keep winning.
const PATIENCE: Duration = Duration::from_secs(60);

/// One rank's view of the folder.
pub struct Folder {
    shared: PathBuf,
    private: PathBuf,
    /// Whom the file system takes this user for, which under NFS's squashing is someone else.
    owner: u32,
    /// The counter that was used last, and its newest link then.
    known: Mutex<(String, Link)>,
}

#[derive(Clone, Copy, Default)]
struct Link {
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
        folder.writing(|| Ok(()))?;
        Ok(folder)
    }

    /// Brings this host's view of the subfolder up to date, and checks that it is ours.
    fn refresh(&self) -> io::Result<()> {
        let opened = open_folder(&self.private).or_else(|_| {
            File::open(&self.shared)?;
            open_folder(&self.private)
        });
        let folder = opened?;
        let facts = folder.metadata()?;
        if facts.uid() != self.owner {
            let text = format!("{} belongs to another user", self.private.display());
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, text));
        }
        if facts.mode() & 0o077 != 0 {
            // Some file systems have no modes to set.
            let _ = folder.set_permissions(Permissions::from_mode(0o700));
        }
        Ok(())
    }

    /// Runs `write` with the subfolder in place.
    fn writing<T>(&self, write: impl Fn() -> io::Result<T>) -> io::Result<T> {
        let (deadline, mut pause) = (Deadline::after(PATIENCE), Backoff::millis(1, 250));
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
        self.writing(|| {
            let draft = self.private.join(unique_name()?);
            let written = create(&draft).and_then(|mut file| {
                file.write_all(value)?;
                // NFS sends the bytes only now, so this is where a full disk shows.
                Ok(nix::unistd::close(file)?)
            });
            written.and_then(|()| fs::rename(&draft, self.path(key))).inspect_err(|_| {
                let _ = fs::remove_file(&draft);
            })
        })
    }

    fn get(&self, key: &str, _: Duration) -> io::Result<Option<Vec<u8>>> {
        unless_gone(self.read(key))
    }

    fn add(&self, key: &str, amount: i64) -> io::Result<i64> {
        let counter = self.path(key);
        let mut known = self.known.lock();
        let start = if known.0 == key { known.1 } else { Link::default() };
        let link = if amount == 0 {
            unless_gone(self.refresh().and_then(|()| newest(&counter, start)))?.unwrap_or(start)
        } else {
            self.writing(|| make_folder(&counter).and_then(|()| append(&counter, start, amount)))?
        };
        *known = (key.into(), link);
        Ok(link.sum)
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

/// Adds a link to `counter`, which has `last` at least.
fn append(counter: &Path, mut last: Link, amount: i64) -> io::Result<Link> {
    let (deadline, writer) = (Deadline::after(PATIENCE), unique_name()?);
    while !deadline.has_passed() {
        last = newest(counter, last)?;
        let next = last.number.checked_add(1).zip(last.sum.checked_add(amount));
        let (number, sum) = next.ok_or_else(|| invalid("a counter would overflow"))?;
        let (path, target) = (counter.join(number.to_string()), format!("{sum} {writer}"));
        match symlink(&target, &path) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            // NFS repeats a request whose reply was lost, and then finds our own link in the way.
            Err(_) if fs::read_link(&path)? != Path::new(&target) => {}
            _ => return Ok(Link { number, sum }),
        }
    }
    Err(io::ErrorKind::TimedOut.into())
}

/// The last link of `counter`, which has `last` at least. Links leave no gaps, so strides that
/// double and then halve find it in a logarithmic number of reads.
fn newest(counter: &Path, mut last: Link) -> io::Result<Link> {
    open_folder(counter)?;
    let (mut stride, mut growing) = (1u64, true);
    while let Some(number) = last.number.checked_add(stride).filter(|_| stride > 0) {
        match unless_gone(fs::read_link(counter.join(number.to_string())))? {
            Some(target) => {
                last = Link { number, sum: sum_in(target.as_os_str().as_encoded_bytes())? };
            }
            None => growing = false,
        }
        stride = if growing { stride.saturating_mul(2) } else { stride / 2 };
    }
    Ok(last)
}

/// The sum that a counter's link points at.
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

fn invalid(text: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, text.into())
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
