//! Whether a sample really ran on the links that the cluster is about. Each check returns what is wrong.

use crate::cluster::Cluster;

/// `bytes` is what the kernel counted on the busiest of the tightest links, per call.
pub fn traffic(cluster: &Cluster, bytes: usize) -> Option<String> {
    let least = cluster.least_bytes();
    (bytes < least).then(|| format!("the tightest link carried {bytes} bytes a call, not {least}"))
}

/// `stdout` is that of all ringway's ranks.
pub fn links(cluster: &Cluster, stdout: &str) -> Vec<String> {
    let links = stdout.lines().filter_map(Link::parse);
    let (within, between): (Vec<_>, Vec<_>) =
        links.partition(|link| cluster.host_of(link.rank) == cluster.host_of(link.peer));
    let mut faults =
        Vec::from_iter(all_are("tcp", &between).into_iter().chain(all_are("shm", &within)));
    if cluster.ranks > cluster.hosts && within.is_empty() {
        faults.push("no link joins two ranks of one host".into());
    }
    let most = between.iter().map(|link| link.kinds.len()).max().unwrap_or(0);
    if most != cluster.rails() {
        faults.push(format!("the most rails between hosts is {most}, not {}", cluster.rails()));
    }
    faults
}

fn all_are(kind: &str, links: &[Link<'_>]) -> Option<String> {
    let Link { rank, peer, kinds } = links.iter().find(|l| l.kinds.iter().any(|&k| k != kind))?;
    Some(format!("rank {rank} reaches rank {peer} by {}, not {kind}", kinds.join(" and ")))
}

struct Link<'a> {
    rank: usize,
    peer: usize,
    /// One for each rail.
    kinds: Vec<&'a str>,
}

impl<'a> Link<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let mut words = line.strip_prefix("link ")?.split_whitespace();
        let (rank, peer) = (words.next()?.parse().ok()?, words.next()?.parse().ok()?);
        Some(Self { rank, peer, kinds: words.collect() })
    }
}
