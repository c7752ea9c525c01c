//! A connection between two ranks that have no path, spliced together by ranks that reach both.
//!
//! ```text
//! A ---- hop ----> R ---- hop ----> B
//!   route     ->     route     ->
//!             <-    ok         <-   ok   or, from either, why the next hop could not be made
//!   each hop ends its TLS
//!   A and B shake hands, and use it as they would any connection
//! ```
//!
//! A and B have a TLS session of their own, so a relay cannot read what they encrypt. Each `ok` says what the hop before
//! it crosses, so that they know whether to.
//!
//! A relay copies bytes on its control thread and knows nothing of frames. It therefore works whatever its own rank is
//! doing. It holds two buffers for each connection, and passes back-pressure on.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bincode::{Decode, Encode};
use ringway_base::timer::timeout;
use ringway_base::{clock, codec, os, text};
use tokio::io::{AsyncRead, copy_bidirectional_with_sizes};
use tokio::sync::oneshot;

use super::task::{Context, DialEvent};
use crate::acceptor::Accepted;
use crate::dial::{Hello, Progress, Proven, Purpose};
use crate::encryption::Exposure;
use crate::handshake;

/// A relay's buffer for one direction of one connection.
const BUFFER_BYTES: usize = 64 << 10;
/// The longest route or refusal.
const MAX_MESSAGE_BYTES: usize = 8 << 10;
/// How long a connection may take to be built, and each end to shake hands over it.
const TIMEOUT: Duration = Duration::from_secs(30);
/// The most time for a round trip that is inferred from a handshake, during which a rank may have been paused.
const LONGEST_ROUND_TRIP: Duration = Duration::from_secs(1);

/// A rank's word that the hop to it is up, or why a hop could not be made.
type Built = Result<Exposure, String>;

/// The relays of a connection and its far end, and how many of them it has passed.
#[derive(Encode, Decode)]
struct Route {
    ranks: Vec<u32>,
    reached: usize,
}

impl Route {
    /// Reads a route that leads to rank `me` next, in a job of `size` ranks, and counts `me` as passed.
    async fn read(stream: &mut (impl AsyncRead + Unpin), me: u32, size: u32) -> Option<Self> {
        let Self { ranks, reached } = codec::read(stream, MAX_MESSAGE_BYTES).await.ok()?;
        // A route that went round in a circle would take a relay's buffers again on each lap.
        let mut seen = BTreeSet::new();
        let is_sound = ranks.get(reached) == Some(&me)
            && ranks.iter().all(|&rank| rank < size && seen.insert(rank));
        is_sound.then(|| Self { ranks, reached: reached + 1 })
    }

    /// The rank that comes next, unless this rank is the far end.
    fn next(&self) -> Option<u32> {
        self.ranks.get(self.reached).copied()
    }

    /// The relays, as the far end sees them.
    fn into_relays(self) -> Vec<u32> {
        self.ranks.into_iter().rev().skip(1).collect()
    }
}

/// Reaches `peer` through `relays`, or says what went wrong. It counts the hops that are up in `reached`.
pub(super) async fn dial(
    context: &Context,
    peer: u32,
    purpose: Purpose,
    relays: &[u32],
    reached: &AtomicUsize,
) -> Result<Proven, String> {
    let through = describe(relays);
    let dialled = async {
        let mut hop =
            extend(context, Route { ranks: [relays, &[peer]].concat(), reached: 0 }).await?;
        let exposure = await_hops(&mut hop.connection, relays.len() + 1, reached).await?;
        let (path, began, dialler) =
            (format!("{}, {through}", hop.path), clock::now(), &context.dialler);
        let hello = Hello {
            job: dialler.job,
            from: dialler.me,
            to: peer,
            purpose,
            proof_bytes: 0,
            exposure,
        };
        match dialler.prove(hop.connection.into_plain(), hello, &Progress::default()).await {
            Ok(Some((connection, welcome))) => {
                let round_trip = (clock::since(began) / 2).min(LONGEST_ROUND_TRIP);
                let (relays, exposure) = (relays.to_vec(), welcome.exposure);
                Ok(Proven { peer, purpose, connection, path, relays, round_trip, exposure, ..hop })
            }
            Ok(None) => Err("the wrong process answered".to_owned()),
            Err(error) => Err(broke(&error)),
        }
    };
    let outcome = timeout(TIMEOUT, dialled).await;
    outcome.unwrap_or_else(|_| Err("no reply".into())).map_err(|why| format!("{through}: {why}"))
}

