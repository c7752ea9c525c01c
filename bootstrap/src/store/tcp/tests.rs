//! The server's limits, and dialling through resolvers that are late, wrong or hung.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Barrier};
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};
use ringway_base::Log;
use ringway_base::log::Filter;
use ringway_control::claim::{Answer, Claim};
use ringway_control::handshake;
use ringway_control::key::Key;
use ringway_control::reactor::Reactor;
use ringway_transport::socket::TcpSocket;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::dial::Target;
use super::protocol::*;
use super::*;
use crate::deadline::Deadline;
use crate::store::api::Store;

const LONG: Duration = Duration::from_secs(60);

struct Fixture {
    server: Server,
    address: SocketAddr,
    credentials: Credentials,
    reactor: Reactor,
}

impl Fixture {
    fn new() -> Self {
        let reactor = Reactor::start().unwrap();
        let claim = Claim {
            job: Default::default(),
            rank: 0,
            size: 2,
            process: Default::default(),
            nonce: [7; 16],
            ticket: None,
        };
        let credentials = Credentials { key: Key::new(None), claim };
        let bound = listen("localhost", 0).unwrap();
        let address = (Ipv4Addr::LOCALHOST, bound.port().unwrap()).into();
        let log = Log::new(&Filter::default(), 0);
        let server = Server::start(&reactor, bound, &credentials, Vec::new(), &log).unwrap();
        Self { server, address, credentials, reactor }
    }

    fn dial(
        &self,
        host: &str,
        resolve: impl Fn(&str, u16) -> io::Result<Vec<SocketAddr>> + Send + Sync + 'static,
    ) -> Dialler {
        let target = Target::Named(self.credentials.clone());
        Dialler::by_name(&self.reactor, host, self.address.port(), target, Arc::new(resolve))
    }

    fn client(&self) -> Client<'_> {
        let dialler = self.dial("127.0.0.1", |_: &str, _| panic!("an address needs no lookup"));
        let Some(Ok(Reached::RankZero(connection))) = dialler.wait(LONG) else { panic!() };
        Client::new(&self.reactor, connection, Deadline::after(LONG))
    }
}

#[test]
fn a_client_sees_what_the_server_holds() {
    let fixture = Fixture::new();
    let client = fixture.client();
    assert_eq!(client.get("key", Duration::from_millis(1)).unwrap(), None);
    fixture.server.store().set("key", b"value").unwrap();
    assert_eq!(client.get("key", Duration::MAX).unwrap().unwrap(), b"value");
    assert!(client.add("key", 1).is_err());
    client.set("a/slot/1", b"for rank 0").unwrap();
    assert!(client.get("a/slot/1", LONG).unwrap_err().to_string().contains("only rank 0"));
    client.remove("a/slot/1").unwrap();
    assert_eq!(client.append("count".into(), "list", b"first".into()).unwrap(), 1);
    assert_eq!(client.take("list/1", LONG).unwrap().unwrap(), b"first");
    client.remove("count").unwrap();
    assert_eq!(client.add("sum", i64::MAX).unwrap(), i64::MAX);
    assert!(client.add("sum", 1).is_err());
    ["key", "sum"].into_iter().for_each(|key| client.remove(key).unwrap());
    assert_eq!(fixture.server.store().usage(), (0, 0));
}

#[test]
fn keys_values_and_their_totals_are_bounded() {
    let fixture = Fixture::new();
    assert!(fixture.client().set(&"k".repeat(MAX_KEY_BYTES + 1), b"").is_err());
    assert!(fixture.client().set("key", &[0; MAX_REQUEST_BYTES]).is_err());
    for (value, most) in [(vec![], 528), (vec![0; crate::MAX_OFFER_BYTES], 211)] {
        let fixture = Fixture::new();
        let client = fixture.client();
        let taken = (0..1_000).take_while(|key| client.set(&key.to_string(), &value).is_ok());
        assert_eq!(taken.count(), most);
        assert_eq!(client.get("0", LONG).unwrap(), Some(value));
    }
}

#[test]
fn garbage_after_the_handshake_ends_only_that_connection() {
    let fixture = Fixture::new();
    let client = fixture.client();
    let config = ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    let garbage = (prop::collection::vec(prop_oneof![0..4_u8, any::<u8>()], 0..12), any::<bool>());
    let outcome = TestRunner::new(config).run(&garbage, |(bytes, framed)| {
        let (address, Credentials { key, claim }) = (fixture.address, fixture.credentials.clone());
        fixture.reactor.run(async move {
            let peer = TcpSocket::open(address, None).await.unwrap();
            let hello = ringway_control::hello::ClientHello::Claim(claim);
            let (mut peer, _) = handshake::dial::<_, Answer>(peer, &[key], &hello).await.unwrap();
            let len = (bytes.len() as u32).to_le_bytes();
            let _ = peer.write_all(&[if framed { &len[..] } else { &[] }, &bytes].concat()).await;
            let _ = peer.shutdown().await;
            let _ = peer.read_to_end(&mut Vec::new()).await;
        });
        prop_assert!(client.add("still serving", 1).is_ok());
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn a_name_may_resolve_late_and_to_silent_addresses_first() {
    let fixture = Fixture::new();
    let silent = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let addresses = vec![silent.local_addr().unwrap(), fixture.address];
    let lookups = Arc::new(AtomicUsize::new(0));
    let dialler = fixture.dial("rank0.test", move |name: &str, _| {
        assert_eq!(name, "rank0.test");
        match lookups.fetch_add(1, SeqCst) {
            0 | 1 => Err(io::Error::other("not yet")),
            _ => Ok(addresses.clone()),
        }
    });
    assert!(matches!(dialler.wait(LONG), Some(Ok(_))));
}

#[test]
fn a_hung_resolver_holds_up_neither_the_caller_nor_the_reactor() {
    let fixture = Fixture::new();
    let barrier = Arc::new(Barrier::new(2));
    let hung = barrier.clone();
    let dialler = fixture.dial("rank0.test", move |_: &str, _| {
        hung.wait();
        hung.wait();
        Ok(vec![])
    });
    barrier.wait();
    assert!(dialler.wait(Duration::from_millis(1)).is_none());
    assert_eq!(dialler.failures().to_string(), "the resolver has not answered");
    drop(dialler);
    drop(fixture);
    barrier.wait();
}
