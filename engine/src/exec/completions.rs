//! A slot for each operation, from its submission until its outcome is claimed.

use std::collections::VecDeque;

use ringway_base::Fault;
use slab::Slab;

use crate::operation::{Message, OperationId, Outcome};

pub struct Completions<M> {
    slots: Slab<Slot<M>>,
    /// How many operations have ended so far.
    ended: u64,
    /// The watched operations that have ended, as their watchers named them.
    reports: VecDeque<OperationId>,
}

struct Slot<M> {
    outcome: Option<Outcome<M>>,
    /// Whether `outcome` only holds the memory, and the operation still waits for its result.
    parked: bool,
    /// The key of a message's transfer, while it has one.
    transfer: Option<usize>,
    receipt: Option<Receipt>,
    report_as: Option<OperationId>,
}

/// The message that a receive has taken, in case the receive is withdrawn before it is claimed.
#[derive(Clone, Copy)]
pub(super) struct Receipt {
    pub(super) message: Message,
    /// Its place in the order in which the group's messages arrived.
    pub(super) sequence: u64,
}

impl<M> Completions<M> {
    pub(super) fn new() -> Self {
        Self { slots: Slab::new(), ended: 0, reports: VecDeque::new() }
    }

    pub fn ended(&self) -> u64 {
        self.ended
    }

    /// Whether every operation has ended and been claimed.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    pub fn get(&self, id: OperationId) -> Option<&Outcome<M>> {
        let slot = &self.slots[id.0];
        slot.outcome.as_ref().filter(|_| !slot.parked)
    }

    /// Frees an operation's slot, if the operation has ended.
    pub fn claim(&mut self, id: OperationId) -> Option<Outcome<M>> {
        self.get(id)?;
        self.slots.remove(id.0).outcome
    }

    /// Has [`next_report`](Self::next_report) return `report_as` once the operation has ended.
    pub fn watch(&mut self, id: OperationId, report_as: OperationId) {
        match &mut self.slots[id.0] {
            Slot { outcome: Some(_), parked: false, .. } => self.reports.push_back(report_as),
            slot => slot.report_as = Some(report_as),
        }
    }

    pub fn next_report(&mut self) -> Option<OperationId> {
        self.reports.pop_front()
    }

    pub fn issue(&mut self) -> OperationId {
        let slot =
            Slot { outcome: None, parked: false, transfer: None, receipt: None, report_as: None };
        OperationId(self.slots.insert(slot))
    }

    /// Keeps an operation's memory until [`unpark`](Self::unpark) gives it a result.
    pub fn park(&mut self, id: OperationId, number: u64, memory: M) {
        let slot = &mut self.slots[id.0];
        slot.outcome = Some(Outcome { number, result: Ok(()), memory });
        (slot.parked, slot.transfer) = (true, None);
    }

    pub fn unpark(&mut self, id: OperationId, result: Result<(), Fault>) {
        let outcome = self.slots[id.0].outcome.take().expect("it was parked");
        self.end(id, Outcome { result, ..outcome });
    }

    #[inline]
    pub(super) fn end(&mut self, id: OperationId, outcome: Outcome<M>) {
        let slot = &mut self.slots[id.0];
        (slot.outcome, slot.parked, slot.transfer) = (Some(outcome), false, None);
        self.reports.extend(slot.report_as.take());
        self.ended += 1;
    }

    pub(super) fn transfer(&self, id: OperationId) -> Option<usize> {
        self.slots[id.0].transfer
    }

    pub(super) fn set_transfer(&mut self, id: OperationId, transfer: usize) {
        self.slots[id.0].transfer = Some(transfer);
    }

    pub(super) fn set_receipt(&mut self, id: OperationId, receipt: Receipt) {
        self.slots[id.0].receipt = Some(receipt);
    }

    /// Takes back the outcome of a receive that has succeeded. The receive then has yet to end.
    pub(super) fn reopen(&mut self, id: OperationId) -> Option<(Receipt, M)> {
        let slot = &mut self.slots[id.0];
        Some((slot.receipt.take()?, slot.outcome.take()?.memory))
    }
}
