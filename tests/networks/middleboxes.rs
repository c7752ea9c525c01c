//! Firewalls, NAT and switches that drop packets without a word.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use ringway::ErrorKind;

use crate::checks::{
    SHORT_WAIT, assert_carried, assert_quiet, assert_spared, cluster, fails, nodes, on_lan, sum,
    sum_and_close, works, works_quietly, world_and_halves,
};
use crate::common::job::Job;
use crate::common::{assert_mentions, process, wait_until};
use crate::lab::{Host, Lab, MASTER_PORT};

const TWO_A_HOST: [&str; 4] = ["node0", "node0", "node1", "node1"];

fn firewalled() -> Option<Lab> {
    let rule =
        format!("iifname eth0 ct state new tcp dport != {{ {MASTER_PORT}, 7000-7001 }} drop");
    cluster(2, |host, n| on_lan(host, n).filter("input", &rule))
}

#[test]
fn two_open_ports_serve_two_ranks_a_host_and_their_subgroups() {
    let Some(lab) = firewalled() else { return };
    let job = lab.job("10.0.0.1", &TWO_A_HOST).env("RINGWAY_PORTS", "7000-7001");
    assert_quiet(&job.run(world_and_halves));
}

#[test]
fn a_blocked_port_is_given_in_the_error_with_its_address() {
    let Some(lab) = firewalled() else { return };
    let mut ranks = lab
        .job("10.0.0.1", &TWO_A_HOST)
        .env("RINGWAY_INIT_TIMEOUT", SHORT_WAIT)
        .prepare(sum_and_close);
    ranks.spawn(2);
    wait_until("rank 2 listens", || !process::ports(ranks.pid(2)).is_empty());
    let blocked = format!("10.0.0.2:{}", process::ports(ranks.pid(2)).first().unwrap());
    [0, 1, 3].into_iter().for_each(|rank| ranks.spawn(rank));
    for exit in ranks.wait_for_all() {
        exit.assert_error(ErrorKind::Network, &[&blocked, "no reply", "RINGWAY_PORTS"]);
    }
}

/// `containerN` at 172.17.0.2, and the machine at 10.0.0.N that hides it.
fn behind_nat(n: usize) -> [Host; 2] {
    let inside = format!("inside{n}");
    let container = Host::new(format!("container{n}")).nic("eth0", &inside, "172.17.0.2/16");
    let machine = on_lan(Host::new(format!("machine{n}")), n).masquerade("eth0");
    [container.route("default via 172.17.0.1"), machine.nic("docker0", &inside, "172.17.0.1/16")]
}

#[test]
fn containers_with_one_address_work_through_advertised_ports() {
    let ([first, outer_first], [second, outer_second]) = (behind_nat(1), behind_nat(2));
    let outer_first = outer_first
        .forward_port("eth0", MASTER_PORT, &format!("172.17.0.2:{MASTER_PORT}"))
        .forward_port("eth0", 7000, "172.17.0.2:7000");
    let outer_second = outer_second.forward_port("eth0", 8000, "172.17.0.2:7000");
    let Some(lab) = Lab::new([first, outer_first, second, outer_second]) else { return };
    let job =
        || lab.job("10.0.0.1", &["container1", "container2"]).env("RINGWAY_PORTS", "7000-7000");
    let advertising = |job: Job, (rank, address)| job.rank_env(rank, "RINGWAY_ADVERTISE", address);
    let both = [(0, "10.0.0.1"), (1, "10.0.0.2:8000")];
    for addresses in [&both[..], &both[..1], &both[1..]] {
        works_quietly(addresses.iter().copied().fold(job(), advertising));
    }
    for exit in fails(job().env("RINGWAY_INIT_TIMEOUT", SHORT_WAIT)) {
        exit.assert_error(ErrorKind::Network, &["172.17.0.2", "RINGWAY_ADVERTISE"]);
    }
}

#[test]
fn a_host_that_can_only_dial_out_needs_no_relay() {
    let open = [on_lan(Host::new("low"), 8), on_lan(Host::new("high"), 9)];
    let Some(lab) = Lab::new(open.into_iter().chain(behind_nat(1))) else { return };
    works_quietly(lab.job("10.0.0.8", &["low", "container1", "container1", "high"]));
}

#[test]
fn two_hosts_that_can_only_dial_out_work_through_a_third() {
    let hidden = behind_nat(1).into_iter().chain(behind_nat(2));
    let Some(lab) = Lab::new(hidden.chain([on_lan(Host::new("open"), 9)])) else { return };
    let exits = lab.job("10.0.0.9", &["open", "container1", "container2"]).run(|world| {
        sum(&world)?;
        if world.rank() > 0 {
            sum(&world.subgroup(&[1, 2])?)?;
        }
        world.barrier()
    });
    assert_mentions(&exits[0].stderr, &["relay", "through rank 0 (open"]);
}

