//! Which routes two hosts try.

use super::tables::{best, first_choice, gid, infiniband, roce};
use crate::verbs::choice::{candidates, search, select};
use crate::verbs::connect::bounded;
use crate::verbs::{Gid, Layer, Partition, Port, Route};

/// A host with an InfiniBand port of each name, in that order on the bus. Its `number` is in their LIDs.
fn host(number: u16, first_bus: u16, names: &[u8]) -> Vec<Port> {
    let port = |(slot, name): (u16, &u8)| Port {
        pci: Some(format!("0000:{:02x}:00.0", first_bus + 16 * slot)),
        ..infiniband(&format!("mlx5_{name}"), 100 * number + slot)
    };
    (0..).zip(names).map(port).collect()
}

/// The slots that each route joins.
fn slots(routes: &[Route]) -> Vec<(u16, u16)> {
    routes.iter().map(|route| (route.near.lid % 100, route.far.lid % 100)).collect()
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
    assert_eq!(first_choice(&hosts[0], &hosts[1], 1, 0), [], "they are in different subnets");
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
    assert_eq!(first_choice(&near[..2], &[infiniband("mlx5_0", 9)], 1, 0), []);
}

#[test]
fn subnets_pair_the_ports_of_two_hosts_and_single_rails_are_spread_over_them_all() {
    let host = |n: u8| {
        let port = |slot| roce(&format!("mlx5_{slot}"), &[&format!("10.{}.0.{n}", (slot + n) % 8)]);
        Vec::from_iter((0..8).map(port))
    };
    let mut used: Vec<_> =
        (0..8).flat_map(|rotation| first_choice(&host(1), &host(2), 1, rotation)).collect();
    assert!(used.iter().all(|route| route.near.gid.octets()[13] == route.far.gid.octets()[13]));
    used.dedup_by_key(|route| route.near.device.clone());
    assert_eq!(used.len(), 8);
}

#[test]
fn rails_are_paired_by_their_order_on_the_bus_whatever_their_names() {
    let (near, mut far) = (host(1, 0x18, &[0, 3, 5, 8]), host(2, 0x28, &[0, 1, 4, 5]));
    assert_eq!(slots(&first_choice(&near, &far, 8, 0)), [(0, 0), (1, 1), (2, 2), (3, 3)]);
    far = host(2, 0x18, &[0, 1, 4, 5]);
    far[1].unused = Some("the port is down".into());
    let routes = first_choice(&near, &bounded(far), 8, 0);
    assert_eq!(slots(&routes), [(0, 0), (2, 2), (3, 3)], "a port that is down shifts no other");
    let routes = first_choice(&near, &host(2, 0x18, &[0, 1, 4, 5])[1..], 8, 0);
    assert_eq!(slots(&routes), [(1, 1), (2, 2), (3, 3)], "nor does one that has left the bus");
}

#[test]
fn routes_that_have_worked_stay_paired_when_a_port_of_an_unlike_host_goes_down() {
    let (near, mut far) = (host(1, 0x18, &[0, 1, 2]), host(2, 0x19, &[0, 1, 2]));
    far[0].unused = Some("the port is down".into());
    let mut all = candidates(&near, &far);
    for one in all.iter_mut().filter(|one| one.route.near.lid % 100 == one.route.far.lid % 100) {
        one.works = Some(true);
    }
    let routes =
        Vec::from_iter(select(&all, 8, 0, false).into_iter().map(|index| all[index].route.clone()));
    assert_eq!(slots(&routes), [(1, 1), (2, 2)]);
}

#[test]
fn the_faster_fabric_comes_first_and_infiniband_breaks_a_tie() {
    let host = |n: u16, mbps| {
        let storage = Port { mbps: 100_000, ..infiniband("mlx5_0", n) };
        [storage, Port { mbps, ..roce("mlx5_1", &[&format!("10.0.0.{n}")]) }]
    };
    let devices = |mbps| {
        let routes = first_choice(&host(1, mbps), &host(2, mbps), 8, 0);
        Vec::from_iter(routes.into_iter().map(|route| route.near.device))
    };
    assert_eq!([devices(400_000), devices(100_000)], [["mlx5_1"], ["mlx5_0"]]);
}

