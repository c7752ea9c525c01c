//! `ringway status`: asks one rank of a job where all of them are.

mod ask;
mod diagnosis;
mod document;
mod local;
mod summary;
#[cfg(test)]
mod tests;

use std::io::{self, Write};
use std::path::PathBuf;

use ringway_base::{MAX_WORLD, codec, text};
use ringway_control::status::{Starting, Status};
use ringway_engine::status::{RankState, Report};

use self::ask::Target;
use self::diagnosis::Diagnosis;
use crate::command::failure::{Context, ExitCode, Failure};
use crate::command::json;

const MAX_TEXT_BYTES: usize = 300;

#[derive(clap::Args)]
pub struct Args {
    /// HOST:PORT of the rendezvous or of any rank, or the process id of a rank on this host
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

/// The report, with all its text safe to print and every awaited rank within the job.
fn decode(bytes: &[u8]) -> io::Result<Report> {
    let mut report: Report = codec::decode(bytes)?;
    let size = report.ranks.len();
    if size > MAX_WORLD as usize {
        return Err(io::Error::other(format!("it has {size} ranks")));
    }
    for rank in &mut report.ranks {
        make_printable(&mut rank.host);
        match &mut rank.state {
            RankState::Alive(activity) => {
                activity.work.iter_mut().for_each(make_printable);
                let rails = activity.links.iter_mut().flat_map(|(_, link)| &mut link.rails);
                rails.for_each(|rail| make_printable(&mut rail.path));
                for group in &mut activity.groups {
                    make_printable(&mut group.members);
                    group.calls.iter_mut().for_each(|(_, call)| make_printable(call));
                    group.failure.iter_mut().for_each(make_printable);
                    if let Some(waiting) = &mut group.waiting {
                        make_printable(&mut waiting.operation);
                        waiting.peers.retain(|&peer| (peer as usize) < size);
                    }
                }
            }
            RankState::Lost(cause) => make_printable(cause),
            RankState::Silent | RankState::Left => {}
        }
    }
    Ok(report)
}

fn make_printable(text: &mut String) {
    *text = text::printable(text, MAX_TEXT_BYTES);
}
