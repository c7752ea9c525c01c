//! A group's collective calls in the order in which they were made: those in progress, and the latest others.

use std::collections::VecDeque;
use std::time::Instant;

use super::running::Running;
use crate::memory::Memory;
use crate::signature::Signature;

/// How many calls before the oldest unfinished one are kept, to compare with a peer's.
const HISTORY: usize = 256;

/// Calls are numbered from 0 here. Users see them numbered from 1.
pub struct Calls<M> {
    made: u64,
    /// The calls from the oldest unfinished one on. `None` is one that has ended.
    running: VecDeque<Option<Running<M>>>,
    /// The signatures of the latest calls, oldest first.
    history: VecDeque<Signature>,
    /// Which of those were refused, and why.
    refusals: VecDeque<(u64, String)>,
    /// A digest of the signatures of all calls.
    digest: u64,
    last_ended: Option<Instant>,
    /// How many calls had completed when the group stopped.
    completed_at_stop: Option<u64>,
}

impl<M: Memory> Calls<M> {
    pub(super) fn new() -> Self {
        let (running, history, refusals) = Default::default();
        Self {
            made: 0,
            running,
            history,
            refusals,
            digest: 0,
            last_ended: None,
            completed_at_stop: None,
        }
    }

    pub fn made(&self) -> u64 {
        self.made
    }

    #[inline]
    pub(super) fn digest(&self) -> u64 {
        self.digest
    }

    /// How many calls lie between the oldest unfinished one and the latest, both included.
    pub fn in_progress(&self) -> usize {
        self.running.len()
    }

    /// How many calls have ended, with none unfinished before them.
    pub fn ended(&self) -> u64 {
        self.first() + self.running.iter().take_while(|call| call.is_none()).count() as u64
    }

    /// The same, less any refused calls at the end.
    pub fn completed(&self) -> u64 {
        let less_refused = |last, &(refused, _): &(u64, _)| last - u64::from(refused + 1 == last);
        let count = || self.refusals.iter().rev().fold(self.ended(), less_refused);
        self.completed_at_stop.unwrap_or_else(count)
    }

    /// When a call last succeeded.
    pub fn last_ended(&self) -> Option<Instant> {
        self.last_ended
    }

    /// A call's signature, if the call has been made and not too long ago.
    pub fn signature(&self, call: u64) -> Option<Signature> {
        let index = call.checked_sub(self.made - self.history.len() as u64)?;
        self.history.get(index as usize).copied()
    }

    /// The last `count` calls before call `end`, with their numbers from 1.
    pub fn recent(&self, end: u64, count: u64) -> impl Iterator<Item = (u64, Signature)> {
        (end.saturating_sub(count)..end).filter_map(|call| Some((call + 1, self.signature(call)?)))
    }

    /// Why a call was refused, if it was.
    pub fn refusal(&self, call: u64) -> Option<&str> {
        self.refusals.iter().rfind(|(refused, _)| *refused == call).map(|(_, why)| &**why)
    }

    /// Numbers a call that is in progress.
    #[inline]
    pub(super) fn push(&mut self, running: Running<M>) {
        self.number(running.signature(), running.digest());
        self.running.push_back(Some(running));
    }

    /// Numbers a call that has succeeded while no other is in progress. Returns its number from 1.
    #[inline]
    pub(super) fn push_ended(&mut self, signature: Signature, digest: u64) -> u64 {
        self.number(signature, digest)
    }

    /// The same for a call that will not run.
    pub(super) fn push_skipped(&mut self, signature: Signature) -> u64 {
        let number = self.number(signature, signature.chain(self.digest));
        self.running.extend(self.completed_at_stop.is_none().then_some(None));
        number
    }

    /// The same for a call whose arguments were wrong.
    pub(super) fn push_refused(&mut self, why: &str) -> u64 {
        let forgotten = self.made - self.history.len() as u64;
        self.refusals.drain(..self.refusals.partition_point(|(call, _)| *call < forgotten));
        self.refusals.push_back((self.made, why.into()));
        self.push_skipped(Signature::refused())
    }

    #[inline]
    fn number(&mut self, signature: Signature, digest: u64) -> u64 {
        while self.history.len() >= HISTORY + self.running.len() {
            self.history.pop_front();
        }
        self.history.push_back(signature);
        (self.made, self.digest) = (self.made + 1, digest);
        self.made
    }

    #[inline]
    pub(super) fn get(&self, call: u64) -> Option<&Running<M>> {
        self.running.get(call.checked_sub(self.first())? as usize)?.as_ref()
    }

    #[inline]
    pub(super) fn get_mut(&mut self, call: u64) -> Option<&mut Running<M>> {
        let index = call.checked_sub(self.first())?;
        self.running.get_mut(index as usize)?.as_mut()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (u64, &Running<M>)> {
        (self.first()..).zip(&self.running).filter_map(|(call, one)| Some((call, one.as_ref()?)))
    }

    /// Removes a call that has succeeded.
    #[inline]
    pub(super) fn finish(&mut self, call: u64, now: Instant) -> Option<Running<M>> {
        let index = (call - self.first()) as usize;
        self.last_ended = Some(now);
        self.running[index].take()
    }

    /// Forgets the calls before the oldest unfinished one.
    #[inline]
    pub(super) fn trim(&mut self) {
        while self.running.front().is_some_and(Option::is_none) {
            self.running.pop_front();
        }
    }

    /// Removes the calls in progress. No later call will be in progress.
    pub(super) fn stop(&mut self) -> impl Iterator<Item = (u64, Running<M>)> {
        self.completed_at_stop = Some(self.completed());
        let calls = (self.first()..).zip(std::mem::take(&mut self.running));
        calls.filter_map(|(call, running)| Some((call, running?)))
    }

    #[inline]
    fn first(&self) -> u64 {
        self.made - self.running.len() as u64
    }
}
