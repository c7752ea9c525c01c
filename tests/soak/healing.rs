//! Mixed calls on hosts with two rails, while one network fault follows another. No call fails, and nothing leaks.

use std::collections::BTreeMap;
use std::thread;
use std::time::{Duration, Instant};

use ringway::{Group, Op, Result};

use crate::common::job::{Exit, Ranks, parameter, pause};
use crate::holdings::Holdings;
use crate::lab::faults::Fault;
use crate::lab::processes::has_ended;
use crate::lab::{Host, Lab};
use crate::mixed::{RESIDENT_SLACK_KIB, ROUNDS_PER_LAP, lap, warm_up};
use crate::{Rng, setting};

const HOSTS: [&str; 6] = ["node0", "node1", "node2", "node3", "node4", "node5"];
const NICS: [&str; 2] = ["eth0", "eth1"];
const RATE_MBPS: u32 = 100;
/// Small calls would otherwise keep every core busy.
const REST: Duration = Duration::from_millis(5);
/// Far less than the default `RINGWAY_DEAD_AFTER`.
const LONGEST_FAULT_MS: usize = 4000;
const LONGEST_CALM_MS: usize = 2000;

/// A rank that relays for others holds their buffers too.
const HEAP_SLACK_KIB: usize = 2 << 10;
/// During a fault, a rank may dial every address of every peer while it relays for others.
const DESCRIPTOR_SLACK_IN_FAULTS: usize = 100;
/// Afterwards it may keep two more connections to each peer, such as a control connection and a probe.
const DESCRIPTOR_SLACK: usize = 2 * (HOSTS.len() - 1);
const SETTLES_WITHIN: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    ResetHost,
    ResetConnection,
    SilentRail,
    CarrierLoss,
    BlockedPair,
    RejectedPair,
    HostOutage,
    PacketLoss,
}

#[test]
fn calls_stay_right_and_hold_no_more_through_network_faults() {
    let length = Duration::from_secs(setting("SOAK_SECONDS", 8) as u64);
    let seed = setting("SOAK_SEED", 0);
    let Some(lab) = Lab::new(HOSTS.into_iter().zip(1..).map(with_two_rails)) else { return };
    // Otherwise glibc raises the threshold, and the test's freed buffers stay resident.
    let job = lab.job("10.0.0.1", &HOSTS).env("MALLOC_MMAP_THRESHOLD_", 256 << 10);
    let mut ranks = job.quiet().env("SEED", seed).start(soak);
    ranks.allow(length + SETTLES_WITHIN);
    ranks.all_say(0..HOSTS.len(), "warm");
    let faults = disturb(&lab, &ranks, length, &mut Rng::new(seed + 1));
    ranks.resume(0);
    let exits = ranks.finish();

    let repairs: usize =
        exits.iter().map(|exit| printed(exit, "repairs").parse::<usize>().unwrap()).sum();
    println!("{} faults in {length:?}: {faults:?}", faults.values().sum::<usize>());
    println!("{} rounds; the ranks counted {repairs} repairs", printed(&exits[0], "rounds"));
    for exit in &exits {
        println!(
            "rank {}: from {} to {}",
            exit.rank,
            printed(exit, "warm"),
            printed(exit, "settled")
        );
        assert!(!exit.stderr.contains("panicked"), "{}", exit.stderr);
    }
    assert!(repairs > 0, "the faults led to no repair");
}

fn with_two_rails((name, n): (&str, usize)) -> Host {
    let plug =
        |host: Host, (net, nic)| host.nic(nic, nic, format!("10.{net}.0.{n}/24")).rate(RATE_MBPS);
    NICS.into_iter().enumerate().fold(Host::new(name), plug)
}

fn printed<'a>(exit: &'a Exit, name: &str) -> &'a str {
    exit.stdout.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": ")).unwrap()
}

