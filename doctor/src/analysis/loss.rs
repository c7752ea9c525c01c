//! Lost packets and long round trips, as TCP has counted them.

use std::collections::{BTreeMap, BTreeSet};

use crate::attribution::{self, Side, attribute};
use crate::cluster::Cluster;
use crate::evidence::{Evidence, Loss, Pair, Sample, quantile};
use crate::names;
use crate::report::{Finding, FindingKind};

/// A path is lossy from this share of its packets on, and this many of them.
const LOSSY_SHARE: f32 = 0.001;
const LEAST_LOST: u32 = 3;
/// With so many lost packets, counting again would change nothing.
const ENOUGH_LOST: u32 = 8;
/// A side with this many paths is also judged by all of them together.
const MANY_PATHS: usize = 16;
/// A round trip is long if it is this many times the usual one, and longer by this much.
const LONG_FACTOR: f32 = 10.0;
const LONG_EXCESS_US: f32 = 1000.0;

pub(super) fn is_lossy(sample: &Sample) -> bool {
    sample.loss.is_some_and(|loss| loss.lost >= LEAST_LOST && share(loss) >= LOSSY_SHARE)
}

/// The paths to count again: those that have lost a few packets, those that share a side with a lossy one and may have
/// been lucky, and those with a long round trip.
pub(crate) fn doubts(cluster: &Cluster, evidence: &Evidence, network: usize) -> Vec<Pair> {
    let (mut senders, mut receivers) = (vec![0; cluster.hosts.len()], vec![0; cluster.hosts.len()]);
    for ((from, to), _) in counted(evidence, network).filter(|(_, loss)| loss.lost > 0) {
        senders[from] += 1;
        receivers[to] += 1;
    }
    let long = long_round_trip(evidence, network);
    let is_doubtful = |&((from, to), loss): &(Pair, Loss)| match loss.lost {
        0 => senders[from] > 1 || receivers[to] > 1 || loss.round_trip_us as f32 > long,
        lost => lost < ENOUGH_LOST && share(loss) >= LOSSY_SHARE / 2.0,
    };
    counted(evidence, network).filter(is_doubtful).map(|(pair, _)| pair).collect()
}

pub(super) fn findings(cluster: &Cluster, evidence: &Evidence, network: usize) -> Vec<Finding> {
    let (mut findings, name) = (Vec::new(), cluster.network_name(network));
    let loss_of = |pair: &Pair| evidence.get(network, *pair)?.loss;
    let sides = lossy_sides(evidence, network);
    let is_bad = |pair, sample| {
        is_lossy(sample) || attribution::sides(pair).iter().any(|side| sides.contains(side))
    };
    let lossy = evidence
        .of(network)
        .filter_map(|(pair, sample)| sample.loss.map(|_| (pair, is_bad(pair, sample))));
    for cause in attribute(lossy) {
        let losses = || cause.paths.iter().filter_map(loss_of);
        let lost: u64 = losses().map(|loss| u64::from(loss.lost)).sum();
        let sent: u64 = losses().map(|loss| u64::from(loss.sent)).sum();
        let text = format!(
            "{name} loses {} of the packets {}: {lost} of {sent}, with no load",
            names::percent(lost as f32 / sent as f32),
            cause.describe(|host| cluster.name(host))
        );
        findings.push(Finding::new(FindingKind::Loss, Some(network), cause.hosts, text));
    }
    let long = long_round_trip(evidence, network);
    for cause in attribute(
        counted(evidence, network).map(|(pair, loss)| (pair, loss.round_trip_us as f32 > long)),
    ) {
        let least = cause
            .paths
            .iter()
            .filter_map(loss_of)
            .map(|loss| loss.round_trip_us)
            .min()
            .unwrap_or(0);
        let text = format!(
            "{name} has long round trips {}: at least {least} us, where others take {:.0} us",
            cause.describe(|host| cluster.name(host)),
            usual_round_trip(evidence, network)
        );
        findings.push(Finding::new(FindingKind::Latency, Some(network), cause.hosts, text));
    }
    findings
}

/// In a large cluster each path gets too few packets to show a light loss, but a third of a lossy side's paths show some.
fn lossy_sides(evidence: &Evidence, network: usize) -> BTreeSet<Side> {
    let mut paths = BTreeMap::<Side, Vec<Loss>>::new();
    for (pair, loss) in counted(evidence, network) {
        attribution::sides(pair)
            .into_iter()
            .for_each(|side| paths.entry(side).or_default().push(loss));
    }
    paths.retain(|_, losses| {
        let sum =
            |count: fn(&Loss) -> u32| losses.iter().map(|loss| count(loss) as f32).sum::<f32>();
        losses.len() >= MANY_PATHS
            && 3 * losses.iter().filter(|loss| loss.lost > 0).count() >= losses.len()
            && sum(|loss| loss.lost) >= LOSSY_SHARE * sum(|loss| loss.sent)
    });
    paths.into_keys().collect()
}

pub(super) fn share(loss: Loss) -> f32 {
    loss.lost as f32 / loss.sent.max(1) as f32
}

fn counted(evidence: &Evidence, network: usize) -> impl Iterator<Item = (Pair, Loss)> {
    evidence.of(network).filter_map(|(pair, sample)| Some((pair, sample.loss?)))
}

fn usual_round_trip(evidence: &Evidence, network: usize) -> f32 {
    quantile(counted(evidence, network).map(|(_, loss)| loss.round_trip_us as f32), 0.25)
        .unwrap_or(0.0)
}

fn long_round_trip(evidence: &Evidence, network: usize) -> f32 {
    let usual = usual_round_trip(evidence, network);
    (usual * LONG_FACTOR).max(usual + LONG_EXCESS_US)
}
