//! The error messages of the rendezvous. Each gives the cause, then detail, then what to try.

use std::fmt::Display;
use std::io;
use std::time::Duration;

use ringway_base::{Fault, FaultKind, text};

use super::causes::OTHER_GROUP;
use super::context::Context;
use super::message::{Identity, Missing, Offer};
use crate::address::RendezvousAddress;
use crate::deadline::{WaitTimer, timeout};
use crate::limits::MAX_OFFER_BYTES;
use crate::store::tcp::{self, Failures, Refusal};

const MAX_QUOTED_BYTES: usize = 300;
const MORE_TIME: &str = "if it is only slow to start, raise RINGWAY_INIT_TIMEOUT";
const OWN_PORT: &str = "give each job a port of its own, in MASTER_PORT or RINGWAY_RENDEZVOUS";
pub const SAME_JOB: &str =
    "if one job spans several launches or allocations, give all its ranks the same RINGWAY_JOB";
const SEE_OUTPUT: &str = "its own output may say why";

/// A rank's own fault, as all ranks report it.
pub fn raised_by(who: &Identity, fault: &Fault) -> Fault {
    let text = format!("{who} cannot start: {fault}");
    Fault { rank: fault.rank.or(Some(who.rank)), text, ..fault.clone() }.sanitized()
}

pub fn check_offer(offer: Offer) -> Offer {
    check_size("an offer", offer?, MAX_OFFER_BYTES)
}

pub fn check_size(what: &str, bytes: Vec<u8>, max_bytes: usize) -> Offer {
    if bytes.len() <= max_bytes {
        return Ok(bytes);
    }
    let text = format!("{what} has {} bytes, where the limit is {max_bytes}", bytes.len());
    Err(Fault::new(FaultKind::Argument, text))
}

pub fn duplicate(first: &Identity, second: &Identity) -> Fault {
    ringway_control::claim::duplicate(first.rank, &first.process(), &second.process())
}

pub fn disagreement(what: &str, first: &Identity, second: &Identity, values: [String; 2]) -> Fault {
    let (what, [ours, theirs]) = (quote(what), values.map(|value| quote(&value)));
    let text = format!("ranks differ on {what}: {first} has {ours}, and {second} has {theirs}");
    Fault::new(FaultKind::Mismatch, text).blaming(second.rank).note("give all ranks the same value")
}

pub fn protocol(who: &Identity, action: &str) -> Fault {
    Fault::new(FaultKind::Protocol, format!("{who} {action}")).blaming(who.rank)
}

pub fn died(who: &Identity) -> Fault {
    Fault::new(FaultKind::RankLost, format!("{who} was lost during start-up"))
        .blaming(who.rank)
        .note(format_args!("its connection to the rendezvous closed; {SEE_OUTPUT}"))
}

pub fn left(who: &Identity) -> Fault {
    Fault::new(FaultKind::RankLeft, format!("{who} left before start-up was over"))
        .blaming(who.rank)
        .note(SEE_OUTPUT)
}

