//! The clusters: their wiring, their wire limits and their targets.

use clap::ValueEnum;

use crate::common::MIB;
use crate::lab::daemons::Daemon;
use crate::lab::{Host, Lab, Traffic, Uplink};

/// A full frame's TCP payload, as a share of what the shaper counts.
const PAYLOAD_SHARE: f64 = 1448.0 / 1514.0;
const RAIL_MBPS: [u32; 2] = [1000, 250];
/// The Ethernet beside the cables of `ring`, and the Wi-Fi of `cable`.
const SLOW_MBPS: u32 = 100;
/// The hosts of `ring` in the order of their cables. Neighbouring ranks are mostly not joined.
const RING: [usize; 4] = [0, 2, 1, 3];
const RACKS: [&str; 2] = ["even", "odd"];

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Shape {
    Flat,
    Rails,
    Racks,
    Hosts,
    Gateway,
    Ring,
    Cable,
    Vpn,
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
            target_share: 0.97,
            target_over_gloo: None,
        };
        let pair = Cluster { hosts: 2, ranks: 2, parties: 2, target_share: 0.95, ..flat };
        match self {
            Self::Flat => Cluster { target_over_gloo: Some(1.02), ..flat },
            Self::Rails => Cluster {
                name: "rails",
                summary: "4 hosts at 1 Gbit/s and 250 Mbit/s",
                tightest_mbps: RAIL_MBPS.iter().sum(),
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
                target_share: 0.92,
                ..flat
            },
            Self::Hosts => Cluster {
                name: "hosts",
                summary: "3 hosts of 2 ranks at 1 Gbit/s",
                hosts: 3,
                ranks: 6,
                parties: 3,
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
                target_share: 0.95,
                ..flat
            },
            Self::Ring => Cluster {
                name: "ring",
                summary: "4 hosts with two 1 Gbit/s cables each, beside 100 Mbit/s",
                tightest_mbps: 2000,
                target_share: 0.90,
                ..flat
            },
            Self::Cable => Cluster {
                name: "cable",
                summary: "2 hosts, a link-local 1 Gbit/s cable beside 100 Mbit/s Wi-Fi",
                ..pair
            },
            Self::Vpn => Cluster {
                name: "vpn",
                summary: "2 hosts, a 1 Gbit/s LAN and a VPN over it",
                ..pair
            },
        }
    }
}

impl Cluster {
    /// The lab, and the programs that are part of its network.
    pub fn build(&self) -> Option<(Lab, Vec<Daemon>)> {
        let uplink = Uplink { switches: RACKS, rate_mbps: self.tightest_mbps };
        let uplinks = Vec::from_iter((self.shape == Shape::Racks).then_some(uplink));
        let lab = Lab::with_uplinks((0..self.hosts).map(|host| self.host_config(host)), &uplinks)?;
        let vpn = |host: usize| {
            Daemon::vpn(&lab, &host_name(host), &(address(8, host) + "/24"), &address(0, 1 - host))
        };
        let daemons =
            (0..2).filter(|_| self.shape == Shape::Vpn).map(vpn).collect::<Option<_>>()?;
        Some((lab, daemons))
    }

    pub fn host_of(&self, rank: usize) -> String {
        host_name(rank % self.hosts)
    }

    /// The interfaces of a rank's host that the peers are given, the fastest first. They are on networks that join all
    /// hosts, since the peers cannot follow cables.
    pub fn nics_of(&self, rank: usize) -> &'static [&'static str] {
        match (self.shape, rank) {
            (Shape::Rails, _) | (Shape::Gateway, 0) => &["eth0", "eth1"],
            _ => &["eth0"],
        }
    }

    /// How many interfaces a peer is given on every host.
    pub fn common_nics(&self) -> usize {
        self.nics_of(1).len()
    }

    /// The most paths that ringway should stripe a link over.
    pub fn rails(&self) -> usize {
        if matches!(self.shape, Shape::Rails | Shape::Ring | Shape::Cable) { 2 } else { 1 }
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
        let (names, together) = match self.shape {
            Shape::Ring => (Some(&["next", "previous", "eth0"][..]), 3),
            Shape::Cable => (Some(&["eth0", "wlan0"][..]), 2),
            _ => (None, self.common_nics()),
        };
        let nics = |host| -> Vec<_> {
            let names = names.unwrap_or(self.nics_of(host));
            names.iter().map(|nic| lab.traffic(&host_name(host), nic)).collect()
        };
        let all: Vec<Traffic> = match self.shape {
            Shape::Racks => vec![lab.uplink_traffic(0)],
            _ => (0..self.hosts).flat_map(nics).collect(),
        };
        let both_ways = |link: &[Traffic]| {
            let (sent, received) = link.iter().map(|rail| (rail.sent, rail.received)).unzip();
            [sent, received]
        };
        all.chunks(together).flat_map(both_ways).collect()
    }

    fn host_config(&self, index: usize) -> Host {
        let plug = |host: Host, nic, switch, network, mbps| {
            host.nic(nic, switch, address(network, index) + "/24").rate(mbps)
        };
        let (host, side, mbps) = (Host::new(host_name(index)), index % 2, self.tightest_mbps);
        let host = match self.shape {
            Shape::Flat | Shape::Hosts | Shape::Vpn => plug(host, "eth0", "lan", 0, mbps),
            Shape::Rails => {
                plug(plug(host, "eth0", "fast", 0, RAIL_MBPS[0]), "eth1", "slow", 1, RAIL_MBPS[1])
            }
            Shape::Racks => plug(host, "eth0", RACKS[side], 0, 2000),
            Shape::Gateway if index == 0 => {
                plug(plug(host, "eth0", "east", 0, mbps), "eth1", "west", 1, mbps)
            }
            Shape::Gateway => plug(host, "eth0", ["east", "west"][side], side, mbps),
            Shape::Ring => {
                let place = RING.iter().position(|&one| one == index).unwrap();
                let cable = |host: Host, (nic, number): (&str, usize)| {
                    host.nic(nic, &format!("cable{number}"), address(1 + number, index) + "/24")
                        .rate(mbps / 2)
                };
                let cables = [("next", place), ("previous", (place + 3) % 4)];
                cables.into_iter().fold(plug(host, "eth0", "lan", 0, SLOW_MBPS), cable)
            }
            Shape::Cable => plug(host, "wlan0", "air", 0, SLOW_MBPS)
                .nic("eth0", "cable", format!("169.254.7.{}/16", index + 1))
                .rate(mbps),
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

fn address(network: usize, host: usize) -> String {
    format!("10.{network}.0.{}", host + 1)
}

fn host_name(index: usize) -> String {
    format!("node{index}")
}
