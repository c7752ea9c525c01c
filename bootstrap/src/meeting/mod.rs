//! The exchanges by which the ranks of a job first hear of each other, over any store.
//!
//! ```text
//! rank 0, the chair                 key                 any other rank, a guest
//!   a fresh job id J           ->   call           ->
//!                                   J/count        <-   takes the next slot, S
//!   reads the slots in order   <-   J/slot/S       <-   its nonce N, who it is, its offer
//!   the combined offers        ->   J/result/R     ->   read after a reply that says so
//!   a reply for each guest     ->   J/N/I          ->
//! ```
//!
//! Only `call` can be stale. Every other key has J in its name, so the chair reads nothing that was
//! written before it began; and a reply has N in its name, so neither does a guest. A guest that
//! answered a stale call hears nothing, and moves on when the call changes.
//!
//! The chair alone judges, so all ranks tell the same story. Even a guest whose time is up asks the
//! chair to end the meeting, and learns from the reply who was missing. An exchange costs a guest
//! a constant number of round trips, however many ranks there are.

mod board;
mod chair;
mod faults;
#[cfg(fuzzing)]
pub mod fuzz;
mod guest;
mod mailbox;
mod message;
mod roll;
#[cfg(test)]
mod tests;
mod venue;

use std::fmt;
use std::time::Duration;

use ringway_base::{Fault, FaultKind, Log, codec, os};
use ringway_control::handshake::Key;
use ringway_control::reactor::Reactor;

use self::chair::Chair;
use self::guest::Guest;
use self::message::{Offer, Who};
use crate::clock::{FOREVER, Vigil};
use crate::store::tcp::{Credentials, Nonce};
use crate::{Launch, RendezvousAddress, pmi};

/// The most that one rank may offer in one exchange.
pub const MAX_OFFER_BYTES: usize = 64 << 10;
/// The most that an exchange may return.
pub const MAX_RESULT_BYTES: usize = 8 << 20;
const MAX_AGREED_BYTES: usize = 8 << 10;

/// What a rank brings to a meeting.
#[derive(Debug)]
pub struct RendezvousOptions<'a> {
    /// Its place in a job of two or more ranks.
    pub launch: &'a Launch,
    /// The job's secret.
    pub key: &'a Key,
    /// How long each exchange waits for the other ranks: `RINGWAY_INIT_TIMEOUT`.
    pub timeout: Option<Duration>,
    /// Names and values of the settings that must be equal on all ranks. Errors show the values.
    pub agreed: Vec<(String, String)>,
    /// Where its connections run.
    pub reactor: &'a Reactor,
    /// Where it says who it is waiting for.
    pub log: &'a Log,
}

/// One rank's part in starting a job. Every call blocks, and may be made inside any runtime but the
/// one in [`RendezvousOptions::reactor`]. Dropping it is the same as [`finish`](Self::finish).
pub struct Rendezvous<'a> {
    job: [u8; 16],
    /// A failed meeting stays failed, with the first cause.
    role: Result<Role<'a>, Fault>,
}

