//! The files in which users and administrators keep NCCL's settings.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

pub(crate) const SYSTEM_FILE: &str = "/etc/nccl.conf";
const MAX_FILE_BYTES: u64 = 1 << 20;
/// How long the user's file has. It is often on a network file system, which may hang.
const TIMEOUT: Duration = Duration::from_secs(2);

/// As [`read`], or nothing if the file does not answer. A process waits for that only once.
pub(crate) fn read_in_time(file: &Path) -> Option<Vec<(String, String)>> {
    static IS_STUCK: AtomicBool = AtomicBool::new(false);
    if IS_STUCK.load(Relaxed) {
        return None;
    }
    let ((sender, answer), owned) = (mpsc::channel(), PathBuf::from(file));
    let reader = thread::Builder::new()
        .name("ringway-file".into())
        .spawn(move || drop(sender.send(read(&owned))))
        .ok()?;
    let settings =
        answer.recv_timeout(TIMEOUT).inspect_err(|_| IS_STUCK.store(true, Relaxed)).ok()?;
    reader.join().ok().map(|()| settings)
}

/// NCCL's names and their values, in the file's order. As for NCCL, a file that cannot be read has none.
pub(crate) fn read(file: &Path) -> Vec<(String, String)> {
    let mut bytes = Vec::new();
    let _ = File::open(file).and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes));
    let setting = |line: &str| {
        let (name, value) = line.split('#').next()?.split_once('=')?;
        let name = name.trim_start_matches('\u{feff}').trim();
        let name = name.strip_prefix("export").map_or(name, str::trim_start);
        name.starts_with("NCCL_").then(|| (name.into(), value.into()))
    };
    String::from_utf8_lossy(&bytes).split(['\r', '\n']).filter_map(setting).collect()
}