/// The round has lasted longer than the timeout of the rank `first`. `causes` says why a rank may not have joined.
pub fn timed_out(
    context: &Context<'_>,
    missing: &[Missing<'_>],
    first: &Identity,
    waited: Duration,
    causes: &[String],
) -> Fault {
    let mut fault = timeout(waited, context.placement.name(missing.iter().map(|&(rank, _)| rank)));
    if let Some(&(rank, holder)) = missing.first() {
        let arrived = context.size as usize - missing.len();
        fault = fault.blaming(rank).note(match holder {
            Some(who) => format!("{who} joined, but has not come to the next step"),
            None => format!("{arrived} of {} ranks came to {}", context.size, context.rendezvous),
        });
    }
    causes
        .iter()
        .fold(fault, Fault::note)
        .note(format_args!("the first to give up was {first}"))
        .note(format_args!("look at a missing rank's output; {MORE_TIME}"))
}

/// No connection to rank 0's store has opened.
pub fn unreachable_coordinator(
    context: &Context<'_>,
    timer: &WaitTimer,
    failures: &Failures,
    causes: &[String],
) -> Fault {
    let fault = timeout(timer.waited(), format_args!("rank 0 at {}", context.rendezvous));
    let fault = fault.blaming(0).note(format_args!("last tried: {failures}"));
    causes
        .iter()
        .fold(fault, Fault::note)
        .note("MASTER_ADDR and MASTER_PORT can name another address of rank 0's host")
        .note(MORE_TIME)
}

/// The store could be reached, but rank 0 was not there.
pub fn no_coordinator(context: &Context<'_>, timer: &WaitTimer, detail: impl Display) -> Fault {
    let address = context.rendezvous;
    let fault = timeout(timer.waited(), format_args!("rank 0 at {address}"));
    let check = match address {
        RendezvousAddress::Tcp { .. } | RendezvousAddress::Published { .. } => {
            "likely cause: rank 0 is still ending an earlier attempt, or has exited since"
        }
        RendezvousAddress::Folder(_) => {
            "likely cause: rank 0 has not started, or does not have the same shared folder, user, \
             scheduler's job or RINGWAY_JOB, RINGWAY_TOKEN and version of ringway"
        }
        _ => {
            "likely cause: rank 0 has not started, or does not have the same store, \
              RINGWAY_JOB, RINGWAY_TOKEN and version of ringway"
        }
    };
    fault.blaming(0).note(detail).note(check).note(MORE_TIME)
}

/// No member of a group of handles has taken this rank as its child.
pub fn no_parent(
    context: &Context<'_>,
    timer: &WaitTimer,
    parent: u32,
    why: impl Display,
) -> Fault {
    timeout(timer.waited(), format_args!("rank {parent} of {}", context.rendezvous))
        .blaming(parent)
        .note(why)
        .note(format_args!("likely cause: {OTHER_GROUP}"))
        .note(MORE_TIME)
}

pub fn no_agent(context: &Context<'_>, kind: FaultKind, why: &str, causes: &[String]) -> Fault {
    let text = format!("{} cannot use {}: {why}", context.me, context.rendezvous);
    causes
        .iter()
        .fold(Fault::new(kind, text), Fault::note)
        .note("TORCHELASTIC_USE_AGENT_STORE says that torchrun's agent listens there")
        .note("if the name leads to the wrong network, give torchrun --local-addr")
        .note(
            "if it is an old PyTorch or another program, set RINGWAY_RENDEZVOUS=tcp://HOST:PORT \
             to rank 0's host and a free port",
        )
}

pub fn folder(context: &Context<'_>, error: &io::Error) -> Fault {
    Fault { kind: FaultKind::System, ..store(context, error) }
        .blaming(context.me.rank)
        .note("it must be a folder that all ranks share, and that this user can write to")
}

pub fn silent_parent(parent: &Identity, waited: Duration) -> Fault {
    timeout(waited, parent)
        .blaming(parent.rank)
        .note("it had started, but does not answer: it is stopped, or the network to it has failed")
        .note(MORE_TIME)
}

/// `parent` is the coordinator, or this rank's parent in the start-up tree.
pub fn lost_parent(context: &Context<'_>, parent: &Identity, error: &io::Error) -> Fault {
    let (kind, what) = match error.kind() {
        _ if tcp::closed_in_order(error) => (FaultKind::RankLeft, "left"),
        io::ErrorKind::TimedOut => (FaultKind::Timeout, "stopped answering"),
        io::ErrorKind::InvalidData => (FaultKind::Protocol, "broke the protocol"),
        _ => (FaultKind::RankLost, "was lost"),
    };
    Fault::new(kind, format!("{parent} {what} during start-up"))
        .caused_by(error)
        .blaming(parent.rank)
        .note(format_args!("at {}: {}", context.rendezvous, describe(error)))
        .note(SEE_OUTPUT)
}

pub fn refused(context: &Context<'_>, refusal: Refusal) -> Fault {
    let text = format!("cannot join the rendezvous at {}: {refusal}", context.rendezvous);
    match refusal {
        Refusal::Taken(fault) => fault,
        Refusal::Stranger(_) => {
            Fault::new(FaultKind::Network, text).note("check the address, or try another port")
        }
        Refusal::OtherJob(_) => Fault::new(FaultKind::Mismatch, text)
            .note("the ranks of a job need the same launcher, RINGWAY_TOKEN and version of ringway")
            .note(SAME_JOB)
            .note(OWN_PORT),
    }
}

pub fn port_in_use(context: &Context<'_>, port: u16, holder: &str) -> Fault {
    let text = format!("{} cannot open the rendezvous: port {port} is in use", context.me);
    Fault::new(FaultKind::System, text)
        .caused_by(&nix::errno::Errno::EADDRINUSE.into())
        .blaming(0)
        .note(holder)
        .note(OWN_PORT)
}

pub fn store(context: &Context<'_>, error: &io::Error) -> Fault {
    let (kind, what) = match error.kind() {
        io::ErrorKind::InvalidData => (FaultKind::Protocol, "cannot make sense of"),
        _ => (FaultKind::Network, "cannot use"),
    };
    Fault::new(kind, format!("{} {what} {}: {}", context.me, context.rendezvous, describe(error)))
        .caused_by(error)
}

pub fn describe(error: &io::Error) -> String {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => "the connection was closed".into(),
        _ => quote(&error.to_string()),
    }
}

fn quote(text: &str) -> String {
    text::printable(text, MAX_QUOTED_BYTES)
}
