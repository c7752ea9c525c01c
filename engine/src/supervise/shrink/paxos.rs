//! One member's part in shrinking a group: it is an acceptor and a learner, and at times the proposer.

use std::time::{Duration, Instant};

use ringway_base::{Fault, FaultKind, text};
use ringway_control::plane::Request;

use super::instance::Instance;
use super::message::{Ballot, Decision, PaxosMessage, Response, Round};
use super::proposer::{Progress, Proposer};
use crate::operation::OperationId;
use crate::supervise::context::{Context, topic};
use crate::supervise::notice::Notice;
use crate::supervise::poll;
use crate::supervise::timers::{Mode, Timer};
use ringway_base::RankSet;

/// How long a proposer may be silent before another takes over.
const PROPOSER_SILENCE: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Paxos {
    /// The latest ballot that this rank has heard of. It accepts nothing from an earlier one.
    promised: Ballot,
    accepted: Option<(Ballot, Decision)>,
    decided: Option<Decision>,
    /// When that ballot's proposer was last heard.
    heard: Option<Instant>,
    /// Its last request for promises, and whom it was for.
    prepare: Option<(Round, RankSet)>,
    call: Option<ShrinkCall>,
    /// Whether any call of this rank's has voted for a larger group. That group may have been chosen.
    had_formed: bool,
    /// The members whose exit a proposal that this rank has accepted rests on. Their last messages may still be on
    /// their way, with a decision that no living member has.
    ignored: RankSet,
    /// Whether a call has returned the decision. The new group can be made only once.
    returned: bool,
    /// Whether a proposer has asked for this rank, and whether a call of this rank's has ended.
    proposer_heard: bool,
    own_call_ended: bool,
}

/// This rank's call of `shrink`, while it lasts.
struct ShrinkCall {
    id: OperationId,
    completed: u64,
    has_formed: bool,
    timer: Timer,
    /// Since when there has been no proposer.
    no_proposer_since: Option<Instant>,
    proposer: Option<Proposer>,
}

impl Paxos {
    /// Begins this rank's call of `shrink`. It has `completed` so many of the group's calls.
    pub fn join(
        &mut self,
        id: OperationId,
        completed: u64,
        timeout: Option<Duration>,
        has_formed: bool,
        instance: &mut Instance,
    ) {
        if self.returned || self.call.is_some() {
            let text = "this rank has already called it on this group, which has one successor";
            let fault = Fault::new(FaultKind::Argument, text).blaming(instance.cx.me);
            instance.ended = Some((id, Err(fault)));
            return;
        }
        self.had_formed |= has_formed;
        let timer = Timer::new(instance.cx.now, timeout, Mode::Running);
        self.call = Some(ShrinkCall {
            id,
            completed,
            has_formed,
            timer,
            no_proposer_since: None,
            proposer: None,
        });
        self.tell_proposer(instance);
        self.tick(instance);
    }

    pub fn decided(&self) -> Option<&Decision> {
        self.decided.as_ref()
    }

    /// Whether this rank is in its call of `shrink`.
    pub fn is_joined(&self) -> bool {
        self.call.is_some()
    }

    /// Whether the group is being shrunk, and this rank's own part in that is not over.
    pub fn is_under_way(&self) -> bool {
        self.is_joined() || (self.proposer_heard && !self.own_call_ended)
    }

    /// Notes that a proposer is gathering the members, and returns whether that is news.
    pub fn note_proposer(&mut self) -> bool {
        !std::mem::replace(&mut self.proposer_heard, true) && !self.own_call_ended
    }

    /// The timer of this rank's call, and whom the proposer is waiting for.
    pub fn waiting(&self) -> Option<(Timer, Vec<u32>)> {
        let call = self.call.as_ref()?;
        let whom = call
            .proposer
            .as_ref()
            .map(Proposer::awaited)
            .or(self.prepare.as_ref().map(|(_, whom)| whom));
        Some((call.timer, whom.into_iter().flat_map(RankSet::iter).collect()))
    }

    /// Ends this rank's call, if it has one.
    pub fn end(&mut self, result: Result<(), Fault>, instance: &mut Instance) {
        if let Some(ShrinkCall { id, .. }) = self.call.take() {
            (self.returned, self.own_call_ended) = (result.is_ok(), true);
            instance.ended = Some((id, result));
        }
    }

