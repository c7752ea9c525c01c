//! The exchanges through which the ranks of a job first learn of each other, over any store.
//!
//! ```text
//! rank 0, the coordinator           key                 any other rank, a participant
//!   a fresh attempt id A       ->   call           ->
//!                                   A/count        <-   reserves the next slot, S
//!   reads the slots in order   <-   A/slot/S       <-   its nonce N, its identity, its offer
//!   the result of round R      ->   A/result/R     ->   if it is too long for a reply
//!   reply number I to each     ->   A/N/I          ->
//! ```
//!
//! Only the announcement, under the key `call`, can be stale. Every other key has A in its name, so the coordinator
//! reads nothing that was written before it began. A reply has N in its name, so the same holds for a participant.
//! A participant that answered a stale announcement gets no reply, and starts again when the announcement changes.
//!
//! Only the coordinator decides an outcome, so all ranks report the same cause. Even a participant that times out
//! asks the coordinator to end the attempt, and learns from the reply who was missing. An exchange costs a
//! participant a constant number of round trips, however many ranks there are.
//!
//! The first result comes with a random secret, from which the job's key follows. If others can read the store,
//! each participant's request holds a TLS `ClientHello`, and its reply has the secret encrypted for it alone.
//!
//! In a job of over 65 ranks most participants talk to a parent instead of the store: see [`tree`]. Ranks that hold each
//! other's handles send the same messages, and have only that tree.

mod causes;
mod connect;
mod context;
mod coordinator;
mod downlink;
mod events;
mod faults;
#[cfg(fuzzing)]
pub mod fuzz;
mod message;
mod participant;
mod reachability;
mod registry;
mod started;
mod store;
#[cfg(test)]
mod tests;
mod tree;
mod uplink;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use ringway_base::Fault;
use ringway_control::claim::Rules;
use ringway_control::key::Key;

use self::context::Context;
pub use self::context::{Interrupt, OwnPort, RendezvousOptions};
use self::coordinator::Coordinator;
use self::message::{AttemptId, Offer, Secret};
use self::participant::Participant;
use crate::address::RendezvousAddress;
use crate::kept_file::KeptFile;
use crate::memberships;
use crate::store::tcp::Credentials;

/// One rank's part in starting a job. Every call blocks, and may be made inside any runtime but the
/// one in [`RendezvousOptions::reactor`]. Dropping it is the same as [`finish`](Self::finish).
pub struct Rendezvous<'a> {
    outcome: Outcome,
    /// A failed rendezvous stays failed, with the first cause.
    role: Result<Role<'a>, Fault>,
}

/// What the first exchange has settled for the whole life of the job.
#[derive(Clone, Debug)]
pub struct Outcome {
    /// A random id, the same on all ranks and new for each attempt. It gives no key away.
    pub id: [u8; 16],
    /// The job's key, which only its ranks know.
    pub key: Key,
    /// On a rank 0 that others can find, the keys with which they may claim a rank, and how it answers.
    pub claims: Option<(Vec<Key>, Rules)>,
    /// What rank 0 has left in a shared folder, for as long as this or a clone is held.
    _entry: Option<Arc<KeptFile>>,
}

impl Outcome {
    fn new(context: &Context<'_>, id: AttemptId, secret: Secret) -> Self {
        let Credentials { key: first_key, claim } = &context.credentials;
        let key = first_key.derive(&[b"job", &secret]);
        let is_by_handles = matches!(context.rendezvous, RendezvousAddress::Handles { .. });
        match *context.rendezvous {
            RendezvousAddress::Tcp { port, .. } => memberships::remember_port(port, &key),
            RendezvousAddress::Handles { .. } => {}
            _ => memberships::remember_attempt(id),
        }
        let holds_address = matches!(context.rendezvous, RendezvousAddress::Tcp { .. });
        let is_closed =
            first_key.is_secret() || matches!(context.rendezvous, RendezvousAddress::Folder(_));
        let claims = (context.me.rank == 0 && !is_by_handles).then(|| {
            let key = if holds_address { first_key.clone() } else { context.attempt_key(id) };
            (vec![key], Rules { name: claim.job.clone(), is_closed, holds_address })
        });
        let id = key.digest(&[b"id"]);
        let id = std::array::from_fn(|index| id[index]);
        Self { id, key, claims, _entry: None }
    }
}

