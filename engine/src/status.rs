//! Where every rank of the job is, for `ringway status`.

use std::net::SocketAddr;
use std::time::Duration;

use bincode::{Decode, Encode};
use ringway_base::codec;
use ringway_transport::link::GroupId;

use super::Engine;
use super::links::Gone;
use super::notice::Notice;
use super::poll::Poll;
use crate::Memory;

/// How long ranks have to answer.
const PATIENCE: Duration = Duration::from_secs(2);
/// How many of a rank's groups are reported. Those that wait come first.
const MAX_GROUPS: usize = 8;
/// How many askers one survey serves. Further ones get no report.
const MAX_ASKERS: usize = 16;

/// The answer to `ringway status`. Its text is the ranks' own, and is not yet safe to print.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Report {
    /// The rank that made it.
    pub asked: u32,
    /// Every rank of the job, in order.
    pub ranks: Vec<RankReport>,
}

/// One rank.
#[derive(Clone, Debug, Encode, Decode)]
pub struct RankReport {
    /// Its host's name.
    pub host: String,
    /// Its process id.
    pub pid: u32,
    /// Where it listens.
    pub address: SocketAddr,
    /// What is known of it.
    pub state: RankState,
}

/// What is known of a rank.
#[derive(Clone, Debug, Encode, Decode)]
pub enum RankState {
    /// It answered.
    Alive(Activity),
    /// It did not answer in time. It may be stopped or cut off, or have left unknown to the asked rank.
    Silent,
    /// It has said goodbye.
    Left,
    /// It has been declared dead, on these grounds.
    Lost(String),
}

/// What a rank is doing.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Activity {
    /// The label of the long work that it has declared.
    pub work: Option<String>,
    /// Its groups, or the first few.
    pub groups: Vec<GroupReport>,
}

/// A group, as one of its members sees it.
#[derive(Clone, Debug, Encode, Decode)]
pub struct GroupReport {
    /// The same on all members.
    pub id: GroupId,
    /// How many members it has.
    pub size: u32,
    /// `ranks 0-3 and 8`
    pub members: String,
    /// How many collective calls this rank has made.
    pub made: u64,
    /// How many of them have ended well, from the first on.
    pub completed: u64,
    /// The last few of them, oldest first, with their numbers.
    pub calls: Vec<(u64, String)>,
    /// Its oldest operation in progress.
    pub waiting: Option<Waiting>,
    /// The first line of its failure.
    pub failure: Option<String>,
}

/// An operation in progress.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Waiting {
    /// `all_reduce #412`, `recv with tag 7`, `shrink`
    pub operation: String,
    /// Its number, if it is a collective call.
    pub call: Option<u64>,
    /// How long ago it began.
    pub elapsed: Duration,
    /// The first few ranks that it needs next. They may well be waiting too.
    pub peers: Vec<u32>,
}

type Asker = Box<dyn FnOnce(Vec<u8>) + Send>;

/// A report in the making.
pub(super) struct Survey {
    poll: Poll<Activity>,
    askers: Vec<Asker>,
}

impl<M: Memory> Engine<M> {
    /// Has `asker` called with an encoded [`Report`].
    pub(super) fn survey(&mut self, asker: Asker) {
        let mut survey = self.survey.take().unwrap_or_else(|| {
            let (all, own) = ((0..self.shared.roster.size()).collect(), self.activity());
            let poll = Poll::open(all, own, PATIENCE, &mut self.shared, |topic, _| {
                Notice::Survey { topic }
            });
            Survey { poll, askers: Vec::new() }
        });
        survey.askers.extend((survey.askers.len() < MAX_ASKERS).then_some(asker));
        self.survey = Some(survey);
        self.shared.look_soon();
    }

    pub(super) fn activity(&self) -> Activity {
        let groups = self.groups.by_key.iter().filter_map(|(_, group)| group.report(&self.shared));
        let mut groups: Vec<_> = groups.collect();
        groups.sort_by_key(|group| (group.waiting.is_none(), u32::MAX - group.size));
        groups.truncate(MAX_GROUPS);
        Activity { work: self.shared.work.label().map(String::from), groups }
    }

    pub(super) fn hear_activity(&mut self, from: u32, topic: u64, activity: Activity) {
        if let Some(Survey { poll, .. }) = &mut self.survey {
            poll.answer(from, topic, activity, &mut self.shared);
        }
    }

    pub(super) fn look_at_survey(&mut self) {
        let shared = &mut self.shared;
        let Some(Survey { poll, askers }) =
            self.survey.take_if(|survey| survey.poll.is_over(shared))
        else {
            return;
        };
        let unanswered = |rank| RankReport {
            host: shared.roster.host(rank).name.clone(),
            pid: shared.roster.member(rank).pid,
            address: shared.roster.address(rank),
            state: match shared.links.by_peer.get(&rank).and_then(|link| link.gone.as_ref()) {
                Some((Gone::Left, _)) => RankState::Left,
                Some((Gone::Lost(fault), _)) => RankState::Lost(fault.cause().into()),
                _ => RankState::Silent,
            },
        };
        let mut ranks: Vec<_> = (0..shared.roster.size()).map(unanswered).collect();
        for (rank, activity) in poll.answers {
            ranks[rank as usize].state = RankState::Alive(activity);
        }
        let report = codec::encode(&Report { asked: shared.me, ranks });
        askers.into_iter().for_each(|asker| asker(report.clone()));
    }
}
