//! Where ranks listen, and what they do with strangers who connect there.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpStream};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use ringway::{Group, Result};
use ringway_control::handshake::VERSION;

use crate::checks::{cluster, nodes, on_lan, sum, world_and_halves};
use crate::common::job::{Job, Ranks, pause};
use crate::common::{DEADLINE, assert_mentions, process, wait_until};

const PAUSED: &str = "paused";

fn sum_pause_and_sum(world: Group) -> Result<()> {
    sum(&world)?;
    let _subgroup = world.split(world.rank() % 2, 0)?;
    println!("{PAUSED}");
    pause();
    world_and_halves(world)
}

fn wait_until_paused(ranks: &mut Ranks, size: usize) {
    (0..size).for_each(|rank| ranks.wait_for(rank, PAUSED));
}

#[test]
fn a_rank_listens_on_one_port_whatever_its_nics_and_groups() {
    let Some(lab) =
        cluster(2, |host, n| on_lan(host, n).nic("ib0", "fabric", format!("fd00::{n}/64")))
    else {
        return;
    };
    let job = lab.job("10.0.0.1", &["node0", "node0", "node1", "node1"]);
    let mut ranks = job.start(sum_pause_and_sum);
    wait_until_paused(&mut ranks, 4);
    for rank in 0..4 {
        let listeners = process::listeners(ranks.pid(rank));
        let mut ports = process::ports(ranks.pid(rank));
        // Rank 0 also keeps the rendezvous port, for `ringway status`.
        assert_eq!(ports.remove(&ranks.master_port(0)), rank == 0, "rank {rank}: {listeners:?}");
        assert_eq!(ports.len(), 1, "rank {rank}: {listeners:?}");
    }
    (0..4).for_each(|rank| ranks.resume(rank));
    ranks.finish();
}

#[test]
fn a_loopback_job_listens_on_and_sends_over_nothing_else() {
    for master in ["127.0.0.1", "localhost", "::1"] {
        let Some(lab) = cluster(2, |host, n| {
            on_lan(host, n).filter("output", "oifname != lo meta l4proto { tcp, udp } counter")
        }) else {
            return;
        };
        let mut ranks = lab.job(master, &["node0"; 2]).prepare(sum_pause_and_sum);
        let assert_on_loopback = |pid| {
            let listeners = process::listeners(pid);
            let sound = !listeners.is_empty() && listeners.iter().all(|at| at.ip().is_loopback());
            assert!(sound, "with {master}: {listeners:?}");
        };
        ranks.spawn(0);
        let port = ranks.master_port(0);
        wait_until("the rendezvous is open", || process::ports(ranks.pid(0)).contains(&port));
        assert_on_loopback(ranks.pid(0));
        ranks.spawn(1);
        wait_until_paused(&mut ranks, 2);
        (0..2).for_each(|rank| assert_on_loopback(ranks.pid(rank)));
        (0..2).for_each(|rank| ranks.resume(rank));
        ranks.finish();
        nodes(2).iter().for_each(|host| assert_eq!(lab.counted_packets(host), 0));
    }
}

#[test]
fn strangers_at_the_rendezvous_are_dropped_and_counted() {
    let mut ranks = Job::new(2).env("RINGWAY_LOG", "info").prepare(world_and_halves);
    ranks.spawn(0);
    let port = ranks.master_port(0);
    wait_until("the rendezvous is open", || process::ports(ranks.pid(0)).contains(&port));
    let _crowd = scan(port);
    ranks.spawn(1);
    assert_counted(&ranks.finish()[0].stderr);
}

#[test]
fn strangers_at_a_ranks_port_are_dropped_and_counted() {
    let mut ranks = Job::new(2).env("RINGWAY_LOG", "info").start(|world| {
        // No link is made yet, so the ranks must get through the crowd to make one.
        println!("{PAUSED}");
        pause();
        world_and_halves(world)
    });
    wait_until_paused(&mut ranks, 2);
    let ports = (0..2).flat_map(|rank| process::ports(ranks.pid(rank)));
    let _crowds: Vec<_> = ports.map(scan).collect();
    (0..2).for_each(|rank| ranks.resume(rank));
    ranks.finish().iter().for_each(|exit| assert_counted(&exit.stderr));
}