/// Serves a hop that another rank has dialled. This rank is either the route's destination, or relays the connection
/// until it closes if it `may_relay`.
pub(super) async fn serve(context: &Context, mut hop: Proven, may_relay: bool) -> Option<()> {
    let route = Route::read(&mut hop.connection, context.dialler.me, context.dialler.roster.size());
    let route = timeout(TIMEOUT, route).await.ok()??;
    if route.next().is_some() && !may_relay {
        let why = format!("rank {} is leaving", context.dialler.me);
        return codec::write(&mut hop.connection, &Built::Err(why)).await.ok();
    }
    codec::write(&mut hop.connection, &Built::Ok(hop.exposure)).await.ok()?;
    if route.next().is_none() {
        let proven = timeout(TIMEOUT, answer(context, hop, route.into_relays())).await.ok()??;
        context.proven(proven).await;
        return Some(());
    }
    let hops_left = route.ranks.len() - route.reached;
    let onward = match os::reserve_descriptors(8) {
        Ok(()) => extend(context, route).await,
        Err(fault) => Err(fault.text.replace("\n  ", "; ")),
    };
    match onward {
        Ok(mut next) => {
            for _ in 0..hops_left {
                let built = timeout(TIMEOUT, codec::read(&mut next.connection, MAX_MESSAGE_BYTES));
                let built: Built = built.await.ok()?.ok()?;
                codec::write(&mut hop.connection, &built).await.ok().and(built.ok())?;
            }
            let (near, far) = (&mut hop.connection.into_plain(), &mut next.connection.into_plain());
            let copied = copy_bidirectional_with_sizes(near, far, BUFFER_BYTES, BUFFER_BYTES);
            copied.await.ok().map(drop)
        }
        Err(why) => codec::write(&mut hop.connection, &Built::Err(why)).await.ok(),
    }
}

/// Makes the next hop of `route`, and passes the route on.
async fn extend(context: &Context, route: Route) -> Result<Proven, String> {
    let dialler = &context.dialler;
    let next = route.next().filter(|&next| next != dialler.me).ok_or("a malformed route")?;
    let number = u64::from_le_bytes(os::random().map_err(|error| error.to_string())?);
    let (reply, hop) = oneshot::channel();
    context.report(DialEvent::NeedHop(next, Purpose::Hop(number), reply)).await;
    let hop = hop.await.map_err(|_| format!("{} has died or left", dialler.roster.name(next)))?;
    let mut hop = hop.map_err(|fault| text::printable(&fault.text.replace("\n  ", "; "), 1024))?;
    codec::write(&mut hop.connection, &route).await.map_err(|error| error.to_string())?;
    Ok(hop)
}

/// Reads the word of each of `hops` that it is up, and counts them in `reached`. Returns what they cross together.
async fn await_hops(
    stream: &mut (impl AsyncRead + Unpin),
    hops: usize,
    reached: &AtomicUsize,
) -> Result<Exposure, String> {
    let mut exposure = Exposure::RELAYED;
    for _ in 0..hops {
        let built: Built =
            codec::read(stream, MAX_MESSAGE_BYTES).await.map_err(|error| broke(&error))?;
        exposure = exposure.or(built.map_err(|why| text::printable(&why, 1024))?);
        reached.fetch_add(1, Relaxed);
    }
    Ok(exposure)
}

fn broke(error: &dyn std::fmt::Display) -> String {
    format!("the relay broke off: {error}")
}

async fn answer(context: &Context, hop: Proven, relays: Vec<u32>) -> Option<Proven> {
    let (connection, began) = (hop.connection.into_plain(), clock::now());
    let (connection, hello, session) =
        handshake::accept(connection, &context.dialler.key).await.ok()?;
    let arrival = Accepted { connection, hello, session }.into_rank()?;
    let proven = context.dialler.answer(arrival).await?;
    let path = format!("{}, {}", hop.path, describe(&relays));
    let round_trip = (clock::since(began) / 2).min(LONGEST_ROUND_TRIP);
    Some(Proven { path, relays, rail: hop.rail, round_trip, ..proven })
}

fn describe(relays: &[u32]) -> String {
    let ranks: Vec<_> = relays.iter().map(|rank| format!("rank {rank}")).collect();
    format!("through {}", ranks.join(" and "))
}

/// What rank `me` makes of the route in `stream`: the next rank, or else the relays that it came through.
#[cfg(fuzzing)]
pub async fn fuzz_route(mut stream: &[u8], me: u32, size: u32) -> Option<Result<u32, Vec<u32>>> {
    let route = Route::read(&mut stream, me, size).await?;
    Some(route.next().ok_or_else(|| route.into_relays()))
}

/// What a dialler makes of the replies in `stream`, and how many of its `hops` are up.
#[cfg(fuzzing)]
pub async fn fuzz_replies(mut stream: &[u8], hops: usize) -> (Result<(), String>, usize) {
    let reached = AtomicUsize::new(0);
    (await_hops(&mut stream, hops, &reached).await.map(drop), reached.into_inner())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_route_is_refused_unless_it_leads_here_through_distinct_ranks_of_the_job() {
        let cases = [
            (vec![1, 2, 3], 1, Some(Some(3))),
            (vec![1, 2], 1, Some(None)),
            (vec![1, 2, 3], 0, None),
            (vec![2], usize::MAX, None),
            (vec![2, 4], 0, None),
            (vec![2, 1, 2, 3], 0, None),
        ];
        for (ranks, reached, next) in cases {
            let mut bytes = Vec::new();
            codec::write(&mut bytes, &Route { ranks, reached }).await.unwrap();
            assert_eq!(Route::read(&mut &bytes[..], 2, 4).await.map(|route| route.next()), next);
        }
    }
}
