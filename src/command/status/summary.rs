//! The status for people. Its length is bounded whatever the size of the job: ranks in the same state share a
//! row, and every list ends in a count.

use std::collections::{BTreeMap, BTreeSet};

use ringway_base::text;
use ringway_engine::status::{Activity, GroupReport, RankState, Report};

use super::diagnosis::{Diagnosis, Group, long_wait};

const MAX_ROWS: usize = 8;
const MAX_INTERFACES: usize = 16;
const MAX_GROUPS: usize = 12;

pub fn starting(size: u32, missing: Option<&str>) -> String {
    let missing = missing.map_or(String::new(), |ranks| format!("rank 0 is waiting for {ranks}\n"));
    format!("a job of {size} ranks is still starting\n{missing}")
}

pub fn running(diagnosis: &Diagnosis) -> String {
    let Diagnosis { report, groups, culprits } = diagnosis;
    let mut lines = vec![state_counts(report), headline(diagnosis)];
    let notable = (0..).zip(&report.ranks).filter_map(|(rank, one)| {
        let is_culprit = culprits.contains(&rank);
        let (order, words) = match &one.state {
            RankState::Lost(cause) => {
                // Strip the rank's name, so that ranks that died of the same cause share a row.
                let own = cause.strip_prefix(&name(report, rank)).map(str::trim_start);
                (0, format!("dead: {}", own.unwrap_or(cause)))
            }
            RankState::Silent => (1, "silent: it may be stopped or cut off".into()),
            RankState::Alive(activity) => match &activity.work {
                Some(label) => (2, format!("busy with \"{label}\"")),
                None if is_culprit => {
                    (2, "alive, but not waiting and with no declared work".into())
                }
                None => return None,
            },
            RankState::Left => (3, "left".into()),
        };
        Some(((!is_culprit, order, words), rank))
    });
    lines.extend(rows(report, notable, |(.., words), _| words.clone()));
    lines.extend(repaired_links(report));
    for group in groups.iter().take(MAX_GROUPS) {
        lines.push(String::new());
        lines.extend(describe(report, group));
    }
    if let Some(more @ 1..) = groups.len().checked_sub(MAX_GROUPS) {
        lines.push(format!("\nand {more} more groups, which --json lists"));
    }
    lines.join("\n") + "\n"
}

/// The ranks whose links have been repaired or have a rail that is down, with the state of each interface.
fn repaired_links(report: &Report) -> Vec<String> {
    let ranks = (0..).zip(&report.ranks).filter_map(|(rank, one)| {
        let RankState::Alive(Activity { links, repairs, .. }) = &one.state else { return None };
        let mut down = BTreeMap::<&str, BTreeSet<u32>>::new();
        for (peer, link) in links {
            // A relay that only stood in for a while is of no interest.
            for rail in link.rails.iter().filter(|rail| rail.is_up || !rail.is_relayed) {
                down.entry(rail.name()).or_default().extend((!rail.is_up).then_some(peer));
            }
        }
        let is_whole = down.values().all(BTreeSet::is_empty);
        let states =
            down.into_iter().take(MAX_INTERFACES).map(|(name, peers)| match peers.is_empty() {
                true => format!("{name} up"),
                false => format!("{name} DOWN to {}", text::ranks(peers)),
            });
        let plural = if *repairs == 1 { "" } else { "s" };
        let words = format!("{}; {repairs} repair{plural}", Vec::from_iter(states).join(", "));
        (*repairs > 0 || !is_whole).then_some(((is_whole, words), rank))
    });
    match rows(report, ranks, |(_, words), _| words.clone()) {
        rows if rows.is_empty() => rows,
        rows => [vec![String::new(), "rails".into()], rows].concat(),
    }
}

/// `8 ranks, as rank 0 sees them: 7 alive, 1 silent`
fn state_counts(report: &Report) -> String {
    let counts = ["alive", "silent", "dead", "left"].into_iter().filter_map(|name| {
        let count = report.ranks.iter().filter(|rank| state_name(&rank.state) == name).count();
        (count > 0).then(|| format!("{count} {name}"))
    });
    let counts = Vec::from_iter(counts).join(", ");
    format!("{} ranks, as rank {} sees them: {counts}", report.ranks.len(), report.asked)
}

pub fn state_name(state: &RankState) -> &'static str {
    match state {
        RankState::Alive(_) => "alive",
        RankState::Silent => "silent",
        RankState::Lost(_) => "dead",
        RankState::Left => "left",
    }
}

fn headline(Diagnosis { groups, culprits, .. }: &Diagnosis) -> String {
    let Some(longest) = groups.first().and_then(|group| group.longest_wait) else {
        return match groups.iter().any(|group| group.failure().is_some()) {
            true => "a group has failed, and no rank has been waiting for long".into(),
            false => "no rank has been waiting for long".into(),
        };
    };
    let longest = text::duration(longest);
    if !culprits.is_empty() {
        return format!("HELD UP for {longest} by {}", text::ranks(culprits.iter().copied()));
    }
    match groups.iter().all(|group| group.awaited.is_empty()) {
        true => format!("waiting for {longest}, but no rank is behind: data may still be moving"),
        false => {
            format!("HELD UP for {longest} by ranks that are waiting too: it may be a deadlock")
        }
    }
}

