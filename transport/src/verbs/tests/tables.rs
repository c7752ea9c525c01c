//! Tables of ports that are shaped like those of real hosts.

use std::net::IpAddr;

use crate::verbs::choice::{candidates, select};
use crate::verbs::{Gid, Layer, Partition, Port, Route};

pub fn gid(index: u8, address: &str, v2: bool, nic: Option<&str>) -> Gid {
    let address = match address.parse().unwrap() {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    Gid { index, address, v2, nic: nic.map(String::from), allowed: true, is_foreign: false }
}

pub fn infiniband(device: &str, lid: u16) -> Port {
    Port {
        device: device.into(),
        number: 1,
        state: "active".into(),
        layer: Layer::InfiniBand { lid, needs_gid: false },
        mbps: 200_000,
        mtu: 4096,
        gids: vec![gid(0, &format!("fe80::c42:a103:0:{lid}"), false, None)],
        partitions: vec![Partition { index: 0, key: 0xffff }],
        ..Port::default()
    }
}

/// As mlx5 lays it out: the link-local address and then each other one, as v1 and as v2. `""` is a hole.
pub fn roce(device: &str, addresses: &[&str]) -> Port {
    let all = (0..).step_by(2).zip(["fe80::1"].iter().chain(addresses));
    let both = |(index, address): (u8, &&str)| {
        [gid(index, address, false, Some("ens1")), gid(index + 1, address, true, Some("ens1"))]
    };
    let gids = all.filter(|(_, address)| !address.is_empty()).flat_map(both).collect();
    Port {
        layer: Layer::Ethernet,
        mbps: 100_000,
        gids,
        partitions: Vec::new(),
        ..infiniband(device, 0)
    }
}

/// The rails that a link of up to `rails` rails would try first.
pub fn first_choice(lower: &[Port], higher: &[Port], rails: usize, rotation: usize) -> Vec<Route> {
    let all = candidates(lower, higher);
    select(&all, rails, rotation, false).into_iter().map(|index| all[index].route.clone()).collect()
}

pub fn best(lower: &[Port], higher: &[Port]) -> Route {
    first_choice(lower, higher, 1, 0).remove(0)
}