#[test]
fn links_outlast_a_router_that_forgets_idle_connections() {
    // The first keepalive is due after 15 s.
    const MEMORY: Duration = Duration::from_secs(20);
    const PAUSE: Duration = Duration::from_secs(25);
    let router = Host::new("router")
        .nic("eth0", "lan0", "10.0.0.1/24")
        .nic("eth1", "lan1", "10.1.0.1/24")
        .router()
        .filter("forward", "ct state invalid meta l4proto tcp reject with tcp reset")
        .sysctl("net.netfilter.nf_conntrack_tcp_loose", 0)
        .sysctl("net.netfilter.nf_conntrack_tcp_timeout_established", MEMORY.as_secs());
    let hosts = (0..2).map(|n| {
        let host = Host::new(format!("node{n}"));
        let host = host.nic("eth0", &format!("lan{n}"), format!("10.{n}.0.2/24"));
        host.route(format!("default via 10.{n}.0.1"))
    });
    let Some(lab) = Lab::new(hosts.chain([router])) else { return };
    let exits = lab.job("10.0.0.2", &nodes(2)).env("RINGWAY_LOG", "info").run(|world| {
        // A plain connection beside the job's own shows that the router does forget.
        let listener = TcpListener::bind("0.0.0.0:7").unwrap();
        sum(&world)?;
        let mut witness = match world.rank() {
            0 => listener.accept().unwrap().0,
            _ => TcpStream::connect("10.0.0.2:7").unwrap(),
        };
        greet(&mut witness).unwrap();
        thread::sleep(PAUSE);
        assert_eq!(greet(&mut witness).unwrap_err().kind(), io::ErrorKind::ConnectionReset);
        sum_and_close(world)
    });
    for exit in exits {
        assert_eq!(exit.stderr.matches("link to rank").count(), 1, "the link was made again");
    }
}

fn greet(stream: &mut TcpStream) -> io::Result<()> {
    stream.write_all(b"?")?;
    stream.read_exact(&mut [0])
}

/// The interface takes jumbo frames, but the switch port of the second host does not.
fn on_a_narrow_fabric(host: Host, n: usize) -> Host {
    let host = host.nic("ib0", "fabric", format!("10.13.0.{n}/24")).mtu(9000).speed(100_000);
    if n == 2 { host.port_mtu(1500) } else { host }
}

#[test]
fn a_path_that_loses_large_packets_is_passed_over() {
    let Some(lab) = cluster(2, |host, n| on_a_narrow_fabric(on_lan(host, n), n)) else { return };
    for exit in works(lab.job("10.13.0.1", &nodes(2)).env("RINGWAY_LOG", "info")) {
        assert_mentions(exit.stderr, &["over eth0", "large ones stall"]);
    }
    for host in nodes(2) {
        assert_carried(&lab, &host, "eth0");
        assert_spared(&lab, &host, "ib0");
    }
}

#[test]
fn one_narrow_port_costs_only_its_own_host_the_fabric() {
    let Some(lab) = cluster(3, |host, n| on_a_narrow_fabric(on_lan(host, n), n)) else { return };
    assert_quiet(&lab.job("10.0.0.1", &nodes(3)).run(world_and_halves));
    assert_spared(&lab, "node1", "ib0");
    // The other two share their data between both networks.
    assert!(lab.traffic("node0", "ib0").sent > crate::checks::BYTES / 8);
}

#[test]
fn the_error_says_so_if_the_only_path_loses_large_packets() {
    let Some(lab) = cluster(2, on_a_narrow_fabric) else { return };
    for exit in fails(lab.job("10.13.0.1", &nodes(2))) {
        exit.assert_error(ErrorKind::Network, &["ib0", "large ones stall", "MTU"]);
    }
}

#[test]
fn the_rendezvous_may_lie_on_a_path_that_loses_large_packets() {
    // With these names, the table of members does not fit in a small packet.
    let names: Vec<_> = (0..16).map(|index| format!("{}{index}", "n".repeat(60))).collect();
    let equip = |(name, n)| on_a_narrow_fabric(on_lan(Host::new(name), n), n);
    let Some(lab) = Lab::new(names.iter().zip(1..).map(equip)) else { return };
    works(lab.job("10.13.0.1", &names).env("RINGWAY_INIT_TIMEOUT", "30s"));
}
