//! Opening the store: everything that differs between kinds of rendezvous address.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use ringway_base::{Fault, FaultKind, os};
use ringway_control::key::Key;
use ringway_transport::tls::TlsSocket;

use super::context::Context;
use super::message::AttemptId;
use super::store::{Backend, TypedStore};
use super::tree::TOP_FAN_OUT;
use super::{causes, faults};
use crate::address::RendezvousAddress;
use crate::deadline::{Deadline, WaitTimer};
use crate::host::literal;
use crate::status_key::StatusKey;
use crate::store::agent::Agent;
use crate::store::folder::Folder;
use crate::store::tcp::{self, Client, Dialler, Failure, Failures, Reached, Refusal, Server};

/// How long rank 0 tries to get a port that is in use, or to learn who holds it.
const PORT_TIMEOUT: Duration = Duration::from_secs(2);
const PORT_RETRY: Duration = Duration::from_millis(20);
/// Descriptors beyond one for each participant: the listener, and connections that prove to be no use.
const SPARE_DESCRIPTORS: u64 = 8;
/// However short the timeout, a rank 0 that is there gets this long to answer.
const MIN_DIAL_TIME: Duration = Duration::from_millis(500);

/// Opens the store as rank 0, which serves it if the address says so. If that takes a secret, the owner of the job
/// gets another key with which to ask for its status.
pub fn open<'a>(context: &Context<'a>) -> Result<(Backend<'a>, Option<StatusKey>), Fault> {
    let (host, port) = match context.rendezvous {
        RendezvousAddress::Tcp { host, port } => (host.as_str(), *port),
        RendezvousAddress::Published { addresses } => {
            ("::", addresses.first().map_or(0, SocketAddr::port))
        }
        _ => return Ok((connect(context, &mut WaitTimer::new(context.timeout))?, None)),
    };
    let hold = |secret| {
        StatusKey::hold(secret, context.home, context.rendezvous.is_loopback(), context.log)
    };
    let held = context.credentials.key.is_secret().then(os::random_or_fault).transpose()?.map(hold);
    let keys = held
        .iter()
        .map(|held| &held.key)
        .chain(Some(context.token).filter(|token| token.is_secret()));
    Ok((Backend::Served(serve(context, host, port, keys.cloned().collect())?), held))
}

/// Opens the store as a client.
pub fn connect<'a>(context: &Context<'a>, timer: &mut WaitTimer) -> Result<Backend<'a>, Fault> {
    let Context { reactor, credentials, .. } = context;
    let dialler = match context.rendezvous {
        RendezvousAddress::Tcp { host, port } => {
            let mut dialler = Dialler::start(reactor, host, *port, credentials);
            dialler.add_hosts(reactor, &context.fallbacks.other_hosts, *port, credentials);
            if let Some(file) = &context.address_file {
                dialler.add_file(reactor, file, credentials);
            }
            dialler
        }
        RendezvousAddress::Published { addresses } => {
            Dialler::race(reactor, addresses, credentials)
        }
        RendezvousAddress::Agent { host, port } => Dialler::agent(reactor, host, *port),
        RendezvousAddress::Folder(path) => {
            let folder = Folder::open(path).map_err(|error| faults::folder(context, &error))?;
            return Ok(Backend::Folder(folder));
        }
        RendezvousAddress::Store(store) => return Ok(Backend::Custom(&**store)),
        RendezvousAddress::Handles { .. } => unreachable!("ranks with handles open no store"),
        RendezvousAddress::Pmi { .. } => {
            unreachable!("the context holds the address that PMI led to")
        }
    };
    Ok(match dial(context, &dialler, timer)? {
        Reached::RankZero(connection) => {
            Backend::Dialled(Client::new(reactor, connection, Deadline::now()))
        }
        Reached::Agent(connection) => {
            Backend::Agent(Agent::new(reactor, connection, timer.deadline))
        }
    })
}

/// Makes sure that rank 0 can hold the connections that it needs at once.
pub fn reserve_descriptors(context: &Context<'_>) -> Result<(), Fault> {
    match context.rendezvous {
        RendezvousAddress::Tcp { .. } | RendezvousAddress::Published { .. } => {
            let reserve = |ranks: u64| {
                os::reserve_descriptors(ranks.min(context.size.into()) + SPARE_DESCRIPTORS)
            };
            // The ranks that find a parent hold a connection only for a moment, so fewer will usually do.
            reserve(tcp::connection_limit() as u64).ok();
            reserve(2 * u64::from(TOP_FAN_OUT))
        }
        _ => Ok(()),
    }
}

/// Rank 0 dials the rendezvous address itself, once. It can bind the port on any host, so this is the only way for
/// it to learn that the address leads the other ranks to a different rank 0.
pub enum DuplicateCheck {
    Due(Deadline),
    Dialling(Dialler, Deadline),
    /// With the failures, unless the address led to this rank.
    Done(Option<Failures>),
}

impl DuplicateCheck {
    const DELAY: Duration = Duration::from_secs(1);
    const TIMEOUT: Duration = Duration::from_secs(10);