#[test]
fn strangers_who_come_to_a_ranks_port_before_the_job_do_not_stop_it() {
    let mut ranks = Job::new(2).prepare(world_and_halves);
    ranks.spawn(1);
    wait_until("rank 1 listens", || !process::ports(ranks.pid(1)).is_empty());
    let _crowds: Vec<_> = process::ports(ranks.pid(1)).into_iter().map(crowd).collect();
    ranks.spawn(0);
    ranks.finish();
}

#[test]
fn a_job_starts_and_makes_links_through_hundreds_of_idle_garbled_and_slow_strangers() {
    const SIZE: usize = 3;
    // Were each stranger given its full ten seconds, a crowd would outlast these.
    let job = Job::new(SIZE).env("RINGWAY_INIT_TIMEOUT", "40s").env("RINGWAY_TIMEOUT", "40s");
    let mut ranks = job.env("RINGWAY_TOKEN", "secret").prepare(|world| {
        // No link is made yet.
        println!("{PAUSED}");
        pause();
        world_and_halves(world)
    });
    ranks.spawn(0);
    let port = ranks.master_port(0);
    wait_until("the rendezvous is open", || process::ports(ranks.pid(0)).contains(&port));
    let _at_start: Vec<_> = process::ports(ranks.pid(0)).into_iter().map(mixed_crowd).collect();
    (1..SIZE).for_each(|rank| ranks.spawn(rank));
    wait_until_paused(&mut ranks, SIZE);

    let ports = (0..SIZE).flat_map(|rank| process::ports(ranks.pid(rank)));
    let later: Vec<_> = ports.map(mixed_crowd).collect();
    assert_eq!(later.len(), SIZE + 1);
    (0..SIZE).for_each(|rank| ranks.resume(rank));
    ranks.finish();
}

/// Connections that send nothing or garbage, and ones that stop at each stage of a handshake.
fn mixed_crowd(port: u16) -> Vec<TcpStream> {
    let greeting = [&b"ringway\0"[..], &VERSION.to_le_bytes(), &[7; 16]].concat();
    let half_a_hello = [&greeting[..], &2000u32.to_le_bytes(), &[0; 1000]].concat();
    let endless_hello = [&greeting[..], &[0xff; 64]].concat();
    let kinds = [&[0xa5; 300][..], &greeting[..5], &greeting, &half_a_hello, &endless_hello];
    let mut streams = crowd(port);
    for bytes in kinds.iter().cycle().take(250) {
        let mut stream = connect(port);
        // A full port may have dropped it already.
        let _ = stream.write_all(bytes);
        streams.push(stream);
    }
    streams
}

/// Connects as a health check and a port scanner would, and checks that the connections are dropped. Returns a crowd of
/// silent connections that are still open.
fn scan(port: u16) -> Vec<TcpStream> {
    let http = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\nUser-Agent: kube-probe/1.30\r\n\r\n";
    let knock = |bytes: &[u8]| {
        let mut stream = connect(port);
        stream.write_all(bytes).unwrap();
        stream
    };
    assert_dropped(knock(http));
    let (brief, silent) = (knock(&[0x16, 0x03, 0x01]), knock(&[]));
    let crowd = crowd(port);
    assert_dropped(brief);
    assert_dropped(silent);
    crowd
}

/// Several times as many silent connections as a port lets wait for their handshake.
fn crowd(port: u16) -> Vec<TcpStream> {
    // A few crowds at once would pass the usual soft limit.
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard).unwrap();
    (0..200).map(|_| connect(port)).collect()
}

fn connect(port: u16) -> TcpStream {
    TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap()
}

#[track_caller]
fn assert_dropped(mut stream: TcpStream) {
    stream.set_read_timeout(Some(DEADLINE)).unwrap();
    if let Err(error) = stream.read_to_end(&mut Vec::new()) {
        assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
    }
}

#[track_caller]
fn assert_counted(log: &str) {
    assert_mentions(log, &["dropped a connection", "does not speak", "(1 so far)", "(3 so far)"]);
    assert!(log.lines().count() < 30, "every stranger has a line:\n{log}");
}
