//! A connection between two ranks that have no path, spliced together by ranks that reach both.
//!
//! ```text
//! A ---- hop ----> R ---- hop ----> B
//!   route     ->     route     ->
//!             <-    ok         <-   ok   or, from either, why the next hop could not be made
//!   A and B shake hands, and use it as they would any connection
//! ```
//!
//! A relay copies bytes on its control thread and knows nothing of frames. It therefore works whatever its own rank is
//! doing. It holds two buffers for each connection, and passes back-pressure on.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bincode::{Decode, Encode};
use ringway_base::timer::timeout;
use ringway_base::{clock, codec, os, text};
use tokio::io::copy_bidirectional_with_sizes;
use tokio::sync::oneshot;

use super::task::{Context, DialEvent};
use crate::acceptor::Accepted;
use crate::dial::{Progress, Proven, Purpose};
use crate::handshake;

/// A relay's buffer for one direction of one connection.
const BUFFER_BYTES: usize = 64 << 10;
/// The longest route or refusal.
const MAX_MESSAGE_BYTES: usize = 8 << 10;
/// How long a connection may take to be built, and each end to shake hands over it.
const TIMEOUT: Duration = Duration::from_secs(30);
/// The most time for a round trip that is inferred from a handshake, during which a rank may have been paused.
const LONGEST_ROUND_TRIP: Duration = Duration::from_secs(1);

/// The relays of a connection and its far end, and how many of them it has passed.
#[derive(Encode, Decode)]
struct Route {
    ranks: Vec<u32>,
    reached: usize,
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
        let broke = |error: &dyn std::fmt::Display| format!("the relay broke off: {error}");
        for _ in 0..=relays.len() {
            let built: Result<(), String> =
                codec::read(&mut hop.connection, MAX_MESSAGE_BYTES).await.map_err(|e| broke(&e))?;
            built.map_err(|why| text::printable(&why, 1024))?;
            reached.fetch_add(1, Relaxed);
        }
        let (path, began) = (format!("{}, {through}", hop.path), clock::now());
        match context
            .dialler
            .prove(&mut hop.connection, peer, purpose, 0, &Progress::default())
            .await
        {
            Ok(true) => {
                let round_trip = (clock::since(began) / 2).min(LONGEST_ROUND_TRIP);
                Ok(Proven { peer, purpose, path, relays: relays.to_vec(), round_trip, ..hop })
            }
            Ok(false) => Err("the wrong process answered".to_owned()),
            Err(error) => Err(broke(&error)),
        }
    };
    let outcome = timeout(TIMEOUT, dialled).await;
    outcome.unwrap_or_else(|_| Err("no reply".into())).map_err(|why| format!("{through}: {why}"))
}

/// Serves a hop that another rank has dialled. This rank is either the route's destination, or relays the connection
/// until it closes if it `may_relay`.
pub(super) async fn serve(context: &Context, mut hop: Proven, may_relay: bool) -> Option<()> {
    let route = timeout(TIMEOUT, codec::read(&mut hop.connection, MAX_MESSAGE_BYTES));
    let mut route: Route = route.await.ok()?.ok()?;
    let size = context.dialler.roster.size();
    if route.ranks.get(route.reached) != Some(&context.dialler.me)
        || route.ranks.iter().any(|&rank| rank >= size)
    {
        return None;
    }
    route.reached += 1;
    if route.reached < route.ranks.len() && !may_relay {
        let why = format!("rank {} is leaving", context.dialler.me);
        return codec::write(&mut hop.connection, &Err::<(), _>(why)).await.ok();
    }
    codec::write(&mut hop.connection, &Ok::<(), String>(())).await.ok()?;
    if route.reached == route.ranks.len() {
        let relays = route.ranks.into_iter().rev().skip(1).collect();
        let proven = timeout(TIMEOUT, answer(context, hop, relays)).await.ok()??;
        context.proven(proven).await;
        return Some(());
    }
    let onward = match os::reserve_descriptors(8) {
        Ok(()) => extend(context, route).await,
        Err(fault) => Err(fault.text.replace("\n  ", "; ")),
    };
    match onward {
        Ok(mut next) => {
            let (near, far) = (&mut hop.connection, &mut next.connection);
            let copied = copy_bidirectional_with_sizes(near, far, BUFFER_BYTES, BUFFER_BYTES);
            copied.await.ok().map(drop)
        }
        Err(why) => codec::write(&mut hop.connection, &Err::<(), _>(why)).await.ok(),
    }
}

/// Makes the next hop of `route`, and passes the route on.
async fn extend(context: &Context, route: Route) -> Result<Proven, String> {
    let (dialler, next) = (&context.dialler, route.ranks[route.reached]);
    if next == dialler.me {
        return Err("a malformed route".into());
    }
    let number = u64::from_le_bytes(os::random().map_err(|error| error.to_string())?);
    let (reply, hop) = oneshot::channel();
    context.report(DialEvent::NeedHop(next, Purpose::Hop(number), reply)).await;
    let hop = hop.await.map_err(|_| format!("{} has died or left", dialler.roster.name(next)))?;
    let mut hop = hop.map_err(|fault| text::printable(&fault.text.replace("\n  ", "; "), 1024))?;
    codec::write(&mut hop.connection, &route).await.map_err(|error| error.to_string())?;
    Ok(hop)
}

async fn answer(context: &Context, hop: Proven, relays: Vec<u32>) -> Option<Proven> {
    let (mut connection, began) = (hop.connection, clock::now());
    let (hello, session) = handshake::accept(&mut connection, &context.dialler.key).await.ok()?;
    let arrival = Accepted { connection, hello, session }.into_rank().ok()?;
    let proven = context.dialler.answer(arrival).await?;
    let path = format!("{}, {}", hop.path, describe(&relays));
    let round_trip = (clock::since(began) / 2).min(LONGEST_ROUND_TRIP);
    Some(Proven { path, relays, rail: hop.rail, round_trip, ..proven })
}

fn describe(relays: &[u32]) -> String {
    let ranks: Vec<_> = relays.iter().map(|rank| format!("rank {rank}")).collect();
    format!("through {}", ranks.join(" and "))
}