enum Role<'a> {
    Chair(Box<Chair<'a>>),
    Guest(Box<Guest<'a>>),
}

impl<'a> Rendezvous<'a> {
    /// The first exchange. Each rank offers bytes, or a fault of its own, which then fails every
    /// rank. Rank 0 alone runs `combine`, over all offers in rank order, and every rank gets its
    /// result or its fault.
    pub fn join(
        terms: RendezvousOptions<'a>,
        offer: Result<Vec<u8>, Fault>,
        combine: impl FnOnce(Vec<Vec<u8>>) -> Result<Vec<u8>, Fault>,
    ) -> Result<(Self, Vec<u8>), Fault> {
        Self::attend(Party::new(terms)?, offer, combine)
    }

    /// The same, for a meeting that goes on without the ranks that are late or have gone. From then on
    /// `combine` gets empty offers for them, and one that turns up after all is told so.
    pub fn join_whoever_comes(
        terms: RendezvousOptions<'a>,
        offer: Vec<u8>,
        combine: impl FnOnce(Vec<Vec<u8>>) -> Result<Vec<u8>, Fault>,
    ) -> Result<(Self, Vec<u8>), Fault> {
        let agreed = vec![("whether they run the doctor".into(), "yes".into())];
        Self::attend(
            Party { lenient: true, ..Party::new(RendezvousOptions { agreed, ..terms })? },
            Ok(offer),
            combine,
        )
    }

    /// Sets how long the further exchanges wait.
    pub fn set_timeout(&mut self, timeout: Duration) {
        match &mut self.role {
            Ok(Role::Chair(chair)) => chair.party.timeout = timeout,
            Ok(Role::Guest(guest)) => guest.party.timeout = timeout,
            Err(_) => {}
        }
    }

    fn attend(
        party: Party<'a>,
        offer: Result<Vec<u8>, Fault>,
        combine: impl FnOnce(Vec<Vec<u8>>) -> Result<Vec<u8>, Fault>,
    ) -> Result<(Self, Vec<u8>), Fault> {
        let offer = bounded(offer);
        // What is wrong on this host says more than whatever else went wrong meanwhile.
        let own = offer.as_ref().err().map(|fault| faults::raised_by(&party.me, fault.clone()));
        let joined = if party.me.rank == 0 {
            Chair::convene(party, offer, combine)
                .map(|(chair, result)| (chair.job(), Role::Chair(Box::new(chair)), result))
        } else {
            Guest::join(party, offer)
                .map(|(guest, result)| (guest.job(), Role::Guest(Box::new(guest)), result))
        };
        match (joined, own) {
            (_, Some(fault)) | (Err(fault), None) => Err(fault),
            (Ok((job, role, result)), None) => Ok((Self { job, role: Ok(role) }, result)),
        }
    }

    /// A random id, the same on all ranks and new for each attempt.
    pub fn job(&self) -> [u8; 16] {
        self.job
    }

    /// A further exchange like the first, with a timeout of its own.
    pub fn exchange(
        &mut self,
        offer: Result<Vec<u8>, Fault>,
        combine: impl FnOnce(Vec<Vec<u8>>) -> Result<Vec<u8>, Fault>,
    ) -> Result<Vec<u8>, Fault> {
        let outcome = match &mut self.role {
            Ok(Role::Chair(chair)) => chair.exchange(bounded(offer), combine),
            Ok(Role::Guest(guest)) => guest.exchange(bounded(offer)),
            Err(fault) => Err(fault.clone()),
        };
        outcome.inspect_err(|fault| self.role = Err(fault.clone()))
    }

    /// Leaves. Rank 0 first waits until the others have left, or have been silent for ten seconds.
    /// When it returns there, the port is free and the attempt's keys are gone.
    pub fn finish(self) {}
}

impl fmt::Debug for Rendezvous<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Meeting").field("fault", &self.role.as_ref().err()).finish_non_exhaustive()
    }
}

/// This rank, and its terms once checked.
#[derive(Clone)]
struct Party<'a> {
    me: Who,
    nonce: Nonce,
    size: u32,
    agreed: Vec<(String, String)>,
    rendezvous: &'a RendezvousAddress,
    credentials: Credentials,
    /// What all of the job's keys begin with.
    prefix: String,
    timeout: Duration,
    /// Whether the meeting goes on without those that are missing.
    lenient: bool,
    reactor: &'a Reactor,
    log: &'a Log,
}

impl<'a> Party<'a> {
    fn new(terms: RendezvousOptions<'a>) -> Result<Self, Fault> {
        let RendezvousOptions { launch, key, timeout, agreed, reactor, log } = terms;
        let Some(rendezvous) = launch.rendezvous.as_ref().filter(|_| launch.rank < launch.size)
        else {
            let text = "a meeting needs a rendezvous, and a rank inside the world";
            return Err(Fault::new(FaultKind::Argument, text));
        };
        if codec::encode(&agreed).len() > MAX_AGREED_BYTES {
            let text =
                format!("the settings that ranks must share exceed {MAX_AGREED_BYTES} bytes");
            return Err(Fault::new(FaultKind::Config, text));
        }
        let timeout = timeout.unwrap_or(FOREVER);
        let (rendezvous, job_label) = match *rendezvous {
            RendezvousAddress::Pmi { descriptor } => {
                let invitation = pmi::invitation(descriptor, launch, timeout, log)?;
                (&invitation.rendezvous, &invitation.job_label)
            }
            _ => (rendezvous, &launch.job_label),
        };
        let nonce = random()?;
        Ok(Self {
            me: Who::here(launch.rank),
            nonce,
            size: launch.size,
            agreed,
            rendezvous,
            credentials: Credentials::new(key, job_label, nonce),
            prefix: board::prefix(key, job_label),
            timeout,
            lenient: false,
            reactor,
            log,
        })
    }

    fn vigil(&self) -> Vigil {
        Vigil::new(self.timeout)
    }
}

fn random() -> Result<[u8; 16], Fault> {
    os::random().map_err(|error| os::refused("draw a random number", &error))
}

fn bounded(offer: Offer) -> Offer {
    let bytes = offer.map_err(Fault::sanitized)?;
    faults::check_size("an offer", &bytes, MAX_OFFER_BYTES).map(|()| bytes)
}
