//! Explaining bad paths by as few hosts as possible, each with the direction in which it is bad.

use std::collections::{BTreeMap, BTreeSet};

use crate::evidence::Pair;
use crate::names;

/// Some of the bad paths, and what they have in common.
pub(crate) struct Cause {
    pub(crate) scope: Scope,
    /// The hosts to look at, in order.
    pub(crate) hosts: Vec<usize>,
    pub(crate) paths: Vec<Pair>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Scope {
    Everywhere,
    BothWays,
    Sending,
    Receiving,
    /// Paths that no host explains.
    Paths,
}

/// A host, and whether it is the sender.
pub(crate) type Side = (usize, bool);

/// The two sides that a path crosses.
pub(crate) fn sides((from, to): Pair) -> [Side; 2] {
    [(from, true), (to, false)]
}

/// Explains the paths that are marked as bad among those that were judged. A side of a host is a cause if it has several
/// paths, and three quarters of them are bad.
pub(crate) fn attribute(judged: impl IntoIterator<Item = (Pair, bool)>) -> Vec<Cause> {
    let judged = Vec::from_iter(judged);
    let bad = Vec::from_iter(judged.iter().filter(|(_, is_bad)| *is_bad).map(|(pair, _)| *pair));
    if bad.len() == judged.len() && bad.len() > 2 {
        return vec![Cause::of_paths(Scope::Everywhere, bad)];
    }
    let mut peers = BTreeMap::<Side, (Vec<Side>, usize)>::new();
    for (pair, is_bad) in judged {
        let [near, far] = sides(pair);
        for (side, other) in [(near, far), (far, near)] {
            let (bad_peers, all) = peers.entry(side).or_default();
            bad_peers.extend(is_bad.then_some(other));
            *all += 1;
        }
    }
    peers.retain(|_, (bad_peers, all)| *all > 1 && 4 * bad_peers.len() >= 3 * *all);
    // A side is no cause if all its bad paths have another.
    let mut guilty = BTreeSet::from_iter(peers.keys().copied());
    for (side, (bad_peers, _)) in &peers {
        if bad_peers.iter().all(|other| guilty.contains(other)) {
            guilty.remove(side);
        }
    }
    let mut causes = by_direction(&guilty);
    let mut rest = Vec::new();
    for pair in bad {
        let side = sides(pair).into_iter().find(|side| guilty.contains(side));
        let cause =
            side.and_then(|(host, _)| causes.iter_mut().find(|cause| cause.hosts.contains(&host)));
        cause.map_or(&mut rest, |cause| &mut cause.paths).push(pair);
    }
    causes.push(Cause::of_paths(Scope::Paths, rest));
    causes.retain(|cause| !cause.paths.is_empty());
    causes
}

/// Groups the hosts of `sides` by their directions. The causes have no paths yet.
pub(crate) fn by_direction(sides: &BTreeSet<Side>) -> Vec<Cause> {
    let mut scopes = BTreeMap::<_, Vec<usize>>::new();
    for &(host, sends) in sides {
        match (sends, sides.contains(&(host, !sends))) {
            (true, true) => scopes.entry(Scope::BothWays).or_default().push(host),
            (true, false) => scopes.entry(Scope::Sending).or_default().push(host),
            (false, false) => scopes.entry(Scope::Receiving).or_default().push(host),
            (false, true) => {}
        }
    }
    scopes.into_iter().map(|(scope, hosts)| Cause { scope, hosts, paths: Vec::new() }).collect()
}

impl Cause {
    pub(crate) fn of_paths(scope: Scope, paths: Vec<Pair>) -> Self {
        let hosts = BTreeSet::from_iter(paths.iter().flat_map(|&(from, to)| [from, to]));
        Self { scope, hosts: Vec::from_iter(hosts), paths }
    }

    /// `to node03`, or `from node01 to node02`.
    pub(crate) fn describe<'a>(&self, name: impl Fn(usize) -> &'a str) -> String {
        let hosts = names::hosts(self.hosts.iter().map(|&host| name(host)));
        match (self.scope, &self.paths[..]) {
            (Scope::Everywhere, _) => format!("on all paths among {hosts}"),
            (Scope::BothWays, _) => format!("to and from {hosts}"),
            (Scope::Sending, _) => format!("from {hosts}"),
            (Scope::Receiving, _) => format!("to {hosts}"),
            (_, &[(from, to)]) => format!("from {} to {}", name(from), name(to)),
            (_, &[(a, b), other]) if other == (b, a) => {
                format!("between {} and {}", name(a), name(b))
            }
            (_, paths) => {
                let (from, to) = (name(paths[0].0), name(paths[0].1));
                format!("on {} paths among {hosts}, such as from {from} to {to}", paths.len())
            }
        }
    }
}

#[test]
fn bad_paths_are_put_down_to_the_fewest_hosts() {
    let explain = |hosts: usize, is_bad: fn(usize, usize) -> bool| {
        let pairs =
            (0..hosts).flat_map(|a| (0..hosts).filter(move |&b| a != b).map(move |b| (a, b)));
        let causes = attribute(pairs.map(|(from, to)| ((from, to), is_bad(from, to))));
        Vec::from_iter(causes.iter().map(|cause| cause.describe(|host| &"abcde"[host..=host])))
    };
    assert_eq!(explain(3, |_, to| to > 0), ["to b,c"]);
    assert_eq!(
        explain(5, |from, to| from == 1 || to == 1 || from == 4),
        ["to and from b", "from e"]
    );
    assert_eq!(explain(5, |from, to| to == 2 || from + to == 1), ["to c", "between a and b"]);
    assert_eq!(explain(2, |from, _| from == 1), ["from b to a"]);
    assert_eq!(explain(3, |_, _| true), ["on all paths among a,b,c"]);
    assert!(explain(4, |_, _| false).is_empty());
}
