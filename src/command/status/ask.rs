//! From what the user typed to a rank's answer, or to the reason that there is none.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::sync::mpsc;
use std::thread;

use ringway_base::{Fault, text};
use ringway_bootstrap::{Handle, RendezvousAddress, Variables, status_key};
use ringway_control::handshake;
use ringway_control::key::Key;
use ringway_control::reactor::Reactor;
use ringway_control::status::{self, ANSWER_PATIENCE, Error, Status};

use super::local;
use super::report::MAX_TEXT_BYTES;
use crate::command::failure::{Context, Failure};

/// How many addresses of a name, or ports of a process, are tried.
const MAX_ADDRESSES: usize = 48;

const ELSEWHERE: &str = "the rendezvous answers only if rank 0 served it and still runs: not with \
    PyTorch, torchrun's agent, a folder or another store\n  \
    use a rank's own address, which the warnings of waiting ranks print, or its process id";

const WHO_MAY_ASK: &str = "ask as the job's user, on one of its hosts or one that shares their home folder; \
    or give the job's RINGWAY_TOKEN, or a member's handle";

/// An answer, or else the error that says most, with its address.
type Outcome = Result<Status, Option<(SocketAddr, Error)>>;

#[derive(Clone)]
pub enum Target {
    Address {
        host: String,
        port: u16,
    },
    Process(i32),
    Handle(Handle),
    /// The parser of the command line would quote this handle in its error, secret and all.
    Damaged(Fault),
}

impl Target {
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        if let Ok(pid @ 1..) = text.parse() {
            return Ok(Self::Process(pid));
        }
        if text.contains("ringway-") && !text.contains(':') {
            return Ok(Handle::parse(text).map_or_else(Self::Damaged, Self::Handle));
        }
        let scheme = if text.contains("://") { "" } else { "tcp://" };
        match RendezvousAddress::parse(&format!("{scheme}{text}")) {
            Some(RendezvousAddress::Tcp { host, port }) => Ok(Self::Address { host, port }),
            _ => Err("expected HOST:PORT or tcp://HOST:PORT, with an IPv6 address in brackets, \
                      a rank's process id, or its handle"),
        }
    }

    /// Asks with the keys that are at hand, and then with those in the home folder, which may be slow.
    pub fn ask(&self) -> Result<Status, Failure> {
        let variables = Variables::from_process();
        let token = variables.text("RINGWAY_TOKEN").map_err(Failure::new)?;
        // A token that is given for an address says which job is meant.
        let is_owner = token.is_none() || !matches!(self, Self::Address { .. });
        let (addresses, mut keys) = self.candidates(is_owner)?;
        // With no token, this is the key of a start-up that has none.
        keys.push(Key::new(token.as_deref()));
        let mut outcome = ask_all(&addresses, keys)?;
        let is_refused =
            matches!(outcome, Err(Some((_, Error::Handshake(handshake::Error::Token)))));
        if let Some(home) = variables.home().filter(|_| is_owner && is_refused) {
            let keys = in_time(move || status_key::find(&home))?.unwrap_or_default();
            outcome = if keys.is_empty() { outcome } else { ask_all(&addresses, keys)? };
        }
        outcome.map_err(|most_relevant| {
            Failure::new(match most_relevant {
                Some((address, error)) => self.explain(address, !is_owner, error),
                None => "the name has no address".into(),
            })
        })
    }

    /// Where to ask, and with which keys.
    fn candidates(&self, is_owner: bool) -> Result<(Vec<SocketAddr>, Vec<Key>), Failure> {
        Ok(match self {
            Self::Damaged(fault) => return Err(Failure::with_code(2, fault.to_string())),
            Self::Process(pid) => local::rank(*pid)?,
            Self::Handle(handle) => (handle.location.all_targets(), vec![handle.key()]),
            Self::Address { host, port } => {
                (resolve(host, *port)?, if is_owner { local::all_keys() } else { Vec::new() })
            }
        })
    }

    fn explain(&self, address: SocketAddr, had_token: bool, error: Error) -> String {
        let advice = match self {
            Self::Address { .. } => ELSEWHERE,
            Self::Process(_) => {
                "the process may be a launcher and no rank, or may not have started ringway yet, \
                 as while PyTorch's init_process_group waits for the other ranks"
            }
            Self::Handle(_) | Self::Damaged(_) => {
                "a handle is good only while its endpoint is open"
            }
        };
        let shown = |error: &dyn ToString| text::printable(&error.to_string(), MAX_TEXT_BYTES);
        match error {
            Error::Connect(error) => format!("cannot connect to {address}: {error}\n  {advice}"),
            Error::Silence => format!(
                "{address} took the connection, but did not answer within {}\n  \
                 it may be another program, such as PyTorch's store; \
                 or a rank that is stopped or still starting, so ask another\n  {advice}",
                text::duration(ANSWER_PATIENCE)
            ),
            Error::Handshake(handshake::Error::Stranger) => {
                format!("a program other than ringway answers at {address}\n  {advice}")
            }
            Error::Handshake(handshake::Error::Token) if matches!(self, Self::Handle(_)) => {
                format!("another process now listens at {address}\n  {advice}")
            }
            Error::Handshake(handshake::Error::Token) if had_token => format!(
                "the job at {address} has a different RINGWAY_TOKEN, or none\n  use the job's, or unset it if you own the job"
            ),
            Error::Handshake(handshake::Error::Token) => format!(
                "the job at {address} answers only its owner, and no key of it was found\n  {WHO_MAY_ASK}\n  \
                 a rank other than 0 has no key until all ranks have come"
            ),
            Error::Handshake(handshake::Error::Version(theirs)) => format!(
                "{address} speaks version {theirs} of ringway's protocol, and this command \
                 version {}",
                handshake::VERSION
            ),
            Error::Handshake(error) => format!(
                "{address} did not finish the handshake: {}\n  \
                 it may be a rank that is leaving or has too many askers, or another program\n  \
                 {advice}",
                shown(&error)
            ),
            Error::NoReport => {
                format!(
                    "the rank at {address} made no report: it is still starting, is leaving, or is in no group"
                )
            }
            Error::Transfer(error) => format!("cannot get the report from {address}: {error}"),
        }
    }
}

