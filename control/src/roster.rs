//! The roster: who is in the job, and where. Rank 0 compiles it, and every rank holds the same copy.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use bincode::{Decode, Encode};
use ringway_base::{Fault, FaultKind, codec, os, text};
use ringway_transport::interface::{Endpoint, MAX_ENDPOINTS};
use ringway_transport::verbs::Unavailable;
use rustc_hash::FxHashMap;

use crate::port::Port;

/// The most addresses that a rank may advertise beyond its own.
pub const MAX_ADVERTISED: usize = 8;
/// Heartbeats come at least this often, so that a silent control connection is soon replaced.
const SLOWEST_HEARTBEAT: Duration = Duration::from_secs(1);
/// Heartbeats come at most this often.
const FASTEST_HEARTBEAT: Duration = Duration::from_millis(10);

/// The roster.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Roster {
    /// The hosts, in order of their lowest rank.
    pub hosts: Vec<Host>,
    /// The ranks, in order.
    pub members: Vec<Member>,
    /// The interval between heartbeats. It suits the rank with the shortest `RINGWAY_DEAD_AFTER`.
    pub heartbeat: Duration,
}

/// A network stack and the interfaces that are used on it. Ranks of one machine that were given different
/// interfaces have an entry each, with the same `stack`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Host {
    /// The kernel's name for it. It is for messages, and is never resolved.
    pub name: String,
    /// Equal for ranks that reach each other over loopback.
    pub stack: u64,
    /// Its addresses, best first.
    pub endpoints: Vec<Endpoint>,
    /// A digest of its island's label, or 0.
    pub island: u64,
}

/// One rank.
#[derive(Clone, Debug, Default, Encode, Decode)]
pub struct Member {
    /// An index into [`Roster::hosts`].
    pub host: u32,
    /// Its process id.
    pub pid: u32,
    /// Its parent's, unless that is the first process or none.
    pub parent: Option<u32>,
    /// The namespace of that id, if it is known.
    pub pid_namespace: Option<u64>,
    /// The port that it listens on, at each of its host's addresses.
    pub port: u16,
    /// Other addresses that are forwarded to that port.
    pub advertised: Vec<SocketAddr>,
    /// How many ranks each of its cores has to serve, on average.
    pub ranks_per_core: f32,
    /// Whether it shares a CPU quota with more ranks than the quota has cores.
    pub is_throttled: bool,
    /// The kinds of link that it offers.
    pub media: Media,
    /// Whether it listens beyond loopback.
    pub scope: Scope,
    /// Whether its host's label is the user's own, and not the scheduler's.
    pub pins_layout: bool,
}

/// Where a rank listens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub enum Scope {
    /// On its interfaces.
    #[default]
    Network,
    /// On loopback, because it met the others there.
    Loopback,
    /// The same, but the user has named an interface for it.
    LoopbackOrNamed,
    /// On loopback, because the user has named nothing else.
    OnlyLoopback,
}

/// The kinds of link that a rank can have and its user allows.
#[derive(Clone, Copy, Debug, Encode, Decode)]
pub struct Media {
    /// Whether it shares memory with the ranks of its host.
    pub shm: bool,
    /// The speed of its fastest RDMA port in Mbit/s, which may be 0.
    pub verbs: Result<u32, Unavailable>,
    /// Whether data may cross TCP. The control plane and the setting up of links use TCP in any case.
    pub tcp: bool,
    /// How many connections it wants on each pair of interfaces.
    pub streams: u8,
}

impl Default for Media {
    fn default() -> Self {
        Self { shm: false, verbs: Err(Unavailable::default()), tcp: true, streams: 1 }
    }
}

/// What a rank publishes about itself at the rendezvous.
#[derive(Clone, Debug, Default, Encode, Decode)]
pub struct Profile {
    host: Host,
    member: Member,
    /// Equal for ranks that run on one kernel, whatever their namespaces.
    machine: u64,
    namespace: u64,
    /// Its ordinary addresses, used or not.
    addresses: Vec<IpAddr>,
    cores: Vec<u16>,
    quota: Option<os::Quota>,
    dead_after: Option<Duration>,
}

impl Profile {
    /// This process, in a job of one.
    pub fn alone() -> Self {
        let host = Host { name: os::host_name(), ..Host::default() };
        let member = Member { pid: std::process::id(), ..Member::default() };
        Self { host, member, ..Self::default() }
    }

    /// This process, listening at `port`. `all` is every ordinary address that it has, used or not.
    pub fn here(
        port: &Port,
        all: impl Iterator<Item = IpAddr>,
        advertised: Vec<SocketAddr>,
        media: Media,
        dead_after: Option<Duration>,
    ) -> Self {
        let (machine, namespace) = os::identity();
        let Self { host, member, .. } = Self::alone();
        let host = Host { endpoints: port.endpoints.clone(), ..host };
        let member = Member {
            parent: Some(std::os::unix::process::parent_id()).filter(|&pid| pid > 1),
            pid_namespace: os::pid_namespace(),
            port: port.number,
            advertised,
            media,
            ..member
        };
        let addresses = all.take(MAX_ENDPOINTS).collect();
        Self {
            host,
            member,
            machine,
            namespace,
            addresses,
            cores: os::cores(),
            quota: os::quota(),
            dead_after,
        }
    }

