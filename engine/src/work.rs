//! Long work that a rank has declared, for which the others wait past their deadlines.

use std::time::Instant;

use bincode::{Decode, Encode};
use ringway_base::text;
use slab::Slab;

use super::Engine;
use crate::Memory;

/// The longest label that is kept.
const MAX_LABEL_BYTES: usize = 120;
/// Through how many waiting ranks an excuse passes. Ranks that wait for each other in a circle would
/// otherwise excuse each other for ever.
const MAX_HOPS: u8 = 3;

/// Identifies declared work until [`Engine::end_busy`].
#[derive(Debug)]
pub struct BusyKey(usize);

/// This rank's declarations.
#[derive(Default)]
pub(super) struct Declared {
    labels: Slab<String>,
    /// When its own work last ended, and when it last had any excuse.
    pub(super) ended: Option<Instant>,
    pub(super) until: Option<Instant>,
}

/// Why a rank may be late.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub(super) struct Excuse {
    /// Through how many ranks, each waiting for the next in another group, it has come.
    pub(super) hops: u8,
    label: String,
}

impl Declared {
    pub(super) fn excuse(&self) -> Option<Excuse> {
        self.label().map(|label| Excuse { hops: 0, label: label.into() })
    }

    pub(super) fn label(&self) -> Option<&str> {
        self.labels.iter().next_back().map(|(_, label)| label.as_str())
    }
}

impl Excuse {
    /// The excuse of a rank that waits for one with this excuse.
    pub(super) fn passed_on(&self) -> Option<Self> {
        (self.hops < MAX_HOPS).then(|| Self { hops: self.hops + 1, label: self.label.clone() })
    }

    /// `busy with "building datasets"`
    pub(super) fn describe(&self) -> String {
        let label = text::printable(&self.label, 2 * MAX_LABEL_BYTES);
        match self.hops {
            0 => format!("busy with \"{label}\""),
            _ => format!("waiting in another group for a rank that is busy with \"{label}\""),
        }
    }
}

impl<M: Memory> Engine<M> {
    /// Declares long work, in all of this rank's groups. Nothing is sent until a rank asks.
    pub fn begin_busy(&mut self, label: &str) -> BusyKey {
        BusyKey(self.shared.work.labels.insert(text::printable(label, MAX_LABEL_BYTES)))
    }

    /// Ends it. The deadlines of those who wait for this rank run from now.
    pub fn end_busy(&mut self, BusyKey(key): BusyKey, now: Instant) {
        self.shared.work.labels.remove(key);
        (self.shared.work.ended, self.shared.work.until) = (Some(now), Some(now));
    }
}
