//! The five clusters: their wiring, their wire limits and their targets.

use clap::ValueEnum;

use crate::common::MIB;
use crate::lab::{Host, Lab, Traffic, Uplink};

/// A full frame's TCP payload, as a share of what the shaper counts.
const PAYLOAD_SHARE: f64 = 1448.0 / 1514.0;
const RAIL_MBPS: [u32; 2] = [1000, 250];
const RACKS: [&str; 2] = ["even", "odd"];

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Shape {
    Flat,
    Rails,
    Racks,
    Hosts,
    Gateway,
}

/// Ranks are dealt to the hosts round-robin.
pub struct Cluster {
    pub shape: Shape,
    pub name: &'static str,
    pub summary: &'static str,
    pub hosts: usize,
    pub ranks: usize,
    /// The buffer.
    pub bytes: usize,
    /// How many parties share out the traffic on the tightest links: the k of 2(k-1)/k.
    parties: usize,
    tightest_mbps: u32,
    /// The least share of the wire limit that ringway should reach.
    pub target_share: f64,
    /// The most that ringway's time should be, as a multiple of Gloo's.
    pub target_over_gloo: Option<f64>,
}

impl Shape {
    pub fn cluster(self) -> Cluster {
        let flat = Cluster {
            shape: self,
            name: "flat",
            summary: "4 hosts at 1 Gbit/s",
            hosts: 4,
            ranks: 4,
            bytes: 16 * MIB,
            parties: 4,
            tightest_mbps: 1000,
            target_share: 0.96,
            target_over_gloo: None,
        };
        match self {
            Self::Flat => Cluster { target_over_gloo: Some(1.02), ..flat },
            Self::Rails => Cluster {
                name: "rails",
                summary: "4 hosts at 1 Gbit/s and 250 Mbit/s",
                tightest_mbps: RAIL_MBPS.iter().sum(),
                target_share: 0.90,
                ..flat
            },
            Self::Racks => Cluster {
                name: "racks",
                summary: "2 racks of 3 hosts, a 200 Mbit/s uplink",
                hosts: 6,
                ranks: 6,
                bytes: 8 * MIB,
                parties: 2,
                tightest_mbps: 200,
                target_share: 0.85,
                ..flat
            },
            Self::Hosts => Cluster {
                name: "hosts",
                summary: "3 hosts of 2 ranks at 1 Gbit/s",
                hosts: 3,
                ranks: 6,
                parties: 3,
                target_share: 0.90,
                ..flat
            },
            // Each partition, with the gateway, is an allreduce of three.
            Self::Gateway => Cluster {
                name: "gateway",
                summary: "2 partitions joined by one host, 500 Mbit/s",
                hosts: 5,
                ranks: 5,
                parties: 3,
                tightest_mbps: 500,
                target_share: 0.80,
                ..flat
            },
        }
    }
}

impl Cluster {
    pub fn build(&self) -> Option<Lab> {
        let uplink = Uplink { switches: RACKS, rate_mbps: self.tightest_mbps };
        let uplinks = Vec::from_iter((self.shape == Shape::Racks).then_some(uplink));
        Lab::with_uplinks((0..self.hosts).map(|host| self.host_config(host)), &uplinks)
    }

    pub fn host_of(&self, rank: usize) -> String {
        host_name(rank % self.hosts)
    }

    /// A rank's `RINGWAY_ISLAND`, where nothing else can tell ringway of the islands.
    pub fn island_of(&self, rank: usize) -> Option<&'static str> {
        (self.shape == Shape::Racks).then_some(RACKS[rank % 2])
    }

    /// The interfaces of a rank's host, the fastest first.
    pub fn nics_of(&self, rank: usize) -> &'static [&'static str] {
        match (self.shape, rank) {
            (Shape::Rails, _) | (Shape::Gateway, 0) => &["eth0", "eth1"],
            _ => &["eth0"],
        }
    }

    /// How many paths join two hosts.
    pub fn rails(&self) -> usize {
        if self.shape == Shape::Rails { RAIL_MBPS.len() } else { 1 }
    }

    /// Whether some hosts have no path to each other.
    pub fn is_split(&self) -> bool {
        self.shape == Shape::Gateway
    }

    /// What the busiest of the tightest links must send in a call, whatever the schedule.
    pub fn least_bytes(&self) -> usize {
        2 * (self.parties - 1) * self.bytes / self.parties
    }

    pub fn wire_limit_ms(&self) -> f64 {
        8.0 * self.least_bytes() as f64 / (f64::from(self.tightest_mbps) * 1e3 * PAYLOAD_SHARE)
    }

    /// The kernel's byte counters: for each of the tightest links and each way, one for each rail.
    pub fn counters(&self, lab: &Lab) -> Vec<Vec<usize>> {
        let nics = |host| -> Vec<_> {
            self.nics_of(host).iter().map(|nic| lab.traffic(&host_name(host), nic)).collect()
        };
        let all: Vec<Traffic> = match self.shape {
            Shape::Racks => vec![lab.uplink_traffic(0)],
            _ => (0..self.hosts).flat_map(nics).collect(),
        };
        let both_ways = |link: &[Traffic]| {
            let (sent, received) = link.iter().map(|rail| (rail.sent, rail.received)).unzip();
            [sent, received]
        };
        all.chunks(self.rails()).flat_map(both_ways).collect()
    }

    fn host_config(&self, index: usize) -> Host {
        let address = |network: usize, host: usize| format!("10.{network}.0.{}", host + 1);
        let plug = |host: Host, nic, switch, network, mbps| {
            host.nic(nic, switch, address(network, index) + "/24").rate(mbps)
        };
        let (host, side, mbps) = (Host::new(host_name(index)), index % 2, self.tightest_mbps);
        let host = match self.shape {
            Shape::Flat | Shape::Hosts => plug(host, "eth0", "lan", 0, mbps),
            Shape::Rails => {
                plug(plug(host, "eth0", "fast", 0, RAIL_MBPS[0]), "eth1", "slow", 1, RAIL_MBPS[1])
            }
            Shape::Racks => plug(host, "eth0", RACKS[side], 0, 2000),
            Shape::Gateway if index == 0 => {
                plug(plug(host, "eth0", "east", 0, mbps), "eth1", "west", 1, mbps)
            }
            Shape::Gateway => plug(host, "eth0", ["east", "west"][side], side, mbps),
        };
        // The gateway's name leads to its interface in the asker's partition.
        let network = |other: usize| match (self.is_split(), other) {
            (false, _) => 0,
            (true, 0) => side,
            (true, _) => other % 2,
        };
        (0..self.hosts).fold(host, |host, n| host.resolves(host_name(n), address(network(n), n)))
    }
}

fn host_name(index: usize) -> String {
    format!("node{index}")
}
