//! Start-up: a meeting at a store that answers with the input, and the tables that it hands out.

#![no_main]

use std::io;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use libfuzzer_sys::fuzz_target;
use ringway_base::log::Filter;
use ringway_base::{Fault, Log, codec};
use ringway_bootstrap::{Launch, Rendezvous, RendezvousAddress, RendezvousOptions, Store, fuzzing};
use ringway_control::Roster;
use ringway_control::handshake::Key;
use ringway_control::reactor::Reactor;
use ringway_control::roster::{Host, Member, Profile};
use ringway_control::topology::{Topology, TopologyBuilder, fuzz_report};
use ringway_fuzz::{Input, assert_printable};
use ringway_transport::interface::{Class, Endpoint};

fuzz_target!(|bytes: &[u8]| {
    let mut input = Input(bytes);
    let size = 2 + input.below(4) as u32;
    let outcome = match input.below(5) {
        rank @ (0 | 1) => meet(rank as u32, size, input.0),
        source => {
            let mut table = match source {
                2 => input.message::<Roster>().to_vec(),
                3 => compile(size, &mut input).unwrap_or_default(),
                _ => codec::encode(&sound_roster(size, &mut input)),
            };
            input.damage(&mut table);
            Roster::decode(&table, size).and_then(|roster| survey(&roster, &mut input))
        }
    };
    outcome.err().into_iter().for_each(assert_printable);
});

fn meet(rank: u32, size: u32, bytes: &[u8]) -> Result<(), Fault> {
    static REACTOR: LazyLock<Reactor> = LazyLock::new(|| Reactor::start().unwrap());
    static LOG: LazyLock<Log> = LazyLock::new(|| Log::new(&Filter::parse("off").unwrap(), 0));
    let store = Script { size, left: Mutex::new(bytes.into()), call: Mutex::default() };
    let rendezvous = Some(RendezvousAddress::Store(Arc::new(store)));
    let launch = Launch { rank, size, rendezvous, job_label: String::new(), one_host: false };
    let terms = RendezvousOptions {
        launch: &launch,
        key: &Key::new(None),
        timeout: None,
        agreed: vec![("a".into(), String::new())],
        reactor: &REACTOR,
        log: &LOG,
    };
    let combine = |offers: Vec<Vec<u8>>| {
        assert_eq!(offers.len(), size as usize);
        Ok(offers.concat())
    };
    let (mut meeting, _) = Rendezvous::join(terms, Ok(Vec::new()), combine)?;
    loop {
        meeting.exchange(Ok(Vec::new()), combine)?;
    }
}

/// A store in which a key holds the next chunk of the input, or a sound message that the input
/// damages. It fails when the input has run out, so nobody waits.
struct Script {
    size: u32,
    left: Mutex<Vec<u8>>,
    /// The chair must find its own call, which is random. A guest pauses after one that it cannot
    /// read, so it gets just one.
    call: Mutex<Call>,
}

#[derive(Default)]
enum Call {
    #[default]
    Unread,
    Read,
    Set(Vec<u8>),
}

impl Store for Script {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        if key.ends_with("/call") {
            *self.call.lock().unwrap() = Call::Set(value.into());
        }
        Ok(())
    }

    fn get(&self, key: &str, _: Duration) -> io::Result<Option<Vec<u8>>> {
        let (mut left, mut call) = (self.left.lock().unwrap(), self.call.lock().unwrap());
        match key.ends_with("/call").then_some(&*call) {
            Some(Call::Set(value)) => return Ok(Some(value.clone())),
            Some(Call::Read) => left.clear(),
            Some(Call::Unread) => *call = Call::Read,
            None => {}
        }
        if left.is_empty() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let mut input = Input(&left);
        let value = if input.below(4) == 3 {
            input.chunk().to_vec()
        } else {
            let (kind, rank) = (input.byte(), input.below(self.size as usize) as u32);
            let text = input.pick(&["", "\x1b[2J"]);
            let mut message = fuzzing::meeting_message(key, kind, rank, self.size, text);
            input.damage(&mut message);
            message
        };
        *left = input.0.to_vec();
        Ok(Some(value))
    }

    fn add(&self, _: &str, _: i64) -> io::Result<i64> {
        Ok(1)
    }
}

/// The table that rank 0 makes of the guests' profiles.
fn compile(size: u32, input: &mut Input<'_>) -> Option<Vec<u8>> {
    let profiles = (0..size).map(|_| codec::decode(input.message::<Profile>()).ok());
    Some(codec::encode(&Roster::compile(profiles.collect::<Option<_>>()?)))
}

/// A host for each rank but the last, so that the input can be spent on what follows.
fn sound_roster(size: u32, input: &mut Input<'_>) -> Roster {
    let endpoint = |nic: usize| Endpoint {
        nic: format!("eth{nic}"),
        ip: [10, nic as u8, 0, 1].into(),
        prefix: 16,
        mbps: 0,
        mtu: 1500,
        class: Class::Plain,
        preference: 0,
        loose: false,
    };
    let host = |stack: u32| Host {
        island: 0,
        name: format!("node{stack}"),
        stack: stack.into(),
        endpoints: (0..input.below(3)).map(endpoint).collect(),
    };
    let hosts = (size - 1).max(2);
    Roster {
        hosts: (0..hosts).map(host).collect(),
        members: (0..size).map(|rank| Member { host: rank % hosts, ..Member::default() }).collect(),
        heartbeat: Duration::from_secs(1),
    }
}

/// Reads a picture of the networks, or has rank 0 draw one from reports of probes, and uses it.
fn survey(roster: &Roster, input: &mut Input<'_>) -> Result<(), Fault> {
    let (mut picture, mut chart) = (Topology::blank(roster), TopologyBuilder::default());
    if input.flag() {
        picture = Topology::decode(input.message::<Topology>(), roster)?;
    }
    while picture.is_unsettled() {
        let report = |_| {
            let probes = input.below(4);
            let mut report = fuzz_report(input.take(4 * probes));
            input.damage(&mut report);
            report
        };
        let mut drawn = chart.add(&(0..roster.size()).map(report).collect::<Vec<_>>(), roster)?;
        picture = Topology::decode(&drawn, roster).expect("rank 0 draws a sound picture");
        if !picture.is_unsettled() {
            input.damage(&mut drawn);
            picture = Topology::decode(&drawn, roster)?;
        }
    }
    assert_printable(picture.describe(roster));
    picture.relay_warning(roster).into_iter().for_each(assert_printable);
    for rank in 0..roster.size() {
        assert_printable(roster.name(rank));
        picture.may_relay(rank, roster);
        for peer in picture.neighbours(rank, roster) {
            assert!(peer != rank && picture.neighbours(peer, roster).contains(&rank));
        }
    }
    Ok(())
}
