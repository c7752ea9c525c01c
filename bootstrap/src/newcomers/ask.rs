//! The newcomer's end: finding a member that lives, and waiting there.

use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use ringway_base::timer::{sleep, timeout};
use ringway_base::{Fault, FaultKind, Log, MAX_WORLD, clock, codec, text};
use ringway_control::hello::{ClientHello, Membership};
use ringway_control::key::Key;
use ringway_control::reactor::{Reactor, Task};
use ringway_transport::tls::TlsSocket;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::message::{Answer, Invitation, Request, SILENCE_LIMIT};
use crate::address::RendezvousAddress;
use crate::deadline::{self, Backoff, FOREVER, WaitTimer};
use crate::handle::Handle;
use crate::host::literal;
use crate::limits::MAX_RESULT_BYTES;
use crate::location::{Failure, dial_any};

/// How long all contacts must have refused, before their group is taken to have ended.
const GIVE_UP_AFTER: Duration = Duration::from_secs(2);
/// Each contact gets this head start over the next.
const STAGGER: Duration = Duration::from_millis(5);

/// A member through which a newcomer can ask.
#[derive(Clone, Debug)]
pub enum Contact {
    /// Its handle.
    Handle(Handle),
    /// The addresses of its port, and the job's token.
    Address(Vec<SocketAddr>, Key),
}

/// An invitation, and the connection to the contact that gave it.
pub struct Invited {
    /// The group to form.
    pub invitation: Invitation,
    /// The task holds the other reference for as long as the connection lasts.
    connected: Arc<()>,
    _task: Task,
}

impl Contact {
    /// Reads a list of handles and `HOST:PORT`s, and resolves the names. `token` is the job's.
    pub fn parse_list(list: &str, token: &Key) -> Result<Vec<Self>, Fault> {
        let items = text::list_items(list.trim_start_matches('\u{feff}'));
        let contacts: Vec<_> =
            items.map(|item| Self::parse(item, token)).collect::<Result<_, _>>()?;
        if contacts.is_empty() {
            return Err(Fault::new(FaultKind::Argument, "the list of members to ask is empty"));
        }
        Ok(contacts)
    }

    fn parse(item: &str, token: &Key) -> Result<Self, Fault> {
        let scheme = if item.contains("://") { "" } else { "tcp://" };
        let Some(RendezvousAddress::Tcp { host, port }) =
            RendezvousAddress::parse(&format!("{scheme}{item}"))
        else {
            let note =
                "a member is given by its handle, or as HOST:PORT with an IPv6 address in brackets";
            return Handle::parse(item).map(Self::Handle).map_err(|fault| fault.note(note));
        };
        if !token.is_secret() {
            let text = "joining by address takes the job's RINGWAY_TOKEN, and none is set";
            return Err(Fault::new(FaultKind::Config, text)
                .note("a job without a token can be joined only with a member's handle"));
        }
        let addresses = match literal(&host) {
            Some(ip) => vec![(ip, port).into()],
            None => {
                (host.as_str(), port).to_socket_addrs().map(Vec::from_iter).map_err(|error| {
                    Fault::new(FaultKind::Network, format!("cannot resolve {host}: {error}"))
                })?
            }
        };
        Ok(Self::Address(addresses, token.clone()))
    }

    /// Whether it is reached on loopback alone, as the members of a job that stays there are.
    pub fn is_loopback(&self) -> bool {
        match self {
            Self::Handle(handle) => handle.location.is_only_loopback(),
            Self::Address(addresses, _) => addresses.iter().all(|one| one.ip().is_loopback()),
        }
    }

    /// Returns `None` if its job is still at the rendezvous.
    async fn dial(&self) -> Result<Option<TlsSocket>, Failure> {
        let hello = &ClientHello::Newcomer;
        let dial = async {
            match self {
                Self::Handle(handle) => handle.location.dial(&handle.key(), hello).await,
                Self::Address(addresses, key) => dial_any(addresses.clone(), key, hello).await,
            }
        };
        match timeout(SILENCE_LIMIT, dial).await {
            Ok(Ok((connection, Membership::Member))) => Ok(Some(connection)),
            Ok(Ok((_, Membership::AtRendezvous))) => Ok(None),
            Ok(Ok((_, Membership::None))) => Err(Failure::Refused("it is not in any group".into())),
            Ok(Err(failure)) => Err(failure),
            Err(_) => Err(Failure::NoAnswer("it does not answer".into())),
        }
    }
}

impl fmt::Display for Contact {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Handle(handle) => handle.location.fmt(f),
            Self::Address(addresses, _) => addresses.iter().take(1).try_for_each(|one| one.fmt(f)),
        }
    }
}

impl Invited {
    /// Fails once the contact has closed the connection, which it does when it gives the attempt up.
    pub fn check(&self) -> Result<(), Fault> {
        let ended = || Fault::new(FaultKind::Aborted, "the members have given the attempt up");
        (Arc::strong_count(&self.connected) > 1).then_some(()).ok_or_else(ended)
    }
}

