//! The file in the user's home folder through which rank 0 gives its addresses, for ranks that its host's name does
//! not lead to it. The hosts of a cluster usually share that folder.
//!
//! The file is only a hint. It holds a ticket that only the server that wrote it accepts, so a stale or foreign file
//! leads to no other job. The home folder may hang, so only threads that nobody joins touch it.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{fmt, fs, io, thread};

use parking_lot::Mutex;
use ringway_base::codec::invalid;
use ringway_base::text;

use crate::advertisement::{self, Advertisement};
use crate::private_folder::{PrivateFolder, TEMPORARY_PREFIX};

const FOLDER: &str = ".ringway-rendezvous";
const SUFFIX: &str = ".addresses";
/// A job whose ranks meet within this time never touches the home folder.
pub const DELAY: Duration = Duration::from_millis(100);
/// How often rank 0 checks that the file is still there, and still has its host's addresses.
const CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// How long rank 0 waits for the file's removal, if the home folder has answered before.
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(1);
/// A file of this age was left by a job that was killed. If its rank 0 still waits, it writes the file again.
const STALE_AGE: Duration = Duration::from_secs(3_600);
/// The most entries that one job examines for stale files.
const MAX_SWEPT: usize = 1_024;

/// One job's file, which need not exist.
#[derive(Clone, Debug)]
pub struct AddressFile {
    folder: PrivateFolder,
    name: String,
}

impl AddressFile {
    /// The file of the job that `job` stands for. This does no I/O.
    pub fn new(home: &Path, job: &str) -> Self {
        let owner = nix::unistd::geteuid().as_raw();
        Self {
            folder: PrivateFolder { path: home.join(FOLDER), owner },
            name: [job, SUFFIX].concat(),
        }
    }

    /// What the file says, if it exists. This may block for ever.
    pub fn read(&self) -> io::Result<Option<Advertisement>> {
        let bytes = self.folder.read(&self.name, advertisement::MAX_BYTES)?;
        let parse = |bytes: Vec<u8>| str::from_utf8(&bytes).ok().and_then(Advertisement::parse);
        bytes.map(|bytes| parse(bytes).ok_or_else(|| invalid("a malformed file"))).transpose()
    }

    /// Keeps this host's addresses in the file, until the result is dropped.
    pub fn publish(self, ticket: u64, port: u16) -> Publication {
        let ((stop, stopped), (running, ended)) = (mpsc::channel(), mpsc::channel());
        let state = Arc::<State>::default();
        let shared = Arc::clone(&state);
        let spawned = thread::Builder::new().name("ringway-home".into()).spawn(move || {
            self.maintain(ticket, port, &stopped, &shared);
            drop(running);
        });
        if let Err(error) = spawned {
            *state.outcome.lock() = Some(Err(error.to_string()));
        }
        Publication { stop, ended, state }
    }

    fn maintain(&self, ticket: u64, port: u16, stopped: &mpsc::Receiver<()>, state: &State) {
        let mut pause = DELAY;
        while stopped.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
            pause = CHECK_INTERVAL;
            let outcome = self.update(ticket, port, state).map_err(|error| error.to_string());
            *state.outcome.lock() = Some(outcome);
        }
        if state.has_answered.load(Ordering::SeqCst) {
            self.remove(ticket);
        }
    }

    fn remove(&self, ticket: u64) {
        // The job's next attempt may have replaced the file.
        if self.read().is_ok_and(|found| found.is_some_and(|found| found.label == ticket)) {
            let _ = fs::remove_file(self.folder.path.join(&self.name));
        }
        self.folder.remove_if_empty();
    }

    fn update(&self, ticket: u64, port: u16, state: &State) -> io::Result<()> {
        let own = advertisement::own_addresses().map_err(|fault| io::Error::other(fault.text))?;
        let current = Advertisement::new(ticket, port, advertisement::usable(&own));
        let found = self.read().ok().flatten();
        state.has_answered.store(true, Ordering::SeqCst);
        if found.as_ref() != Some(&current) {
            self.folder.write(&self.name, current.to_string().as_bytes())?;
            let _ = self.remove_stale_files();
        }
        Ok(())
    }

    /// Ages are measured against this job's new file, since the file server's clock may differ from this host's.
    fn remove_stale_files(&self) -> io::Result<()> {
        let now = fs::symlink_metadata(self.folder.path.join(&self.name))?.modified()?;
        for entry in fs::read_dir(&self.folder.path)?.take(MAX_SWEPT).flatten() {
            let name = entry.file_name().into_string().unwrap_or_default();
            let modified = entry.metadata().and_then(|metadata| metadata.modified());
            let age = modified.ok().and_then(|modified| now.duration_since(modified).ok());
            if (name.ends_with(SUFFIX) || name.starts_with(TEMPORARY_PREFIX))
                && age.is_some_and(|age| age >= STALE_AGE)
            {
                let _ = fs::remove_file(entry.path());
            }
        }
        Ok(())
    }
}

