//! One link over several interfaces, or several connections on one.

use ringway::{Group, Result};

use crate::checks::{BYTES, assert_spared, cluster, nodes, on_lan, only_the_rendezvous, sum};
use crate::common::assert_mentions;
use crate::common::every::check_every_collective;
use crate::lab::{Host, Lab};

/// Prints the interfaces of its rails to the next rank, in order of name.
fn show_rails(world: Group) -> Result<()> {
    for block in [0, 1, 5000, 300_001] {
        check_every_collective(&world, block, |values| values)?;
    }
    (0..4).try_for_each(|_| sum(&world))?;
    let links = world.counters()?.links;
    let link = links.iter().find(|link| link.peer == (world.rank() + 1) % world.size()).unwrap();
    let mut nics: Vec<_> =
        link.rails.iter().map(|rail| rail.path.split(',').next().unwrap()).collect();
    nics.sort_unstable();
    println!("rails: {}.", nics.join(" "));
    world.barrier()?;
    world.close()
}

#[test]
fn bytes_are_shared_by_what_rails_deliver_and_not_by_what_they_claim() {
    let equip = |host: Host, n| {
        let host = on_lan(host, n).speed(100_000).rate(50);
        host.nic("eth1", "second", format!("10.1.0.{n}/24")).speed(25_000).rate(200)
    };
    let Some(lab) = cluster(2, equip) else { return };
    assert_mentions(
        &lab.job("10.0.0.1", &nodes(2)).run(show_rails)[0].stdout,
        &["rails: eth0 eth1."],
    );
    let [slow, fast] = ["eth0", "eth1"].map(|nic| lab.traffic("node0", nic).sent);
    assert!(
        slow > BYTES / 4 && fast > 3 * slow / 2,
        "{slow} bytes on the slow rail, and {fast} on the fast"
    );
}

#[test]
fn only_proven_and_distinct_paths_that_the_settings_allow_are_rails() {
    let Some(lab) = cluster(3, |host, n| {
        // A second address is not a second path, and neither is a network that lets nothing through.
        let host = host.nic("eth0", "lan", format!("10.0.0.{n}/24 10.9.0.{n}/24 fd00::{n}/64"));
        let host = host.nic("eth1", "second", format!("10.1.0.{n}/24"));
        host.nic("eth2", "third", format!("10.2.0.{n}/24"))
            .filter("input", only_the_rendezvous("eth2"))
    }) else {
        return;
    };
    let cases = [
        ("eth0", "3", "rails: eth0 eth0 eth0."),
        ("", "", "rails: eth0 eth1."),
        ("eth1,eth0", "2", "rails: eth0 eth0 eth1 eth1."),
    ];
    for (index, (nics, streams, expected)) in cases.into_iter().enumerate() {
        let job = lab
            .job("10.0.0.1", &nodes(3))
            .env("RINGWAY_IFNAME", nics)
            .env("RINGWAY_STREAMS", streams);
        job.run(show_rails).iter().for_each(|exit| assert_mentions(&exit.stdout, &[expected]));
        if index == 0 {
            assert_spared(&lab, "node1", "eth1");
        }
    }
}

#[test]
fn nics_in_routed_subnets_are_rails_too() {
    let host = |n: usize| {
        let nic = |host: Host, nic: usize| {
            let net = 2 * n + nic;
            host.nic(&format!("eth{nic}"), &format!("net{net}"), format!("10.{net}.0.1/24"))
                .route(format!("10.{}.0.0/24 via 10.{net}.0.254", net ^ 2))
        };
        [0, 1].into_iter().fold(Host::new(format!("node{n}")), nic)
    };
    let port = |router: Host, net| {
        router.nic(&format!("eth{net}"), &format!("net{net}"), format!("10.{net}.0.254/24"))
    };
    let Some(lab) = Lab::new([host(0), host(1), (0..4).fold(Host::new("router").router(), port)])
    else {
        return;
    };
    assert_mentions(
        &lab.job("10.0.0.1", &nodes(2)).run(show_rails)[0].stdout,
        &["rails: eth0 eth1."],
    );
}
