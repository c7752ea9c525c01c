//! A folder that only this user can open, inside one that several hosts share. It is written for NFS.
//!
//! Nothing is locked. A file appears whole, by `rename`. A client caches the absence of a name until it sees the
//! folder change. Opening the folder makes the client ask the server, so every read does that first.
//!
//! A process that has finished removes the folder if it is empty, so every write must be able to create it again.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use nix::libc::{O_DIRECTORY, O_NOFOLLOW, O_NONBLOCK};
use ringway_base::codec::invalid;
use ringway_base::os;

use crate::deadline::{Backoff, Deadline};

/// How long a write goes on while the folder keeps vanishing, or other ranks keep winning.
pub const WRITE_TIMEOUT: Duration = Duration::from_secs(60);
/// What the names of temporary files begin with.
const TEMPORARY_PREFIX: &str = ".ringway-";
/// The most entries that are looked at in one folder.
const MAX_LISTED: usize = 16_384;

/// The folder, which need not exist.
#[derive(Clone, Debug)]
pub struct PrivateFolder {
    pub path: PathBuf,
    /// This user's id as the file system records it, which NFS's id squashing may change.
    pub owner: u32,
}

impl PrivateFolder {
    /// The folder `name` in this user's `home`.
    pub fn in_home(home: &Path, name: &str) -> Self {
        Self { path: home.join(name), owner: nix::unistd::geteuid().as_raw() }
    }

    /// Brings this host's view of the folder up to date, and checks that it is ours.
    pub fn refresh(&self) -> io::Result<()> {
        let folder = open_folder(&self.path).or_else(|_| {
            let parent = self.path.parent().ok_or(io::ErrorKind::NotFound)?;
            OpenOptions::new().read(true).custom_flags(O_DIRECTORY).open(parent)?;
            open_folder(&self.path)
        })?;
        if self.check_owner(&folder, &self.path)?.mode() & 0o077 != 0 {
            // Some file systems have no modes to set.
            let _ = folder.set_permissions(Permissions::from_mode(0o700));
        }
        Ok(())
    }

    /// Runs `write` with the folder in place. It does not make the folder's parent.
    pub fn in_place<T>(&self, write: impl Fn() -> io::Result<T>) -> io::Result<T> {
        let (deadline, mut pause) = (Deadline::after(WRITE_TIMEOUT), Backoff::millis(1, 250));
        loop {
            match self.refresh().and_then(|()| write()) {
                Err(error) if is_gone(&error) && !deadline.has_passed() => {}
                outcome => return outcome,
            }
            make_folder(&self.path)?;
            thread::sleep(pause.step());
        }
    }

    /// The contents of the file `name`, if it exists.
    pub fn read(&self, name: &str, max_bytes: usize) -> io::Result<Option<Vec<u8>>> {
        unless_gone(self.refresh().and_then(|()| {
            let (path, mut options) = (self.path.join(name), OpenOptions::new());
            let file = options.read(true).custom_flags(O_NOFOLLOW | O_NONBLOCK).open(&path)?;
            self.check_owner(&file, &path)?;
            let mut value = Vec::new();
            if file.take(max_bytes as u64 + 1).read_to_end(&mut value)? > max_bytes {
                return Err(invalid(format!("a value of more than {max_bytes} bytes")));
            }
            Ok(value)
        }))
    }

    /// Creates or replaces the file `name`.
    pub fn write(&self, name: &str, value: &[u8]) -> io::Result<()> {
        self.in_place(|| {
            let temporary = self.path.join(unique_name()?);
            let written = create(&temporary).and_then(|mut file| {
                file.write_all(value)?;
                // NFS sends the bytes only now, so this is where a full disk shows.
                Ok(nix::unistd::close(file)?)
            });
            written.and_then(|()| fs::rename(&temporary, self.path.join(name))).inspect_err(|_| {
                let _ = fs::remove_file(&temporary);
            })
        })
    }

    /// The names that end in `suffix`, up to a limit.
    pub fn list(&self, suffix: &str) -> io::Result<Vec<String>> {
        Ok(self.names()?.filter(|name| name.ends_with(suffix)).collect())
    }

    /// Removes the files with `suffix`, and the temporary ones, that are older by `age` than the file `newest`. The file
    /// server's clock may differ from this host's.
    pub fn remove_older(&self, suffix: &str, newest: &str, age: Duration) -> io::Result<()> {
        let modified = |name: &str| fs::symlink_metadata(self.path.join(name))?.modified();
        let now = modified(newest)?;
        let is_ours = |name: &String| name.ends_with(suffix) || name.starts_with(TEMPORARY_PREFIX);
        let is_old = |name: &String| {
            modified(name).is_ok_and(|then| now.duration_since(then).is_ok_and(|past| past >= age))
        };
        self.names()?.filter(is_ours).filter(is_old).for_each(|name| self.remove(&name));
        Ok(())
    }

    /// Removes the file `name`. That only saves space, so a failure is ignored.
    pub fn remove(&self, name: &str) {
        let _ = fs::remove_file(self.path.join(name));
    }

    pub fn remove_if_empty(&self) {
        let _ = fs::remove_dir(&self.path);
    }

    fn names(&self) -> io::Result<impl Iterator<Item = String>> {
        let entries = self.refresh().and_then(|()| fs::read_dir(&self.path))?;
        Ok(entries
            .take(MAX_LISTED)
            .flatten()
            .filter_map(|entry| entry.file_name().into_string().ok()))
    }

    fn check_owner(&self, file: &File, path: &Path) -> io::Result<fs::Metadata> {
        let metadata = file.metadata()?;
        if metadata.uid() != self.owner {
            let text = format!("{} belongs to another user", path.display());
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, text));
        }
        Ok(metadata)
    }
}

pub fn open_folder(path: &Path) -> io::Result<File> {
    OpenOptions::new().read(true).custom_flags(O_DIRECTORY | O_NOFOLLOW).open(path)
}

pub fn make_folder(path: &Path) -> io::Result<()> {
    match DirBuilder::new().mode(0o700).create(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        outcome => outcome,
    }
}

pub fn create(path: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)
}

pub fn unique_name() -> io::Result<String> {
    Ok(format!("{TEMPORARY_PREFIX}{:x}", u128::from_le_bytes(os::random()?)))
}

fn is_gone(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::StaleNetworkFileHandle)
}

pub fn unless_gone<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if is_gone(&error) => Ok(None),
        outcome => outcome.map(Some),
    }
}
