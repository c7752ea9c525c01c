//! Which ports and addresses a pair of ranks tries, and in what order. It is a pure function of their
//! two tables, so both ends get the same list.

use std::cmp::Reverse;
use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use super::port::{Gid, Layer, Port};

/// The most routes that a pair tries.
pub(super) const MAX_ROUTES: usize = 4;

/// One pair of ports and addresses that may connect two ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Route {
    pub(super) near: End,
    pub(super) far: End,
    /// The smaller of the two ports' MTUs.
    pub(super) mtu: u32,
    /// Whether packets are addressed by GID.
    pub(super) global: bool,
    /// `InfiniBand`, `RoCE v2` or `RoCE v1`.
    kind: &'static str,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct End {
    pub(super) device: String,
    pub(super) port: u8,
    /// 0 on RoCE.
    pub(super) lid: u16,
    pub(super) gid_index: u8,
    pub(super) gid: Ipv6Addr,
}

/// How far packets between two GIDs can go; the first is best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Scope {
    Subnet,
    Routed,
    LinkLocal,
    Unrouted,
}

/// The routes from the lower rank's ports to the higher's, best first. Among routes that are equally good,
/// `rotation` picks the first, which spreads a host's links over its adapters.
pub(super) fn routes(lower: &[Port], higher: &[Port], rotation: usize) -> Vec<Route> {
    let mut all = Vec::new();
    for (near, far) in
        pairs(lower, higher).filter(|(a, b)| a.unused.is_none() && b.unused.is_none())
    {
        let mut ways: Vec<_> = pairs(&near.gids, &far.gids)
            .filter(|(a, b)| a.allowed && b.allowed)
            .filter_map(|(a, b)| Some((scope((near.layer, a), (far.layer, b))?, a, b)))
            .collect();
        ways.sort_by_key(|&(scope, a, b)| (scope, Reverse(nearness(a, b)), a.ip().is_ipv6()));
        // Another address of the same two ports is tried only after the other ports.
        for (choice, (scope, a, b)) in ways.into_iter().take(2).enumerate() {
            let order = (
                choice,
                u32::from(near.preference) + u32::from(far.preference),
                scope,
                Reverse(near.mbps.min(far.mbps)),
                Reverse(nearness(a, b)),
                // In a rail-optimised fabric each adapter of a host has its own switch, shared by the adapters of
                // that name.
                (&near.device, near.number) != (&far.device, far.number),
            );
            all.push((order, Route::new((near, a), (far, b))));
        }
    }
    all.sort_by_key(|(order, _)| *order);
    for equals in all.chunk_by_mut(|a, b| a.0 == b.0) {
        equals.rotate_left(rotation % equals.len());
    }
    // The last try goes to another kind of network, if there is one: all eight adapters of a host may be on a
    // fabric that the peer is not on.
    let kind = |(order, _): &((_, _, Scope, _, _, _), Route)| (order.2, order.3);
    let other = all.iter().position(|route| route.0.0 == 0 && kind(route) != kind(&all[0]));
    if let Some(other) = other.filter(|&other| other >= MAX_ROUTES) {
        all.swap(MAX_ROUTES - 1, other);
    }
    all.into_iter().take(MAX_ROUTES).map(|(_, route)| route).collect()
}

fn pairs<'a, T>(near: &'a [T], far: &'a [T]) -> impl Iterator<Item = (&'a T, &'a T)> {
    near.iter().flat_map(move |a| far.iter().map(move |b| (a, b)))
}

fn scope((near, a): (Layer, &Gid), (far, b): (Layer, &Gid)) -> Option<Scope> {
    let link_local = |gid: &Gid| match gid.ip() {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    };
    match (near, far) {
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

/// How likely two addresses are to share a subnet, from 0 to 3. A GID has no prefix length, so this counts their
/// common leading bytes, up to a /24 or a /64.
fn nearness(a: &Gid, b: &Gid) -> usize {
    let (near, far) = (a.address.octets(), b.address.octets());
    let common = near.iter().zip(far).take_while(|(a, b)| *a == b).count();
    if a.ip().is_ipv4() { common.saturating_sub(12).min(3) } else { common.min(8) * 3 / 8 }
}

impl Route {
    fn new(near: (&Port, &Gid), far: (&Port, &Gid)) -> Self {
        let by_lid = |port: &Port| matches!(port.layer, Layer::InfiniBand { needs_gid: false, .. });
        let kind = match near.0.layer {
            Layer::InfiniBand { .. } => "InfiniBand",
            Layer::Ethernet if near.1.v2 => "RoCE v2",
            Layer::Ethernet => "RoCE v1",
        };
        let end = |(port, gid): (&Port, &Gid)| End {
            device: port.device.clone(),
            port: port.number,
            lid: if let Layer::InfiniBand { lid, .. } = port.layer { lid } else { 0 },
            gid_index: gid.index,
            gid: gid.address,
        };
        let (mtu, global) = (near.0.mtu.min(far.0.mtu), !(by_lid(near.0) && by_lid(far.0)));
        Self { near: end(near), far: end(far), mtu, global, kind }
    }

    /// The same route, as the other end sees it.
    pub(super) fn reversed(self) -> Self {
        Self { near: self.far, far: self.near, ..self }
    }
}

/// `mlx5_0:1 10.13.0.1 -> mlx5_2:1 10.13.0.247, RoCE v2, MTU 4096`
impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} -> {}, {}, MTU {}", self.near, self.far, self.kind, self.mtu)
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
