//! The doctor, from the ranks' profiles, facts and samples to its report in every form.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use ringway_base::{Fault, codec};
use ringway_control::path::DialError;
use ringway_control::roster::{Host, Media, Member, Profile};
use ringway_doctor::fuzzing::{
    self, Breakage, Cluster, Evidence, Loss, Measure, Observation, Observations, RdmaPort, Reach,
    Round, Test, Timing, Untied, UnusedInterface,
};
use ringway_doctor::{Advice, Check, Facts, Report};
use ringway_fuzz::{Input, assert_printable};
use ringway_transport::interface::{Class, Endpoint};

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

    let mut ranks = Ranks {
        cluster: &cluster,
        size,
        evidence: Evidence::default(),
        missing: cluster.absent_ranks(),
        input,
    };
    fuzzing::run(&cluster, &mut ranks)?;
    let Ranks { evidence, missing, input, .. } = ranks;
    show(&cluster, &evidence, &check(missing, input), input.below(size as usize) as u32);
    Ok(())
}

/// A timing that is accepted has a speed that can be compared with others.
pub fn timing(input: &mut Input<'_>) {
    if input.flag() {
        let _ = fuzzing::receive(input.message::<(bool, u8, u16)>(), input.0);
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
    let unused = |end: &Endpoint| UnusedInterface {
        nic: input.text(),
        why: input.text(),
        broken: Some((
            end.clone(),
            input.pick(&[Breakage::Down, Breakage::NoCarrier, Breakage::Conflict]),
        )),
    };
    let unused = Vec::from_iter(endpoints.get(1).map(unused));
    let port = |input: &mut Input<'_>| RdmaPort {
        name: input.text(),
        mbps: input.below(3) as u32,
        nics: [input.text()].into(),
        is_down: input.flag(),
        unused: input.flag().then(|| input.text()),
    };
    let ports = Vec::from_iter(input.flag().then(|| port(input)));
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
        unused,
        ports,
        settings: input.flag().then(|| setting(input)).into_iter().collect(),
        gpus: (0..input.below(3) as u64).collect(),
        descriptors: input.pick(&[1 << 20, 0]),
        locked_bytes: input.flag().then_some(0),
    };
    let payload = codec::encode(&(profile, facts));
    codec::decode::<(Profile, Facts)>(&payload).expect("the tuple has the fields of a profile");
    payload
}

/// Ranks whose results come from the input.
struct Ranks<'a, 'b> {
    cluster: &'a Cluster,
    size: u32,
    evidence: Evidence,
    missing: BTreeSet<u32>,
    input: &'a mut Input<'b>,
}

impl Measure for Ranks<'_, '_> {
    fn evidence(&mut self) -> &mut Evidence {
        &mut self.evidence
    }

    fn has_all_ranks(&self) -> bool {
        self.missing.is_empty()
    }

    fn probe(&mut self, networks: &[usize]) -> Result<(), Fault> {
        let rounds =
            networks.iter().map(|&network| (network, self.cluster.pairs(network))).collect();
        self.share(rounds, |input| {
            let failure = match input.below(8) {
                7 => Some(DialError::Other(input.text())),
                6 => Some(DialError::LargePacketsStall),
                5 => Some(DialError::NoReply),
                _ => None,
            };
            Observation::Reach(Reach {
                failure,
                mtu: Some(1500),
                is_misdirected: input.below(16) == 15,
                is_silent: input.flag(),
                untied: input.pick(&[None, Some(Untied::OtherInterface), Some(Untied::Fails)]),
                rails: Vec::from_iter(
                    input.flag().then(|| ([input.text(), input.text()], input.flag())),
                ),
            })
        })
    }

    fn test(&mut self, test: Test, _: Duration, rounds: Vec<Round>) -> Result<(), Fault> {
        self.share(rounds, |input| match test {
            Test::Loss => {
                let [sent, lost, round_trip_us] =
                    [(); 3].map(|()| input.pick(&[0, 1000, 5, u32::MAX]));
                Observation::Loss(Loss { sent, lost, round_trip_us })
            }
            Test::Timing(trial) => {
                let mbps =
                    input.pick(&[1000.0, 1000.0, 1000.0, 10.0, 10.0, f32::NAN, -1.0, f32::MAX]);
                Observation::Timing(
                    trial,
                    Some(Timing { round_trip_us: mbps, mbps, is_cpu_bound: input.below(8) == 7 }),
                )
            }
        })
    }
}

impl Ranks<'_, '_> {
    fn share(
        &mut self,
        rounds: Vec<Round>,
        observe: impl Fn(&mut Input<'_>) -> Observation,
    ) -> Result<(), Fault> {
        let mut observations = Observations::new();
        for (network, pair) in
            rounds.iter().flat_map(|(network, pairs)| pairs.iter().map(|&pair| (*network, pair)))
        {
            assert!(
                self.cluster
                    .probe(network, pair, &self.evidence)
                    .is_none_or(|probe| probe.peer < self.size)
            );
            observations.push((network, pair, observe(self.input)));
        }
        let forged =
            if self.input.below(8) == 7 { self.input.message::<Observations>() } else { &[0] };
        let payloads = vec![codec::encode(&observations), forged.to_vec()];
        let mut combined = fuzzing::combine(payloads, self.input.below(16) == 15);
        self.input.damage(&mut combined);
        fuzzing::read_combined(&combined, self.cluster, &mut self.evidence, &mut self.missing)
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
    Advice::new(cluster, evidence).variables(cluster, me);
    let mut report = ringway_doctor::report(cluster, evidence, check, me);
    report.compare(&Report::from_json(&report.to_json()).expect("a report can be read back"));
    assert_printable(&report);
    assert_printable(report.to_json());
    // The page has one script for its data, and one for its code.
    assert_eq!(report.to_html().matches("</script").count(), 2);
}
