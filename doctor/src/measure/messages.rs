//! What the ranks exchange through the rendezvous.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use ringway_base::{Fault, FaultKind, codec};
use ringway_control::Roster;
use ringway_control::roster::Profile;

use super::TIMEOUTS;
use crate::cluster::Cluster;
use crate::evidence::{Evidence, Observation, Pair};
use crate::facts::Facts;

/// What rank 0 sends to all: the roster and the facts, `all_pairs`, the time left, and the whole timeout.
type Table = ((Roster, Vec<Option<Facts>>), bool, Duration, Duration);
/// Each with its network and its path.
pub type Observations = Vec<(usize, Pair, Observation)>;

/// Compiles the roster. A rank that sent nothing gets a placeholder entry, and no facts.
pub fn compile(payloads: Vec<Vec<u8>>) -> (Roster, Vec<Option<Facts>>) {
    let read = |payload: &Vec<u8>| match codec::decode::<(Profile, Facts)>(payload) {
        Ok((profile, facts)) => (profile, Some(facts)),
        Err(_) => (Profile::alone(), None),
    };
    let (profiles, facts) = payloads.iter().map(read).unzip();
    (Roster::compile(profiles), facts)
}

/// The cluster in rank 0's table for a job of `size` ranks, the time left, and the whole timeout.
pub fn read_table(table: &[u8], size: u32) -> Result<(Cluster, Duration, Duration), Fault> {
    let ((roster, facts), all_pairs, left, timeout): Table =
        codec::decode(table).map_err(malformed)?;
    let roster = Arc::new(Roster::decode(&codec::encode(&roster), size)?);
    if facts.len() != size as usize {
        return Err(malformed("facts of the wrong number of ranks"));
    }
    Ok((Cluster::new(roster, facts, all_pairs), left.min(*TIMEOUTS.end()), timeout))
}

/// What rank 0 sends to all after a step: their observations, the ranks that sent none, and whether time is up.
pub fn combine(payloads: Vec<Vec<u8>>, is_late: bool) -> Vec<u8> {
    let (mut all, mut missing) = (Observations::new(), Vec::new());
    for (rank, payload) in (0u32..).zip(payloads) {
        match codec::decode::<Observations>(&payload) {
            Ok(observations) => all.extend(observations),
            Err(_) => missing.push(rank),
        }
    }
    codec::encode(&(all, missing, is_late))
}

/// Takes in what [`combine`] made, apart from the paths and ranks that `cluster` does not have.
pub fn read_combined(
    combined: &[u8],
    cluster: &Cluster,
    evidence: &mut Evidence,
    missing: &mut BTreeSet<u32>,
) -> Result<(), Fault> {
    let (observations, ranks, is_late): (Observations, Vec<u32>, bool) =
        codec::decode(combined).map_err(malformed)?;
    for (network, pair, observation) in
        observations.into_iter().filter(|(network, pair, _)| cluster.has(*network, *pair))
    {
        evidence.add(network, pair, observation);
    }
    missing.extend(ranks.into_iter().filter(|&rank| rank < cluster.roster.size()));
    evidence.cut_short |= is_late;
    Ok(())
}

fn malformed(what: impl std::fmt::Display) -> Fault {
    Fault::new(FaultKind::Protocol, format!("rank 0 sent {what}")).blaming(0)
}
