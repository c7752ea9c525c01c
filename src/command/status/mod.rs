//! `ringway status`: asks one rank of a job where all of them are.

mod ask;
mod diagnosis;
mod document;
mod local;
mod report;
mod summary;
#[cfg(test)]
mod tests;

use std::io::{self, Write};
use std::path::PathBuf;

use ringway_control::status::{Starting, Status};

use self::ask::Target;
use self::diagnosis::Diagnosis;
use self::report::{decode, make_printable};
use crate::command::failure::{Context, ExitCode, Failure};
use crate::command::json;

#[derive(clap::Args)]
pub struct Args {
    /// HOST:PORT of the rendezvous or of any rank, the process id of a rank on this host, or a rank's handle
    #[arg(value_name = "ADDRESS", value_parser = Target::parse)]
    target: Target,

    /// Also write every rank's state to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
}

pub fn main(Args { target, json }: Args) -> Result<ExitCode, Failure> {
    json.as_deref().map(json::check).transpose()?;
    let (summary, saved) = match target.ask()? {
        Status::Starting(Starting { size, mut missing }) => {
            missing.iter_mut().for_each(make_printable);
            let missing = missing.as_deref();
            let saved = json.map(|path| json::write(&path, &document::starting(size, missing)));
            (summary::starting(size, missing), saved)
        }
        Status::Running(bytes) => {
            let report = decode(&bytes).context("cannot read the report")?;
            let diagnosis = Diagnosis::of(&report);
            let saved = json.map(|path| json::write(&path, &document::running(&diagnosis)));
            (summary::running(&diagnosis), saved)
        }
    };
    io::stdout().write_all(summary.as_bytes()).map_err(Failure::output)?;
    saved.transpose().map(|_| 0)
}
