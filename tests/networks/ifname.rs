//! The user chooses the interfaces, and the data crosses those and no other.

use ringway::ErrorKind;

use crate::checks::{
    assert_carried, assert_rails, assert_spared, cluster, fails, nodes, on_lan, works,
    works_quietly,
};
use crate::lab::Host;

fn on_two_networks(host: Host, n: usize) -> Host {
    on_lan(host, n).nic("eth1", "second", format!("10.1.0.{n}/24"))
}

#[test]
fn a_nic_may_have_another_name_on_each_host() {
    let nics = ["eno1", "eth0"];
    for choice in ["", "eno1,eth0", "10.0.0.0/24", "e*", "^mgmt"] {
        let Some(lab) = cluster(2, |host, n| {
            let host = host.nic(nics[n - 1], "lan", format!("10.0.0.{n}/24")).speed(1000);
            // A faster network, which only the choice keeps the data off.
            let switch = if choice.is_empty() { format!("nowhere{n}") } else { "second".into() };
            host.nic("mgmt", &switch, format!("10.1.0.{n}/24"))
        }) else {
            return;
        };
        works_quietly(lab.job("10.0.0.1", &nodes(2)).env("RINGWAY_IFNAME", choice));
        for (host, nic) in nodes(2).iter().zip(nics) {
            assert_carried(&lab, host, nic);
            assert_spared(&lab, host, "mgmt");
        }
    }
}

#[test]
fn a_rank_that_lacks_the_nic_lists_its_own_and_tells_the_others() {
    let Some(lab) = cluster(3, |host, n| match n {
        3 => on_lan(host, n),
        _ => host.nic("eth9", "lan", format!("10.0.0.{n}/24")),
    }) else {
        return;
    };
    // The start-up timeout outlasts the test's deadline, so the others cannot have waited for it.
    for exit in fails(lab.job("10.0.0.1", &nodes(3)).env("RINGWAY_IFNAME", "eth9")) {
        exit.assert_error(ErrorKind::Config, &["RINGWAY_IFNAME", "eth9", "node2", "eth0 10.0.0.3"]);
        if exit.rank != 2 {
            exit.assert_blames(2);
        }
    }
}

#[test]
fn the_chosen_nic_wins_against_the_routing_table_in_both_directions() {
    for variable in ["RINGWAY_IFNAME", "GLOO_SOCKET_IFNAME"] {
        let Some(lab) = cluster(2, |host, n| {
            let other = 3 - n;
            on_two_networks(host, n).route(format!("10.1.0.{other}/32 via 10.0.0.{other}"))
        }) else {
            return;
        };
        works_quietly(lab.job("10.0.0.1", &nodes(2)).env(variable, "eth1"));
        for (host, other) in [("node0", "10.1.0.2"), ("node1", "10.1.0.1")] {
            assert!(lab.shell(host, &format!("ip route get {other}")).contains("dev eth0"));
            assert_carried(&lab, host, "eth1");
            assert_spared(&lab, host, "eth0");
        }
    }
}

#[test]
fn the_chosen_nic_wins_when_two_nics_are_in_one_subnet() {
    for (chosen, other) in [("eth1", "eth0"), ("eth0", "eth1")] {
        let Some(lab) = cluster(2, |host, n| {
            let host = on_lan(host, n).nic("eth1", "lan", format!("10.0.0.10{n}/24"));
            // Otherwise ARP offers either interface for both addresses, and so decides where packets arrive.
            host.sysctl("net.ipv4.conf.all.arp_ignore", 1)
                .sysctl("net.ipv4.conf.all.arp_announce", 2)
        }) else {
            return;
        };
        works_quietly(lab.job("10.0.0.1", &nodes(2)).env("RINGWAY_IFNAME", chosen));
        for host in nodes(2) {
            assert_carried(&lab, &host, chosen);
            assert_spared(&lab, &host, other);
        }
    }
}

#[test]
fn the_order_of_the_choice_counts_for_more_than_speed() {
    for (first, second) in [("eth0", "eth1"), ("eth1", "eth0")] {
        let Some(lab) = cluster(3, |host, n| on_two_networks(host, n).speed(100)) else { return };
        let choice = format!("{first},{second}");
        let job = lab.job("10.0.0.1", &nodes(3)).env("RINGWAY_IFNAME", choice);
        assert_rails(&works(job.env("RINGWAY_LOG", "info")), first, second);
    }
}

#[test]
fn the_second_choice_serves_when_the_first_leads_nowhere() {
    let Some(lab) =
        cluster(2, |host, n| on_two_networks(host, n).dead_end("ib0", format!("10.13.0.{n}/24")))
    else {
        return;
    };
    works_quietly(lab.job("10.0.0.1", &nodes(2)).env("RINGWAY_IFNAME", "ib0,eth1"));
    for host in nodes(2) {
        assert_carried(&lab, &host, "eth1");
        assert_spared(&lab, &host, "eth0");
    }
}