/// Tries all of `addresses` at once, and returns the first answer.
fn ask_all(addresses: &[SocketAddr], keys: Vec<Key>) -> Result<Outcome, Failure> {
    let (reactor, (sender, outcomes)) = (Reactor::start().map_err(Failure::new)?, mpsc::channel());
    let mut distinct = Vec::new();
    keys.into_iter().for_each(|key| distinct.extend((!distinct.contains(&key)).then_some(key)));
    let start = |&address: &SocketAddr| {
        let (sender, keys) = (sender.clone(), distinct.clone());
        reactor
            .spawn(async move { drop(sender.send((address, status::ask(address, &keys).await))) })
    };
    let _tasks: Vec<_> = addresses.iter().take(MAX_ADDRESSES).map(start).collect();
    drop(sender);
    let mut errors = Vec::new();
    for (address, outcome) in outcomes {
        match outcome {
            Ok(status) => return Ok(Ok(status)),
            Err(error) => errors.push((address, error)),
        }
    }
    Ok(Err(errors.into_iter().max_by_key(|(_, error)| relevance(error))))
}

/// How much an error suggests that the address was the right one.
fn relevance(error: &Error) -> u8 {
    match error {
        Error::Connect(_) => 0,
        Error::Handshake(handshake::Error::Stranger | handshake::Error::Io(_)) => 1,
        Error::Silence => 2,
        Error::Handshake(_) => 3,
        Error::NoReport | Error::Transfer(_) => 4,
    }
}

fn resolve(host: &str, port: u16) -> Result<Vec<SocketAddr>, Failure> {
    // Ranks take `localhost` to mean this address, whatever the resolver says, so do the same.
    if host.eq_ignore_ascii_case("localhost") {
        return Ok(vec![(Ipv4Addr::LOCALHOST, port).into()]);
    }
    let name = host.to_owned();
    let found = in_time(move || (name, port).to_socket_addrs().map(Vec::from_iter))?;
    let found = found.unwrap_or_else(|| Err(std::io::ErrorKind::TimedOut.into()));
    found.context(format_args!("cannot resolve {host}"))
}

/// Runs a call that cannot be cancelled on a thread that can be left behind.
fn in_time<T: Send + 'static>(
    call: impl FnOnce() -> T + Send + 'static,
) -> Result<Option<T>, Failure> {
    let (done, outcome) = mpsc::channel();
    thread::Builder::new()
        .spawn(move || drop(done.send(call())))
        .context("cannot start a thread")?;
    Ok(outcome.recv_timeout(ANSWER_PATIENCE).ok())
}
