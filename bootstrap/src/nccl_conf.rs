//! The files in which users and administrators keep NCCL's settings.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

const MAX_FILE_BYTES: u64 = 1 << 20;

/// The files that NCCL reads, given `NCCL_CONF_FILE` and the home folder. An earlier one overrides a later one.
pub(crate) fn files(
    named: Option<PathBuf>,
    home: Option<PathBuf>,
) -> impl Iterator<Item = PathBuf> {
    named.or(home.map(|home| home.join(".nccl.conf"))).into_iter().chain(["/etc/nccl.conf".into()])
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
