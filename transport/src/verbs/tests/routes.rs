//! The tables are shaped like those of real hosts.

use std::net::IpAddr;

use crate::verbs::route::{MAX_ROUTES, Route, routes};
use crate::verbs::{Filter, Gid, Layer, Port};

fn gid(index: u8, address: &str, v2: bool, nic: Option<&str>) -> Gid {
    let address = match address.parse().unwrap() {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    Gid { index, address, v2, nic: nic.map(String::from), allowed: true }
}

fn infiniband(device: &str, lid: u16) -> Port {
    Port {
        device: device.into(),
        number: 1,
        state: "active".into(),
        layer: Layer::InfiniBand { lid, needs_gid: false },
        mbps: 200_000,
        mtu: 4096,
        gids: vec![gid(0, &format!("fe80::c42:a103:0:{lid}"), false, None)],
        preference: 0,
        unused: None,
    }
}

/// As mlx5 lays it out: the link-local address and then each other one, as v1 and as v2. `""` is a hole.
fn roce(device: &str, addresses: &[&str]) -> Port {
    let all = (0..).step_by(2).zip(["fe80::1"].iter().chain(addresses));
    let both = |(index, address): (u8, &&str)| {
        [gid(index, address, false, Some("ens1")), gid(index + 1, address, true, Some("ens1"))]
    };
    let gids = all.filter(|(_, address)| !address.is_empty()).flat_map(both).collect();
    Port { layer: Layer::Ethernet, mbps: 100_000, gids, ..infiniband(device, 0) }
}

fn best(lower: &[Port], higher: &[Port]) -> Route {
    routes(lower, higher, 0).remove(0)
}

fn filtered(variables: &[(&str, &str)], mut ports: Vec<Port>) -> Vec<Port> {
    let read =
        |name: &str| Ok(variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned()));
    let filter = Filter::read(None, read).unwrap();
    ports.iter_mut().for_each(|port| filter.apply(port, None));
    ports
}

#[test]
fn infiniband_is_addressed_by_lid_unless_a_port_needs_gids() {
    let mut hosts = [[infiniband("mlx5_0", 12)], [infiniband("mlx4_0", 7)]];
    hosts[1][0].mtu = 2048;
    let route = best(&hosts[0], &hosts[1]);
    assert_eq!(route.to_string(), "mlx5_0:1 LID 12 -> mlx4_0:1 LID 7, InfiniBand, MTU 2048");
    assert!(!route.global);
    hosts[1][0].layer = Layer::InfiniBand { lid: 7, needs_gid: true };
    assert!(best(&hosts[0], &hosts[1]).global);
    hosts[1][0].gids[0].address = "fe80:0:0:2::7".parse().unwrap();
    assert_eq!(routes(&hosts[0], &hosts[1], 0), [], "they are in different subnets");
}

#[test]
fn each_host_has_its_own_index_for_the_right_gid() {
    let near = [roce("mlx5_0", &["10.13.0.1"])];
    let far = [roce("mlx5_0", &["", "169.254.3.3", "172.17.0.1", "10.13.0.247"])];
    let route = best(&near, &far);
    assert_eq!((route.near.gid_index, route.far.gid_index, route.global), (3, 9, true));
    assert_eq!(
        route.reversed().to_string(),
        "mlx5_0:1 10.13.0.247 -> mlx5_0:1 10.13.0.1, RoCE v2, MTU 4096"
    );
}

#[test]
fn routable_ipv6_beats_link_local_and_v2_beats_v1() {
    let near = [roce("mlx5_0", &["10.13.0.1", "2001:db8:0:1::1"])];
    assert_eq!(best(&near, &[roce("mlx5_0", &["2001:db8:0:2::1"])]).near.gid_index, 5);
    let mut bare = [roce("mlx5_0", &[])];
    assert_eq!(best(&near, &bare).near.gid_index, 1);
    bare[0].gids.retain(|gid| !gid.v2);
    assert!(best(&near, &bare).to_string().contains("RoCE v1"));
}

#[test]
fn a_port_that_is_down_or_of_another_kind_is_passed_over() {
    let down = Port { unused: Some("the port is down".into()), ..infiniband("mlx5_0", 1) };
    let near = [down, roce("mlx5_1", &["10.0.0.1"]), infiniband("mlx5_2", 3)];
    assert_eq!(best(&near, &[infiniband("mlx5_0", 9)]).near.device, "mlx5_2");
    assert_eq!(best(&near, &[roce("bnxt_re0", &["10.0.0.2"])]).near.device, "mlx5_1");
    assert_eq!(routes(&near[..2], &[infiniband("mlx5_0", 9)], 0), []);
}

