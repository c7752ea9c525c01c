//! Name services that lie, lag or never answer.

use nix::sys::signal::Signal;
use ringway::ErrorKind;

use crate::checks::{cluster, nodes, on_lan, sum, sum_and_close, works_quietly};
use crate::common::job::pause;
use crate::common::{assert_mentions, wait_until};
use crate::lab::{Host, Lab};

#[test]
fn a_host_name_may_resolve_to_loopback_or_to_nothing() {
    let Some(lab) = cluster(3, |host, n| match n {
        1 => on_lan(host, n).resolves("node0", "127.0.1.1"),
        2 => on_lan(host, n).resolves("node1", "127.0.1.1").resolves("node0", "10.0.0.1"),
        _ => on_lan(host, n).resolves("node0", "10.0.0.1"),
    }) else {
        return;
    };
    works_quietly(lab.job("10.0.0.1", &nodes(3)));
    // Rank 0 sees its own name as loopback, yet the others must find it.
    works_quietly(lab.job("node0", &nodes(3)));
}

#[test]
fn a_silent_dns_server_is_never_asked_even_when_a_rank_dies() {
    let hosts = (0..3).map(|n| on_lan(Host::new(format!("node{n}")), n + 1).resolver("10.0.0.53"));
    let server = on_lan(Host::new("dns"), 53).filter("input", "th dport 53 counter drop");
    let Some(lab) = Lab::new(hosts.chain([server])) else { return };
    let mut ranks = lab.job("10.0.0.1", &nodes(3)).env("RINGWAY_LOG", "debug").start(|world| {
        sum(&world)?;
        world.barrier()?;
        println!("summed");
        pause();
        world.barrier()
    });
    (0..3).for_each(|rank| ranks.wait_for(rank, "summed"));
    ranks.signal(2, Signal::SIGKILL);
    for rank in 0..2 {
        ranks.resume(rank);
        ranks.wait(rank).assert_error(ErrorKind::RankLost, &["rank 2", "node2"]);
    }
    assert_eq!(lab.counted_packets("dns"), 0);

    lab.shell("node0", "RES_OPTIONS='timeout:1 attempts:1' getent hosts 10.0.0.3 || true");
    assert_ne!(lab.counted_packets("dns"), 0, "a query would have gone unnoticed");
}

#[test]
fn the_name_of_rank_0_may_resolve_late() {
    let Some(lab) = cluster(3, |host, n| on_lan(host, n).filter("input", "udp dport 53 counter"))
    else {
        return;
    };
    let ranks = lab.job("leader", &nodes(3)).start(sum_and_close);
    for host in ["node1", "node2"] {
        // A query shows that the rank has looked in the hosts file, and found nothing.
        wait_until("a rank looks the name up", || lab.counted_packets(host) > 0);
    }
    for host in nodes(3) {
        lab.shell(&host, "echo 10.0.0.1 leader >>/etc/hosts");
    }
    ranks.finish();
}

#[test]
fn a_name_that_never_resolves_is_given_in_the_error() {
    let Some(lab) = cluster(2, on_lan) else { return };
    let job = lab.job("leader", &nodes(2)).env("RINGWAY_INIT_TIMEOUT", "2s");
    let mut ranks = job.prepare(sum_and_close);
    ranks.spawn(1);
    ranks.wait(1).assert_error(ErrorKind::Timeout, &["leader", "does not resolve"]);
}

#[test]
fn no_reverse_lookup_is_linked_in() {
    let program = std::fs::read(env!("CARGO_BIN_EXE_ringway")).unwrap();
    let imports = dynamic_strings(&program);
    assert_mentions(&imports, &["getaddrinfo"]);
    for name in ["getnameinfo", "gethostbyaddr"] {
        assert!(!imports.contains(name), "the command imports {name}");
    }
}

/// The table of names that a 64-bit ELF file of this machine imports and exports.
fn dynamic_strings(elf: &[u8]) -> String {
    const DYNAMIC_SYMBOLS: usize = 11;
    let u16_at = |at: usize| u16::from_ne_bytes(*elf[at..].first_chunk().unwrap()) as usize;
    let u32_at = |at: usize| u32::from_ne_bytes(*elf[at..].first_chunk().unwrap()) as usize;
    let u64_at = |at: usize| u64::from_ne_bytes(*elf[at..].first_chunk().unwrap()) as usize;
    let (table, entry_bytes, count) = (u64_at(0x28), u16_at(0x3a), u16_at(0x3c));
    let sections: Vec<usize> = (0..count).map(|index| table + index * entry_bytes).collect();
    let symbols = sections.iter().find(|&&at| u32_at(at + 4) == DYNAMIC_SYMBOLS).unwrap();
    let strings = sections[u32_at(symbols + 0x28)];
    let (start, bytes) = (u64_at(strings + 0x18), u64_at(strings + 0x20));
    String::from_utf8_lossy(&elf[start..][..bytes]).replace('\0', " ")
}
