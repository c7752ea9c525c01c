//! The words for all that can go wrong at a meeting: the cause, then detail, then what to try.

use std::fmt::Display;
use std::io;
use std::time::Duration;

use ringway_base::{Fault, FaultKind, text};

use super::Party;
use super::message::Who;
use super::roll::Roll;
use crate::RendezvousAddress;
use crate::clock::Vigil;
use crate::store::tcp::{self, Refusal};

const MAX_QUOTED_BYTES: usize = 300;
const MORE_TIME: &str = "if it is only slow to start, raise RINGWAY_INIT_TIMEOUT";
const OWN_PORT: &str = "give each job a port of its own, in MASTER_PORT or RINGWAY_RENDEZVOUS";
const SEE_OUTPUT: &str = "its own output may say why";

pub fn warn_waiting(party: &Party<'_>, vigil: &Vigil, whom: &str) {
    let waited = text::duration(vigil.waited());
    party.log.warn(format_args!("start-up has waited {waited} for {whom}"));
}

/// A rank's own fault, as all ranks report it.
pub fn raised_by(who: &Who, fault: Fault) -> Fault {
    let Fault { kind, rank, text } = fault;
    let text = format!("{who} cannot start: {text}");
    Fault { kind, rank: rank.or(Some(who.rank)), text }.sanitized()
}

pub fn check_size(what: &str, bytes: &[u8], max_bytes: usize) -> Result<(), Fault> {
    if bytes.len() <= max_bytes {
        return Ok(());
    }
    let text = format!("{what} has {} bytes, where the limit is {max_bytes}", bytes.len());
    Err(Fault::new(FaultKind::Argument, text))
}

pub fn duplicate(first: &Who, second: &Who) -> Fault {
    let (rank, first, second) = (first.rank, first.process(), second.process());
    let text = format!("two processes claim rank {rank}: ({first}) and ({second})");
    Fault::new(FaultKind::Mismatch, text)
        .blaming(rank)
        .note("give each process a rank of its own; if they are two jobs, give each its own port")
}

pub fn disagreement(what: &str, [chair, guest]: [&Who; 2], values: [String; 2]) -> Fault {
    let (what, [ours, theirs]) = (quote(what), values.map(|value| quote(&value)));
    let text = format!("ranks differ on {what}: {chair} has {ours}, and {guest} has {theirs}");
    Fault::new(FaultKind::Mismatch, text).blaming(guest.rank).note("give all ranks the same value")
}

pub fn protocol(who: &Who, deed: &str) -> Fault {
    Fault::new(FaultKind::Protocol, format!("{who} {deed}")).blaming(who.rank)
}

pub fn died(who: &Who) -> Fault {
    Fault::new(FaultKind::RankLost, format!("{who} was lost during start-up"))
        .blaming(who.rank)
        .note(format_args!("its connection to the rendezvous closed; {SEE_OUTPUT}"))
}

pub fn left(who: &Who) -> Fault {
    Fault::new(FaultKind::RankLeft, format!("{who} left before start-up was over"))
        .blaming(who.rank)
        .note(SEE_OUTPUT)
}

/// The round has outlasted the timeout of `impatient`.
pub fn timed_out(party: &Party<'_>, roll: &Roll, impatient: &Who, waited: Duration) -> Fault {
    let (missing, waited) =
        (text::ranks(roll.missing().map(|(rank, _)| rank)), text::duration(waited));
    let text = format!("start-up timed out after {waited}, waiting for {missing}");
    let mut fault = Fault::new(FaultKind::Timeout, text);
    if let Some((rank, holder)) = roll.missing().next() {
        let arrived = party.size as usize - roll.missing().count();
        fault = fault.blaming(rank).note(match holder {
            Some(who) => format!("{who} joined, but has not come to the next step"),
            None => format!("{arrived} of {} ranks came to {}", party.size, party.rendezvous),
        });
    }
    fault
        .note(format_args!("the first to give up was {impatient}"))
        .note(format_args!("look at a missing rank's output; {MORE_TIME}"))
}

