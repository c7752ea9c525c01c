//! Taking newcomers into a group.
//!
//! 1. The members gather their handles and the newcomers that wait at each, and invite those.
//! 2. Members and newcomers form the larger group, as a job of its own. Nobody uses it yet.
//! 3. The members decide on the old group's one successor, by the Paxos of `shrink`. That is the larger group only if
//!    all have formed it, and otherwise the survivors. So an admission that races with a shrink cannot split the job.
//! 4. A barrier on the larger group tells the newcomers that it has been chosen.

use std::sync::Arc;

use ringway_base::{Fault, FaultKind, codec, os};
use ringway_bootstrap::newcomers::{Addressee, Invitation, Newcomer, Newcomers, Request};

use ringway_control::key::Key;

use super::{Group, Shrunk, numbering};
use crate::node::OpenPort;
use crate::{Endpoint, ErrorKind, Op, Result};

/// The group that goes on after [`Group::admit`] or [`Endpoint::join`].
///
/// ```
/// let ringway::Grown { group, newcomers, .. } = ringway::Group::from_env()?.admit()?;
/// assert!(newcomers.len() < group.size());
/// # Ok::<(), ringway::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Grown {
    /// The group to use from now on.
    pub group: Group,
    /// The ranks of that group that are new to it.
    pub newcomers: Vec<usize>,
    /// The ranks of the old group that were lost meanwhile, numbered as in the old group.
    pub lost: Vec<usize>,
}

/// What each member brings: a random number, its handle, and the requests that wait at its port.
type Offer = (u64, ringway_bootstrap::Handle, Vec<Request>);

impl Group {
    /// This rank's endpoint. A newcomer can ask to join through its [handle](Endpoint::handle), and it can form
    /// further groups at the same port. If the job is on loopback, so is the endpoint.
    ///
    /// # Errors
    ///
    /// If the rank has left its job. A job of one opens its port only now, which the host may refuse.
    ///
    /// ```
    /// let handle = ringway::Group::from_env()?.endpoint()?.handle();
    /// assert!(handle.to_string().starts_with("ringway-"));
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn endpoint(&self) -> Result<Endpoint> {
        Ok(self.open_endpoint("endpoint")?.0)
    }

    /// How many newcomers are waiting to be admitted, at any member. This is a collective, so that all members get the
    /// same answer. It performs an allreduce of one number, and its errors use that name.
    ///
    /// ```
    /// let mut group = ringway::Group::from_env()?;
    /// if group.waiting()? > 0 {
    ///     group = group.admit()?.group;
    /// }
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn waiting(&self) -> Result<usize> {
        let (_, handle, token, queue) = self.open_port("waiting")?;
        let mut count = [queue.count(&Addressee { handle: &handle, token: &token.key }) as u64];
        self.all_reduce(&mut count, Op::Sum)?;
        Ok(count[0] as usize)
    }

    /// Admits the newcomers that are [waiting](Self::waiting). Every member calls it, between two collectives.
    ///
    /// Go on with the group that it returns. If nobody was waiting, that is this group. Otherwise it is this group's
    /// one successor, as after a [`shrink`](Self::shrink), and this group has failed. The new group has the timeout that
    /// this one was made with, and is a job of its own, which numbers its ranks afresh in errors.
    ///
    /// Each member keeps the number that it had before any shrink. A newcomer gets the number that it asked for, or else
    /// the lowest that is free. The ranks are in order of these numbers, so once every lost rank has been replaced, all
    /// have their old ranks again.
    ///
    /// If a newcomer or a member is lost meanwhile, the attempt is given up, and the result is the members that are
    /// left. The other newcomers then wait for the next call.
    ///
    /// # Errors
    ///
    /// As a collective if the members make different calls, or one is late or aborts the group; and as `shrink`. The
    /// newcomers count as members once the larger group has formed, so their loss can leave too few ranks to go on.
    pub fn admit(&self) -> Result<Grown> {
        let (endpoint, queue) = self.open_endpoint("admit")?;
        let mut waiting = queue.take(&endpoint.addressee());
        let invitation = match self.invite(&endpoint, &mut waiting) {
            Ok(Some(invitation)) => invitation,
            Ok(None) => {
                return Ok(Grown { group: self.clone(), newcomers: Vec::new(), lost: Vec::new() });
            }
            Err(error) => {
                queue.put_back(waiting);
                // Other members may have ended step 1, and go on to step 3.
                let is_loss = matches!(
                    error.kind(),
                    ErrorKind::RankLost | ErrorKind::RankLeft | ErrorKind::Network
                );
                let Shrunk { group, lost, .. } =
                    if is_loss { self.shrink()? } else { return Err(error) };
                return Ok(Grown { group, newcomers: Vec::new(), lost });
            }
        };
        self.grow(&endpoint, &invitation, waiting).map_err(|fault| self.error("admit", fault))
    }

