//! Clusters of network namespaces, without root. Include it with `#[path]`, beside `common`.
//!
//! ```ignore
//! let Some(lab) = Lab::new([
//!     Host::new("west").nic("eth0", "left", "10.1.0.1/24"),
//!     Host::new("both").nic("eth0", "left", "10.1.0.2/24").nic("ib0", "right", "10.2.0.2/24"),
//!     Host::new("east").nic("ib0", "right", "10.2.0.3/24").rate(100),
//! ]) else { return };
//! lab.job("10.1.0.2", &["both", "west", "east"]).rank_env(2, "MASTER_ADDR", "10.2.0.2").run(body);
//! assert!(lab.traffic("both", "ib0").sent > 1 << 20);
//! ```
//!
//! An interface is one end of a veth pair. The other end is a port of a bridge, the switch, in a namespace
//! that has no address. Nothing leads out, and no file is written outside the hosts' own mounts.
//!
//! Each rank runs its test again from the start, up to the job. In a rank, a lab therefore builds nothing and its
//! commands do nothing. Put assertions after the job has started.

#![allow(dead_code, reason = "each binary uses a part of this")]

pub mod daemons;
pub mod faults;
mod host;
mod namespace;
pub mod processes;
pub mod ssh;
mod wiring;

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;
use std::sync::OnceLock;

pub use host::Host;
use namespace::Namespace;
pub use wiring::Uplink;
use wiring::{Port, Wiring};

use crate::common::job::{self, Job};
use crate::common::skip;
use crate::common::wait_until;

/// Every job's `MASTER_PORT`. A cluster has all ports to itself.
pub const MASTER_PORT: u16 = 29500;

/// A running cluster. It ends when it is dropped, or when this process does.
#[derive(Default)]
pub struct Lab {
    hosts: BTreeMap<String, Namespace>,
    switches: Option<Namespace>,
    ports: Vec<Port>,
}

/// Bytes through an interface since it was made, headers included.
#[derive(Clone, Copy, Debug)]
pub struct Traffic {
    pub sent: usize,
    pub received: usize,
}

impl Lab {
    /// Builds a cluster. Where this machine cannot, it says so and gives none, or fails if `CI` is set.
    pub fn new(hosts: impl IntoIterator<Item = Host>) -> Option<Self> {
        Self::with_uplinks(hosts, &[])
    }

    /// The same, with cables between switches.
    pub fn with_uplinks(hosts: impl IntoIterator<Item = Host>, uplinks: &[Uplink]) -> Option<Self> {
        if job::in_a_rank() {
            return Some(Self::default());
        }
        if let Some(why) = why_unsupported() {
            skip(&format!("no cluster can be built: {why}"));
            return None;
        }
        let hosts: Vec<_> = hosts.into_iter().collect();
        Some(Self::build(&hosts, uplinks).unwrap_or_else(|why| panic!("{why}")))
    }

    /// A job with a rank on each of `hosts`, which may repeat, and `master` as `MASTER_ADDR`.
    pub fn job(&self, master: &str, hosts: &[impl AsRef<str>]) -> Job {
        let job = Job::new(hosts.len()).env("MASTER_ADDR", master).env("MASTER_PORT", MASTER_PORT);
        if job::in_a_rank() {
            return job;
        }
        hosts.iter().enumerate().fold(job, |job, (rank, host)| {
            let prefix = self.prefix(host.as_ref());
            job.wrap(rank, &prefix.iter().map(String::as_str).collect::<Vec<_>>())
        })
    }

    /// The words that, put before a command, run it on `host` in the same process.
    pub fn prefix(&self, host: &str) -> Vec<String> {
        self.host(host).prefix()
    }

    /// A program to run on `host`. Unlike a rank, it may outlive a test that is killed.
    pub fn command(&self, host: &str, program: &str) -> Command {
        self.host(host).command(program)
    }

    /// Runs a shell script on `host`, asserts that it succeeds, and returns its output.
    pub fn shell(&self, host: &str, script: &str) -> String {
        if job::in_a_rank() {
            return String::new();
        }
        self.host(host).shell(script).unwrap_or_else(|why| panic!("on {host}: {why}"))
    }

    /// The kernel's byte counters for an interface, or for `lo`.
    pub fn traffic(&self, host: &str, nic: &str) -> Traffic {
        Traffic::of(self.host(host), nic).unwrap_or_else(|| panic!("{host} has no interface {nic}"))
    }

    /// The same for an uplink, by its place in the list, as the first of its switches sees it.
    pub fn uplink_traffic(&self, number: usize) -> Traffic {
        Traffic::of(self.switches.as_ref().unwrap(), &format!("uplink{number}a")).unwrap()
    }

    /// How many packets the `counter` statements in a host's nft rules have seen, together.
    pub fn counted_packets(&self, host: &str) -> usize {
        let rules = self.shell(host, "nft list ruleset");
        let counts = rules.split("counter packets ").skip(1);
        counts.map(|rest| rest.split(' ').next().unwrap().parse::<usize>().unwrap()).sum()
    }

    fn host(&self, name: &str) -> &Namespace {
        self.hosts.get(name).unwrap_or_else(|| panic!("the lab has no host {name}"))
    }

    fn build(hosts: &[Host], uplinks: &[Uplink]) -> Result<Self, String> {
        let switches = Namespace::outermost()?;
        let spaces = hosts.iter().map(|_| switches.nested()).collect::<Result<Vec<_>, _>>()?;
        let wiring = Wiring::new(hosts, uplinks);
        switches.shell(&wiring.switches_script(|host| spaces[host].pid()))?;
        for (index, space) in spaces.iter().enumerate() {
            space.shell(&wiring.host_script(index))?;
        }
        // A port learns of its carrier a moment later, and drops frames until then.
        let mut ports = Ok(String::new());
        wait_until("the switch ports are up", || {
            ports = switches.shell("bridge link show");
            !ports.as_ref().is_ok_and(|ports| ports.contains("state disabled"))
        });
        ports?;
        let named: BTreeMap<_, _> = hosts.iter().map(|h| h.name.clone()).zip(spaces).collect();
        assert_eq!(named.len(), hosts.len(), "two hosts have the same name");
        Ok(Self { hosts: named, switches: Some(switches), ports: wiring.ports() })
    }
}

impl Traffic {
    fn of(space: &Namespace, device: &str) -> Option<Self> {
        let table = fs::read_to_string(format!("/proc/{}/net/dev", space.pid())).unwrap();
        let row =
            table.lines().find_map(|row| row.trim().strip_prefix(device)?.strip_prefix(':'))?;
        let columns: Vec<usize> = row.split_whitespace().map(|n| n.parse().unwrap()).collect();
        Some(Self { received: columns[0], sent: columns[8] })
    }
}

/// Why this machine cannot build a small cluster that uses every feature, if it cannot. If it can, then any other
/// cluster that fails to build has a mistake in its description, and the test must not be skipped.
fn why_unsupported() -> &'static Option<String> {
    static OBSTACLE: OnceLock<Option<String>> = OnceLock::new();
    OBSTACLE.get_or_init(|| {
        let host = Host::new("trial").nic("eth0", "lan", "10.0.0.1/24").speed(10).rate(10);
        let host = host.masquerade("eth0").filter("input", "ct state new reject");
        let why = Lab::build(&[host], &[]).err()?;
        let cause = why.lines().next().unwrap_or_default();
        Some(format!("it takes user namespaces, util-linux, iproute2 and nftables ({cause})"))
    })
}
