//! The status for programs: what `--json` writes.

use ringway_engine::status::{GroupReport, RankReport, RankState};
use ringway_transport::link::Traffic;
use serde_json::{Value, json};

use super::diagnosis::Diagnosis;
use super::summary::state_name;

/// Raised when a field is removed or changes its meaning.
const VERSION: u32 = 1;

pub fn starting(size: u32, missing: Option<&str>) -> Value {
    json!({
        "version": VERSION,
        "ringway": env!("CARGO_PKG_VERSION"),
        "state": "starting",
        "size": size,
        "missing": missing,
    })
}

pub fn running(Diagnosis { report, culprits, .. }: &Diagnosis) -> Value {
    json!({
        "version": VERSION,
        "ringway": env!("CARGO_PKG_VERSION"),
        "state": "running",
        "size": report.ranks.len(),
        "asked": report.asked,
        "held_up_by": culprits,
        "ranks": Value::from_iter(report.ranks.iter().enumerate().map(rank)),
    })
}

fn rank((rank, RankReport { host, pid, address, state }): (usize, &RankReport)) -> Value {
    let (cause, work, groups) = match state {
        RankState::Alive(activity) => (None, activity.work.as_ref(), &activity.groups[..]),
        RankState::Lost(cause) => (Some(cause), None, &[][..]),
        RankState::Silent | RankState::Left => (None, None, &[][..]),
    };
    let activity = if let RankState::Alive(activity) = state { Some(activity) } else { None };
    json!({
        "rank": rank,
        "host": host,
        "pid": pid,
        "address": address,
        "state": state_name(state),
        "cause": cause,
        "work": work,
        "groups": Value::from_iter(groups.iter().map(group)),
        "repairs": activity.map(|activity| activity.repairs),
        "links": Value::from_iter(activity.iter().flat_map(|activity| &activity.links).map(link)),
    })
}

fn link((peer, Traffic { rails, repairs }): &(u32, Traffic)) -> Value {
    let rails = rails.iter().map(|rail| {
        json!({
            "path": rail.path,
            "state": if rail.is_up { "up" } else { "down" },
            "sent": rail.sent,
            "received": rail.received,
        })
    });
    json!({"peer": peer, "repairs": repairs, "rails": Value::from_iter(rails)})
}

fn group(group: &GroupReport) -> Value {
    let calls = group.calls.iter().map(|(number, call)| json!({"number": number, "call": call}));
    let waiting = group.waiting.as_ref().map(|waiting| {
        json!({
            "operation": waiting.operation,
            "seconds": waiting.elapsed.as_secs_f64(),
            "peers": waiting.peers,
        })
    });
    json!({
        "id": format!("{:016x}-{}", group.id.family, group.id.serial),
        "size": group.size,
        "members": group.members,
        "made": group.made,
        "completed": group.completed,
        "calls": Value::from_iter(calls),
        "waiting": waiting,
        "failure": group.failure,
    })
}
