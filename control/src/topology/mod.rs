//! Which hosts reach which. Rank 0 draws the picture from probes, and every rank holds the same.
//!
//! A **network** is a set of addresses joined by proven paths, whatever their subnet masks say. Two
//! hosts reach each other if they share a network on which at least one of them accepts connections,
//! unless that very pair was probed and had no path. An **island** is a set of hosts that are on the
//! same networks.

mod chart;
mod islands;
mod routes;
mod summary;
mod survey;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use bincode::{Decode, Encode};
pub use chart::TopologyBuilder;
pub use islands::Islands;
#[cfg(fuzzing)]
pub use survey::fuzz_report;
pub use survey::survey;

use ringway_base::{Fault, FaultKind, codec};

use crate::Roster;
use crate::dial::{Candidate, Miss};

/// The picture. Hosts are numbered as in [`Roster::hosts`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Topology {
    /// For each host, one for each endpoint, and a last one for its advertised addresses.
    places: Vec<Vec<Place>>,
    /// Pairs, lower host first, that were probed and have no path either way.
    cut: BTreeSet<(u32, u32)>,
    /// Unless all hosts reach each other, a tree of pairs that do: each host's parent, or the host
    /// itself for a root. The control plane includes it, and so is connected without relays.
    parents: Vec<u32>,
    /// How many rounds of probes it is drawn from.
    rounds: u32,
    /// Whether it takes another.
    unsettled: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
struct Place {
    network: Option<u32>,
    /// Whether a probe has got through to it. One behind NAT can only dial out.
    accepts: bool,
    /// Why a probe from it failed, if one did.
    miss: Option<Miss>,
}

impl Topology {
    /// The picture before any probe. It is already settled if all ranks are on one host.
    pub fn blank(roster: &Roster) -> Self {
        let places =
            roster.hosts.iter().map(|host| vec![Place::default(); host.endpoints.len() + 1]);
        let unsettled = roster.hosts.iter().any(|host| host.stack != roster.hosts[0].stack);
        Self { places: places.collect(), unsettled, ..Self::default() }
    }

    /// Reads a picture of `roster`, and makes it safe to use.
    pub fn decode(bytes: &[u8], roster: &Roster) -> Result<Self, Fault> {
        let hosts = &roster.hosts;
        let sound = |topology: &Self| {
            topology.places.len() == hosts.len()
                && topology
                    .places
                    .iter()
                    .zip(hosts)
                    .all(|(p, host)| p.len() == host.endpoints.len() + 1)
                && [0, hosts.len()].contains(&topology.parents.len())
                && topology.parents.iter().all(|&parent| (parent as usize) < hosts.len())
                && !(topology.unsettled && topology.rounds >= chart::MAX_ROUNDS)
        };
        let mut topology = codec::decode(bytes).ok().filter(sound).ok_or_else(|| {
            Fault::new(FaultKind::Protocol, "the picture of the networks is malformed")
        })?;
        for place in topology.places.iter_mut().flatten() {
            place.miss = place.miss.take().map(Miss::sanitized);
        }
        Ok(topology)
    }

    /// Whether it takes another round of probes.
    pub fn is_unsettled(&self) -> bool {
        self.unsettled
    }

    /// Whether every host reaches every other.
    pub fn is_flat(&self) -> bool {
        self.parents.is_empty()
    }

    /// Whether one network joins the two ends of a candidate between `hosts`, in its direction.
    pub(crate) fn carries(&self, (near, far): (u32, u32), candidate: &Candidate) -> bool {
        let Some(from) = candidate.from else { return false };
        let (from, to) = (self.place(near, Some(from)), self.place(far, candidate.to));
        to.accepts
            && from.network == to.network
            && !self.cut.contains(&(near.min(far), near.max(far)))
    }

    /// Why a probe from a host's endpoint failed, if one did.
    pub(crate) fn miss(&self, host: u32, endpoint: usize) -> Option<&Miss> {
        self.place(host, Some(endpoint)).miss.as_ref()
    }

    fn place(&self, host: u32, endpoint: Option<usize>) -> &Place {
        let places = &self.places[host as usize];
        &places[endpoint.unwrap_or(places.len() - 1)]
    }

    /// Whether two hosts have a path between them, in either direction.
    fn direct(&self, a: u32, b: u32, roster: &Roster) -> bool {
        let joins = |near: &Place| {
            let same = |far: &Place| far.network == near.network && (near.accepts || far.accepts);
            near.network.is_some() && self.places[b as usize].iter().any(same)
        };
        roster.hosts[a as usize].stack == roster.hosts[b as usize].stack
            || (self.places[a as usize].iter().any(joins)
                && !self.cut.contains(&(a.min(b), a.max(b))))
    }

    fn hosts(&self) -> std::ops::Range<u32> {
        0..self.places.len() as u32
    }
}