enum Role<'a> {
    Coordinator(Box<Coordinator<'a>>),
    Participant(Box<Participant<'a>>),
}

impl<'a> Rendezvous<'a> {
    /// The first exchange. Each rank offers bytes, or a fault of its own, which then fails every
    /// rank. Rank 0 alone runs `combine`, over all offers in rank order, and every rank gets its
    /// result or its fault.
    pub fn join(
        options: RendezvousOptions<'a>,
        offer: Offer,
        combine: impl FnOnce(Vec<Vec<u8>>) -> Offer,
    ) -> Result<(Self, Vec<u8>), Fault> {
        Self::start(Context::new(options)?, offer, combine)
    }

    /// Like [`join`](Self::join), but the rendezvous continues without ranks that are late or have gone. `combine`
    /// gets empty offers for those ranks, and one that arrives later is told that it was left out.
    pub fn join_partial(
        options: RendezvousOptions<'a>,
        offer: Vec<u8>,
        combine: impl FnOnce(Vec<Vec<u8>>) -> Offer,
    ) -> Result<(Self, Vec<u8>), Fault> {
        let agreed = vec![("whether they run the doctor".into(), "yes".into())];
        let context = Context::new(RendezvousOptions { agreed, ..options })?;
        Self::start(Context { allow_missing: true, ..context }, Ok(offer), combine)
    }

    /// Sets how long the further exchanges wait.
    pub fn set_timeout(&mut self, timeout: Duration) {
        match &mut self.role {
            Ok(Role::Coordinator(coordinator)) => coordinator.context.timeout = timeout,
            Ok(Role::Participant(participant)) => participant.context.timeout = timeout,
            Err(_) => {}
        }
    }

    fn start(
        context: Context<'a>,
        offer: Offer,
        combine: impl FnOnce(Vec<Vec<u8>>) -> Offer,
    ) -> Result<(Self, Vec<u8>), Fault> {
        let offer = faults::check_offer(offer.map_err(Fault::sanitized));
        // This rank's own fault is more useful than any failure that it caused.
        let own = offer.as_ref().err().map(|fault| faults::raised_by(&context.me, fault));
        let joined = match context.me.rank {
            0 => Coordinator::start(context, offer, combine).map(|(mut me, result)| {
                let _entry = me.entry.as_mut().and_then(|entry| entry.file.take()).map(Arc::new);
                let outcome = Outcome { _entry, ..Outcome::new(&me.context, me.id, me.secret) };
                (outcome, Role::Coordinator(Box::new(me)), result)
            }),
            _ => Participant::join(context, offer).map(|(me, result)| {
                (
                    Outcome::new(&me.context, me.id, me.secret),
                    Role::Participant(Box::new(me)),
                    result,
                )
            }),
        };
        let (outcome, role, result) = own.map_or(joined, Err)?;
        Ok((Self { outcome, role: Ok(role) }, result))
    }

    /// The job's id and key.
    pub fn outcome(&self) -> &Outcome {
        &self.outcome
    }

    /// A further exchange like the first, with a timeout of its own.
    pub fn exchange(&mut self, offer: Offer, combine: impl FnOnce(Vec<Vec<u8>>) -> Offer) -> Offer {
        let offer = faults::check_offer(offer.map_err(Fault::sanitized));
        let outcome = match &mut self.role {
            Ok(Role::Coordinator(coordinator)) => coordinator.exchange(offer, combine),
            Ok(Role::Participant(participant)) => participant.exchange(offer),
            Err(fault) => Err(fault.clone()),
        };
        outcome.inspect_err(|fault| self.role = Err(fault.clone()))
    }

    /// Leaves the rendezvous. Rank 0 first waits until the others have left, or have been silent for ten seconds.
    /// When this returns on rank 0, the port is free and the attempt's keys are gone.
    pub fn finish(self) {}
}

impl fmt::Debug for Rendezvous<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let fault = self.role.as_ref().err();
        f.debug_struct("Rendezvous").field("fault", &fault).finish_non_exhaustive()
    }
}
