//! The tasks that have been submitted, from then until their outcomes are claimed.

use std::collections::VecDeque;

use slab::Slab;

use super::call::{Message, OperationId, Outcome};

pub(super) struct Outcomes<M> {
    slots: Slab<Slot<M>>,
    /// How many outcomes have been filed.
    filed: u64,
    /// The watched tasks that have ended, as their watchers named them.
    reports: VecDeque<OperationId>,
}

struct Slot<M> {
    outcome: Option<Outcome<M>>,
    /// The key of a message's transfer, while it has one.
    transfer: Option<usize>,
    receipt: Option<Receipt>,
    report_as: Option<OperationId>,
    /// Whether the program is waiting for the task, and not doing something else.
    awaited: bool,
}

/// The message that a receive has taken, in case the receive is withdrawn before it is claimed.
#[derive(Clone, Copy)]
pub(super) struct Receipt {
    pub(super) message: Message,
    /// Its place in the order in which the group's messages arrived.
    pub(super) sequence: u64,
}

impl<M> Outcomes<M> {
    pub(super) fn new() -> Self {
        Self { slots: Slab::new(), filed: 0, reports: VecDeque::new() }
    }

    pub(super) fn issue(&mut self) -> OperationId {
        let slot =
            Slot { outcome: None, transfer: None, receipt: None, report_as: None, awaited: true };
        OperationId(self.slots.insert(slot))
    }

    pub(super) fn file(&mut self, OperationId(key): OperationId, outcome: Outcome<M>) {
        let slot = &mut self.slots[key];
        (slot.outcome, slot.transfer) = (Some(outcome), None);
        self.reports.extend(slot.report_as.take());
        self.filed += 1;
    }

    pub(super) fn filed(&self) -> u64 {
        self.filed
    }

    pub(super) fn get(&self, OperationId(key): OperationId) -> Option<&Outcome<M>> {
        self.slots[key].outcome.as_ref()
    }

    /// Spends the ticket, if its task has ended.
    pub(super) fn claim(&mut self, op_id: OperationId) -> Option<Outcome<M>> {
        self.get(op_id)?;
        self.slots.remove(op_id.0).outcome
    }

    pub(super) fn watch(&mut self, OperationId(key): OperationId, report_as: OperationId) {
        match &mut self.slots[key] {
            Slot { outcome: Some(_), .. } => self.reports.push_back(report_as),
            slot => (slot.report_as, slot.awaited) = (Some(report_as), false),
        }
    }

    pub(super) fn note_waiting(&mut self, OperationId(key): OperationId) {
        self.slots[key].awaited = true;
    }

    pub(super) fn is_awaited(&self, OperationId(key): OperationId) -> bool {
        self.slots[key].awaited
    }

    pub(super) fn next_report(&mut self) -> Option<OperationId> {
        self.reports.pop_front()
    }

    pub(super) fn transfer(&self, OperationId(key): OperationId) -> Option<usize> {
        self.slots[key].transfer
    }

    pub(super) fn set_transfer(&mut self, OperationId(key): OperationId, transfer: usize) {
        self.slots[key].transfer = Some(transfer);
    }

    pub(super) fn set_receipt(&mut self, OperationId(key): OperationId, receipt: Receipt) {
        self.slots[key].receipt = Some(receipt);
    }

    /// Takes back the outcome of a receive that has succeeded, whose task then has yet to end.
    pub(super) fn reopen(&mut self, OperationId(key): OperationId) -> Option<(Receipt, M)> {
        let slot = &mut self.slots[key];
        Some((slot.receipt.take()?, slot.outcome.take()?.memory))
    }
}