    /// Sets the label of this host's island.
    pub fn in_island(mut self, label: Option<&str>) -> Self {
        let label = label.filter(|label| !label.is_empty());
        self.host.island = label.map_or(0, |label| ringway_base::digest(label.as_bytes()));
        self
    }

    /// Sets whether the label is the user's own.
    pub fn pinning_layout(mut self, pins_layout: bool) -> Self {
        self.member.pins_layout = pins_layout;
        self
    }

    /// Sets how long this rank lets another be silent.
    pub fn with_dead_after(self, dead_after: Option<Duration>) -> Self {
        Self { dead_after, ..self }
    }

    /// The addresses that are forwarded to this rank's port.
    pub fn advertised(&self) -> &[SocketAddr] {
        &self.member.advertised
    }

    /// Sets where this rank listens.
    pub fn in_scope(mut self, scope: Scope) -> Self {
        self.member.scope = scope;
        self
    }
}

impl Roster {
    /// The table of these ranks.
    pub fn compile(profiles: Vec<Profile>) -> Self {
        let mut load = FxHashMap::<(u64, u16), f32>::default();
        let mut cgroups = FxHashMap::<(u64, u64), f32>::default();
        for Profile { machine, cores, quota, .. } in &profiles {
            quota.inspect(|quota| *cgroups.entry((*machine, quota.cgroup)).or_default() += 1.0);
            for &core in cores {
                *load.entry((*machine, core)).or_default() += 1.0 / cores.len() as f32;
            }
        }
        let limit = profiles.iter().filter_map(|profile| profile.dead_after).min();
        let heartbeat = limit.map_or(SLOWEST_HEARTBEAT, |limit| limit / 6);
        let mut roster = Self { hosts: Vec::new(), members: Vec::new(), heartbeat };
        let mut indexes = FxHashMap::default();
        let mut stacks = FxHashMap::<(u64, u64), Vec<(u64, Vec<IpAddr>)>>::default();
        for (rank, profile) in (0..).zip(profiles) {
            let Profile { mut host, member, machine, namespace, addresses, cores, quota, .. } =
                profile;
            // Virtual machines restored from one snapshot have the same boot id and namespace, but no address in
            // common. Addresses come and go on a real host too, so one common address is enough to count as one host.
            let known = stacks.entry((machine, namespace)).or_default();
            let same = |(_, theirs): &&(u64, Vec<IpAddr>)| {
                theirs.is_empty()
                    || addresses.is_empty()
                    || theirs.iter().any(|ip| addresses.contains(ip))
            };
            host.stack = known.iter().find(same).map_or(rank, |(stack, _)| *stack);
            if host.stack == rank {
                known.push((rank, addresses));
            }
            let host = *indexes.entry(host).or_insert_with_key(|host| {
                roster.hosts.push(host.clone());
                roster.hosts.len() as u32 - 1
            });
            let total: f32 = cores.iter().map(|&core| load[&(machine, core)]).sum();
            // Round, so that shares that add up to exactly one core do not count as oversubscription.
            let ranks_per_core = (total / cores.len().max(1) as f32 * 64.0).round() / 64.0;
            // All the cgroup's ranks together can keep no more cores busy than they have.
            let is_throttled = quota.is_some_and(|quota| {
                quota.cores * ranks_per_core.max(1.0) < cgroups[&(machine, quota.cgroup)]
            });
            roster.members.push(Member { host, ranks_per_core, is_throttled, ..member });
        }
        roster
    }

    /// Reads the table of a world of `size`, and makes it safe to use and to print.
    pub fn decode(bytes: &[u8], size: u32) -> Result<Self, Fault> {
        let malformed = || Fault::new(FaultKind::Protocol, "the table of members is malformed");
        let mut roster: Self = codec::decode(bytes).map_err(|_| malformed())?;
        let sound = roster.members.len() == size as usize
            && roster.hosts.iter().all(|host| host.endpoints.len() <= MAX_ENDPOINTS)
            && roster.members.iter().all(|member| {
                (member.host as usize) < roster.hosts.len()
                    && member.advertised.len() <= MAX_ADVERTISED
            });
        for host in &mut roster.hosts {
            host.name = text::printable(&host.name, 64);
            for endpoint in &mut host.endpoints {
                endpoint.nic = text::printable(&endpoint.nic, 32);
            }
        }
        roster.heartbeat = roster.heartbeat.clamp(FASTEST_HEARTBEAT, SLOWEST_HEARTBEAT);
        sound.then_some(roster).ok_or_else(malformed)
    }

    /// How many ranks there are.
    pub fn size(&self) -> u32 {
        self.members.len() as u32
    }

    /// A rank's entry.
    pub fn member(&self, rank: u32) -> &Member {
        &self.members[rank as usize]
    }

