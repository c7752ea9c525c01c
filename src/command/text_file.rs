//! Reading a text file that a user names.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::command::failure::{Context, Failure};

/// Reads UTF-8, or whatever a byte order mark names.
pub fn read(path: &Path, max_mib: u64) -> Result<String, Failure> {
    let mut bytes = Vec::new();
    let mut fill = || match File::open(path)?.take((max_mib << 20) + 1).read_to_end(&mut bytes)?
        as u64
    {
        len if len > max_mib << 20 => Err(io::Error::other(format!("it has over {max_mib} MiB"))),
        _ => Ok(()),
    };
    fill().context(format_args!("cannot read {path:?}"))?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}
