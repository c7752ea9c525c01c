//! Answering a process that claims a rank after the job has started.
//!
//! If nothing tells its job from this one, the answer depends on the rank's holder. One that has gone has probably been
//! restarted. One that answers a ping shows that two processes have the rank, so this job may have taken the other's.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ringway_base::timer::timeout;
use ringway_base::{Fault, clock, text};
use ringway_transport::tls::TlsSocket;

use super::detector::FailureDetector;
use super::detector::message::Unicast;
use crate::acceptor::Accepted;
use crate::claim::{Answer, Claim, FIRST_MINUTE, Process, Rules, duplicate};
use crate::dial::Dialler;
use crate::handshake::Session;

/// How long a holder has to answer.
const PING_TIMEOUT: Duration = Duration::from_secs(1);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(1);
/// How many claims may wait for their holders. A further one is told to ask again.
const MAX_PENDING: usize = 32;

pub(super) struct Claims {
    dialler: Arc<Dialler>,
    rules: Option<Rules>,
    /// When the control plane was connected.
    started: Option<Instant>,
    /// Oldest first.
    pending: VecDeque<Pending>,
    pings: u64,
}

struct Pending {
    claim: Claim,
    reply: (TlsSocket, Session),
    ping: u64,
    since: Instant,
}

impl Claims {
    pub(super) fn new(dialler: Arc<Dialler>, rules: Option<Rules>) -> Self {
        Self { dialler, rules, started: None, pending: VecDeque::new(), pings: 0 }
    }

    pub(super) fn started(&mut self) {
        self.started.get_or_insert_with(clock::now);
    }

    /// Answers a claim, or pings the holder first. Returns the job's fault, if the claim fails it.
    pub(super) fn on_claim(
        &mut self,
        arrival: Accepted<Claim>,
        detector: &mut FailureDetector,
    ) -> Option<Fault> {
        let (Accepted { connection, hello: claim, session }, now) = (arrival, clock::now());
        let (rules, reply) = (self.rules.as_ref()?, (connection, session));
        let (me, size) = (self.dialler.me, self.dialler.roster.size());
        let answer = match self.started {
            _ if claim.ticket.is_some() || rules.name.difference(&claim.job).is_some() => {
                Answer::OtherJob(None)
            }
            _ if claim.size != size || claim.rank >= size || detector.is_gone(claim.rank) => {
                Answer::Running
            }
            Some(started) if !rules.holds_address && now >= started + FIRST_MINUTE => {
                Answer::Running
            }
            None => Answer::Undecided,
            Some(_) if claim.rank == me => {
                return self.refuse(Pending { claim, reply, ping: 0, since: now });
            }
            Some(_) if self.pending.len() == MAX_PENDING => Answer::Undecided,
            Some(_) => {
                self.pings += 1;
                detector.unicast(claim.rank, Unicast::Ping(self.pings));
                self.pending.push_back(Pending { claim, reply, ping: self.pings, since: now });
                return None;
            }
        };
        send(reply, answer);
        None
    }

    /// Takes a holder's answer. Returns the job's fault, if the claim fails it.
    pub(super) fn on_pong(&mut self, from: u32, ping: u64) -> Option<Fault> {
        let index =
            self.pending.iter().position(|one| (one.claim.rank, one.ping) == (from, ping))?;
        self.pending.remove(index).and_then(|pending| self.refuse(pending))
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        self.pending.front().map(|oldest| oldest.since + PING_TIMEOUT)
    }

    /// Answers the claims whose holders are silent.
    pub(super) fn expire(&mut self) {
        while self.deadline().is_some_and(|deadline| deadline <= clock::now()) {
            self.pending
                .pop_front()
                .into_iter()
                .for_each(|pending| send(pending.reply, Answer::Running));
        }
    }

    /// Whether `claim` may be that of the rank's rightful holder.
    fn may_have_mixed(&self, rules: &Rules, claim: &Claim) -> bool {
        let (roster, Process { host, ancestors, .. }) = (&self.dialler.roster, &claim.process);
        let ancestors_on =
            |rank| if roster.host(rank).name == *host { &ancestors[..] } else { &[] };
        // A rank's child inherits its variables.
        let is_descendant = ancestors_on(claim.rank).contains(&roster.member(claim.rank).pid);
        // A framework's store lets in the ranks of a script that has been started twice, whose first run is sound.
        let is_other_run = !rules.holds_address
            && roster
                .common_parent()
                .is_some_and(|parent| ancestors_on(0).first() != Some(&parent));
        !(rules.is_closed || is_descendant || is_other_run)
    }

    fn refuse(&self, Pending { claim, reply, since, .. }: Pending) -> Option<Fault> {
        let Dialler { roster, log, .. } = &*self.dialler;
        let holder =
            format!("{}, pid {}", roster.host(claim.rank).name, roster.member(claim.rank).pid);
        let claimant =
            format!("{}, pid {}", text::printable(&claim.process.host, 80), claim.process.pid);
        let fault = duplicate(claim.rank, &holder, &claimant);
        let is_early = self.started.is_some_and(|started| since < started + FIRST_MINUTE);
        let fails =
            is_early && self.rules.as_ref().is_some_and(|rules| self.may_have_mixed(rules, &claim));
        let from = reply.0.remote.ip();
        send(
            reply,
            Answer::Taken(fault.clone().note("the first is alive, in a job that has started")),
        );
        if fails {
            let why = format!(
                "the second came from {from} in this job's first minute, so this job may hold another's rank"
            );
            return Some(fault.note(why));
        }
        log.warn_once(
            ("claims", "refused"),
            format_args!("refused a process from {from}, and any others like it: {fault}"),
        );
        None
    }
}

/// An answer fits in a new socket's buffer, so these tasks do not pile up.
fn send((mut connection, session): (TlsSocket, Session), answer: Answer) {
    tokio::spawn(timeout(
        ANSWER_TIMEOUT,
        async move { session.answer(&mut connection, &answer).await },
    ));
}