    /// A rank's host.
    pub fn host(&self, rank: u32) -> &Host {
        &self.hosts[self.member(rank).host as usize]
    }

    /// Whether two ranks share a network stack, and so reach each other over loopback.
    pub fn are_local(&self, a: u32, b: u32) -> bool {
        self.host(a).stack == self.host(b).stack
    }

    /// The same for all ranks whose kernel can tell each of them when another exits, if that is known.
    pub fn process_table(&self, rank: u32) -> Option<(u64, u64)> {
        Some((self.host(rank).stack, self.member(rank).pid_namespace?))
    }

    /// The process that has started every rank, if there is one. It is on rank 0's host.
    pub fn common_parent(&self) -> Option<u32> {
        let origin = |rank| self.process_table(rank).zip(self.member(rank).parent);
        let first = origin(0)?;
        (1..self.size()).all(|rank| origin(rank) == Some(first)).then_some(first.1)
    }

    /// Whether the job has several network stacks.
    pub fn spans_hosts(&self) -> bool {
        self.hosts.iter().any(|host| host.stack != self.hosts[0].stack)
    }

    /// The ranks that are on loopback, and must listen on their interfaces after all. A forwarded port can bring
    /// ranks of several hosts to a rendezvous on loopback. They leave it only if the user has asked for a network, by
    /// naming an interface or by giving some rank another address.
    pub fn leaving_loopback(&self) -> Vec<u32> {
        let has = |scope| self.members.iter().any(|member| member.scope == scope);
        let leaves = |&rank: &u32| {
            matches!(self.member(rank).scope, Scope::Loopback | Scope::LoopbackOrNamed)
        };
        let is_wanted = self.spans_hosts() && (has(Scope::Network) || has(Scope::LoopbackOrNamed));
        (0..self.size()).filter(|rank| is_wanted && leaves(rank)).collect()
    }

    /// The lowest rank of each host.
    pub fn first_ranks(&self) -> Vec<u32> {
        let mut firsts = vec![0; self.hosts.len()];
        (0..self.size()).rev().for_each(|rank| firsts[self.member(rank).host as usize] = rank);
        firsts
    }

    /// The ranks of a host, in order.
    pub fn ranks_on(&self, host: u32) -> impl Iterator<Item = u32> {
        (0..self.size()).filter(move |&rank| self.member(rank).host == host)
    }

    /// The best of the addresses at which a rank listens.
    pub fn address(&self, rank: u32) -> SocketAddr {
        let best = self.host(rank).endpoints.first().map(|endpoint| endpoint.ip);
        SocketAddr::new(best.unwrap_or(Ipv4Addr::LOCALHOST.into()), self.member(rank).port)
    }

    /// One rank by [`name`](Self::name), or several by number. They must ascend.
    pub fn names(&self, ranks: impl IntoIterator<Item = u32>) -> String {
        match &Vec::from_iter(ranks)[..] {
            [rank] => self.name(*rank),
            ranks => text::ranks(ranks.iter().copied()),
        }
    }

    /// The verdict on one of many ranks that were lost at about the time of the verdict `cause`.
    pub fn lost_with(&self, rank: u32, cause: &Fault) -> Fault {
        let text = format!("{} was lost, together with other ranks", self.name(rank));
        Fault::new(FaultKind::RankLost, text)
            .blaming(rank)
            .note(format_args!("at that time, {cause}"))
    }

    /// `rank 6 (node247, pid 9114)`
    pub fn name(&self, rank: u32) -> String {
        format!("rank {rank} ({}, pid {})", self.host(rank).name, self.member(rank).pid)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_share_a_stack_if_they_share_a_namespace_and_any_address() {
        let profile = |namespace, last: &[u8]| Profile {
            namespace,
            addresses: last.iter().map(|&last| IpAddr::from([10, 0, 0, last])).collect(),
            ..Profile::alone()
        };
        let ranks = [profile(1, &[1]), profile(1, &[9, 1]), profile(1, &[2]), profile(2, &[1])];
        let roster = Roster::compile(ranks.into());
        assert_eq!([0, 1, 2, 3].map(|rank| roster.host(rank).stack), [0, 0, 2, 3]);
    }

    #[test]
    fn ranks_are_throttled_if_their_quota_has_fewer_cores_than_they_can_use() {
        let profile = |(cgroup, cores, allowed): (u16, f32, u16)| Profile {
            cores: (0..allowed).map(|core| 100 * cgroup + core).collect(),
            quota: Some(os::Quota { cgroup: cgroup.into(), cores }),
            ..Profile::alone()
        };
        let ranks =
            [(1, 1.5, 64), (1, 1.5, 64), (2, 2.0, 64), (2, 2.0, 64), (3, 1.0, 1), (3, 1.0, 1)];
        let roster = Roster::compile(ranks.map(profile).into());
        let throttled = Vec::from_iter(roster.members.iter().map(|member| member.is_throttled));
        assert_eq!(throttled, [true, true, false, false, false, false]);
    }
}
