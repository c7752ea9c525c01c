//! What the doctor has not tested on a network, or has tested without reaching a judgement.

use std::collections::BTreeSet;

use super::load::Load;
use super::speed::{Speeds, TCP_CEILING_MBPS, Timed};
use crate::evidence::Trial;
use crate::names;

pub(super) fn of_network(speeds: &Speeds<'_>, load: &Load<'_>) -> Vec<String> {
    let Speeds { cluster, evidence, network, usual, .. } = *speeds;
    let (name, mut lines) = (cluster.network_name(network), Vec::new());
    let (probed, working) = (evidence.of(network).count(), evidence.working(network).count());
    let count = |paths: usize| {
        if paths == 1 { format!("1 path of {name}") } else { format!("{paths} paths of {name}") }
    };
    // The interfaces' own verdicts say why an entangled network has few paths.
    if let (unprobed @ 1.., false) =
        (cluster.pairs(network).len().saturating_sub(probed), evidence.entangled.contains(&network))
    {
        lines.push(count(unprobed));
    }
    if working == 0 {
        return lines;
    }
    let uncounted =
        evidence.of(network).filter(|(_, sample)| sample.works() && sample.loss.is_none()).count();
    if cluster.is_verbs(network) {
        lines.push("packet loss over verbs, and the speed of each port by itself".into());
    } else if uncounted > 0 {
        lines.push(format!("packet loss on {}", count(uncounted)));
    }
    if let untimed @ 1.. = evidence.untimed(network).count() {
        lines.push(format!("the speed of {}", count(untimed)));
    }

    let judged = speeds.hosts();
    let timed = evidence.of(network).filter(|(_, sample)| sample.timing().is_some());
    let mut lossy = BTreeSet::from_iter(timed.flat_map(|((from, to), _)| [from, to]));
    lossy.retain(|host| judged.binary_search(host).is_err());
    if !lossy.is_empty() {
        lines.push(format!(
            "the speed of {name} on {}, since packets are lost",
            cluster.names(&lossy)
        ));
    }
    if judged.len() == 2 {
        lines.push(format!("whether {name} is as fast as it should be, since two hosts leave nothing to compare it with"));
    }
    let unjudged = speeds.unjudged_hosts();
    if !unjudged.is_empty() {
        let why = if evidence.cut_short {
            "the deadline came first"
        } else {
            "the processors were the limit"
        };
        lines.push(format!("why {name} seemed slow on {}: {why}", cluster.names(&unjudged)));
    }
    let is_open = |path: &Timed<'_>| !speeds.stands(path) && !load.explains(path.pair);
    if let open @ 1.. = speeds.slow_paths().filter(is_open).count() {
        lines.push(format!(
            "why {} seemed slow: the processors or other transfers may have been the limit",
            count(open)
        ));
    }
    if usual > TCP_CEILING_MBPS && !cluster.is_verbs(network) {
        lines.push(format!(
            "the speed of {name} beyond the {} that one connection reaches",
            names::speed(usual)
        ));
    }

    let loaded = evidence.of(network).filter(|(_, sample)| sample.of(Trial::Loaded).is_some());
    let loaded = BTreeSet::from_iter(loaded.flat_map(|((from, to), _)| [from, to]));
    let idle =
        Vec::from_iter(cluster.members(network).into_iter().filter(|host| !loaded.contains(host)));
    if load.is_cpu_bound() {
        lines.push(format!("{name} under full load: the processors were the limit"));
    } else if loaded.is_empty() {
        lines.push(format!("{name} under load, which takes four sound hosts and no slow uplink"));
    } else if !idle.is_empty() {
        lines.push(format!("{name} under load from {}", cluster.names(&idle)));
    }
    lines
}
