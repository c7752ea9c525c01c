//! Start-up: a rendezvous at a store that answers with the input, and the tables that it distributes.

#![no_main]

use std::io;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::Duration;

use libfuzzer_sys::fuzz_target;
use ringway_base::log::Filter;
use ringway_base::{Fault, Log, codec};
use ringway_bootstrap::{Launch, Rendezvous, RendezvousAddress, RendezvousOptions, Store, fuzzing};
use ringway_control::Roster;
use ringway_control::key::Key;
use ringway_control::layout::Layout;
use ringway_control::reactor::Reactor;
use ringway_control::roster::{Host, Member, Profile};
use ringway_control::speeds::{Speed, Speeds, Trial, timing};
use ringway_control::topology::{Topology, TopologyBuilder, fuzz_report};
use ringway_fuzz::{Input, assert_printable};
use ringway_transport::interface::{Class, Endpoint};

fuzz_target!(|bytes: &[u8]| {
    let mut input = Input(bytes);
    let size = 2 + input.below(4) as u32;
    let outcome = match input.below(5) {
        rank @ (0 | 1) => join(rank as u32, size, input.0),
        source => {
            let mut table = match source {
                2 => input.message::<Roster>().to_vec(),
                3 => compile(size, &mut input).unwrap_or_default(),
                _ => codec::encode(&valid_roster(size, &mut input)),
            };
            input.damage(&mut table);
            Roster::decode(&table, size).and_then(|roster| survey(&roster, &mut input))
        }
    };
    outcome.err().into_iter().for_each(assert_printable);
});

fn join(rank: u32, size: u32, bytes: &[u8]) -> Result<(), Fault> {
    static REACTOR: LazyLock<Reactor> = LazyLock::new(|| Reactor::start().unwrap());
    static LOG: LazyLock<Log> = LazyLock::new(|| Log::new(&Filter::parse("off").unwrap(), 0));
    let store = Script { size, left: Mutex::new(bytes.into()), announcement: Mutex::default() };
    let rendezvous = Some(RendezvousAddress::Store(Arc::new(store)));
    let launch = Launch {
        placement: Default::default(),
        rank,
        size,
        rendezvous,
        job_label: String::new(),
        scheduler_ids: Vec::new(),
        one_host: false,
        fallbacks: Default::default(),
    };
    let options = RendezvousOptions {
        port: None,
        interrupt: None,
        launch: &launch,
        token: &Key::new(None),
        home: None,
        timeout: None,
        agreed: vec![("a".into(), String::new())],
        reactor: &REACTOR,
        log: &LOG,
    };
    let combine = |offers: Vec<Vec<u8>>| {
        assert_eq!(offers.len(), size as usize);
        Ok(offers.concat())
    };
    let (mut rendezvous, _) = Rendezvous::join(options, Ok(Vec::new()), combine)?;
    loop {
        rendezvous.exchange(Ok(Vec::new()), combine)?;
    }
}

/// A store in which a key holds the next chunk of the input, or a sound message that the input
/// damages. It fails when the input has run out, so nobody waits.
struct Script {
    size: u32,
    left: Mutex<Vec<u8>>,
    /// The coordinator must find its own announcement, which is random. A participant pauses after one that it
    /// cannot decode, so it gets only one.
    announcement: Mutex<Announcement>,
}

#[derive(Default)]
enum Announcement {
    #[default]
    Unread,
    Read,
    Set(Vec<u8>),
}

impl Store for Script {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        if key.ends_with("/call") {
            *self.announcement.lock().unwrap() = Announcement::Set(value.into());
        }
        Ok(())
    }

    fn get(&self, key: &str, _: Duration) -> io::Result<Option<Vec<u8>>> {
        let (mut left, mut announcement) =
            (self.left.lock().unwrap(), self.announcement.lock().unwrap());
        match key.ends_with("/call").then_some(&*announcement) {
            Some(Announcement::Set(value)) => return Ok(Some(value.clone())),
            Some(Announcement::Read) => left.clear(),
            Some(Announcement::Unread) => *announcement = Announcement::Read,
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
            let mut message = fuzzing::rendezvous_message(key, kind, rank, self.size, text);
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

/// The table that rank 0 makes of the participants' profiles.
fn compile(size: u32, input: &mut Input<'_>) -> Option<Vec<u8>> {
    let profiles = (0..size).map(|_| codec::decode(input.message::<Profile>()).ok());
    Some(codec::encode(&Roster::compile(profiles.collect::<Option<_>>()?)))
}

/// A host for each rank but the last, so that the input can be spent on what follows.
fn valid_roster(size: u32, input: &mut Input<'_>) -> Roster {
    let endpoint = |nic: usize| Endpoint {
        nic: format!("eth{nic}"),
        ip: [10, nic as u8, 0, 1].into(),
        prefix: 16,
        mbps: 0,
        mtu: 1500,
        class: Class::Plain,
        preference: 0,
        tie: Default::default(),
        is_tunnel: false,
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

/// Decodes a topology, or has rank 0 build one from reports of probes, and then uses it.
fn survey(roster: &Roster, input: &mut Input<'_>) -> Result<(), Fault> {
    let (mut topology, mut builder) = (Topology::blank(roster), TopologyBuilder::default());
    if input.flag() {
        topology = Topology::decode(input.message::<Topology>(), roster)?;
    }
    while topology.is_unsettled() {
        let report = |_| {
            let probes = input.below(4);
            let mut report = fuzz_report(input.take(4 * probes));
            input.damage(&mut report);
            report
        };
        let mut encoded =
            builder.add(&(0..roster.size()).map(report).collect::<Vec<_>>(), roster)?;
        topology = Topology::decode(&encoded, roster).expect("rank 0 builds a valid topology");
        if !topology.is_unsettled() {
            input.damage(&mut encoded);
            topology = Topology::decode(&encoded, roster)?;
        }
    }
    assert_printable(topology.describe(roster));
    topology.split().iter().for_each(|split| assert_printable(&split.fault));
    let warnings = [topology.relay_warning(roster), topology.subnet_warning(roster)];
    warnings.into_iter().flatten().for_each(assert_printable);
    measure(roster, &topology, input)?;
    for rank in 0..roster.size() {
        assert_printable(roster.name(rank));
        topology.may_relay(rank, roster);
        for peer in topology.neighbours(rank, roster) {
            assert!(peer != rank && topology.neighbours(peer, roster).contains(&rank));
        }
    }
    Ok(())
}

/// Works out the speeds and the layout from the samples that ranks report.
fn measure(roster: &Roster, topology: &Topology, input: &mut Input<'_>) -> Result<(), Fault> {
    let mut measure = |trials: &[Trial]| {
        let report = |_| {
            let sample = |_| {
                let mbps = input.pick(&[1000, 15, 12_000, 100, 0, u32::MAX]);
                Some(Speed { mbps, round_trip_us: input.pick(&[30, 0, u32::MAX]) })
            };
            let mut report = codec::encode(&Vec::from_iter(trials.iter().map(sample)));
            input.damage(&mut report);
            report
        };
        let reports = Vec::from_iter((0..roster.size()).map(report));
        timing::decode(&timing::merge(&reports, trials, roster), trials)
    };
    let speeds = Speeds::unknown(roster, topology).measure(roster, topology, &mut measure)?;
    speeds.describe(roster).into_iter().for_each(assert_printable);
    assert_printable(Layout::find(roster, topology, &speeds, &mut measure)?.describe(roster));
    Ok(())
}
