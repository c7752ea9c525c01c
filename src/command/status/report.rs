//! Making a rank's answer safe to use and to print.

use std::io;

use ringway_base::{MAX_WORLD, codec, text};
use ringway_engine::status::{RankState, Report};

pub const MAX_TEXT_BYTES: usize = 300;

/// The report, with all its text safe to print and every awaited rank within the job.
pub fn decode(bytes: &[u8]) -> io::Result<Report> {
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

pub fn make_printable(text: &mut String) {
    *text = text::printable(text, MAX_TEXT_BYTES);
}
