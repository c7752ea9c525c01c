//! Writing a `--json` or `--html` report, which replaces a file whole or not at all.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use nix::unistd::{AccessFlags, access};
use serde::Serialize;

use crate::command::failure::{Context, Failure};

/// Fails now if [`write`] would fail after a long run. It leaves nothing behind.
pub fn check(path: &Path) -> Result<(), Failure> {
    let probe = || match file_to_replace(path)? {
        Some(file) => fs::remove_file(create_beside(&file)?.1),
        None => Ok(()),
    };
    probe().context(format_args!("cannot write {path:?}"))
}

pub fn write(path: &Path, document: &impl Serialize) -> Result<(), Failure> {
    write_text(path, &pretty(document)?)
}

pub fn pretty(document: &impl Serialize) -> Result<String, Failure> {
    Ok(serde_json::to_string_pretty(document).map_err(Failure::new)? + "\n")
}

pub fn write_text(path: &Path, text: &str) -> Result<(), Failure> {
    let save = || match file_to_replace(path)? {
        Some(file) => replace(&file, text),
        None => fs::write(path, text),
    };
    save().context(format_args!("cannot write {path:?}"))
}

/// The file at `path`, with links followed so that they stay links. `None` stands for a device or a pipe, which must
/// be written in place.
fn file_to_replace(path: &Path) -> io::Result<Option<PathBuf>> {
    let names_a_folder = path.as_os_str().as_encoded_bytes().ends_with(b"/");
    match fs::metadata(path) {
        Ok(found) if found.is_dir() => Err(io::ErrorKind::IsADirectory.into()),
        Ok(found) => {
            access(path, AccessFlags::W_OK)?;
            found.is_file().then(|| path.canonicalize()).transpose()
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound && !names_a_folder => {
            Ok(Some(path.to_owned()))
        }
        Err(error) => Err(error),
    }
}

fn replace(path: &Path, text: &str) -> io::Result<()> {
    let (mut file, draft) = create_beside(path)?;
    let mut fill_and_rename = || {
        if let Ok(old) = fs::metadata(path) {
            file.set_permissions(old.permissions())?;
        }
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        fs::rename(&draft, path)
    };
    fill_and_rename().inspect_err(|_| drop(fs::remove_file(&draft)))
}

fn create_beside(path: &Path) -> io::Result<(File, PathBuf)> {
    let random = RandomState::new().hash_one(path);
    let draft = path.with_file_name(format!(".ringway-{random:016x}"));
    Ok((File::create_new(&draft)?, draft))
}
