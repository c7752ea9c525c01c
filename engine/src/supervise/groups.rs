//! The monitors of all of a rank's groups.

use std::collections::{BTreeMap, VecDeque};

use ringway_base::Fault;
use ringway_transport::link::GroupId;

use super::busy::BusyReason;
use super::context::Context;
use super::group::GroupMonitor;
use super::progress::RankProgress;
use super::watchdog;
use crate::exec::Executor;
use crate::memory::Memory;
use crate::operation::GroupKey;

const MAX_FOREIGN_FAILURES: usize = 64;

#[derive(Default)]
pub struct GroupMonitors {
    by_key: BTreeMap<GroupKey, GroupMonitor>,
    /// The latest failures of groups that are not known here. Most are other ranks' business, but
    /// this rank may be about to make one of those groups.
    foreign_failures: VecDeque<(GroupId, Fault, Option<u64>)>,
}

impl GroupMonitors {
    /// The monitor of a group that this rank has made.
    pub fn get(&self, key: GroupKey) -> &GroupMonitor {
        &self.by_key[&key]
    }

    /// The monitor of any group that the executor knows.
    pub fn get_mut(&mut self, key: GroupKey) -> &mut GroupMonitor {
        self.by_key.entry(key).or_insert_with(|| GroupMonitor::new(key))
    }

    pub fn iter(&self) -> impl Iterator<Item = (GroupKey, &GroupMonitor)> {
        self.by_key.iter().map(|(&key, monitor)| (key, monitor))
    }

    /// Begins to supervise a group that this rank has made, and tells it what it has missed.
    pub fn open(&mut self, key: GroupKey, exec: &mut Executor<impl Memory>, cx: &mut Context) {
        let id = exec.view(key).id();
        let failures = self.foreign_failures.iter().filter(|(failed, ..)| *failed == id);
        let (failures, monitor) = (Vec::from_iter(failures.cloned()), self.get_mut(key));
        failures
            .into_iter()
            .for_each(|(_, fault, completed)| monitor.on_failure(fault, completed, exec, cx));
        cx.peers.dead().to_vec().into_iter().for_each(|rank| monitor.on_death(rank, exec, cx));
        monitor.on_lost_together(exec, cx);
    }

    pub fn remove(&mut self, key: GroupKey) {
        self.by_key.remove(&key);
    }

    pub fn tick(&mut self, exec: &mut Executor<impl Memory>, cx: &mut Context) {
        let reason = self.busy_reason(exec, cx);
        if reason.is_some() {
            cx.busy.note_reason(cx.now);
        }
        self.by_key.values_mut().for_each(|monitor| monitor.tick(reason.as_ref(), exec, cx));
    }

    pub fn on_death(&mut self, rank: u32, exec: &mut Executor<impl Memory>, cx: &mut Context) {
        self.by_key.values_mut().for_each(|monitor| monitor.on_death(rank, exec, cx));
    }

    pub fn on_lost_together(&mut self, exec: &mut Executor<impl Memory>, cx: &mut Context) {
        self.by_key.values_mut().for_each(|monitor| monitor.on_lost_together(exec, cx));
    }

    /// Keeps the failure of a group that is not known here.
    pub fn keep_foreign_failure(&mut self, id: GroupId, fault: Fault, completed: Option<u64>) {
        if self.foreign_failures.len() == MAX_FOREIGN_FAILURES {
            self.foreign_failures.pop_front();
        }
        self.foreign_failures.push_back((id, fault, completed));
    }

    /// Why this rank may be late: its own work, or that of a rank that it waits for.
    pub fn busy_reason(&self, exec: &Executor<impl Memory>, cx: &Context) -> Option<BusyReason> {
        let passed_on =
            || self.by_key.values().filter_map(|monitor| monitor.busy_reason(exec, cx)).min();
        cx.busy.own_reason().or_else(passed_on)
    }

    /// This rank's progress in a group, which it may not know, for another rank that asks.
    pub fn progress(
        &mut self,
        key: Option<GroupKey>,
        call: Option<u64>,
        exec: &Executor<impl Memory>,
        cx: &Context,
    ) -> RankProgress {
        let has_dead_member =
            key.is_some_and(|key| self.get_mut(key).departures().death().is_some());
        // This rank may be waiting in another group for a rank that waits in this one.
        let stalled = has_dead_member
            && self.by_key.keys().any(|&key| watchdog::is_stalled(&exec.view(key), cx));
        cx.progress(
            key.map(|key| exec.view(key)).as_ref(),
            call,
            self.busy_reason(exec, cx).as_ref(),
            stalled,
        )
    }
}
