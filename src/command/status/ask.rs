//! From what the user typed to a rank's answer, or to the reason that there is none.

use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};
use std::sync::mpsc;
use std::thread;

use ringway_base::{Fault, text};
use ringway_bootstrap::{Handle, RendezvousAddress, Variables};
use ringway_control::handshake::{self, Key};
use ringway_control::reactor::Reactor;
use ringway_control::status::{self, ANSWER_PATIENCE, Error, Status};

use super::local;
use super::report::MAX_TEXT_BYTES;
use crate::command::failure::{Context, Failure};

/// How many addresses of a name, or ports of a process, are tried.
const MAX_ADDRESSES: usize = 16;

const ELSEWHERE: &str = "the rendezvous answers only if rank 0 served it and still runs: not with \
    torchrun's agent, a folder or another store\n  \
    use a rank's own address, which the warnings of waiting ranks print, or its process id";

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

    /// Tries all its addresses at once, and returns the first answer.
    pub fn ask(&self) -> Result<Status, Failure> {
        let reactor = Reactor::start().map_err(Failure::new)?;
        let (sender, outcomes) = mpsc::channel();
        let start = |(address, token): (SocketAddr, Option<String>)| {
            let sender = sender.clone();
            let key = if let Self::Handle(handle) = self {
                handle.key()
            } else {
                Key::new(token.as_deref())
            };
            reactor.spawn(async move {
                let outcome = status::ask(address, &key).await;
                let _ = sender.send(outcome.map_err(|error| (address, token.is_some(), error)));
            })
        };
        let _tasks: Vec<_> = self.candidates()?.into_iter().map(start).collect();
        drop(sender);
        let mut errors = Vec::new();
        for outcome in outcomes {
            match outcome {
                Ok(status) => return Ok(status),
                Err(error) => errors.push(error),
            }
        }
        let most_relevant = errors.into_iter().max_by_key(|(.., error)| relevance(error));
        Err(Failure::new(match most_relevant {
            Some((address, had_token, error)) => self.explain(address, had_token, error),
            None => "the name has no address".into(),
        }))
    }

    /// Where to ask, and with which token.
    fn candidates(&self) -> Result<Vec<(SocketAddr, Option<String>)>, Failure> {
        let given = Variables::from_process().text(local::TOKEN).map_err(Failure::new)?;
        Ok(match self {
            Self::Damaged(fault) => return Err(Failure::with_code(2, fault.to_string())),
            Self::Process(pid) => {
                let (addresses, token) = local::rank(*pid)?;
                let token = token.or(given);
                addresses.into_iter().take(MAX_ADDRESSES).map(|at| (at, token.clone())).collect()
            }
            Self::Handle(handle) => {
                handle.location.all_targets().into_iter().map(|at| (at, None)).collect()
            }
            Self::Address { host, port } => {
                let token = |at| given.clone().or_else(|| local::token_at(at));
                resolve(host, *port)?.take(MAX_ADDRESSES).map(|at| (at, token(at))).collect()
            }
        })
    }

    fn explain(&self, address: SocketAddr, had_token: bool, error: Error) -> String {
        let advice = match self {
            Self::Address { .. } => ELSEWHERE,
            Self::Process(_) => "give the process id of a rank itself, not of its launcher",
            Self::Handle(_) | Self::Damaged(_) => {
                "a handle is good only while its endpoint is open"
            }
        };
        let shown = |error: &dyn ToString| text::printable(&error.to_string(), MAX_TEXT_BYTES);
        match error {
            Error::Connect(error) => format!("cannot connect to {address}: {error}\n  {advice}"),
            Error::Silence => format!(
                "{address} took the connection, but did not answer within {}\n  \
                 it may be a rank that is stopped or still starting, so ask another; \
                 or another program\n  {advice}",
                text::duration(ANSWER_PATIENCE)
            ),
            Error::Handshake(handshake::Error::Stranger) => {
                format!("a program other than ringway answers at {address}\n  {advice}")
            }
            Error::Handshake(handshake::Error::Token) if matches!(self, Self::Handle(_)) => {
                format!("another process now listens at {address}\n  {advice}")
            }
            Error::Handshake(handshake::Error::Token) if had_token => format!(
                "the job at {address} has a different RINGWAY_TOKEN, or none\n  \
                 use the job's; on its host, unset it to have it read from the rank"
            ),
            Error::Handshake(handshake::Error::Token) => format!(
                "the job at {address} has a token, or was formed from handles\n  \
                 set RINGWAY_TOKEN to it, or give a rank's process id on its host, as its user; or give a member's handle"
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

/// A lookup cannot be cancelled, so it has a thread that can be left behind.
fn resolve(host: &str, port: u16) -> Result<impl Iterator<Item = SocketAddr> + use<>, Failure> {
    // Ranks take `localhost` to mean this address, whatever the resolver says, so do the same.
    if host.eq_ignore_ascii_case("localhost") {
        return Ok(vec![(Ipv4Addr::LOCALHOST, port).into()].into_iter());
    }
    let ((done, outcome), name) = (mpsc::channel(), host.to_owned());
    let look_up = move || drop(done.send((name, port).to_socket_addrs()));
    thread::Builder::new().spawn(look_up).context("cannot start a thread")?;
    let outcome = outcome.recv_timeout(ANSWER_PATIENCE);
    let found = outcome.unwrap_or_else(|_| Err(std::io::ErrorKind::TimedOut.into()));
    found.context(format_args!("cannot resolve {host}"))
}
