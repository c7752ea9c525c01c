//! What each key opens at the ports of a job that has started.

use std::net::Ipv4Addr;
use std::path::Path;

use ringway_bootstrap::status_key;
use ringway_control::claim::{Answer, Claim};
use ringway_control::handshake::{self, Error};
use ringway_control::hello::ClientHello;
use ringway_control::key::Key;
use ringway_control::reactor::Reactor;
use ringway_transport::socket::TcpSocket;

use crate::common::job::{Job, pause};
use crate::common::{check_all_reduce, process};

/// Whether the port answers `hello` at all.
fn is_answered(reactor: &Reactor, port: u16, key: &Key, hello: ClientHello) -> bool {
    let keys = [key.clone()];
    reactor.run(async move {
        let socket = TcpSocket::open((Ipv4Addr::LOCALHOST, port).into(), None).await.unwrap();
        // An answer that has bytes to spare fails to decode, which shows that there was one.
        !matches!(handshake::dial::<_, ()>(socket, &keys, &hello).await, Err(Error::Token))
    })
}

fn hellos() -> [(&'static str, ClientHello); 3] {
    let child = ClientHello::Child { parent: [0; 16], may_be_early: true };
    [("status", ClientHello::Status), ("newcomer", ClientHello::Newcomer), ("child", child)]
}

#[test]
fn no_key_opens_nothing_and_the_key_for_status_opens_only_that() {
    let mut ranks = Job::new(2).start(|world| {
        world.barrier()?;
        println!("ready");
        pause();
        check_all_reduce(&world, 1000, 0)
    });
    (0..2).for_each(|rank| ranks.wait_for(rank, "ready"));
    let (reactor, pid) = (Reactor::start().unwrap(), ranks.pid(1));
    let descriptors =
        std::fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten().map(|entry| entry.path());
    let holds_key = |path: &Path| {
        path.read_link().is_ok_and(|to| to.to_string_lossy().contains(status_key::NAME))
    };
    let owners = descriptors
        .filter(|path| holds_key(path))
        .find_map(|path| status_key::read(&path))
        .unwrap();
    let ports = Vec::from_iter((0..2).flat_map(|rank| process::ports(ranks.pid(rank))));
    assert_eq!(ports.len(), 3);
    for &port in &ports {
        for (key, opened) in [(&Key::new(None), &[][..]), (&owners, &["status"])] {
            let answered = hellos().into_iter().filter_map(|(name, hello)| {
                is_answered(&reactor, port, key, hello).then_some(name)
            });
            assert_eq!(Vec::from_iter(answered), opened, "at {port}");
        }
    }

    // A claim with the key for status is not weighed, and one of another size makes rank 0 give nothing up.
    for (key, size) in [(owners, 2), (Key::new(None), 3)] {
        let claim = Claim {
            job: ringway_control::claim::JobName::new("", &[]),
            rank: 0,
            size,
            process: Default::default(),
            nonce: [0; 16],
            ticket: None,
        };
        let address = (Ipv4Addr::LOCALHOST, ranks.master_port(0)).into();
        let answer = reactor.run(async move {
            let socket = TcpSocket::open(address, None).await.unwrap();
            handshake::dial(socket, &[key], &ClientHello::Claim(claim)).await.unwrap().1
        });
        assert!(matches!(answer, Answer::Running), "{answer:?}");
    }
    assert!(process::ports(ranks.pid(0)).contains(&ranks.master_port(0)));
    (0..2).for_each(|rank| ranks.resume(rank));
    ranks.finish();
}
