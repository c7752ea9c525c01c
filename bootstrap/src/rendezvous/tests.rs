//! Situations that cannot be staged from outside the crate.

use std::sync::Arc;
use std::thread;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ringway_base::log::Filter;
use ringway_base::{FaultKind, Log, codec};
use ringway_control::key::Key;
use ringway_control::reactor::Reactor;

use super::events::{Event, EventQueue};
use super::message::{Batch, Body, Identity, JoinRequest, Message};
use super::registry::Registry;
use super::store::{Backend, Key as StoreKey, TypedStore};
use super::*;
use crate::address::RendezvousAddress;
use crate::launch::Launch;
use crate::store::tcp::{Server, listen};
use crate::store::{MemoryStore, Store};

struct Fixture {
    launch: Launch,
    reactor: Reactor,
    key: Key,
    log: Log,
}

impl Fixture {
    fn new(rendezvous: RendezvousAddress) -> Self {
        Self {
            launch: Launch {
                placement: Default::default(),
                rank: 0,
                size: 2,
                rendezvous: Some(rendezvous),
                job_label: "".into(),
                scheduler_ids: Vec::new(),
                one_host: false,
                fallbacks: Default::default(),
            },
            reactor: Reactor::start().unwrap(),
            key: Key::new(None),
            log: Log::new(&Filter::default(), 0),
        }
    }

    fn context(&self) -> Context<'_> {
        let Self { launch, reactor, key, log } = self;
        let timeout = Some(Duration::from_secs(60));
        Context::new(RendezvousOptions {
            launch,
            token: key,
            home: None,
            timeout,
            agreed: vec![],
            reactor,
            log,
            port: None,
            interrupt: None,
        })
        .unwrap()
    }
}

#[test]
fn a_rank_0_finds_that_the_address_leads_to_another() {
    // Two ports stand for one port on two hosts. The address leads to the first.
    let ports = [(); 2].map(|()| listen("localhost", 0).unwrap());
    let port = ports[0].port().unwrap();
    let fixture = Fixture::new(RendezvousAddress::Tcp { host: "localhost".into(), port });
    let coordinators = ports.map(|bound| {
        let context = fixture.context();
        let server =
            Server::start(context.reactor, bound, &context.credentials, Vec::new(), context.log);
        Coordinator::at_store(Backend::Served(server.unwrap()), context).unwrap()
    });
    thread::scope(|scope| {
        for mut coordinator in coordinators {
            scope.spawn(move || {
                let fault = coordinator.exchange(Ok(vec![]), |_| unreachable!()).unwrap_err();
                assert!(fault.text.starts_with("two processes claim rank 0"), "{fault}");
            });
        }
    });
}

#[test]
fn an_empty_slot_holds_up_nobody_and_keeps_its_turn() {
    let memory = Arc::new(MemoryStore::default());
    let fixture = Fixture::new(RendezvousAddress::Store(memory.clone()));
    let context = fixture.context();
    let (id, store) = ([0; 16], TypedStore::new(Backend::Custom(&*memory), &context));
    let mut events = EventQueue::default();
    let mut next = || match events.next(&store, Duration::ZERO).unwrap() {
        Some(Event::Batch(Ok(batch))) => match batch.messages[..] {
            [Message { body: Body::WhoIsMissing { round }, .. }] => Some(round),
            _ => None,
        },
        _ => None,
    };
    let body = |round| Body::WhoIsMissing { round };

    memory.add(&format!("{}/{}/count", context.prefix, "0".repeat(32)), 1).unwrap();
    store.send(body(2)).unwrap();
    assert_eq!([next(), next()], [Some(2), None]);

    let batch = Batch { sender: id, messages: vec![Message { from: id, body: body(1) }] };
    store.set(StoreKey::Slot(1), &codec::encode(&batch)).unwrap();
    store.send(body(3)).unwrap();
    assert_eq!([next(), next(), next()], [Some(1), Some(3), None]);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        cases: 2_000,
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_damaged_request_is_admitted_or_refused_in_printable_words(
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 0..4),
        failed: bool,
    ) {
        let agreed = vec![("RINGWAY_ALGO".to_owned(), "ring".to_owned())];
        let fault = Fault::new(FaultKind::Config, "no interface");
        let offer = if failed { Err(fault) } else { Ok(vec![1]) };
        let request = JoinRequest { who: Identity::here(1), size: 2, agreed: agreed.clone(), offer, secret_request: Vec::new() };
        let mut bytes = codec::encode(&request);
        for (index, byte) in damage {
            *index.get_mut(&mut bytes) = byte;
        }
        let Ok(request) = codec::decode::<JoinRequest>(&bytes) else { return Ok(()) };
        let mut registry = Registry::new(Identity::here(0), 2, agreed);
        prop_assert!(registry.register([0; 16], &request, true));
        if let Err(fault) = registry.admit(request) {
            prop_assert!(fault.text.chars().all(|c| c == '\n' || !c.is_control()));
        }
    }
}
