//! Long work that a rank has declared. The other ranks wait for it past their deadlines.

use std::time::{Duration, Instant};

use bincode::{Decode, Encode};
use ringway_base::text;
use slab::Slab;

/// The longest label that is kept.
const MAX_LABEL_BYTES: usize = 120;
/// Through how many waiting ranks a reason passes. Ranks that wait for each other in a circle would
/// otherwise extend each other's deadlines for ever.
const MAX_HOPS: u8 = 3;

/// Identifies declared work until [`end_busy`](crate::Engine::end_busy).
#[derive(Debug)]
pub struct BusyKey(usize);

/// This rank's declarations.
#[derive(Default)]
pub struct Busy {
    labels: Slab<String>,
    /// When its own work last ended, and when it last had any reason to be late.
    ended: Option<Instant>,
    until: Option<Instant>,
}

/// Why a rank may be late.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub struct BusyReason {
    /// Through how many ranks it has come, each waiting for the next in another group.
    hops: u8,
    label: String,
}

impl Busy {
    pub fn begin(&mut self, label: &str) -> BusyKey {
        BusyKey(self.labels.insert(text::printable(label, MAX_LABEL_BYTES)))
    }

    pub fn end(&mut self, BusyKey(key): BusyKey, now: Instant) {
        self.labels.remove(key);
        (self.ended, self.until) = (Some(now), Some(now));
    }

    pub fn label(&self) -> Option<&str> {
        self.labels.iter().next_back().map(|(_, label)| label.as_str())
    }

    pub fn own_reason(&self) -> Option<BusyReason> {
        self.label().map(|label| BusyReason { hops: 0, label: label.into() })
    }

    /// Notes that this rank has a reason to be late, which may be another rank's work.
    pub fn note_reason(&mut self, now: Instant) {
        self.until = Some(now);
    }

    /// The reason that counts in one group, and how long ago this rank last had one. Where it is
    /// `waiting` in a call itself, only its own work counts.
    pub fn report(
        &self,
        reason: Option<&BusyReason>,
        waiting: bool,
        now: Instant,
    ) -> (Option<BusyReason>, Option<Duration>) {
        let reason = reason.filter(|reason| !waiting || reason.hops == 0).cloned();
        let until = reason.as_ref().map(|_| now).or(if waiting { self.ended } else { self.until });
        (reason, until.map(|until| now - until))
    }
}

impl BusyReason {
    /// The reason of a rank that waits for one with this reason.
    pub fn passed_on(&self) -> Option<Self> {
        (self.hops < MAX_HOPS).then(|| Self { hops: self.hops + 1, label: self.label.clone() })
    }

    /// `busy with "building datasets"`
    pub fn describe(&self) -> String {
        let label = text::printable(&self.label, 2 * MAX_LABEL_BYTES);
        match self.hops {
            0 => format!("busy with \"{label}\""),
            _ => format!("waiting in another group for a rank that is busy with \"{label}\""),
        }
    }
}
