//! Random clusters with random faults, each of which follows from a seed.

use crate::common::noise;
use crate::lab::{Host, Lab, Uplink};

const RACKS: [&str; 2] = ["left", "right"];
const RAILS: [&str; 3] = ["lan", "second", "third"];

#[derive(Debug)]
pub struct Cluster {
    /// They are numbered from 1.
    pub hosts: usize,
    rails: usize,
    shares_subnet: bool,
    mbps: u32,
    /// If rail 0 has two switches, that of each host.
    racks: Vec<usize>,
    pub faults: Vec<Fault>,
}

#[derive(Clone, Copy, Debug)]
pub struct Fault {
    pub kind: Kind,
    pub host: usize,
    pub rail: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Loss { percent: u32, way: Way },
    Slow { percent: u32, way: Way },
    DeadCable,
    Unplugged,
    NarrowPort,
    Firewall,
    BlockedPair { other: usize },
    Duplicate { other: usize },
    Oversubscribed,
    SlowUplink,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Way {
    Sending,
    Receiving,
    Both,
}

struct Random(usize, usize);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.1 += 1;
        (noise(0, self.1, noise(1, self.0, 0) as u32 as usize) >> 8) as usize % bound
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}

impl Cluster {
    /// A faulty cluster has one to three faults. Each is on hosts of its own, and at least half of the hosts have none.
    pub fn new(seed: usize, is_faulty: bool) -> Self {
        let mut random = Random(2 * seed + usize::from(is_faulty), 0);
        let has_racks = random.below(3) == 0;
        let hosts = if has_racks { 8 } else { 4 + random.below(5) };
        let mut order = Vec::from_iter(1..=hosts);
        (1..hosts).for_each(|last| order.swap(last, random.below(last + 1)));
        let is_in_order = random.below(2) == 0;
        let rack = |host: usize| {
            usize::from(if is_in_order { host > 4 } else { order[..4].contains(&host) })
        };
        let mut cluster = Self {
            hosts,
            rails: random.pick(&[1, 1, 2, 2, 3]).min(if hosts > 6 { 2 } else { 3 }),
            shares_subnet: random.below(2) == 0,
            mbps: random.pick(&[100, 200, 300]),
            racks: (1..=hosts).filter(|_| has_racks).map(rack).collect(),
            faults: Vec::new(),
        };
        let count = if is_faulty { 1 + random.below(3) } else { 0 };
        let mut free =
            Vec::from_iter((0..hosts / 2).map(|_| order.swap_remove(random.below(order.len()))));
        if has_racks && count > 0 && random.below(3) > 0 {
            let kind = random.pick(&[Kind::Oversubscribed, Kind::SlowUplink]);
            cluster.faults.push(Fault { kind, host: 0, rail: 0 });
            free.truncate(2);
        }
        while cluster.faults.len() < count
            && let Some(host) = free.pop()
        {
            let way = random.pick(&[Way::Sending, Way::Receiving, Way::Both]);
            let kind = match (random.below(10), free.last().copied()) {
                (0, _) => Kind::DeadCable,
                (1, _) => Kind::Unplugged,
                (2, _) => Kind::NarrowPort,
                (3, _) => Kind::Firewall,
                (4, Some(other)) => Kind::BlockedPair { other },
                (5, Some(other)) => Kind::Duplicate { other },
                (..8, _) => Kind::Loss { percent: random.pick(&[2, 5, 10]), way },
                _ => Kind::Slow { percent: random.pick(&[10, 30, 50]), way },
            };
            free.pop_if(|_| matches!(kind, Kind::BlockedPair { .. } | Kind::Duplicate { .. }));
            cluster.faults.push(Fault { kind, host, rail: random.below(cluster.rails) });
        }
        cluster
    }

    /// The hosts of each rack, beginning with that of host 1.
    pub fn racks(&self) -> [Vec<usize>; 2] {
        [true, false].map(|is_first| {
            (1..=self.hosts).filter(|n| (self.racks[n - 1] == self.racks[0]) == is_first).collect()
        })
    }

    pub fn build(&self) -> Option<Lab> {
        let uplink = match self.faults.first().map(|fault| fault.kind) {
            Some(Kind::Oversubscribed) => self.mbps,
            Some(Kind::SlowUplink) => self.mbps / 4,
            _ => self.mbps * 5,
        };
        let uplinks = Vec::from_iter(
            (!self.racks.is_empty()).then_some(Uplink { switches: RACKS, rate_mbps: uplink }),
        );
        let lab = Lab::with_uplinks((1..=self.hosts).map(|n| self.host(n)), &uplinks)?;
        for Fault { kind, host, rail } in &self.faults {
            let (host, nic) = (format!("node{host:02}"), format!("rail{rail}"));
            match kind {
                Kind::DeadCable => _ = lab.cut(&host, &nic),
                Kind::Unplugged => _ = lab.unplug(&host, &nic),
                _ => {}
            }
        }
        Some(lab)
    }

    fn address(&self, host: usize, rail: usize) -> String {
        if self.shares_subnet {
            format!("10.0.{rail}.{host}")
        } else {
            format!("10.{rail}.0.{host}")
        }
    }

    fn host(&self, n: usize) -> Host {
        let name = format!("node{n:02}");
        let mut host = Host::new(&name).resolves(&name, self.address(n, 0));
        for (rail, switch) in RAILS.into_iter().enumerate().take(self.rails) {
            let faults = Vec::from_iter(self.faults.iter().filter(|fault| fault.rail == rail));
            let own = faults.iter().find(|fault| fault.host == n).map(|fault| fault.kind);
            let owner = if let Some(Kind::Duplicate { other }) = own { other } else { n };
            let switch =
                self.racks.get(n - 1).filter(|_| rail == 0).map_or(switch, |&rack| RACKS[rack]);
            let nic = format!("rail{rail}");
            host =
                host.nic(&nic, switch, format!("{}/16", self.address(owner, rail))).rate(self.mbps);
            let lose = |percent| format!("numgen random mod 100 < {percent} drop");
            host = match own {
                Some(Kind::Slow { percent, way }) => {
                    let rate =
                        |sound| if way == sound { self.mbps } else { self.mbps * percent / 100 };
                    host.rates(rate(Way::Receiving), rate(Way::Sending))
                }
                Some(Kind::Loss { percent, way: Way::Receiving | Way::Both }) => {
                    host.filter("input", format!("iifname {nic} {}", lose(percent)))
                }
                Some(Kind::NarrowPort) => host.port_mtu(1300),
                Some(Kind::Firewall) => {
                    host.filter("input", format!("iifname {nic} ct state new drop"))
                }
                _ => host,
            };
            for fault in faults.iter().filter(|fault| fault.host != n) {
                let from = format!("iifname {nic} ip saddr {}", self.address(fault.host, rail));
                host = match fault.kind {
                    Kind::Loss { percent, way: Way::Sending | Way::Both } => {
                        host.filter("input", format!("{from} {}", lose(percent)))
                    }
                    Kind::BlockedPair { other } if other == n => {
                        host.filter("input", format!("{from} drop"))
                    }
                    _ => host,
                };
            }
        }
        host
    }
}