enum Progress {
    /// What this process is now waiting for.
    Awaiting(String),
    /// A contact is still at its rendezvous.
    AtRendezvous,
    Ended(Result<Invitation, Fault>),
}

/// Waits at one of `contacts` until its group admits newcomers, for up to `limit` of which `waited` has passed. If this
/// process `may_start` with the others, it returns `None` when they are still at their rendezvous.
pub fn ask(
    contacts: &[Contact],
    request: Request,
    may_start: bool,
    (waited, limit): (Duration, Option<Duration>),
    reactor: &Reactor,
    log: &Log,
) -> Result<Option<Invited>, Fault> {
    let (contacts, connected, (report, reports)) =
        (contacts.to_vec(), Arc::new(()), mpsc::channel());
    let held = Arc::clone(&connected);
    let task = reactor.spawn(async move {
        let mut pause = Backoff::millis(10, 1_000);
        loop {
            let (connection, contact) = match find_member(&contacts, &report).await {
                Ok(found) => found,
                Err(fault) => break drop(report.send(Progress::Ended(Err(fault)))),
            };
            let whom = format!("the group of the member at {contact} to call `admit`");
            let _ = report.send(Progress::Awaiting(whom));
            let serial =
                if let Contact::Handle(handle) = contact { Some(handle.serial) } else { None };
            if let Ok(()) = wait_at(connection, &(request.clone(), serial), &report).await {
                break;
            }
            sleep(pause.step()).await;
        }
        drop(held);
    });
    let mut timer = WaitTimer::new(limit.unwrap_or(FOREVER).saturating_sub(waited));
    let mut whom = "a member to answer".to_owned();
    loop {
        match reports.recv_timeout(timer.until_due()) {
            Ok(Progress::Ended(outcome)) => {
                return outcome
                    .map(|invitation| Some(Invited { invitation, connected, _task: task }));
            }
            Ok(Progress::AtRendezvous) if may_start => return Ok(None),
            Ok(Progress::AtRendezvous) => {}
            Ok(Progress::Awaiting(next)) => whom = next,
            Err(_) => {}
        }
        if timer.deadline.has_passed() {
            return Err(deadline::timeout(waited + timer.waited(), whom)
                .note("if the members admit only now and then, raise RINGWAY_INIT_TIMEOUT"));
        }
        if timer.should_warn() {
            timer.warn(log, &whom);
        }
    }
}

/// Dials the contacts until one says that it is a member, or until all have refused for a while.
async fn find_member<'a>(
    contacts: &'a [Contact],
    report: &mpsc::Sender<Progress>,
) -> Result<(TlsSocket, &'a Contact), Fault> {
    let (mut refused_since, mut pause) = (None, Backoff::millis(10, 500));
    loop {
        let dial = async |(index, contact): (u32, &'a Contact)| {
            sleep(STAGGER * index).await;
            (contact, contact.dial().await)
        };
        let mut dials = FuturesUnordered::from_iter((0..).zip(contacts).map(dial));
        let (mut have_all_refused, mut last) = (true, String::new());
        while let Some((contact, outcome)) = dials.next().await {
            let failure = match outcome {
                Ok(Some(connection)) => return Ok((connection, contact)),
                Ok(None) => {
                    let _ = report.send(Progress::AtRendezvous);
                    Failure::NoAnswer("its job is still starting".into())
                }
                Err(failure) => failure,
            };
            have_all_refused &= matches!(failure, Failure::Gone | Failure::Refused(_));
            last = format!("last tried the member at {contact}: {failure}");
        }
        refused_since = have_all_refused.then(|| refused_since.unwrap_or_else(clock::now));
        if refused_since.is_some_and(|since| clock::since(since) >= GIVE_UP_AFTER) {
            return Err(Fault::new(
                FaultKind::Network,
                "no member of a running group could be reached",
            )
            .note(last)
            .note("the group may have ended; if it runs, ask a member that is alive"));
        }
        let _ = report.send(Progress::Awaiting(format!("a member to answer ({last})")));
        sleep(pause.step()).await;
    }
}

/// Reports the contact's answer, and then waits for the connection to end. An error means that there was no answer.
async fn wait_at(
    mut connection: TlsSocket,
    request: &(Request, Option<u32>),
    report: &mpsc::Sender<Progress>,
) -> std::io::Result<()> {
    codec::write(&mut connection, request).await?;
    let outcome = loop {
        match timeout(SILENCE_LIMIT, codec::read(&mut connection, MAX_RESULT_BYTES)).await?? {
            Answer::Wait => connection.write_u8(0).await?,
            Answer::Refused(fault) => break Err(fault.sanitized()),
            Answer::Invited(invitation) if invitation.members.len() <= MAX_WORLD as usize => {
                break Ok(invitation);
            }
            Answer::Invited(_) => return Err(codec::invalid("an invitation to too large a group")),
        }
    };
    let _ = report.send(Progress::Ended(outcome));
    let _ = connection.read_u8().await;
    Ok(())
}