    /// Takes a member's message. `busy` is whether this rank has a reason to be late.
    pub fn on_message(
        &mut self,
        from: u32,
        message: PaxosMessage,
        busy: bool,
        instance: &mut Instance,
    ) {
        let now = instance.cx.now;
        match message {
            _ if self.ignored.contains(from) => {}
            PaxosMessage::Prepare { round, whom, busy: others_busy, needs_exits }
                if self.accepts_round(round, instance) =>
            {
                if whom.contains(instance.cx.me) {
                    instance.reply(
                        round,
                        PaxosMessage::Answer { round, response: self.response(busy, now) },
                    );
                }
                self.call
                    .iter_mut()
                    .filter(|_| others_busy)
                    .for_each(|call| call.timer.extend(now));
                if needs_exits && self.is_joined() {
                    instance.cx.request(Request::FindExits);
                }
                self.prepare = Some((round, whom.within(instance.members)));
            }
            PaxosMessage::Propose { round, decision } if self.accepts_round(round, instance) => {
                self.accept(round.ballot, decision, instance);
                self.prepare = None;
                instance.reply(round, PaxosMessage::Accepted { ballot: round.ballot });
            }
            PaxosMessage::Answer { round, response } => {
                if let Some(proposer) = self.proposer(round.ballot) {
                    proposer.answered(from, round.number, response, instance);
                }
            }
            PaxosMessage::Accepted { ballot } => {
                self.proposer(ballot)
                    .into_iter()
                    .for_each(|proposer| proposer.accepted(from, instance));
            }
            PaxosMessage::Exited(ranks) => {
                instance.cx.peers.note_exits(&ranks.within(instance.members));
                instance.cx.tick_soon();
            }
            PaxosMessage::Rejected { ballot } if ballot > self.promised => {
                self.promise(ballot, now)
            }
            PaxosMessage::Decided(decision)
                if decision.rests_on_exits || instance.is_quorum(&decision.ranks) =>
            {
                self.decide(decision, instance)
            }
            PaxosMessage::TooFew { ballot, mut present } if ballot >= self.promised => {
                present.retain(|rank| instance.members.contains(rank));
                if present.contains(instance.cx.me) {
                    self.end(Err(too_few(&present, instance)), instance);
                }
            }
            _ => {}
        }
    }

    /// Does what is due, and asks to be called again.
    pub fn tick(&mut self, instance: &mut Instance) {
        if let Some(result) = self.result(instance) {
            self.end(result, instance);
            return self.tell_proposer(instance);
        }
        if !instance.may_go_on(&instance.remaining()) {
            return;
        }
        self.warn(instance.cx);
        self.start_ballot(instance);
        while let Some(ShrinkCall { proposer: Some(proposer), timer, .. }) = &mut self.call {
            match proposer.tick(timer, instance) {
                None => return,
                Some(Progress::Proposed(ballot, decision)) => {
                    self.accept(ballot, decision, instance)
                }
                Some(Progress::Decided(decision)) => return self.decide(decision, instance),
                Some(Progress::TooFew(present)) => {
                    return self.end(Err(too_few(&present, instance)), instance);
                }
                Some(Progress::Stuck) => {
                    self.promise(self.promised, instance.cx.now);
                    return instance.cx.tick_soon();
                }
            }
        }
    }

    /// Tells the proposer which members this rank knows to have exited.
    pub fn on_exits(&mut self, instance: &mut Instance) {
        let exited = instance.cx.peers.exited().within(instance.members);
        if let Some((round, _)) = self.prepare.as_ref().filter(|_| !exited.is_empty()) {
            instance.reply(*round, PaxosMessage::Exited(exited));
        }
        instance.cx.tick_soon();
    }

    fn accept(&mut self, ballot: Ballot, decision: Decision, instance: &Instance) {
        if decision.rests_on_exits {
            self.ignored.add_all(&instance.members.without(&decision.ranks));
        }
        self.accepted = Some((ballot, decision));
    }

    /// How the call ends, if that is clear.
    fn result(&self, instance: &mut Instance) -> Option<Result<(), Fault>> {
        let ((timer, whom), cx) = (self.waiting()?, &mut *instance.cx);
        let me = cx.my_name();
        let excluded = |text| Fault::new(FaultKind::Excluded, text).blaming(cx.me);
        if let Some(death) = cx.death(cx.me) {
            return Some(Err(excluded(format!("{me} has been given up for dead")).note(death)));
        }
        if let Some(Decision { ranks, .. }) = &self.decided {
            let fault = excluded(format!("{} went on without {me}", text::ranks(ranks.iter())))
                .note("it had not called `shrink` in time, or could not be reached");
            return Some(if ranks.contains(cx.me) { Ok(()) } else { Err(fault) });
        }
        if timer.deadline().is_some_and(|deadline| cx.is_due(deadline)) {
            let limit = text::duration(timer.timeout().unwrap_or_default());
            let text =
                format!("timed out after {limit}, waiting for {}", cx.roster.names(whom.clone()));
            return Some(Err(Fault {
                rank: whom.first().copied(),
                ..Fault::new(FaultKind::Timeout, text)
            }));
        }
        // Ranks may have left because they have the decision. Their goodbyes come over the links, and
        // can overtake it.
        let remaining = instance.remaining();
        let hopeless = !instance.may_go_on(&remaining)
            && self.heard.is_none_or(|heard| instance.cx.is_due(heard + PROPOSER_SILENCE));
        hopeless.then(|| Err(too_few(&remaining, instance)))
    }

