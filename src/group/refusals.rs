//! Started messages that were refused, and whose errors the program has not read yet.
//!
//! A refused message was never sent or posted. If the next message with the same peer and tag went ahead, the
//! other rank would take it for the refused one, before the program could know. So starting that next message
//! fails the group.

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use ringway_base::{Fault, FaultKind};

use super::Group;

/// What a message is matched by. A receive may take any sender's message, so only its tag counts.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum MatchKey {
    Send { to: usize, tag: u64 },
    Receive { tag: u64 },
}

#[derive(Default)]
pub(super) struct Refusals {
    unread: Mutex<HashMap<MatchKey, Fault>>,
    /// Whether any message has ever been refused. Until one has, calls need not take the lock.
    any: AtomicBool,
}

impl Refusals {
    pub(super) fn add(&self, key: MatchKey, why: &Fault) {
        self.unread.lock().insert(key, why.clone());
        self.any.store(true, Relaxed);
    }

    pub(super) fn read(&self, key: MatchKey) {
        self.unread.lock().remove(&key);
    }
}

impl Group {
    /// Fails the group if a message that is about to start would take the place of a refused one.
    #[inline]
    pub(super) fn check_order(&self, next: MatchKey) {
        let refusals = &self.inner.refusals;
        if !refusals.any.load(Relaxed) {
            return;
        }
        let displaced = refusals.unread.lock().get(&next).cloned();
        if let Some(why) = displaced {
            let me = self.inner.node.roster.name(self.context.me);
            let text = format!("{me} went on after a message with the same tag was refused: {why}");
            let fault = Fault::new(FaultKind::Aborted, text).blaming(self.context.me);
            self.inner.node.driver.abort(&self.inner.slot, fault);
        }
    }
}