#[test]
fn the_links_of_two_hosts_with_eight_adapters_keep_to_their_rails_and_use_them_all() {
    let host = |n: u8| -> Vec<_> {
        (0..8)
            .map(|rail| roce(&format!("mlx5_{}", (rail + n) % 8), &[&format!("10.{rail}.0.{n}")]))
            .collect()
    };
    let mut used: Vec<_> =
        (0..8).map(|rotation| routes(&host(1), &host(2), rotation).remove(0)).collect();
    assert!(used.iter().all(|route| route.near.gid.octets()[13] == route.far.gid.octets()[13]));
    used.dedup_by_key(|route| route.near.device.clone());
    assert_eq!(used.len(), 8);
}

#[test]
fn hosts_on_different_fabrics_still_try_the_network_that_they_share() {
    let host = |n: u16| -> Vec<_> {
        let fabric = (0..8).map(|nic| infiniband(&format!("mlx5_{nic}"), 8 * n + nic));
        fabric.chain([roce("mlx5_8", &[&format!("10.0.0.{n}")])]).collect()
    };
    let tries = routes(&host(1), &host(2), 3);
    assert_eq!(tries.len(), MAX_ROUTES);
    assert_eq!((&*tries[0].near.device, &*tries[MAX_ROUTES - 1].near.device), ("mlx5_3", "mlx5_8"));
}

#[test]
fn lists_select_as_their_owners_mean_them() {
    let cases = [
        ("RINGWAY_HCA", "mlx5_1", "mlx5_1:1 mlx5_1:2"),
        ("RINGWAY_HCA", " mlx5_*, ^mlx5_1:2 ,", "mlx5_0:1 mlx5_1:1 mlx5_10:1"),
        ("RINGWAY_HCA", "^mlx5_0,mlx5_1", "mlx5_10:1"),
        ("NCCL_IB_HCA", "mlx5_1", "mlx5_1:1 mlx5_1:2 mlx5_10:1"),
        ("NCCL_IB_HCA", "=mlx5_0:1,mlx5_1:1", "mlx5_0:1 mlx5_1:1"),
        ("NCCL_IB_HCA", "^=mlx5_1,mlx5_0", "mlx5_10:1"),
        ("NCCL_IB_HCA", "mlx5:one", "mlx5_0:1 mlx5_1:1 mlx5_1:2 mlx5_10:1"),
    ];
    for (name, value, expected) in cases {
        let mut ports: Vec<_> =
            ["mlx5_0", "mlx5_1", "mlx5_1", "mlx5_10"].map(|name| infiniband(name, 1)).into();
        ports[2].number = 2;
        let used =
            filtered(&[(name, value)], ports).into_iter().filter(|port| port.unused.is_none());
        assert_eq!(
            used.map(|port| port.name()).collect::<Vec<_>>().join(" "),
            expected,
            "{name}={value}"
        );
    }
    for bad in ["mlx5_0:x", "mlx5_0:0", ":1", "mlx5_0:1:256", "a:1:2:3", "^", ","] {
        let fault = Filter::read(Some(bad), |_| Ok(None)).unwrap_err();
        assert!(fault.text.contains("it accepts a list of DEVICE"), "{bad}");
    }
}

#[test]
fn a_gid_index_and_an_order_of_preference_are_obeyed() {
    let host = || vec![infiniband("mlx5_0", 1), roce("mlx5_1", &["10.0.0.1", "fd00::1"])];
    let choice = |variables: &[_]| {
        let ports = filtered(variables, host());
        let route = best(&ports, &ports);
        (route.near.device, route.near.gid_index)
    };
    assert_eq!(choice(&[("NCCL_IB_GID_INDEX", "5")]), ("mlx5_0".into(), 0), "it is for RoCE only");
    assert_eq!(
        choice(&[("NCCL_IB_GID_INDEX", "5"), ("NCCL_IB_HCA", "mlx5_1")]),
        ("mlx5_1".into(), 5)
    );
    assert_eq!(
        choice(&[("NCCL_IB_GID_INDEX", "-1"), ("NCCL_IB_HCA", "mlx5_1")]),
        ("mlx5_1".into(), 3)
    );
    assert_eq!(
        choice(&[("RINGWAY_HCA", "mlx5_1:1:2,mlx5_0"), ("NCCL_IB_GID_INDEX", "5")]),
        ("mlx5_1".into(), 2)
    );
}

#[test]
fn named_interfaces_hold_roce_and_not_infiniband() {
    let mut ports =
        [infiniband("mlx5_0", 1), roce("mlx5_1", &["10.0.0.1"]), roce("mlx5_2", &["10.1.0.1"])];
    let admitted = [("ens1".to_owned(), "10.1.0.1".parse().unwrap())];
    ports.iter_mut().for_each(|port| Filter::default().apply(port, Some(&admitted)));
    let reasons = ports.each_ref().map(|port| port.unused.as_deref());
    assert_eq!(reasons, [None, Some("RINGWAY_IFNAME allows none of its GIDs"), None]);
    assert_eq!(best(&ports[2..], &ports[2..]).near.gid_index, 3);
}
