//! Gathering the report of `ringway status` from all ranks.

use std::time::Duration;

use ringway_base::{Fault, codec, text};
use ringway_transport::link::Traffic;

use super::context::Context;
use super::lateness;
use super::notice::Notice;
use super::peers::Gone;
use super::poll::Poll;
use super::timers::Timer;
use crate::exec::{GroupView, Wait};
use crate::memory::Memory;
use crate::status::{Activity, GroupReport, RankReport, RankState, Report, Waiting};

/// How long ranks have to answer.
const PATIENCE: Duration = Duration::from_secs(2);
/// How many of a rank's groups are reported. Those that wait come first.
const MAX_GROUPS: usize = 8;
/// How many of its links are reported. Those with a rail that is down come first, and then those with repairs.
const MAX_LINKS: usize = 8;
/// How many of its last calls, and of the peers that it waits for, a rank reports.
const REPORTED: usize = 4;
/// How many clients one survey serves. Further ones get no report.
const MAX_CLIENTS: usize = 16;

/// A client is called with an encoded [`Report`].
type Client = Box<dyn FnOnce(Vec<u8>) + Send>;

#[derive(Default)]
pub struct Survey {
    poll: Option<Poll<Activity>>,
    clients: Vec<Client>,
}

impl Survey {
    /// Begins a survey for `client`, or lets it share the one in progress.
    pub fn serve(&mut self, client: Client, own: Activity, cx: &mut Context) {
        let (all, ask) =
            ((0..cx.roster.size()).collect(), |topic, _| Notice::AskActivity { topic });
        self.poll.get_or_insert_with(|| Poll::open(all, own, PATIENCE, cx, ask));
        self.clients.extend((self.clients.len() < MAX_CLIENTS).then_some(client));
        cx.tick_soon();
    }

    pub fn on_answer(&mut self, from: u32, topic: u64, activity: Activity, cx: &Context) {
        if let Some(poll) = &mut self.poll {
            poll.answer(from, topic, activity, cx);
        }
    }

    pub fn tick(&mut self, cx: &Context) {
        let Some(poll) = self.poll.take_if(|poll| poll.is_over(cx)) else { return };
        let unanswered = |rank| RankReport {
            host: cx.roster.host(rank).name.clone(),
            pid: cx.roster.member(rank).pid,
            address: cx.roster.address(rank),
            state: match cx.gone(rank) {
                Some((Gone::Left, _)) => RankState::Left,
                Some((Gone::Dead(fault), _)) => RankState::Lost(fault.cause().into()),
                _ => RankState::Silent,
            },
        };
        let mut ranks: Vec<_> = (0..cx.roster.size()).map(unanswered).collect();
        for (rank, activity) in poll.result().0 {
            ranks[*rank as usize].state = RankState::Alive(activity.clone());
        }
        let report = codec::encode(&Report { asked: cx.me, ranks });
        self.clients.drain(..).for_each(|client| client(report.clone()));
    }
}

/// What this rank is doing, given the reports on all its groups and links.
pub fn activity(
    mut groups: Vec<GroupReport>,
    mut links: Vec<(u32, Traffic)>,
    cx: &Context,
) -> Activity {
    let repairs = links.iter().map(|(_, link)| link.repairs).sum();
    links.sort_by_key(|(_, link)| (link.rails.iter().all(|rail| rail.is_up), link.repairs == 0));
    links.truncate(MAX_LINKS);
    groups.sort_by_key(|group| (group.waiting.is_none(), u32::MAX - group.size));
    groups.truncate(MAX_GROUPS);
    Activity { work: cx.busy.label().map(String::from), groups, links, repairs }
}

/// `None` if this rank has not made the group. If it is shrinking the group, `shrink` has that
/// call's timer and the ranks that it waits for.
pub fn report(
    group: &GroupView<impl Memory>,
    failure: Option<&Fault>,
    shrink: Option<(Timer, Vec<u32>)>,
    cx: &Context,
) -> Option<GroupReport> {
    let (members, calls) = (group.members()?, group.calls());
    let waiting = |operation: String, call, timer: Timer, mut peers: Vec<u32>| {
        peers.truncate(REPORTED);
        Waiting { operation, call, elapsed: cx.now - timer.started(), peers }
    };
    let oldest = cx.timers.of(group).next().map(|(wait, timer)| {
        let call = if let Wait::Call(call, _) = wait { Some(call + 1) } else { None };
        waiting(wait.to_string(), call, timer, lateness::next_peers(wait, group))
    });
    let recent = calls.recent(calls.made(), REPORTED as u64);
    Some(GroupReport {
        id: group.id(),
        size: members.size(),
        members: text::ranks(members.set().iter()),
        made: calls.made(),
        completed: calls.completed(),
        calls: recent.map(|(number, call)| (number, call.to_string())).collect(),
        waiting: shrink
            .map(|(timer, peers)| waiting("shrink".into(), None, timer, peers))
            .or(oldest),
        failure: failure.map(|fault| text::printable(fault.cause(), 256)),
    })
}
