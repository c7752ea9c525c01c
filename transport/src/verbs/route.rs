//! The ways to join a port of one rank to a port of another.

use std::cmp::Reverse;
use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use super::port::{Gid, Layer, Partition, Port};

/// The most routes that are tried between the same two ports.
const MAX_WAYS: usize = 2;
const DEFAULT_PARTITION: u16 = 0xffff;

/// One pair of ports and addresses that may connect two ranks.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Route {
    pub(super) near: End,
    pub(super) far: End,
    /// The smaller of the two ports' MTUs.
    pub(super) mtu: u32,
    /// Whether packets are addressed by GID.
    pub(super) global: bool,
    /// `InfiniBand`, `RoCE v2` or `RoCE v1`.
    kind: &'static str,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct End {
    pub(super) device: String,
    pub(super) port: u8,
    /// 0 on RoCE.
    pub(super) lid: u16,
    pub(super) gid_index: u8,
    pub(super) gid: Ipv6Addr,
    /// Zeroes on RoCE.
    pub(super) partition: Partition,
    pub(super) traffic_class: u8,
}

/// A route, and what its addresses say of its chances.
pub(super) struct Way {
    pub(super) route: Route,
    pub(super) scope: Scope,
    /// How many of its two GIDs are foreign.
    pub(super) foreign: u8,
    /// How likely its addresses are to share a subnet, from 0 to 3.
    pub(super) nearness: usize,
}

/// How far packets between two GIDs can go; the first is best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Scope {
    Subnet,
    Routed,
    LinkLocal,
    Unrouted,
}

/// The best routes between two ports, in order.
pub(super) fn ways(near: &Port, far: &Port) -> Vec<Way> {
    let mut gids: Vec<_> = pairs(&near.gids, &far.gids)
        .filter(|(a, b)| a.allowed && b.allowed)
        .filter_map(|(a, b)| {
            let foreign = u8::from(a.is_foreign) + u8::from(b.is_foreign);
            Some((foreign, scope((near.layer, a), (far.layer, b))?, a, b))
        })
        .collect();
    gids.sort_by_key(|&(foreign, scope, a, b)| {
        (foreign, scope, Reverse(nearness(a, b)), a.ip().is_ipv6())
    });
    let partitions = partitions(near, far);
    let way = |(&(foreign, scope, a, b), &[ours, theirs]): (&(_, _, &Gid, &Gid), &[_; 2])| {
        let route =
            Route::new(End::new(near, a, ours), End::new(far, b, theirs), (near, far), a.v2);
        Way { route, scope, foreign, nearness: nearness(a, b) }
    };
    pairs(&gids, &partitions).take(MAX_WAYS).map(way).collect()
}

/// The partitions in which two ports can talk, best first. Two limited members cannot.
pub(super) fn partitions(near: &Port, far: &Port) -> Vec<[Partition; 2]> {
    if near.layer == Layer::Ethernet {
        return vec![Default::default()];
    }
    let mut shared: Vec<_> = pairs(&near.partitions, &far.partitions)
        .filter(|(a, b)| a.name() == b.name() && !(a.is_limited() && b.is_limited()))
        .map(|(&a, &b)| [a, b])
        .collect();
    shared.sort_by_key(|[a, b]| (a.is_limited() || b.is_limited(), a.index.max(b.index)));
    shared
}

pub(super) fn pairs<'a, A, B>(near: &'a [A], far: &'a [B]) -> impl Iterator<Item = (&'a A, &'a B)> {
    near.iter().flat_map(move |a| far.iter().map(move |b| (a, b)))
}

fn scope((near, a): (Layer, &Gid), (far, b): (Layer, &Gid)) -> Option<Scope> {
    let link_local = |gid: &Gid| match gid.ip() {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    };
    match (near, far) {
        // Two ports of one subnet have different LIDs, unless they are virtual functions. The ports that manage
        // an NVSwitch are each host's own subnet, and so tend to have the same LID on every host.
        (Layer::InfiniBand { needs_gid: false, .. }, _)
            if near == far && a.address != b.address =>
        {
            None
        }
        (Layer::InfiniBand { .. }, Layer::InfiniBand { .. }) => {
            (a.address.octets()[..8] == b.address.octets()[..8]).then_some(Scope::Subnet)
        }
        (Layer::Ethernet, Layer::Ethernet) => {
            let kind = |gid: &Gid| (gid.v2, gid.ip().is_ipv4(), link_local(gid));
            (kind(a) == kind(b)).then_some(match kind(a) {
                (true, _, false) => Scope::Routed,
                (true, _, true) => Scope::LinkLocal,
                (false, ..) => Scope::Unrouted,
            })
        }
        _ => None,
    }
}

/// A GID has no prefix length, so this counts the addresses' common leading bytes, up to a /24 or a /64.
fn nearness(a: &Gid, b: &Gid) -> usize {
    let (near, far) = (a.address.octets(), b.address.octets());
    let common = near.iter().zip(far).take_while(|(a, b)| *a == b).count();
    if a.ip().is_ipv4() { common.saturating_sub(12).min(3) } else { common.min(8) * 3 / 8 }
}

impl Route {
    /// The name of this end's port: `mlx5_0:1`.
    pub fn port_name(&self) -> String {
        format!("{}:{}", self.near.device, self.near.port)
    }

    /// The name of the other end's port.
    pub fn far_port_name(&self) -> String {
        format!("{}:{}", self.far.device, self.far.port)
    }

    /// Whether `other` joins the same two ports.
    pub fn has_ports_of(&self, other: &Self) -> bool {
        let is_same = |a: &End, b: &End| (&a.device, a.port) == (&b.device, b.port);
        is_same(&self.near, &other.near) && is_same(&self.far, &other.far)
    }

    /// The same route, as the other end sees it.
    pub(super) fn reversed(self) -> Self {
        Self { near: self.far, far: self.near, ..self }
    }

    fn new(near: End, far: End, ports: (&Port, &Port), v2: bool) -> Self {
        let by_lid = |port: &Port| matches!(port.layer, Layer::InfiniBand { needs_gid: false, .. });
        let kind = match ports.0.layer {
            Layer::InfiniBand { .. } => "InfiniBand",
            Layer::Ethernet if v2 => "RoCE v2",
            Layer::Ethernet => "RoCE v1",
        };
        let (mtu, global) = (ports.0.mtu.min(ports.1.mtu), !(by_lid(ports.0) && by_lid(ports.1)));
        Self { near, far, mtu, global, kind }
    }
}

impl End {
    pub(super) fn new(port: &Port, gid: &Gid, partition: Partition) -> Self {
        Self {
            device: port.device.clone(),
            port: port.number,
            lid: if let Layer::InfiniBand { lid, .. } = port.layer { lid } else { 0 },
            gid_index: gid.index,
            gid: gid.address,
            partition,
            traffic_class: port.traffic_class,
        }
    }
}

/// `mlx5_0:1 10.13.0.1 -> mlx5_2:1 10.13.0.247, RoCE v2, MTU 4096`
impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} -> {}, {}, MTU {}", self.near, self.far, self.kind, self.mtu)?;
        match self.near.partition {
            Partition { key: 0, .. } => Ok(()),
            partition if partition.name() == DEFAULT_PARTITION => Ok(()),
            partition => write!(f, ", partition {:#06x}", partition.name()),
        }
    }
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.lid {
            0 => write!(f, "{}:{} {}", self.device, self.port, self.gid.to_canonical()),
            lid => write!(f, "{}:{} LID {lid}", self.device, self.port),
        }
    }
}