    /// Step 4, on a group that has just been formed from `invitation`.
    pub(crate) fn confirm(self, invitation: &Invitation) -> Result<Grown, Fault> {
        let invitees = &invitation.members;
        self.inner.numbers.get_or_init(|| invitees.iter().map(|invitee| invitee.number).collect());
        let (group, ranks) = match self.barrier() {
            Ok(()) => (self, Vec::from_iter(0..invitees.len())),
            Err(error) => {
                let has_member = |shrunk: &Shrunk| {
                    shrunk.survivors.iter().any(|one| invitees[one.old_rank].old_rank.is_some())
                };
                let Shrunk { group, survivors, .. } = match self.shrink() {
                    // A member uses this group only once it has been chosen. With none, it may not have been.
                    Ok(shrunk) if has_member(&shrunk) => shrunk,
                    Err(error) if invitees[self.rank()].old_rank.is_some() => {
                        return Err(error.into_fault());
                    }
                    _ => return Err(Fault { kind: FaultKind::Aborted, ..error.into_fault() }),
                };
                (group, survivors.iter().map(|survivor| survivor.old_rank).collect())
            }
        };
        let is_new = |&rank: &usize| invitees[ranks[rank]].old_rank.is_none();
        let lost = (0..invitees.len()).filter(|rank| ranks.binary_search(rank).is_err());
        let lost = lost.filter_map(|rank| Some(invitees[rank].old_rank? as usize)).collect();
        Ok(Grown { newcomers: (0..ranks.len()).filter(is_new).collect(), lost, group })
    }

    fn open_endpoint(&self, what: &str) -> Result<(Endpoint, Arc<Newcomers>)> {
        let (port, handle, token, newcomers) = self.open_port(what)?;
        Ok((
            Endpoint::at(port, handle, Arc::clone(&self.inner.node.access.settings), token),
            newcomers,
        ))
    }

    fn open_port(&self, what: &str) -> Result<OpenPort> {
        let node = &self.inner.node;
        let opened = node.driver.check_process().and_then(|()| node.access.open(&node.log));
        opened.map_err(|fault| self.error(what, fault))
    }

    /// Step 1. Only those of `waiting` that have been invited stay in it.
    fn invite(
        &self,
        endpoint: &Endpoint,
        waiting: &mut Vec<Newcomer>,
    ) -> Result<Option<Invitation>> {
        let failed = |fault| self.error("admit", fault);
        let random = os::random_or_fault().map_err(failed)?;
        let requests = waiting.iter().map(|newcomer| newcomer.request.clone()).collect();
        let offer: Offer = (u64::from_le_bytes(random), endpoint.handle().inner, requests);
        // Handles are secrets, and the links may not be encrypted. A job of one has neither a key nor links.
        let key = self.inner.node.key().unwrap_or_else(|| Key::new(None));
        let sealed = key
            .seal(codec::encode(&offer))
            .map_err(|error| failed(os::refused("encrypt a handle", &error)))?;
        let offers = self.all_gather_bytes(&sealed).map_err(|error| failed(error.into_fault()))?;
        let (mut epoch, mut members, mut requests, mut first_own) = (0, Vec::new(), Vec::new(), 0);
        for (rank, bytes) in offers.iter().enumerate() {
            let offer = key.open(bytes).and_then(|bytes| codec::decode(&bytes).ok());
            let (random, handle, theirs): Offer = offer.ok_or_else(|| {
                let who = self.context.members[rank];
                let text =
                    format!("{} made another call than `admit`", self.inner.node.roster.name(who));
                failed(Fault::new(FaultKind::Mismatch, text).blaming(who))
            })?;
            first_own += if rank < self.rank() { theirs.len() } else { 0 };
            epoch ^= random;
            members.push((handle, self.number(rank)));
            requests.extend(theirs);
        }
        let (members, refusals) = numbering::assign(members, &requests);
        let (invitation, mut refusals) =
            (Invitation { epoch, members }, refusals.into_iter().skip(first_own));
        waiting.retain_mut(|newcomer| {
            let refusal = refusals.next().flatten();
            newcomer.answer(refusal.clone().map_or_else(|| Ok(invitation.clone()), Err));
            refusal.is_none()
        });
        Ok((invitation.members.len() > self.size()).then_some(invitation))
    }

    /// Steps 2 to 4. `invited` are the newcomers whose contact this rank is.
    fn grow(
        &self,
        endpoint: &Endpoint,
        invitation: &Invitation,
        invited: Vec<Newcomer>,
    ) -> Result<Grown, Fault> {
        let Self { inner, .. } = self;
        let interrupt = || {
            let gone =
                || Fault::new(FaultKind::RankLost, "a newcomer has died, or has stopped waiting");
            invited.iter().all(|newcomer| !newcomer.is_gone()).then_some(()).ok_or_else(gone)?;
            inner.node.driver.check(&inner.slot)
        };
        let formed = endpoint.with_call_timeout(inner.timeout).form_invited(invitation, &interrupt);
        match &formed {
            // Step 3 fails this group, which would interrupt a member that is still in step 2. A member that has passed
            // the barrier may fail it for the others in that way, so its result says nothing.
            Ok(_) => {
                let _ = self.barrier();
                let text = "the group has been replaced, to admit newcomers";
                let fault = Fault::new(FaultKind::Aborted, text)
                    .note("go on with the group that `admit` returns");
                inner.node.driver.abort(&inner.slot, fault);
            }
            // The fault's rank is one of the larger group's.
            Err(fault) => {
                inner.node.driver.abort(&inner.slot, Fault::new(FaultKind::RankLost, &fault.text));
                drop(invited);
            }
        }
        let is_sound = formed.as_ref().is_ok_and(|larger| larger.check().is_ok());
        let Some(Shrunk { group, lost, .. }) = self.agree_on_successor(is_sound)? else {
            return formed?.confirm(invitation);
        };
        match formed {
            Ok(larger) => larger.abort("the members go on without the newcomers"),
            Err(fault) if group.rank() == 0 => {
                inner.node.log.warn(format_args!("no newcomer was admitted this time: {fault}"));
            }
            Err(_) => {}
        }
        Ok(Grown { group, newcomers: Vec::new(), lost })
    }
}
