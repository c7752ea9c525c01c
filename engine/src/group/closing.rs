//! Closing a group on this rank.
//!
//! Other ranks count on the operations that were started, so closing waits for those until their own
//! deadlines, however late a peer is. It gives them up sooner only if waiting is likely to be futile:
//! when this rank is leaving after a failure, or a peer is blocked on something that it will never do.

use std::time::{Duration, Instant};

use ringway_base::{Fault, FaultKind};

use super::Group;
use super::transfer::State;
use crate::notice::Notice;
use crate::{INQUIRY_AFTER, Memory, OperationId, Shared};

/// For how long a closing group must have moved no data before its operations are given up.
const PATIENCE: Duration = Duration::from_secs(30);

impl<M: Memory> Group<M> {
    /// Notes that the program is now waiting for all of the group's operations.
    pub(crate) fn begin_closing(&mut self, shared: &mut Shared<M>) {
        self.closing = Some(shared.now);
        let op_ids: Vec<OperationId> = self.tasks().map(|(op_id, _)| op_id).collect();
        for op_id in op_ids {
            if !self.is_unmatched(op_id, shared) {
                shared.outcomes.note_waiting(op_id);
                self.start_deadline(op_id, shared);
            }
        }
    }

    /// Whether closing should stop waiting for the operations in progress.
    pub(crate) fn should_abandon_closing(&self, now: Instant, shared: &Shared<M>) -> bool {
        let still = self.closing.max(self.moved_at).is_some_and(|since| since + PATIENCE <= now);
        let blocks_a_peer = shared.blocked_peer.is_some_and(|told| now < told + 3 * INQUIRY_AFTER);
        still && (blocks_a_peer || shared.cause.get().is_some())
    }

    /// Whether no other rank is counting on a task: it is a receive that no message has met, or a
    /// message to this rank itself that no receive has.
    pub(crate) fn is_unmatched(&self, op_id: OperationId, shared: &Shared<M>) -> bool {
        let transfer = shared.outcomes.transfer(op_id).and_then(|key| self.post.transfers.get(key));
        transfer.is_some_and(|one| {
            one.state.is_posted()
                || (one.state == State::Offered && one.message.peer == Some(shared.me))
        })
    }

    /// Notes that this rank will make no more calls, and tells the others if it is for a reason that
    /// they could not guess.
    pub(crate) fn retire(&mut self, panicking: bool, shared: &mut Shared<M>) {
        self.retired = true;
        self.close_inquest(None, shared);
        let closed = || Fault::new(FaultKind::Closed, "the group was closed during a call");
        self.council.end(Err(closed()), shared);
        self.post.end_posted(&closed(), shared);
        let refused = self.refusals.back().filter(|(call, _)| call + 1 == self.made);
        let parting = match refused {
            Some((call, why)) => Some((*call, format!("its arguments were refused: {why}"))),
            // A panic after a failure is most likely an `unwrap`, and the goodbye passes that failure on.
            None if panicking && shared.cause.get().is_none() => {
                Some((self.made, "it panicked".into()))
            }
            None => None,
        };
        if let Some((call, why)) = parting.filter(|_| self.failure.is_none()) {
            let notice = Notice::Parted { group: self.id, call, why };
            shared.links.spread(&(self.id, "gone"), &notice);
        }
        if !self.calls.is_empty() || !self.post.transfers.is_empty() {
            self.fail(closed(), shared);
        }
    }
}
