//! Who waits for whom: the ranks' answers sorted by group, and traced to those that hold the job up.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ringway_engine::status::{GroupReport, RankState, Report, Waiting};

/// Ranks answer at different moments, so a shorter wait is no sign that anyone is late.
const LONG_WAIT: Duration = Duration::from_secs(1);
/// Of how many groups as large as the job the absent members are worked out. Each takes memory for every rank.
const MAX_WORLD_GROUPS: usize = 64;

pub struct Diagnosis<'a> {
    pub report: &'a Report,
    /// Those that have waited longest come first, and then those that have failed.
    pub groups: Vec<Group<'a>>,
    /// The ranks that have long been waited for, and are not waiting themselves.
    pub culprits: BTreeSet<u32>,
}

pub struct Group<'a> {
    /// The members that report it, in order. There is at least one.
    pub views: Vec<(u32, &'a GroupReport)>,
    /// The other members, as far as they are known.
    pub absent: BTreeSet<u32>,
    /// The members that have long been waited for.
    pub awaited: BTreeSet<u32>,
    pub longest_wait: Option<Duration>,
}

impl<'a> Diagnosis<'a> {
    pub fn of(report: &'a Report) -> Self {
        let (mut views, mut waiters) = (BTreeMap::<_, Vec<_>>::new(), BTreeSet::new());
        for (rank, one) in (0..).zip(&report.ranks) {
            let RankState::Alive(activity) = &one.state else { continue };
            for view in &activity.groups {
                views.entry((view.id.serial, view.id.family)).or_default().push((rank, view));
                // A rank that has declared work is not blocked: the operation that it reports is a started one.
                waiters.extend(long_wait(view).filter(|_| activity.work.is_none()).map(|_| rank));
            }
        }
        let mut world_groups = 0;
        let group = |views: Vec<(u32, &'a GroupReport)>| {
            // Members are reported in words only, but a group as large as the job has all its ranks.
            let is_world = views[0].1.size as usize == report.ranks.len();
            world_groups += usize::from(is_world);
            Group::of(views, is_world && world_groups <= MAX_WORLD_GROUPS, report)
        };
        let mut groups: Vec<_> = views.into_values().map(group).collect();
        groups.sort_by_key(|group| {
            let (lowest, view) = group.views[0];
            (Reverse(group.longest_wait), group.failure().is_none(), Reverse(view.size), lowest)
        });
        let awaited = groups.iter().flat_map(|group| &group.awaited);
        let culprits = awaited.copied().filter(|rank| !waiters.contains(rank)).collect();
        Self { report, groups, culprits }
    }
}

impl<'a> Group<'a> {
    fn of(views: Vec<(u32, &'a GroupReport)>, has_all_ranks: bool, report: &Report) -> Self {
        let view_of = |rank| views.binary_search_by_key(&rank, |&(rank, _)| rank).ok();
        let waits = || views.iter().filter_map(|(_, view)| long_wait(view));
        let peers = || waits().flat_map(|wait| wait.peers.iter().copied());
        let known = (0..report.ranks.len() as u32).take_while(|_| has_all_ranks).chain(peers());
        let absent: BTreeSet<_> = known.filter(|&rank| view_of(rank).is_none()).collect();

        let others = waits().filter(|wait| wait.call.is_none());
        let mut awaited: BTreeSet<_> = others.flat_map(|wait| &wait.peers).copied().collect();
        if let Some(call) = waits().filter_map(|wait| wait.call).max() {
            awaited.extend(views.iter().filter(|(_, view)| view.made < call).map(|(rank, _)| rank));
            // A rank that has left may have done its part first.
            let has_left =
                |&rank: &u32| matches!(report.ranks[rank as usize].state, RankState::Left);
            awaited.extend(absent.iter().copied().filter(|rank| !has_left(rank)));
            awaited.extend(peers().filter(has_left));
        }
        let longest_wait = waits().map(|wait| wait.elapsed).max();
        Self { views, absent, awaited, longest_wait }
    }

    pub fn failure(&self) -> Option<&'a str> {
        self.views.iter().find_map(|(_, view)| view.failure.as_deref())
    }
}

pub fn long_wait(view: &GroupReport) -> Option<&Waiting> {
    view.waiting.as_ref().filter(|waiting| waiting.elapsed >= LONG_WAIT)
}