/// Shows the folder, since the file's name means nothing to a user.
impl fmt::Display for AddressFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&text::printable(&self.folder.path.to_string_lossy(), 200))
    }
}

/// Rank 0's hold on its file. Dropping it removes the file.
pub struct Publication {
    stop: mpsc::Sender<()>,
    ended: mpsc::Receiver<()>,
    state: Arc<State>,
}

#[derive(Default)]
struct State {
    /// Set before the first write.
    has_answered: AtomicBool,
    /// The outcome of the last update.
    outcome: Mutex<Option<Result<(), String>>>,
}

impl Publication {
    /// Why the addresses are not in the file, if they are not.
    pub fn failure(&self) -> Option<String> {
        self.state.outcome.lock().clone().unwrap_or(Err("it has not answered".into())).err()
    }
}

impl Drop for Publication {
    fn drop(&mut self) {
        let _ = self.stop.send(());
        if self.state.has_answered.load(Ordering::SeqCst) {
            let _ = self.ended.recv_timeout(REMOVAL_TIMEOUT);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::unix::fs::{MetadataExt, symlink};
    use std::time::SystemTime;

    use super::*;

    fn update(file: &AddressFile, ticket: u64) -> io::Result<()> {
        file.update(ticket, 7, &State::default())
    }

    #[test]
    fn the_file_is_private_and_only_its_writer_removes_it() {
        let home = tempfile::tempdir().unwrap();
        let file = AddressFile::new(home.path(), "job");
        assert_eq!(file.read().unwrap(), None);
        assert!(!file.folder.path.exists(), "a reader must write nothing");
        update(&file, 2).unwrap();
        let mode = |path: &Path| fs::metadata(path).unwrap().mode() & 0o777;
        let modes = [mode(&file.folder.path), mode(&file.folder.path.join(&file.name))];
        assert_eq!(modes, [0o700, 0o600]);
        file.remove(1);
        assert_eq!(file.read().unwrap().unwrap().label, 2);
        file.remove(2);
        assert_eq!(fs::read_dir(home.path()).unwrap().count(), 0);
    }

    #[test]
    fn only_old_files_of_ours_are_swept() {
        let home = tempfile::tempdir().unwrap();
        let file = AddressFile::new(home.path(), "job");
        let cases = [
            ("killed.addresses", 2 * STALE_AGE, false),
            (".ringway-1f", 2 * STALE_AGE, false),
            ("waiting.addresses", STALE_AGE / 2, true),
            ("notes", 2 * STALE_AGE, true),
        ];
        fs::create_dir(&file.folder.path).unwrap();
        for (name, age, _) in cases {
            let other = File::create(file.folder.path.join(name)).unwrap();
            other.set_modified(SystemTime::now() - age).unwrap();
        }
        update(&file, 1).unwrap();
        for (name, _, stays) in cases {
            assert_eq!(file.folder.path.join(name).exists(), stays, "{name}");
        }
    }

    #[test]
    fn a_bad_file_is_replaced_and_no_symlink_is_followed() {
        let home = tempfile::tempdir().unwrap();
        let file = AddressFile::new(home.path(), "job");
        let (path, other) = (file.folder.path.join(&file.name), home.path().join("other"));
        fs::write(&other, "1,7,10.0.0.1").unwrap();
        symlink(home.path(), &file.folder.path).unwrap();
        assert!(update(&file, 1).is_err() && file.read().is_err());
        fs::remove_file(&file.folder.path).unwrap();
        fs::create_dir(&file.folder.path).unwrap();
        let plant: [&dyn Fn(); 4] = [
            &|| symlink(&other, &path).unwrap(),
            &|| nix::unistd::mkfifo(&path, nix::sys::stat::Mode::S_IRWXU).unwrap(),
            &|| fs::write(&path, b"\xff").unwrap(),
            &|| fs::write(&path, "1,7".to_owned() + &",10.0.0.1".repeat(99)).unwrap(),
        ];
        for plant in plant {
            plant();
            assert!(file.read().is_err());
            update(&file, 2).unwrap();
            assert_eq!(file.read().unwrap().unwrap().label, 2);
            fs::remove_file(&path).unwrap();
        }
        assert_eq!(fs::read_to_string(other).unwrap(), "1,7,10.0.0.1");
    }

    #[test]
    fn a_missing_home_is_not_made() {
        let parent = tempfile::tempdir().unwrap();
        assert!(update(&AddressFile::new(&parent.path().join("home"), "job"), 1).is_err());
        assert_eq!(fs::read_dir(parent.path()).unwrap().count(), 0);
    }
}
