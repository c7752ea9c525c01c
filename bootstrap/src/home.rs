//! The file in the user's home folder through which rank 0 gives its addresses, for ranks that its host's name does
//! not lead to it. The hosts of a cluster usually share that folder.
//!
//! The file is only a hint. It holds a ticket that only the server that wrote it accepts, so a stale or foreign file
//! leads to no other job.

use std::path::Path;
use std::time::Duration;
use std::{fmt, io};

use ringway_base::codec::invalid;
use ringway_base::text;

use crate::advertisement::{self, Advertisement};
use crate::kept_file::{KeptFile, Upkeep};
use crate::private_folder::PrivateFolder;

const FOLDER: &str = ".ringway-rendezvous";
const SUFFIX: &str = ".addresses";
/// A job whose ranks meet within this time never touches the home folder.
pub const DELAY: Duration = Duration::from_millis(100);
/// How often rank 0 checks that the file is still there, and still has its host's addresses.
const CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// A file of this age was left by a job that was killed. If its rank 0 still waits, it writes the file again.
const STALE_AGE: Duration = Duration::from_secs(3_600);

/// One job's file, which need not exist.
#[derive(Clone, Debug)]
pub struct AddressFile {
    folder: PrivateFolder,
    name: String,
}

impl AddressFile {
    /// The file of the job that `job` stands for. This does no I/O.
    pub fn new(home: &Path, job: &str) -> Self {
        Self { folder: PrivateFolder::in_home(home, FOLDER), name: [job, SUFFIX].concat() }
    }

    /// What the file says, if it exists. This may block for ever.
    pub fn read(&self) -> io::Result<Option<Advertisement>> {
        let bytes = self.folder.read(&self.name, advertisement::MAX_BYTES)?;
        let parse = |bytes: Vec<u8>| str::from_utf8(&bytes).ok().and_then(Advertisement::parse);
        bytes.map(|bytes| parse(bytes).ok_or_else(|| invalid("a malformed file"))).transpose()
    }

    /// Keeps this host's addresses in the file, until the result is dropped.
    pub fn publish(self, ticket: u128, port: u16) -> KeptFile {
        KeptFile::start(Publication { file: self, ticket, port }, false)
    }
}

struct Publication {
    file: AddressFile,
    ticket: u128,
    port: u16,
}

impl Upkeep for Publication {
    const PAUSES: (Duration, Duration) = (DELAY, CHECK_INTERVAL);

    fn update(&self, answered: &dyn Fn() -> io::Result<()>) -> io::Result<()> {
        let own = advertisement::own_addresses().map_err(|fault| io::Error::other(fault.text))?;
        let current = Advertisement::new(self.ticket, self.port, advertisement::usable(&own));
        let (found, AddressFile { folder, name }) = (self.file.read().ok().flatten(), &self.file);
        answered()?;
        if found.as_ref() != Some(&current) {
            folder.write(name, current.to_string().as_bytes())?;
            let _ = folder.remove_older(SUFFIX, name, STALE_AGE);
        }
        Ok(())
    }

    fn remove(&self) {
        // The job's next attempt may have replaced the file.
        if self.file.read().is_ok_and(|found| found.is_some_and(|found| found.label == self.ticket))
        {
            self.file.folder.remove(&self.file.name);
        }
        self.file.folder.remove_if_empty();
    }
}

/// Shows the folder, since the file's name means nothing to a user.
impl fmt::Display for AddressFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&text::printable(&self.folder.path.to_string_lossy(), 200))
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::os::unix::fs::{MetadataExt, symlink};
    use std::time::SystemTime;

    use super::*;

    fn publication(file: &AddressFile, ticket: u128) -> Publication {
        Publication { file: file.clone(), ticket, port: 7 }
    }

    fn update(file: &AddressFile, ticket: u128) -> io::Result<()> {
        publication(file, ticket).update(&|| Ok(()))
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
        publication(&file, 1).remove();
        assert_eq!(file.read().unwrap().unwrap().label, 2);
        publication(&file, 2).remove();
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
