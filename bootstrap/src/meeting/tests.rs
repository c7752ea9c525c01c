//! Situations that cannot be staged from outside the crate.

use std::sync::Arc;
use std::thread;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ringway_base::log::Filter;

use super::board::{Board, Place};
use super::mailbox::{Event, Mailbox};
use super::message::{Body, Entry, Letter};
use super::roll::Roll;
use super::venue::Venue;
use super::*;
use crate::store::tcp::{Server, listen};
use crate::{MemoryStore, Store};

struct Scene {
    launch: Launch,
    reactor: Reactor,
    key: Key,
    log: Log,
}

impl Scene {
    fn new(rendezvous: RendezvousAddress) -> Self {
        Self {
            launch: Launch {
                rank: 0,
                size: 2,
                rendezvous: Some(rendezvous),
                job_label: "".into(),
                one_host: false,
            },
            reactor: Reactor::start().unwrap(),
            key: Key::new(None),
            log: Log::new(&Filter::default(), 0),
        }
    }

    fn party(&self) -> Party<'_> {
        let Self { launch, reactor, key, log } = self;
        let timeout = Some(Duration::from_secs(60));
        Party::new(RendezvousOptions { launch, key, timeout, agreed: vec![], reactor, log })
            .unwrap()
    }
}

#[test]
fn a_rank_0_finds_that_the_address_leads_to_another() {
    // Two ports stand for one port on two hosts. The address leads to the first.
    let ports = [(); 2].map(|()| listen("localhost", 0).unwrap());
    let port = ports[0].port().unwrap();
    let scene = Scene::new(RendezvousAddress::Tcp { host: "localhost".into(), port });
    let chairs = ports.map(|bound| {
        let party = scene.party();
        let server = Server::start(party.reactor, bound, &party.credentials, 2, party.log);
        Chair::new(Venue::Served(server.unwrap()), party).unwrap()
    });
    thread::scope(|scope| {
        for mut chair in chairs {
            scope.spawn(move || {
                let fault = chair.exchange(Ok(vec![]), |_| unreachable!()).unwrap_err();
                assert!(fault.text.starts_with("two processes claim rank 0"), "{fault}");
            });
        }
    });
}

#[test]
fn an_empty_slot_holds_up_nobody_and_keeps_its_turn() {
    let store = Arc::new(MemoryStore::default());
    let scene = Scene::new(RendezvousAddress::Store(store.clone()));
    let party = scene.party();
    let (job, board) = ([0; 16], Board::new(Venue::Shared(&*store), &party));
    let mut mailbox = Mailbox::new(job);
    let mut next = || match mailbox.next(&board, Duration::ZERO).unwrap() {
        Some(Event::Letter(Letter { body: Body::WhoIsMissing { round }, .. })) => Some(round),
        _ => None,
    };
    let body = |round| Body::WhoIsMissing { round };

    store.add(&format!("{}/{}/count", party.prefix, "0".repeat(32)), 1).unwrap();
    board.post(job, body(2)).unwrap();
    assert_eq!([next(), next()], [Some(2), None]);

    board.set(Place::Slot(job, 1), &codec::encode(&Letter { from: job, body: body(1) })).unwrap();
    board.post(job, body(3)).unwrap();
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
    fn a_damaged_entry_is_seated_or_refused_in_printable_words(
        damage in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 0..4),
        failed: bool,
    ) {
        let agreed = vec![("RINGWAY_ALGO".to_owned(), "ring".to_owned())];
        let fault = Fault::new(FaultKind::Config, "no interface");
        let offer = if failed { Err(fault) } else { Ok(vec![1]) };
        let entry = Entry { who: Who::here(1), size: 2, agreed: agreed.clone(), offer };
        let mut bytes = codec::encode(&entry);
        for (index, byte) in damage {
            *index.get_mut(&mut bytes) = byte;
        }
        let Ok(entry) = codec::decode::<Entry>(&bytes) else { return Ok(()) };
        let mut roll = Roll::new(Who::here(0), 2, agreed);
        prop_assert!(roll.sign_in([0; 16], &entry));
        if let Err(fault) = roll.seat(entry) {
            prop_assert!(fault.text.chars().all(|c| c == '\n' || !c.is_control()));
        }
    }
}
