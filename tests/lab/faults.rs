//! Network faults in a running cluster. A fault lasts until it is lifted, or until the cluster ends.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::Lab;
use super::namespace::Namespace;
use super::wiring::Port;

/// A fault that is in effect. Dropping it leaves it so.
pub struct Fault<'a> {
    /// The scripts that lift it, and where each runs.
    undo: Vec<(&'a Namespace, String)>,
}

/// An established TCP connection, as one of its hosts sees it.
#[derive(Clone, Copy, Debug)]
pub struct Connection {
    /// The payload that it has carried, both ways together.
    pub bytes: usize,
    local_port: u16,
    remote_port: u16,
}

impl Fault<'_> {
    pub fn lift(self) {
        self.undo.iter().for_each(|(space, script)| run(space, script));
    }

    /// Joins two faults, so that they are lifted together.
    pub fn and(mut self, other: Self) -> Self {
        self.undo.extend(other.undo);
        self
    }
}

impl Lab {
    /// Makes the switch drop all frames to and from an interface, which keeps its carrier.
    pub fn cut(&self, host: &str, nic: &str) -> Fault<'_> {
        let Port { name, bridge, .. } = self.port(host, nic);
        self.change_port(name, "nomaster", &format!("master {bridge}"))
    }

    /// Takes an interface's carrier away, as pulling its cable does.
    pub fn unplug(&self, host: &str, nic: &str) -> Fault<'_> {
        self.change_port(&self.port(host, nic).name, "down", "up")
    }

    /// Drops all TCP between two hosts, on every interface.
    pub fn block(&self, one: &str, other: &str) -> Fault<'_> {
        self.partition(&[one], &[other])
    }

    /// Drops all TCP between two sets of hosts.
    pub fn partition(&self, near: &[&str], far: &[&str]) -> Fault<'_> {
        self.filter_between(near, far, "meta l4proto tcp drop")
    }

    /// Answers all TCP between two hosts with resets, on every interface.
    pub fn reject(&self, one: &str, other: &str) -> Fault<'_> {
        // Each host must let the other's resets in, or the fault would be a silent one.
        self.filter_between(&[one], &[other], "tcp flags & rst == 0 reject with tcp reset")
    }

    /// Drops a random share of the packets that arrive at a host. [`Lab::counted_packets`] counts them.
    /// A batch of segments is dropped whole, unless its sender has [`Host::no_offload`](super::Host::no_offload).
    pub fn lose_packets(&self, host: &str, percent: usize) -> Fault<'_> {
        let rule = format!("iifname != lo numgen random mod 100 < {percent} counter drop");
        self.filter_input(host, &[rule])
    }

    /// Drops the long packets that arrive at an interface, as a switch with a smaller MTU does.
    pub fn lose_long_packets(&self, host: &str, nic: &str) -> Fault<'_> {
        self.filter_input(host, &[format!("iifname {nic} meta length gt 1000 drop")])
    }

    /// Drops the next SYN that arrives at a host. [`Lab::counted_packets`] counts it.
    pub fn lose_next_syn(&self, host: &str) -> Fault<'_> {
        let syn = "iifname != lo tcp flags & (syn | ack) == syn";
        self.filter_input(host, &[format!("{syn} numgen inc mod 1000000 == 0 counter drop")])
    }

    /// A host's established TCP connections, with the one that has carried most first.
    pub fn connections(&self, host: &str) -> Vec<Connection> {
        let table = self.shell(host, "ss --tcp --info --numeric -H --oneline state established");
        let mut connections: Vec<_> = table.lines().map(Connection::parse).collect();
        connections.sort_by_key(|connection| std::cmp::Reverse(connection.bytes));
        connections
    }

    /// Aborts connections at `host`, which sends their other ends a reset. Returns how many still existed.
    /// That is none if the kernel lacks `CONFIG_INET_DIAG_DESTROY`.
    pub fn reset(&self, host: &str, connections: &[Connection]) -> usize {
        let filters: Vec<_> = connections.iter().map(Connection::filter).collect();
        if filters.is_empty() { 0 } else { self.abort(host, &filters.join(" or ")) }
    }

    /// The same for all of a host's established connections.
    pub fn reset_all(&self, host: &str) -> usize {
        self.abort(host, "sport != :0")
    }

    fn abort(&self, host: &str, filter: &str) -> usize {
        let command = format!("ss --kill --tcp --numeric -H state established '{filter}'");
        self.shell(host, &command).lines().count()
    }

    fn change_port(&self, port: &str, change: &str, undo: &str) -> Fault<'_> {
        let switches = self.switches.as_ref().unwrap();
        run(switches, &format!("ip link set {port} {change}"));
        Fault { undo: vec![(switches, format!("ip link set {port} {undo}"))] }
    }

    fn filter_between(&self, near: &[&str], far: &[&str], action: &str) -> Fault<'_> {
        let filter = |host, senders: &[&str]| {
            let ports = self.ports.iter().filter(|port| senders.contains(&port.host.as_str()));
            let rules = ports.flat_map(|port| &port.addresses).map(|address| {
                let family = if address.contains(':') { "ip6" } else { "ip" };
                format!("{family} saddr {address} {action}")
            });
            self.filter_input(host, &rules.collect::<Vec<_>>())
        };
        let faults = near.iter().map(|host| filter(host, far));
        faults.chain(far.iter().map(|host| filter(host, near))).reduce(Fault::and).unwrap()
    }

    /// Each fault has a table of its own, so that faults can overlap.
    fn filter_input(&self, host: &str, rules: &[String]) -> Fault<'_> {
        static TABLES: AtomicUsize = AtomicUsize::new(0);
        let table = format!("inet fault{}", TABLES.fetch_add(1, Relaxed));
        let mut commands = vec![
            format!("add table {table}"),
            format!("add chain {table} input {{ type filter hook input priority 0; }}"),
        ];
        commands.extend(rules.iter().map(|rule| format!("add rule {table} input {rule}")));
        self.shell(host, &format!("nft '{}'", commands.join("; ")));
        Fault { undo: vec![(self.host(host), format!("nft delete table {table}"))] }
    }

    fn port(&self, host: &str, nic: &str) -> &Port {
        let port = self.ports.iter().find(|port| port.host == host && port.nic == nic);
        port.unwrap_or_else(|| panic!("{host} has no interface {nic}"))
    }
}

impl Connection {
    /// A row of `ss` has two queue lengths, the two addresses, and then the counters that are not zero.
    fn parse(row: &str) -> Self {
        let words: Vec<_> = row.split_whitespace().collect();
        let port = |address: &str| address.rsplit(':').next().unwrap().parse().unwrap();
        let counter = |name: &str| {
            let value = words.iter().find_map(|word| word.strip_prefix(name));
            value.map_or(0, |value| value.parse::<usize>().unwrap())
        };
        let bytes = counter("bytes_acked:") + counter("bytes_received:");
        Self { bytes, local_port: port(words[2]), remote_port: port(words[3]) }
    }

    fn filter(&self) -> String {
        format!("( sport = :{} and dport = :{} )", self.local_port, self.remote_port)
    }
}

fn run(space: &Namespace, script: &str) {
    space.shell(script).unwrap_or_else(|why| panic!("{why}"));
}
