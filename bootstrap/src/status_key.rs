//! Where a job leaves the key for `ringway status`, so that its owner needs no setting and nobody else can ask.
//!
//! The key follows from the job's, gives nothing of that away, and opens only the status route. Every rank holds it in
//! an anonymous file, which the kernel shows in `/proc` to the rank's user alone, and which ends with the process. For
//! other hosts, a few ranks also keep it in the home folder.

use std::fs::{File, OpenOptions, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

use bincode::{Decode, Encode};
use nix::errno::Errno;
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::signal::kill;
use nix::unistd::Pid;
use ringway_base::os::fork::CloseInChild;
use ringway_base::{Log, codec, digest, os};
use ringway_control::key::{Digest, Key};

use crate::home::DELAY;
use crate::kept_file::{KeptFile, Upkeep};
use crate::private_folder::PrivateFolder;

/// The name of the anonymous file.
pub const NAME: &str = "ringway-status";
const FOLDER: &str = ".ringway-status";
const SUFFIX: &str = ".key";
const MAX_FILE_BYTES: usize = 128;
/// How many of a job's ranks keep a file each, so that it has one whichever of them leave.
const MAX_FILES: u32 = 8;
/// A file is written afresh this often. One that has not been for much longer is left from a process that was killed,
/// or that is stopped and will write it again.
const REFRESH_INTERVAL: Duration = Duration::from_secs(600);
const STALE_AGE: Duration = Duration::from_secs(86_400);

/// The key, and this process's hold on the places where it lies.
#[derive(Debug)]
pub struct StatusKey {
    /// The key.
    pub key: Key,
    _in_memory: Option<(CloseInChild, File)>,
    _at_home: Option<KeptFile>,
}

#[derive(Encode, Decode)]
struct Contents {
    secret: Digest,
    /// The writer: a digest of its host, its kernel and the namespace of its id; and that id.
    process_table: Option<u64>,
    pid: i32,
}

struct HomeFile {
    folder: PrivateFolder,
    name: String,
    bytes: Vec<u8>,
}

impl StatusKey {
    /// Leaves the key of `secret` in this process, and in `home` if that is given. A job on loopback can be asked only
    /// from its own host, so it uses `home` only if `/proc` hides the process. A failure costs only `ringway status`.
    pub fn hold(secret: Digest, home: Option<&Path>, is_on_loopback: bool, log: &Log) -> Self {
        let bytes = codec::encode(&Contents {
            secret,
            process_table: process_table(),
            pid: Pid::this().as_raw(),
        });
        let report = |error: &_| {
            log.info(format_args!("cannot leave the key for `ringway status`: {error}"))
        };
        let in_memory = in_memory(&bytes).inspect_err(report).ok();
        let is_visible = in_memory.is_some() && nix::sys::prctl::get_dumpable() == Ok(true);
        let name =
            os::random().ok().map(|random| format!("{:x}{SUFFIX}", u128::from_le_bytes(random)));
        let at_home =
            home.filter(|_| !(is_on_loopback && is_visible)).zip(name).map(|(home, name)| {
                KeptFile::start(
                    HomeFile { folder: PrivateFolder::in_home(home, FOLDER), name, bytes },
                    false,
                )
            });
        Self { key: Key::of_secret(&secret), _in_memory: in_memory, _at_home: at_home }
    }
}

/// Whether `rank` is one of the few of a job of `size` that use the home folder. They are evenly spread.
pub fn keeps_file(rank: u32, size: u32) -> bool {
    rank.is_multiple_of(size.div_ceil(MAX_FILES))
}

/// The key in the anonymous file that `path` in `/proc` leads to.
pub fn read(path: &Path) -> Option<Key> {
    let (file, mut bytes) = (
        OpenOptions::new().read(true).custom_flags(nix::libc::O_NONBLOCK).open(path).ok()?,
        Vec::new(),
    );
    file.take(MAX_FILE_BYTES as u64).read_to_end(&mut bytes).ok()?;
    codec::decode(&bytes).ok().map(|Contents { secret, .. }| Key::of_secret(&secret))
}

/// The keys in this user's `home`. This may block for ever.
pub fn find(home: &Path) -> Vec<Key> {
    files(&PrivateFolder::in_home(home, FOLDER))
        .map(|(_, contents)| Key::of_secret(&contents.secret))
        .collect()
}

impl Upkeep for HomeFile {
    const PAUSES: (Duration, Duration) = (DELAY, REFRESH_INTERVAL);

    fn update(&self, answered: &dyn Fn() -> io::Result<()>) -> io::Result<()> {
        let Self { folder, name, bytes } = self;
        let is_first = !matches!(folder.read(name, MAX_FILE_BYTES), Ok(Some(_)));
        answered()?;
        folder.write(name, bytes)?;
        if is_first {
            let here = process_table();
            let has_exited = |writer: &Contents| {
                here.is_some()
                    && writer.process_table == here
                    && kill(Pid::from_raw(writer.pid), None) == Err(Errno::ESRCH)
            };
            files(folder)
                .filter(|(_, writer)| has_exited(writer))
                .for_each(|(other, _)| folder.remove(&other));
            folder.remove_older(SUFFIX, name, STALE_AGE)?;
        }
        Ok(())
    }

    fn remove(&self) {
        self.folder.remove(&self.name);
        self.folder.remove_if_empty();
    }
}

fn in_memory(bytes: &[u8]) -> io::Result<(CloseInChild, File)> {
    let mut file = File::from(memfd_create(NAME, MFdFlags::MFD_CLOEXEC)?);
    file.set_permissions(Permissions::from_mode(0o400))?;
    file.write_all(bytes).map(|()| (CloseInChild::mark(&file), file))
}

fn files(folder: &PrivateFolder) -> impl Iterator<Item = (String, Contents)> {
    folder.list(SUFFIX).into_iter().flatten().filter_map(|name| {
        let contents = codec::decode(&folder.read(&name, MAX_FILE_BYTES).ok()??).ok()?;
        Some((name, contents))
    })
}

fn process_table() -> Option<u64> {
    Some(digest(&codec::encode(&(os::host_name(), os::identity().0, os::pid_namespace()?))))
}

#[test]
fn only_the_files_of_writers_that_are_certainly_gone_are_swept() {
    let home = tempfile::tempdir().unwrap();
    let folder = PrivateFolder::in_home(home.path(), FOLDER);
    let (here, alive, gone) = (process_table(), Pid::this().as_raw(), i32::MAX);
    let cases = [
        ("killed.key", here, gone, Duration::ZERO, false),
        ("running.key", here, alive, Duration::ZERO, true),
        ("elsewhere.key", Some(1), gone, STALE_AGE / 2, true),
        ("abandoned.key", Some(1), gone, 2 * STALE_AGE, false),
    ];
    for (name, process_table, pid, age, _) in cases {
        folder
            .write(name, &codec::encode(&Contents { secret: [1; 32], process_table, pid }))
            .unwrap();
        File::open(folder.path.join(name))
            .unwrap()
            .set_modified(std::time::SystemTime::now() - age)
            .unwrap();
    }
    HomeFile { folder: folder.clone(), name: "new.key".into(), bytes: Vec::new() }
        .update(&|| Ok(()))
        .unwrap();
    for (name, .., stays) in cases {
        assert_eq!(folder.path.join(name).exists(), stays, "{name}");
    }
    assert_eq!(find(home.path()), [Key::of_secret(&[1; 32]), Key::of_secret(&[1; 32])]);
}