/// Injects and lifts faults for `length`, or until a rank has ended. Returns how many there were of each kind.
fn disturb(lab: &Lab, ranks: &Ranks, length: Duration, rng: &mut Rng) -> BTreeMap<Kind, usize> {
    let sleep_below =
        |ms, rng: &mut Rng| thread::sleep(Duration::from_millis(rng.below(ms) as u64));
    let (began, mut counts) = (Instant::now(), BTreeMap::new());
    // The first fault is sure to need a repair, however short the run is.
    let mut kind = Kind::ResetHost;
    loop {
        let host = rng.below(HOSTS.len());
        println!("{:.1?}: {kind:?} at {}", began.elapsed(), HOSTS[host]);
        *counts.entry(kind).or_default() += 1;
        if let Some(fault) = kind.inject(lab, host, rng) {
            sleep_below(LONGEST_FAULT_MS / 2, rng);
            // Some repairs are cut themselves.
            if rng.below(4) == 0 {
                lab.reset_all(HOSTS[host]);
            }
            sleep_below(LONGEST_FAULT_MS / 2, rng);
            fault.lift();
        }
        // The calm is long enough for the ranks to hear from each other, so that outages do not add up.
        thread::sleep(Duration::from_millis(500));
        sleep_below(LONGEST_CALM_MS, rng);
        if began.elapsed() >= length || (0..HOSTS.len()).any(|rank| has_ended(ranks.pid(rank))) {
            return counts;
        }
        kind = Kind::ALL[rng.below(Kind::ALL.len())];
    }
}

impl Kind {
    const ALL: [Self; 8] = [
        Self::ResetHost,
        Self::ResetConnection,
        Self::SilentRail,
        Self::CarrierLoss,
        Self::BlockedPair,
        Self::RejectedPair,
        Self::HostOutage,
        Self::PacketLoss,
    ];

    /// A reset leaves nothing to lift.
    fn inject<'a>(self, lab: &'a Lab, host: usize, rng: &mut Rng) -> Option<Fault<'a>> {
        let other = HOSTS[(host + 1 + rng.below(HOSTS.len() - 1)) % HOSTS.len()];
        let (host, nic) = (HOSTS[host], NICS[rng.below(NICS.len())]);
        match self {
            Self::ResetHost => {
                lab.reset_all(host);
                None
            }
            Self::ResetConnection => {
                let connections = lab.connections(host);
                let chosen = connections.get(rng.below(connections.len().max(1)));
                lab.reset(host, chosen.copied().as_slice());
                None
            }
            Self::SilentRail => Some(lab.cut(host, nic)),
            Self::CarrierLoss => Some(lab.unplug(host, nic)),
            Self::BlockedPair => Some(lab.block(host, other)),
            Self::RejectedPair => Some(lab.reject(host, other)),
            Self::HostOutage => Some(lab.cut(host, NICS[0]).and(lab.cut(host, NICS[1]))),
            Self::PacketLoss => Some(lab.lose_packets(host, 5)),
        }
    }
}

fn soak(world: Group) -> Result<()> {
    let faults_are_over = thread::spawn(pause);
    let mut rng = Rng::new(parameter("SEED"));
    let warm = warm_up(&world, &mut rng, REST)?;
    println!("warm: {warm:?}");

    let mut laps = 0;
    let mut checked_lap = || -> Result<Holdings> {
        let now = lap(&world, &mut rng, REST)?;
        laps += 1;
        let is_bounded = now.resident_kib <= warm.resident_kib + RESIDENT_SLACK_KIB
            && now.heap_kib <= warm.heap_kib + HEAP_SLACK_KIB
            && now.descriptors <= warm.descriptors + DESCRIPTOR_SLACK_IN_FAULTS;
        assert!(is_bounded, "lap {laps}: {warm:?} became {now:?}");
        Ok(now)
    };
    while !on_any_rank(&world, faults_are_over.is_finished())? {
        checked_lap()?;
    }
    let calm_began = Instant::now();
    let settled = loop {
        let now = checked_lap()?;
        let holds_more =
            now.descriptors > warm.descriptors + DESCRIPTOR_SLACK || now.threads > warm.threads;
        assert!(!holds_more || calm_began.elapsed() < SETTLES_WITHIN, "{warm:?} became {now:?}");
        if !on_any_rank(&world, holds_more)? {
            break now;
        }
    };

    let repairs: u64 = world.counters()?.links.iter().map(|link| link.repairs).sum();
    println!("settled: {settled:?}\nrounds: {}\nrepairs: {repairs}", laps * ROUNDS_PER_LAP);
    world.close()
}

fn on_any_rank(world: &Group, holds: bool) -> Result<bool> {
    let mut flag = [u8::from(holds)];
    world.all_reduce(&mut flag, Op::Max)?;
    Ok(flag == [1])
}