/// How far a member has got in its group. Rows come in this order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Position<'a> {
    Absent(&'static str),
    Behind { made: u64, calls: &'a [(u64, String)] },
    Waiting { call: Option<u64>, operation: &'a str },
    Other,
}

fn describe(report: &Report, group: &Group) -> Vec<String> {
    let first = group.views[0].1;
    let mut lines = vec![match first.id.serial {
        0 => format!("group of {}", first.members),
        earlier => format!("group {} of {}", earlier.saturating_add(1), first.members),
    }];
    lines.extend(group.failure().map(|failure| format!("  failed: {failure}")));

    let absent = group.absent.iter().map(|&rank| match &report.ranks[rank as usize].state {
        RankState::Alive(_) => (Position::Absent("not in the group yet, or no longer"), rank),
        state => (Position::Absent(state_name(state)), rank),
    });
    let present = group.views.iter().map(|&(rank, view)| match long_wait(view) {
        Some(wait) => (Position::Waiting { call: wait.call, operation: &wait.operation }, rank),
        None if group.awaited.contains(&rank) => {
            (Position::Behind { made: view.made, calls: &view.calls }, rank)
        }
        None => (Position::Other, rank),
    });
    let views = BTreeMap::from_iter(group.views.iter().copied());
    lines.extend(rows(report, absent.chain(present), |position, ranks| {
        let views = ranks.iter().filter_map(|rank| views.get(rank).copied());
        match position {
            Position::Absent(words) => (*words).into(),
            Position::Behind { calls: [], .. } => "behind, with no call so far".into(),
            Position::Behind { calls, .. } => {
                let calls = calls.iter().map(|(number, call)| format!("\n      #{number} {call}"));
                format!("behind, after{}", String::from_iter(calls))
            }
            Position::Waiting { operation, .. } => waiting(operation, views),
            Position::Other => progress(views),
        }
    }));
    let known = group.views.len() + group.absent.len();
    if let Some(unknown @ 1..) = (first.size as usize).checked_sub(known) {
        lines.push(format!("  no word of it from {unknown} of its {} members", first.size));
    }
    lines
}

/// `waiting 20s in barrier #3`, and for whom where that is not simply whoever is behind.
fn waiting<'a>(operation: &str, views: impl Iterator<Item = &'a GroupReport>) -> String {
    let waits: Vec<_> = views.filter_map(long_wait).collect();
    let longest = text::duration(waits.iter().map(|wait| wait.elapsed).max().unwrap_or_default());
    let direct = waits.iter().filter(|wait| wait.call.is_none());
    let mut peers: Vec<u32> = direct.flat_map(|wait| &wait.peers).copied().collect();
    peers.sort_unstable();
    peers.dedup();
    match peers.is_empty() {
        true => format!("waiting {longest} in {operation}"),
        false => format!("waiting {longest} in {operation}, for {}", text::ranks(peers)),
    }
}

/// The latest calls of ranks that neither wait nor are waited for.
fn progress<'a>(views: impl Iterator<Item = &'a GroupReport> + Clone) -> String {
    let least = views.clone().map(|view| view.made).min().unwrap_or(0);
    match views.filter_map(|view| view.calls.last()).max() {
        None => "no call so far".into(),
        Some((number, call)) if *number == least => format!("last call #{number}, {call}"),
        Some((number, call)) => format!("last calls from #{least} to #{number}, {call}"),
    }
}

fn name(report: &Report, rank: u32) -> String {
    let one = &report.ranks[rank as usize];
    format!("rank {rank} ({}, pid {})", one.host, one.pid)
}

/// One row for each key, in their order. The ranks of a key must ascend.
fn rows<K: Ord>(
    report: &Report,
    ranks: impl Iterator<Item = (K, u32)>,
    words: impl Fn(&K, &[u32]) -> String,
) -> Vec<String> {
    let mut alike = BTreeMap::<K, Vec<u32>>::new();
    ranks.for_each(|(key, rank)| alike.entry(key).or_default().push(rank));
    let row = |(key, ranks): (&K, &Vec<u32>)| {
        let who = match ranks[..] {
            [rank] => name(report, rank),
            _ => text::ranks(ranks.iter().copied()),
        };
        format!("  {who}: {}", words(key, ranks))
    };
    let mut lines: Vec<_> = alike.iter().take(MAX_ROWS).map(row).collect();
    let mut rest: Vec<_> = alike.into_values().skip(MAX_ROWS).flatten().collect();
    if !rest.is_empty() {
        rest.sort_unstable();
        lines.push(format!("  {}: see --json", text::ranks(rest)));
    }
    lines
}
