//! What a rank has done so far.

use std::time::Duration;

use crate::Transport;

/// A rank's totals since it joined the job, over all of its groups.
///
/// ```
/// let world = ringway::Group::from_env()?;
/// world.barrier()?;
/// let counters = world.counters()?;
/// assert_eq!(counters.calls, 1);
/// println!("waited {:?}", counters.waiting);
/// # Ok::<(), ringway::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Counters {
    /// How many collectives, sends and receives the rank has made or started.
    pub calls: u64,
    /// How long some caller has been blocked while no byte could move.
    pub waiting: Duration,
    /// Its links, in order of peer. A link exists from when it is first needed.
    pub links: Vec<LinkCounters>,
}

/// What has crossed the link to one rank.
///
/// ```
/// for link in ringway::Group::from_env()?.counters()?.links {
///     let sent: u64 = link.rails.iter().map(|rail| rail.sent).sum();
///     println!("{sent} bytes to rank {}", link.peer);
/// }
/// # Ok::<(), ringway::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LinkCounters {
    /// The rank at the other end, numbered within the whole job.
    pub peer: usize,
    /// The paths that make up the link, and then those that it has dropped.
    pub rails: Vec<RailCounters>,
    /// How often the link has moved to new connections: after a failure, or to take a rail back.
    pub repairs: u64,
}

/// What has crossed one path: payload and ringway's headers, but not TCP's.
///
/// ```
/// let links = ringway::Group::from_env()?.counters()?.links;
/// for rail in links.iter().flat_map(|link| &link.rails) {
///     println!("{}: {} out, {} in", rail.path, rail.sent, rail.received);
/// }
/// # Ok::<(), ringway::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RailCounters {
    /// Its interface and addresses, in words.
    pub path: String,
    /// What kind of path it is.
    pub transport: Transport,
    /// Whether the link is using it.
    pub state: RailState,
    /// Bytes to the peer.
    pub sent: u64,
    /// Bytes from the peer.
    pub received: u64,
}

/// Whether a link is using a rail.
///
/// ```
/// let links = ringway::Group::from_env()?.counters()?.links;
/// let mut rails = links.iter().flat_map(|link| &link.rails);
/// assert!(rails.all(|rail| rail.state == ringway::RailState::Up));
/// # Ok::<(), ringway::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RailState {
    /// The link is using the rail.
    Up,
    /// The link has dropped the rail: it has failed, or it stood in for a better one that is back.
    Down,
}
