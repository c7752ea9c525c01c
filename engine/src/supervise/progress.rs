//! How far the members of a group have got, as one of them found by asking all.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bincode::{Decode, Encode};
use ringway_control::Roster;

use super::busy::BusyReason;
use crate::signature::Signature;
use ringway_base::RankSet;

/// The most rows that a report has. Those of the ranks that are furthest ahead are left out.
const MAX_ROWS: usize = 16;

/// One rank's answer.
#[derive(Clone, Debug, Encode, Decode)]
pub struct RankProgress {
    /// How many calls it has made, or `None` if it has not made the group.
    pub made: Option<u64>,
    /// The call that it was asked about, or else its last.
    pub call: Option<Signature>,
    /// The call, from 0, in which it waits for its own device.
    pub awaits_memory: Option<u64>,
    /// Whether it knows of a member's death, and has been waiting for a while in a group where nothing arrives.
    pub stalled: bool,
    pub busy: Option<BusyReason>,
    /// How long ago it was last busy.
    pub busy_ago: Option<Duration>,
}

#[derive(Clone, Debug, Encode, Decode)]
pub struct ProgressReport {
    /// Ranks whose progress is alike, beginning with those that are furthest behind.
    pub rows: Vec<(RankSet, RankProgress)>,
    pub unanswered: RankSet,
    /// Whether every rank that answered is stalled.
    pub all_stalled: bool,
}

impl RankProgress {
    pub fn has_made(&self, call: u64) -> bool {
        self.made.is_some_and(|made| made > call)
    }

    /// Whether it has yet to do its part in a call, for a reason of its own.
    pub fn is_late_for(&self, call: u64) -> bool {
        !self.has_made(call) || self.awaits_memory.is_some_and(|stuck| stuck <= call)
    }

    /// `rank 6 (node247, pid 9114): busy with "building datasets"; last call #411, barrier`
    pub fn describe(&self, ranks: &RankSet, roster: &Roster) -> String {
        let busy = self.busy.as_ref().map_or(String::new(), |why| why.describe() + "; ");
        let position = match (self.made, self.call) {
            (None, _) => "the group has not been made there".into(),
            (Some(number), Some(call)) => format!("last call #{number}, {call}"),
            (Some(_), None) => "no call so far".into(),
        };
        let device = if self.awaits_memory.is_some() { "waiting for its GPU; " } else { "" };
        format!("{}: {busy}{device}{position}", roster.names(ranks.iter()))
    }
}

impl ProgressReport {
    pub fn of((answers, missing): (&[(u32, RankProgress)], &RankSet)) -> Self {
        // If the ranks have many different labels, a row shows one of them for all its ranks.
        let labels: BTreeSet<_> = answers.iter().map(|(_, progress)| &progress.busy).collect();
        let by_label = labels.len() <= MAX_ROWS / 2;
        let mut rows = BTreeMap::new();
        for (rank, progress) in answers {
            let RankProgress { made, call, awaits_memory, busy, busy_ago, .. } = progress;
            let label = busy.as_ref().filter(|_| by_label);
            let key = (
                awaits_memory.or(*made),
                awaits_memory.is_none(),
                busy.is_none(),
                busy_ago.is_none(),
                call.map(Signature::to_words),
                label,
            );
            let (ranks, row) =
                rows.entry(key).or_insert_with(|| (RankSet::default(), progress.clone()));
            ranks.insert(*rank);
            row.busy_ago = row.busy_ago.min(*busy_ago);
        }
        let all_stalled = answers.iter().all(|(_, progress)| progress.stalled);
        Self {
            rows: rows.into_values().take(MAX_ROWS).collect(),
            unanswered: missing.clone(),
            all_stalled,
        }
    }

    /// Brings a peer's report within the limits.
    pub fn sanitized(mut self, world: u32) -> Self {
        self.rows.truncate(MAX_ROWS);
        self.rows.iter_mut().for_each(|(ranks, _)| ranks.retain(|rank| rank < world));
        self.unanswered.retain(|rank| rank < world);
        self
    }
}