#[test]
fn ports_with_one_lid_are_in_different_subnets() {
    let (near, mut far) = ([infiniband("mlx5_8", 1)], [infiniband("mlx5_8", 1)]);
    assert_eq!(first_choice(&near, &far, 1, 0).len(), 1, "two ranks may share a port");
    far[0].gids[0].address = "fe80::cc40:f303:27:f630".parse().unwrap();
    assert_eq!(first_choice(&near, &far, 1, 0), []);
}

#[test]
fn a_partition_in_which_both_are_full_members_comes_first() {
    let host = |lid, keys: &[u16]| {
        let partitions = (0..).zip(keys).map(|(index, &key)| Partition { index, key }).collect();
        [Port { partitions, ..infiniband("mlx5_0", lid) }]
    };
    let route = best(&host(1, &[0x7fff, 0x8001, 0x8002]), &host(2, &[0xffff, 0x8002]));
    assert_eq!((route.near.partition.index, route.far.partition.index), (2, 1));
    assert!(route.to_string().ends_with("MTU 4096, partition 0x8002"), "{route}");
    assert_eq!(best(&host(1, &[0x7fff]), &host(2, &[0x8003, 0xffff])).far.partition.index, 1);
    assert_eq!(first_choice(&host(1, &[0x7fff, 0x8001]), &host(2, &[0x7fff, 0x8002]), 1, 0), []);
}

#[test]
fn a_pod_uses_its_own_gid_among_those_of_fifty_others() {
    let pod = |subnet: u8, own: u8| {
        let entry = |index: u8| {
            let (pod, kind) = (index / 4, index % 4);
            let subnet = if pod == own { subnet } else { 0 };
            let address = if kind < 2 {
                format!("fe80::{subnet}:{pod}")
            } else {
                format!("10.{subnet}.0.{pod}")
            };
            Gid { is_foreign: pod != own, ..gid(index, &address, kind % 2 == 1, Some("net1")) }
        };
        bounded(vec![Port { gids: (0..204).map(entry).collect(), ..roce("mlx5_0", &[]) }])
    };
    let route = best(&pod(1, 50), &pod(2, 3));
    assert_eq!((route.near.gid_index, route.far.gid_index), (203, 15));
}

#[test]
fn adapters_on_the_ranks_nodes_are_preferred_but_rails_are_never_crossed() {
    let on_node = |number, node| {
        let mut ports = host(number, 0x18, &[0, 1, 2, 3]);
        (0..4).for_each(|slot| ports[slot].is_on_other_node = slot / 2 != node);
        ports
    };
    assert_eq!(slots(&first_choice(&on_node(1, 1), &on_node(2, 1), 8, 0)), [(2, 2), (3, 3)]);
    let across = first_choice(&on_node(1, 0), &on_node(2, 1), 8, 0);
    assert_eq!(slots(&across), [(0, 0), (1, 1), (2, 2), (3, 3)]);
}

#[test]
fn a_search_covers_the_other_rails_another_fabric_and_crossed_cables() {
    let with_roce = |n: u16| {
        let mut ports = host(n, 0x18, &[0, 1, 2, 3, 4, 5, 6, 7]);
        ports.push(roce("mlx5_8", &[&format!("10.0.0.{n}")]));
        ports
    };
    let all = candidates(&with_roce(1), &with_roce(2));
    let first = select(&all, 1, 3, false);
    let routes =
        Vec::from_iter(search(&all, &first).into_iter().map(|index| all[index].route.clone()));
    assert!(routes.iter().any(|route| route.near.device == "mlx5_8"));
    let slots = slots(&Vec::from_iter(routes.into_iter().filter(|route| route.near.lid > 0)));
    for slot in 0..8 {
        assert_eq!((slots.contains(&(slot, slot)), slots.contains(&(0, slot))), (slot != 3, true));
    }
}

#[test]
fn after_a_search_only_routes_that_have_passed_are_chosen() {
    let mut all = candidates(&host(1, 0x18, &[0, 1, 2, 3]), &host(2, 0x18, &[0, 1, 2, 3]));
    let last = all.len() - 1;
    all[last].works = Some(true);
    (0..4).for_each(|rotation| assert_eq!(select(&all, 1, rotation, true), [last]));
}