    pub fn new() -> Self {
        Self::Due(Deadline::after(Self::DELAY))
    }

    /// Advances the check without blocking. An error names the other rank 0.
    pub fn poll(&mut self, context: &Context<'_>, id: AttemptId) -> Result<(), Fault> {
        let RendezvousAddress::Tcp { host, port } = context.rendezvous else { return Ok(()) };
        match self {
            Self::Due(due) if due.has_passed() => {
                let dialler = Dialler::start(context.reactor, host, *port, &context.credentials);
                *self = Self::Dialling(dialler, Deadline::after(Self::TIMEOUT));
            }
            Self::Dialling(dialler, until) => {
                let outcome = dialler.wait(Duration::ZERO);
                if outcome.is_some() || until.has_passed() {
                    let has_arrived = matches!(outcome, Some(Ok(_)));
                    *self = Self::Done((!has_arrived).then(|| dialler.failures()));
                }
                match outcome {
                    Some(Ok(Reached::RankZero(socket))) => check_server(context, socket, Some(id))?,
                    Some(Err(Refusal::Taken(fault))) => return Err(fault),
                    Some(Err(refusal)) => context.log.warn(format_args!(
                        "{} does not lead to this rank: {refusal}",
                        context.rendezvous
                    )),
                    Some(Ok(Reached::Agent(_))) | None => {}
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// The failures so far, or `None` if the address has led to this rank.
    pub fn failures(&self) -> Option<Failures> {
        match self {
            Self::Due(_) => Some(Failures::default()),
            Self::Dialling(dialler, _) => Some(dialler.failures()),
            Self::Done(failures) => failures.clone(),
        }
    }
}

/// Fails if the server at the other end announces an attempt other than `ours`.
fn check_server(
    context: &Context<'_>,
    socket: TlsSocket,
    ours: Option<AttemptId>,
) -> Result<(), Fault> {
    let client = Client::new(context.reactor, socket, Deadline::now());
    let mut store = TypedStore::new(Backend::Dialled(client), context);
    let other = store.attempt(PORT_RETRY).ok().flatten().filter(|open| Some(open.id) != ours);
    other.map_or(Ok(()), |other| Err(store.report_duplicate(&other)))
}

fn serve(
    context: &Context<'_>,
    host: &str,
    port: u16,
    status_keys: Vec<Key>,
) -> Result<Server, Fault> {
    let Context { reactor, credentials, .. } = context;
    let deadline = Deadline::after(PORT_TIMEOUT);
    let local = if literal(host).is_some_and(|ip| ip.is_loopback()) { host } else { "localhost" };
    let mut probe = None;
    loop {
        let start =
            |bound| Server::start(reactor, bound, credentials, status_keys.clone(), context.log);
        match tcp::listen(host, port).and_then(start) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            outcome => {
                let action = format!("listen on port {port} for the rendezvous");
                return outcome.map_err(|error| os::refused(&action, &error).blaming(0));
            }
        }
        let dialler =
            probe.get_or_insert_with(|| Dialler::start(reactor, local, port, credentials));
        let holder = match dialler.wait(PORT_RETRY) {
            Some(Err(Refusal::Taken(fault))) => {
                return Err(fault.note(format_args!("that job holds port {port}")));
            }
            Some(Err(refusal)) => {
                return Err(faults::port_in_use(context, port, &refusal.to_string()));
            }
            Some(Ok(Reached::RankZero(socket))) => {
                check_server(context, socket, None)?;
                probe = None;
                "another rank 0 holds it, whose ranks have all arrived"
            }
            _ if dialler.failures().0.values().any(|failure| *failure == Failure::Occupied) => {
                "a job that has started holds it"
            }
            _ => "whatever holds it does not answer as a ringway rendezvous",
        };
        if deadline.has_passed() {
            return Err(faults::port_in_use(context, port, holder));
        }
    }
}

fn dial(context: &Context<'_>, dialler: &Dialler, timer: &mut WaitTimer) -> Result<Reached, Fault> {
    let is_agent = matches!(context.rendezvous, RendezvousAddress::Agent { .. });
    loop {
        let wait = timer.until_due().max(MIN_DIAL_TIME.saturating_sub(timer.waited()));
        if let Some(outcome) = dialler.wait(wait) {
            return outcome.map_err(|refusal| match is_agent {
                true => faults::no_agent(context, FaultKind::Network, &refusal.to_string(), &[]),
                false => faults::refused(context, refusal),
            });
        }
        let errors = dialler.failures();
        if timer.deadline.has_passed() {
            let causes = causes::no_connection(context, &errors);
            return Err(match is_agent {
                true => faults::no_agent(context, FaultKind::Timeout, &errors.to_string(), &causes),
                false => faults::unreachable_coordinator(context, timer, &errors, &causes),
            });
        }
        if timer.should_warn() {
            let host = if is_agent { "" } else { "rank 0 at " };
            timer.warn(context.log, format_args!("{host}{} ({errors})", context.rendezvous));
        }
    }
}