    fn warn(&mut self, cx: &mut Context) {
        let Some((timer, whom)) = self.waiting().filter(|(timer, _)| cx.is_due(timer.warning()))
        else {
            return;
        };
        let waited = text::duration(cx.now - timer.started());
        cx.warn(format!("shrink has waited {waited} for {}", cx.roster.names(whom)));
        self.call.iter_mut().for_each(|call| call.timer.warned(cx.now));
    }

    /// Becomes the proposer, if there is none and the ranks below this one have had their chance.
    fn start_ballot(&mut self, instance: &mut Instance) {
        let response = self.response(false, instance.cx.now);
        let Some(call) = self.call.as_mut().filter(|call| call.proposer.is_none()) else { return };
        let mut remaining = instance.remaining();
        let (cx, (number, proposer)) = (&mut *instance.cx, self.promised);
        let is_alive = proposer != cx.me && remaining.contains(proposer);
        if self.heard.is_some_and(|heard| is_alive && !cx.is_due(heard + PROPOSER_SILENCE)) {
            return;
        }
        remaining.truncate(cx.me);
        let index = remaining.len() as u32;
        let delay = poll::stagger(index, instance.members.len() as u32, PROPOSER_SILENCE);
        if cx.is_due(*call.no_proposer_since.get_or_insert(cx.now) + delay) {
            self.promised = (number.saturating_add(1), cx.me);
            call.proposer = Some(Proposer::new(self.promised, response, instance));
        }
    }

    /// Whether this rank goes along with a proposer's round. If not, the proposer is told why.
    fn accepts_round(&mut self, round: Round, instance: &mut Instance) -> bool {
        if let Some(decision) = &self.decided {
            instance.reply(round, PaxosMessage::Decided(decision.clone()));
        } else if round.ballot < self.promised {
            instance.reply(round, PaxosMessage::Rejected { ballot: self.promised });
        } else {
            self.promise(round.ballot, instance.cx.now);
            instance.cx.tick_at(instance.cx.now + PROPOSER_SILENCE);
            return true;
        }
        false
    }

    /// Tells the proposer, if one is gathering promises, that this rank has come or gone.
    fn tell_proposer(&self, instance: &mut Instance) {
        let prepare = self.prepare.as_ref().filter(|_| self.decided.is_none());
        if let Some(&(round, _)) = prepare.filter(|(round, _)| round.ballot == self.promised) {
            let response = self.response(false, instance.cx.now);
            instance.reply(round, PaxosMessage::Answer { round, response });
        }
    }

    fn promise(&mut self, ballot: Ballot, now: Instant) {
        (self.promised, self.heard) = (ballot, Some(now));
        self.call
            .iter_mut()
            .for_each(|call| (call.no_proposer_since, call.proposer) = (None, None));
    }

    fn decide(&mut self, decision: Decision, instance: &mut Instance) {
        if self.decided.is_none() {
            let (group, decision) =
                (instance.id, self.decided.insert(decision.within(instance.members)));
            let notice = Notice::Shrink {
                group,
                message: PaxosMessage::Decided(decision.clone()),
                cause: None,
            };
            instance.cx.flood(topic(&("decided", group)), &notice);
        }
        self.tick(instance);
    }

    fn proposer(&mut self, ballot: Ballot) -> Option<&mut Proposer> {
        self.call.as_mut().filter(|_| ballot == self.promised)?.proposer.as_mut()
    }

    fn response(&self, busy: bool, now: Instant) -> Response {
        match &self.call {
            Some(call) => Response::Promise {
                completed: call.completed,
                has_formed: call.has_formed,
                had_formed: self.had_formed,
                accepted: self.accepted.clone(),
                waited: call.timer.used(now),
                timeout: call.timer.timeout(),
            },
            None => Response::Away { busy },
        }
    }
}

fn too_few(present: &RankSet, instance: &Instance) -> Fault {
    let (size, lowest) = (instance.members.len(), instance.members.iter().next().unwrap_or(0));
    let missing = instance.members.iter().filter(|&rank| !present.contains(rank));
    let text =
        format!("{} of the group's {size} ranks are left here, too few to go on", present.len());
    Fault::new(FaultKind::Excluded, text)
        .note(format_args!("missing: {}", instance.cx.roster.names(missing)))
        .note(format_args!("it takes more than half, or exactly half with rank {lowest}, so that only one side of a partition goes on"))
        .note("fewer go on only if each missing rank ran on one of their hosts, and its process has exited")
}
