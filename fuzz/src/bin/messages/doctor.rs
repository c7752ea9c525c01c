//! The doctor, from the ranks' profiles, facts and samples to its report in every form.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use ringway_base::{Fault, codec};
use ringway_control::path::DialError;
use ringway_control::roster::{Host, Media, Member, Profile};
use ringway_doctor::fuzzing::{self, Cluster, Evidence, Facts, Reach, Sample, Timing};
use ringway_doctor::{Check, Recommendation};
use ringway_fuzz::{Input, assert_printable};
use ringway_transport::interface::{Class, Endpoint};

type Samples = Vec<(usize, (usize, usize), Sample)>;

pub fn examination(input: &mut Input<'_>) -> Result<(), Fault> {
    let size = 2 + input.below(5) as u32;
    let payloads = (0..size).map(|rank| match input.below(8) {
        7 => input.message::<(Profile, Facts)>().to_vec(),
        6 => Vec::new(),
        _ => payload(rank as u8, input),
    });
    let compiled = fuzzing::compile(payloads.collect());
    let time = Duration::from_secs(input.number());
    let mut table = codec::encode(&(compiled, input.flag(), time, time));
    input.damage(&mut table);
    let (cluster, ..) = fuzzing::read_table(&table, size)?;

    let (mut evidence, mut missing) = (Evidence::default(), cluster.absent_ranks());
    for _ in 0..=input.below(2) {
        let forged = if input.flag() { input.message::<Samples>() } else { &[0] };
        let payloads = vec![codec::encode(&samples(&cluster, input)), forged.to_vec()];
        let mut combined = fuzzing::combine(payloads, input.flag());
        input.damage(&mut combined);
        fuzzing::read_combined(&combined, &cluster, &mut evidence, &mut missing)?;
        plan(&cluster, &evidence, size);
    }
    if input.flag() {
        evidence.fail_untimed();
    }
    show(&cluster, &evidence, &check(missing, input), input.below(size as usize) as u32);
    Ok(())
}

/// A timing that is accepted has a speed that can be compared with others.
pub fn timing(input: &mut Input<'_>) {
    if input.flag() {
        let _ = fuzzing::receive(input.message::<(bool, Option<u16>)>(), input.0);
    } else if let Ok(Timing { mbps, .. }) = fuzzing::send(input.0) {
        assert!(mbps.is_finite() && mbps > 0.0);
    }
}

/// A well-formed profile and facts. The fields of a profile are private, so a tuple stands in for it.
fn payload(rank: u8, input: &mut Input<'_>) -> Vec<u8> {
    let count = (1 + input.below(4)) % 4;
    let endpoint = |_| Endpoint {
        nic: input.text(),
        ip: [10, input.below(3) as u8, 0, input.pick(&[1 + rank, 99])].into(),
        prefix: input.pick(&[24, 8, 32, 255]),
        mbps: 0,
        mtu: input.pick(&[1500, 9000]),
        class: input.pick(&[Class::Plain, Class::Internal]),
        preference: 0,
        tie: Default::default(),
        is_tunnel: false,
    };
    let endpoints = Vec::from_iter((0..count).map(endpoint));
    let resolved = Vec::from_iter(endpoints.get(input.below(3)).map(|endpoint| endpoint.ip));
    let host = Host { name: input.text(), endpoints, ..Host::default() };
    let media =
        if input.flag() { Media { verbs: Ok(0), ..Media::default() } } else { Media::default() };
    let (member, machine) =
        (Member { media, ..Member::default() }, input.pick(&[rank.into(), 0u64]));
    let profile = (host, member, machine, 0u64, Vec::<IpAddr>::new(), vec![0u16], None::<Duration>);
    let setting = |input: &mut Input<'_>| {
        (input.pick(&["GLOO_SOCKET_IFNAME", "RINGWAY_IFNAME", "\x1b"]).to_owned(), input.text())
    };
    let facts = Facts {
        resolved,
        settings: input.flag().then(|| setting(input)).into_iter().collect(),
        gpus: (0..input.below(3) as u64).collect(),
        descriptors: input.pick(&[1 << 20, 0]),
        locked_bytes: input.flag().then_some(0),
    };
    let payload = codec::encode(&(profile, facts));
    codec::decode::<(Profile, Facts)>(&payload).expect("the tuple has the fields of a profile");
    payload
}

/// A sample for each path of the cluster.
fn samples(cluster: &Cluster, input: &mut Input<'_>) -> Samples {
    let mut samples = Samples::new();
    for network in 0..cluster.networks() {
        for pair in cluster.pairs(network) {
            let (failure, mbps) = match input.below(16) {
                15 => (Some(DialError::Other(input.text())), None),
                14 => (Some(DialError::LargePacketsStall), None),
                13 => (Some(DialError::NoReply), None),
                12 => (None, None),
                11 => (None, Some(input.pick(&[f32::NAN, f32::INFINITY, -1.0, 0.0, f32::MAX]))),
                6..=10 => (None, Some(10.0)),
                _ => (None, Some(1000.0)),
            };
            let timing = mbps.map(|mbps| Timing { round_trip_us: mbps, mbps });
            samples.push((
                network,
                pair,
                Sample { reach: Reach { failure, mtu: Some(1500) }, timing },
            ));
        }
    }
    samples
}

/// Works out what would be measured next.
fn plan(cluster: &Cluster, evidence: &Evidence, size: u32) {
    for network in 0..cluster.networks() {
        let slow = Recommendation::slow_pairs(cluster, evidence, network);
        for pair in cluster.rounds(evidence.working(network)).concat().into_iter().chain(slow) {
            assert!(cluster.probe(network, pair, evidence).is_none_or(|probe| probe.peer < size));
        }
    }
}

fn check(missing: BTreeSet<u32>, input: &mut Input<'_>) -> Check {
    match codec::decode(input.message::<Option<(bool, Fault)>>()) {
        Ok(Some((true, fault))) => Check::CutOff(fault),
        _ if !missing.is_empty() => Check::Missing(missing),
        Ok(Some((false, fault))) => Check::Failed(fault),
        _ => Check::Passed,
    }
}

fn show(cluster: &Cluster, evidence: &Evidence, check: &Check, me: u32) {
    Recommendation::new(cluster, evidence).settings(cluster, me);
    let report = ringway_doctor::report(cluster, evidence, check, me);
    assert_printable(&report);
    assert_printable(report.to_json());
    // The page has one script for its data, and one for its code.
    assert_eq!(report.to_html().matches("</script").count(), 2);
}
