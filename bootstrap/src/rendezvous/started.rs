//! Finding a job that has just started at a shared store, and may have taken a rank of this one.
//!
//! At a TCP rendezvous, rank 0 keeps the port and so hears of every further claim. A store cannot tell it. So a job
//! with no label leaves rank 0's address there, and the ranks of the next one make their claims at that address.

use std::io;
use std::time::{Duration, SystemTime};

use bincode::{Decode, Encode};
use ringway_base::timer::timeout;
use ringway_base::{Fault, codec};
use ringway_control::acceptor::Accepted;
use ringway_control::claim::{Answer, FIRST_MINUTE};
use ringway_control::handshake::VERSION;
use ringway_control::hello::ClientHello;
use ringway_control::reactor::Task;
use ringway_control::router::Route;

use super::context::Context;
use super::message::AttemptId;
use super::store::{Backend, Key, TypedStore};
use crate::kept_file::KeptFile;
use crate::location::Location;
use crate::memberships;

/// An older entry is not followed. This allows for a slow start-up, and for clocks that differ.
const MAX_AGE: Duration = FIRST_MINUTE.saturating_mul(10);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Encode, Decode)]
struct Started {
    version: u16,
    id: AttemptId,
    location: Location,
    when: SystemTime,
}

/// Whether the job's ranks leave and look for such entries.
pub fn applies(context: &Context<'_>, store: &TypedStore<'_>) -> bool {
    store.backend.is_shared() && !context.has_label && context.port.is_some()
}

/// This job's entry in a store.
pub struct Entry {
    /// In a folder, it lasts for as long as this is held.
    pub file: Option<KeptFile>,
    /// Tells claimants to ask again while the rank has no control plane.
    _undecided: Task,
}

/// Leaves this job's entry.
pub fn record(context: &Context<'_>, store: &TypedStore<'_>) -> io::Result<Option<Entry>> {
    let Some(port) = context.port.as_ref().filter(|_| applies(context, store)) else {
        return Ok(None);
    };
    let mut claims =
        port.router.subscribe([(Route::Claims(None), vec![context.attempt_key(store.id)])]);
    let undecided = context.reactor.spawn(async move {
        while let Some(Accepted { mut connection, session, .. }) = claims.recv().await {
            let _ =
                timeout(ANSWER_TIMEOUT, session.answer(&mut connection, &Answer::Undecided)).await;
        }
    });
    let (location, when) = (port.location.clone(), SystemTime::now().max(SystemTime::UNIX_EPOCH));
    let value = codec::encode(&Started { version: VERSION, id: store.id, location, when });
    store.set(Key::Started, &value)?;
    let file = match &store.backend {
        Backend::Folder(folder) => Some(folder.remove_later(&store.name(Key::Started), value)),
        _ => None,
    };
    Ok(Some(Entry { file, _undecided: undecided }))
}

/// Claims this rank from the job that has left an entry, if there is one. Returns whether that job has yet to decide.
/// The inner error says that another process has the rank there.
pub fn claim(context: &Context<'_>, store: &TypedStore<'_>) -> io::Result<Result<bool, Fault>> {
    let bytes =
        store.get(Key::Started, Duration::ZERO)?.filter(|bytes| bytes.len() <= codec::SHORT_BYTES);
    let matters = |started: &Started| {
        started.version == VERSION
            && started.location.is_within_limits()
            && started.when.elapsed().unwrap_or_default() < MAX_AGE
            && !memberships::has_attempt(started.id)
    };
    let started = bytes.and_then(|bytes| codec::decode(&bytes).ok()).filter(matters);
    let Some(Started { id, location, .. }) = started else { return Ok(Ok(false)) };
    let (key, hello) =
        (context.attempt_key(id), ClientHello::Claim(context.credentials.claim.clone()));
    let dial = async move {
        timeout(ANSWER_TIMEOUT, location.dial(&key, &hello))
            .await
            .ok()?
            .ok()
            .map(|(_, answer)| answer)
    };
    Ok(match context.reactor.run(dial) {
        Some(Answer::Taken(fault)) => Err(fault.sanitized()),
        answer => Ok(matches!(answer, Some(Answer::Undecided))),
    })
}
