//! `ringway status`, from the bytes of a report to its text and its JSON.

#[path = "../../../../src/command/status/diagnosis.rs"]
mod diagnosis;
#[path = "../../../../src/command/status/document.rs"]
mod document;
#[path = "../../../../src/command/status/report.rs"]
mod report;
#[path = "../../../../src/command/status/summary.rs"]
mod summary;

use std::time::Duration;

use ringway_base::codec;
use ringway_control::status::Starting;
use ringway_engine::status::{Activity, GroupReport, RankReport, RankState, Report, Waiting};
use ringway_fuzz::{Input, assert_printable};
use ringway_transport::connection::{Medium, RailTraffic};
use ringway_transport::link::{GroupId, Traffic};

use self::diagnosis::Diagnosis;

pub fn report(input: &mut Input<'_>) {
    let mut bytes = match input.below(4) {
        0 => return starting(input),
        1 => input.message::<Report>().to_vec(),
        _ => codec::encode(&well_formed(input)),
    };
    input.damage(&mut bytes);
    match report::decode(&bytes) {
        Ok(report) => {
            let diagnosis = Diagnosis::of(&report);
            assert_printable(summary::running(&diagnosis));
            assert_printable(document::running(&diagnosis));
        }
        Err(error) => assert_printable(error),
    }
}

fn starting(input: &mut Input<'_>) {
    if let Ok(Starting { size, mut missing }) = codec::decode(input.message::<Starting>()) {
        missing.iter_mut().for_each(report::make_printable);
        assert_printable(summary::starting(size, missing.as_deref()));
        assert_printable(document::starting(size, missing.as_deref()));
    }
}

/// A report whose ranks often have groups in common, which a fuzzer would seldom bring about.
fn well_formed(input: &mut Input<'_>) -> Report {
    let rank = |input: &mut Input<'_>| RankReport {
        host: input.text(),
        pid: 7,
        address: ([127, 0, 0, 1], 1).into(),
        state: match input.below(8) {
            7 => RankState::Silent,
            6 => RankState::Left,
            5 => RankState::Lost(input.text()),
            _ => RankState::Alive(Activity {
                work: input.flag().then(|| input.text()),
                groups: several(input, 4, group),
                links: several(input, 3, link),
                repairs: input.number(),
            }),
        },
    };
    Report { asked: input.number() as u32, ranks: several(input, 12, rank) }
}

fn group(input: &mut Input<'_>) -> GroupReport {
    GroupReport {
        id: GroupId { family: 0, serial: input.number() },
        size: input.number() as u32,
        members: input.text(),
        made: input.number(),
        completed: input.number(),
        calls: several(input, 3, |input| (input.number(), input.text())),
        waiting: input.flag().then(|| Waiting {
            operation: input.text(),
            call: input.flag().then(|| input.number()),
            elapsed: Duration::from_secs(input.number()),
            peers: several(input, 4, |input| input.number() as u32),
        }),
        failure: input.flag().then(|| input.text()),
    }
}

fn link(input: &mut Input<'_>) -> (u32, Traffic) {
    let rail = |input: &mut Input<'_>| RailTraffic {
        path: input.text(),
        medium: input.pick(&[Medium::Tcp, Medium::Verbs, Medium::Shm]),
        sent: 0,
        received: 0,
        is_up: input.flag(),
        is_relayed: input.flag(),
    };
    (input.number() as u32, Traffic { rails: several(input, 3, rail), repairs: input.number() })
}

/// Fewer than `bound` values.
fn several<T>(input: &mut Input<'_>, bound: usize, one: impl Fn(&mut Input<'_>) -> T) -> Vec<T> {
    (0..input.below(bound)).map(|_| one(input)).collect()
}
