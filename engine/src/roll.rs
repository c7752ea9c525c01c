//! Where the members of a group stand, as one of them found by asking all.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bincode::{Decode, Encode};
use ringway_control::Roster;

use super::poll::Poll;
use super::rank_set::RankSet;
use super::work::Excuse;
use crate::Signature;

/// The most rows that a roll has. Those of the ranks that are furthest ahead are left out.
const MAX_ROWS: usize = 16;

/// One rank's answer.
#[derive(Clone, Debug, Default, Encode, Decode)]
pub(super) struct Standing {
    /// How many calls it has made, or `None` if it has not made the group.
    pub(super) made: Option<u64>,
    /// The call that it was asked about, or else its last.
    pub(super) call: Option<Signature>,
    /// The call, from 0, in which it waits for its own device.
    pub(super) held_up: Option<u64>,
    /// Whether it knows of a member's death, and has been waiting for a while in a group where nothing arrives.
    pub(super) stalled: bool,
    pub(super) excuse: Option<Excuse>,
    /// How long ago it last had an excuse.
    pub(super) rested: Option<Duration>,
}

#[derive(Clone, Debug, Encode, Decode)]
pub(super) struct Roll {
    /// Ranks that stand alike, from those that are furthest behind.
    pub(super) rows: Vec<(RankSet, Standing)>,
    pub(super) unanswered: RankSet,
    /// Whether every rank that answered is stalled.
    pub(super) all_stalled: bool,
}

impl Standing {
    pub(super) fn has_made(&self, call: u64) -> bool {
        self.made.is_some_and(|made| made > call)
    }

    /// Whether it has yet to do its part in a call, for a reason of its own.
    pub(super) fn is_late_for(&self, call: u64) -> bool {
        !self.has_made(call) || self.held_up.is_some_and(|stuck| stuck <= call)
    }

    /// `rank 6 (node247, pid 9114): busy with "building datasets"; last call #411, barrier`
    pub(super) fn describe(&self, ranks: &RankSet, roster: &Roster) -> String {
        let excuse = self.excuse.as_ref().map_or(String::new(), |why| why.describe() + "; ");
        let place = match (self.made, self.call) {
            (None, _) => "the group has not been made there".into(),
            (Some(number), Some(call)) => format!("last call #{number}, {call}"),
            (Some(_), None) => "no call so far".into(),
        };
        let device = if self.held_up.is_some() { "waiting for its GPU; " } else { "" };
        format!("{}: {excuse}{device}{place}", roster.names(ranks.iter()))
    }
}

impl Roll {
    pub(super) fn of(Poll { answers, missing, .. }: Poll<Standing>) -> Self {
        // Where each rank has a label of its own, one stands for all.
        let labels: BTreeSet<_> = answers.iter().map(|(_, standing)| &standing.excuse).collect();
        let by_label = labels.len() <= MAX_ROWS / 2;
        let mut rows = BTreeMap::new();
        for (rank, standing) in &answers {
            let Standing { made, call, held_up, excuse, rested, .. } = standing;
            let label = excuse.as_ref().filter(|_| by_label);
            let key = (
                held_up.or(*made),
                held_up.is_none(),
                excuse.is_none(),
                rested.is_none(),
                call.map(Signature::to_words),
                label,
            );
            let (ranks, row) =
                rows.entry(key).or_insert_with(|| (RankSet::default(), standing.clone()));
            ranks.insert(*rank);
            row.rested = row.rested.min(*rested);
        }
        let all_stalled = answers.iter().all(|(_, standing)| standing.stalled);
        Self { rows: rows.into_values().take(MAX_ROWS).collect(), unanswered: missing, all_stalled }
    }

    /// Within the limits, as befits one that a peer wrote.
    pub(super) fn sanitized(mut self, world: u32) -> Self {
        self.rows.truncate(MAX_ROWS);
        self.rows.iter_mut().for_each(|(ranks, _)| ranks.retain(|rank| rank < world));
        self.unanswered.retain(|rank| rank < world);
        self
    }
}