pub fn no_chair(party: &Party<'_>, vigil: &Vigil, detail: impl Display) -> Fault {
    let (waited, place) = (text::duration(vigil.waited()), party.rendezvous);
    let text = format!("start-up timed out after {waited}, waiting for rank 0 at {place}");
    let check = match place {
        RendezvousAddress::Tcp { .. } | RendezvousAddress::Published { .. } => {
            "check that rank 0 runs on that host, and that no firewall blocks the port; \
             MASTER_ADDR and MASTER_PORT can name another address"
        }
        RendezvousAddress::Folder(_) => {
            "check that rank 0 runs, with the same shared folder, user, RINGWAY_TOKEN and version \
             of ringway"
        }
        _ => "check that rank 0 runs, with the same store, RINGWAY_TOKEN and version of ringway",
    };
    Fault::new(FaultKind::Timeout, text).blaming(0).note(detail).note(check).note(MORE_TIME)
}

pub fn no_agent(party: &Party<'_>, kind: FaultKind, why: &str) -> Fault {
    Fault::new(kind, format!("{} cannot use {}: {why}", party.me, party.rendezvous))
        .note("TORCHELASTIC_USE_AGENT_STORE says that torchrun's agent listens there")
        .note("if the name leads to the wrong network, give torchrun --local-addr")
        .note(
            "if it is an old PyTorch or another program, set RINGWAY_RENDEZVOUS=tcp://HOST:PORT \
             to rank 0's host and a free port",
        )
}

pub fn folder(party: &Party<'_>, error: &io::Error) -> Fault {
    let Fault { text, .. } = store(party, error);
    Fault::new(FaultKind::System, text)
        .blaming(party.me.rank)
        .note("it must be a folder that all ranks share, and that this user can write to")
}

pub fn silent_chair(chair: &Who, waited: Duration) -> Fault {
    let text = format!("start-up timed out after {}, waiting for {chair}", text::duration(waited));
    Fault::new(FaultKind::Timeout, text)
        .blaming(0)
        .note(format_args!("it had started, but does not answer; {MORE_TIME}"))
}

pub fn lost_chair(party: &Party<'_>, chair: &Who, error: &io::Error) -> Fault {
    let (kind, what) = match error.kind() {
        _ if tcp::closed_in_order(error) => (FaultKind::RankLeft, "left"),
        io::ErrorKind::TimedOut => (FaultKind::Timeout, "stopped answering"),
        io::ErrorKind::InvalidData => (FaultKind::Protocol, "broke the protocol"),
        _ => (FaultKind::RankLost, "was lost"),
    };
    Fault::new(kind, format!("{chair} {what} during start-up"))
        .blaming(0)
        .note(format_args!("at {}: {}", party.rendezvous, describe(error)))
        .note(SEE_OUTPUT)
}

pub fn refused(party: &Party<'_>, refusal: &Refusal) -> Fault {
    let text = format!("cannot join the rendezvous at {}: {}", party.rendezvous, refusal.why);
    if !refusal.is_ringway {
        return Fault::new(FaultKind::Network, text).note("check the address, or try another port");
    }
    Fault::new(FaultKind::Mismatch, text)
        .note("the ranks of a job need the same launcher, RINGWAY_TOKEN and version of ringway")
        .note(OWN_PORT)
}

pub fn port_in_use(party: &Party<'_>, port: u16, holder: &str) -> Fault {
    let text = format!("{} cannot open the rendezvous: port {port} is in use", party.me);
    Fault::new(FaultKind::System, text).blaming(0).note(holder).note(OWN_PORT)
}

pub fn store(party: &Party<'_>, error: &io::Error) -> Fault {
    let (kind, what) = match error.kind() {
        io::ErrorKind::InvalidData => (FaultKind::Protocol, "cannot make sense of"),
        _ => (FaultKind::Network, "cannot use"),
    };
    Fault::new(kind, format!("{} {what} {}: {}", party.me, party.rendezvous, describe(error)))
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
