//! Ranks as threads, and rendezvous addresses for them.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use ringway_base::log::Filter;
use ringway_base::{Fault, FaultKind, Log};
use ringway_bootstrap::{Launch, MemoryStore, Rendezvous, RendezvousAddress, RendezvousOptions};
use ringway_control::key::Key;
use ringway_control::reactor::Reactor;
use socket2::{Domain, Socket, Type};

pub type Outcome = Result<Vec<u8>, Fault>;

/// A loopback port that stays ours: bound, so that the kernel gives it to nobody else, but not
/// listening, so that rank 0 can.
pub struct Port {
    pub socket: Socket,
    pub address: SocketAddr,
}

impl Port {
    pub fn reserve() -> Self {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.set_reuse_address(true).unwrap();
        socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, 0)).into()).unwrap();
        Self { address: socket.local_addr().unwrap().as_socket().unwrap(), socket }
    }

    pub fn rendezvous(&self) -> RendezvousAddress {
        RendezvousAddress::Tcp { host: "127.0.0.1".into(), port: self.address.port() }
    }
}

/// Runs `test` over TCP and over a shared store.
pub fn everywhere(test: impl Fn(&RendezvousAddress) + Sync) {
    let port = Port::reserve();
    let addresses = [port.rendezvous(), RendezvousAddress::Store(Arc::new(MemoryStore::default()))];
    together(2, |index| test(&addresses[index as usize]));
}

pub fn together<T: Send>(count: u32, body: impl Fn(u32) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let body = &body;
        let threads: Vec<_> = (0..count).map(|index| scope.spawn(move || body(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

pub struct Rank {
    pub launch: Launch,
    pub key: Key,
    pub timeout: Option<Duration>,
    pub agreed: Vec<(String, String)>,
    reactor: Reactor,
    log: Log,
}

impl Rank {
    pub fn new(rank: u32, size: u32, rendezvous: &RendezvousAddress) -> Self {
        let rendezvous = Some(rendezvous.clone());
        Self {
            launch: Launch {
                placement: Default::default(),
                rank,
                size,
                rendezvous,
                job_label: String::new(),
                scheduler_ids: Vec::new(),
                one_host: false,
                fallbacks: Default::default(),
            },
            key: Key::new(None),
            timeout: Some(Duration::from_secs(60)),
            agreed: Vec::new(),
            reactor: Reactor::start().unwrap(),
            log: Log::new(&Filter::default(), rank),
        }
    }

    pub fn options(&self) -> RendezvousOptions<'_> {
        let Self { launch, key, timeout, agreed, reactor, log } = self;
        RendezvousOptions {
            launch,
            token: key,
            home: None,
            timeout: *timeout,
            agreed: agreed.clone(),
            reactor,
            log,
            port: None,
            interrupt: None,
        }
    }

    /// Offers its rank as a byte.
    pub fn join(&self) -> Result<(Rendezvous<'_>, Vec<u8>), Fault> {
        Rendezvous::join(self.options(), Ok(vec![self.launch.rank as u8]), concat)
    }

    /// Joins and leaves.
    pub fn join_and_leave(&self) -> Outcome {
        self.join().map(|(_, result)| result)
    }
}

pub fn concat(offers: Vec<Vec<u8>>) -> Outcome {
    Ok(offers.concat())
}

#[track_caller]
pub fn assert_fault(outcome: &Outcome, kind: FaultKind, rank: Option<u32>, words: &[&str]) {
    let fault = outcome.as_ref().expect_err("it should have failed");
    assert_eq!((fault.kind, fault.rank), (kind, rank), "{fault}");
    for word in words {
        assert!(fault.text.contains(word), "no {word:?} in: {fault}");
    }
}
