//! Getting to the store: all that differs between kinds of rendezvous.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use ringway_base::{Fault, FaultKind, os};
use ringway_transport::socket::TcpSocket;

use super::board::Board;
use super::message::{Body, Call, Job};
use super::{Party, faults};
use crate::clock::{Deadline, Vigil};
use crate::rendezvous::literal;
use crate::store::agent::Agent;
use crate::store::folder::Folder;
use crate::store::tcp::{self, Client, Dialler, Nonce, Server};
use crate::{RendezvousAddress, Store};

/// How long rank 0 tries to get a port that is in use, or to learn who holds it.
const PORT_PATIENCE: Duration = Duration::from_secs(2);
const PORT_RETRY: Duration = Duration::from_millis(20);
/// Descriptors beyond one for each guest: the listener, and connections that prove to be no use.
const SPARE_DESCRIPTORS: u64 = 8;
/// However short the timeout, a rank 0 that is there gets this long to answer.
const LEAST_DIAL: Duration = Duration::from_millis(500);

pub enum Venue<'a> {
    Shared(&'a dyn Store),
    Agent(Agent<'a>),
    Folder(Folder),
    Served(Server),
    Dialled(Client<'a>),
}

impl<'a> Venue<'a> {
    /// Rank 0's way in.
    pub fn open(party: &Party<'a>) -> Result<Self, Fault> {
        match party.rendezvous {
            RendezvousAddress::Tcp { host, port } => serve(party, host, *port).map(Self::Served),
            RendezvousAddress::Published { addresses } => {
                serve(party, "::", addresses.first().map_or(0, SocketAddr::port)).map(Self::Served)
            }
            _ => Self::reach(party, &mut party.vigil()),
        }
    }

    /// Any other rank's way in.
    pub fn reach(party: &Party<'a>, vigil: &mut Vigil) -> Result<Self, Fault> {
        let Party { reactor, credentials, .. } = party;
        let dialler = match party.rendezvous {
            RendezvousAddress::Tcp { host, port } => {
                Dialler::start(reactor, host, *port, credentials)
            }
            RendezvousAddress::Published { addresses } => {
                Dialler::race(reactor, addresses, credentials)
            }
            RendezvousAddress::Agent { host, port } => {
                let connection = dial(party, &Dialler::agent(reactor, host, *port), vigil)?;
                return Ok(Self::Agent(Agent::new(reactor, connection, vigil.deadline)));
            }
            RendezvousAddress::Folder(path) => {
                let folder = Folder::open(path).map_err(|error| faults::folder(party, &error))?;
                return Ok(Self::Folder(folder));
            }
            RendezvousAddress::Store(store) => return Ok(Self::Shared(&**store)),
            RendezvousAddress::Pmi { .. } => {
                unreachable!("a party has the rendezvous that PMI led to")
            }
        };
        Ok(Self::Dialled(Client::new(reactor, dial(party, &dialler, vigil)?)))
    }

    pub fn store(&self) -> &dyn Store {
        match self {
            Self::Shared(store) => *store,
            Self::Agent(agent) => agent,
            Self::Folder(folder) => folder,
            Self::Served(server) => server.store(),
            Self::Dialled(client) => client,
        }
    }

    /// Whether the store outlives attempts, so that its call may be stale or another chair's.
    pub fn is_shared(&self) -> bool {
        matches!(self, Self::Shared(_) | Self::Agent(_) | Self::Folder(_))
    }

    /// The guests that have disconnected since the last call, where that can be known.
    pub fn take_departed(&self) -> Vec<Nonce> {
        match self {
            Self::Served(server) => server.take_departed(),
            _ => Vec::new(),
        }
    }

    /// Sets whom `ringway status` is told that rank 0 is waiting for, where it can ask.
    pub fn show_missing(&self, ranks: Option<String>) {
        if let Self::Served(server) = self {
            server.show_missing(ranks);
        }
    }

    /// Puts up with a slow store until `deadline`, where that is ours to decide.
    pub fn bear_until(&mut self, deadline: Deadline) {
        match self {
            Self::Dialled(client) => client.bear_until(deadline),
            Self::Agent(agent) => agent.bear_until(deadline),
            _ => {}
        }
    }
}

/// Makes sure that rank 0 can hold a connection to every guest.
pub fn reserve_descriptors(party: &Party<'_>) -> Result<(), Fault> {
    match party.rendezvous {
        RendezvousAddress::Tcp { .. } | RendezvousAddress::Published { .. } => {
            os::reserve_descriptors(u64::from(party.size) + SPARE_DESCRIPTORS)
        }
        _ => Ok(()),
    }
}

/// A look at where the rendezvous address leads. Rank 0 can bind the port on any host, so this is
/// how it learns that the others are being sent to another rank 0.
pub enum Lookout<'a> {
    Due(Deadline),
    Looking(Dialler<'a>, Deadline),
    Done,
}

impl<'a> Lookout<'a> {
    const DELAY: Duration = Duration::from_secs(1);
    const PATIENCE: Duration = Duration::from_secs(10);

    pub fn new() -> Self {
        Self::Due(Deadline::after(Self::DELAY))
    }

    /// Moves the look on without waiting for the network. An error names the other rank 0.
    pub fn poll(&mut self, party: &Party<'a>, job: Job) -> Result<(), Fault> {
        let RendezvousAddress::Tcp { host, port } = party.rendezvous else { return Ok(()) };
        match self {
            Self::Due(due) if due.has_passed() => {
                let dialler = Dialler::start(party.reactor, host, *port, &party.credentials);
                *self = Self::Looking(dialler, Deadline::after(Self::PATIENCE));
            }
            Self::Looking(dialler, until) => {
                let outcome = dialler.wait(Duration::ZERO);
                if outcome.is_some() || until.has_passed() {
                    *self = Self::Done;
                }
                match outcome {
                    Some(Ok(client)) => confront_server(party, client, Some(job))?,
                    Some(Err(refusal)) => party.log.warn(format_args!(
                        "{} does not lead to this rank: {}",
                        party.rendezvous, refusal.why
                    )),
                    None => {}
                }
            }
            _ => {}
        }
        Ok(())
    }
}

/// Tells the chair of `call` that this process is rank 0 too, and returns the fault that both get.
pub fn confront(party: &Party<'_>, board: &Board<'_>, call: &Call) -> Fault {
    let _ = board.post(call.job, Body::Rival(party.me.clone()));
    faults::duplicate(&call.chair, &party.me)
}

/// Fails if the server at the other end has an open call other than `ours`.
fn confront_server<'a>(
    party: &Party<'a>,
    client: Client<'a>,
    ours: Option<Job>,
) -> Result<(), Fault> {
    let board = Board::new(Venue::Dialled(client), party);
    match board.call(PORT_RETRY) {
        Ok(Some(call)) if Some(call.job) != ours => Err(confront(party, &board, &call)),
        _ => Ok(()),
    }
}

fn serve(party: &Party<'_>, host: &str, port: u16) -> Result<Server, Fault> {
    let Party { reactor, credentials, .. } = party;
    let patience = Deadline::after(PORT_PATIENCE);
    let local = if literal(host).is_some_and(|ip| ip.is_loopback()) { host } else { "localhost" };
    let mut probe = None;
    loop {
        let start = |bound| Server::start(reactor, bound, credentials, party.size, party.log);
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
            Some(Err(refusal)) => return Err(faults::port_in_use(party, port, &refusal.why)),
            Some(Ok(client)) => {
                confront_server(party, client, None)?;
                probe = None;
                "another rank 0 holds it, whose ranks have all arrived"
            }
            None => "whatever holds it does not answer as a ringway rendezvous",
        };
        if patience.has_passed() {
            return Err(faults::port_in_use(party, port, holder));
        }
    }
}

fn dial(party: &Party<'_>, dialler: &Dialler<'_>, vigil: &mut Vigil) -> Result<TcpSocket, Fault> {
    let is_agent = matches!(party.rendezvous, RendezvousAddress::Agent { .. });
    loop {
        let wait = vigil.quiet().max(LEAST_DIAL.saturating_sub(vigil.waited()));
        if let Some(outcome) = dialler.connection(wait) {
            return outcome.map_err(|refusal| match is_agent {
                true => faults::no_agent(party, FaultKind::Network, &refusal.why),
                false => faults::refused(party, &refusal),
            });
        }
        let errors = dialler.last_errors();
        if vigil.deadline.has_passed() && is_agent {
            return Err(faults::no_agent(party, FaultKind::Timeout, &errors));
        }
        if vigil.deadline.has_passed() {
            return Err(faults::no_chair(party, vigil, format_args!("last tried: {errors}")));
        }
        if vigil.should_warn() {
            let host = if is_agent { "" } else { "rank 0 at " };
            let whom = format!("{host}{} ({errors})", party.rendezvous);
            faults::warn_waiting(party, vigil, &whom);
        }
    }
}
