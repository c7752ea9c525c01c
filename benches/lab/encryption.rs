//! What TLS costs: on a routed wire, on loopback, and beside the cipher alone.

use std::hint::black_box;
use std::time::{Duration, Instant};

use ring::aead::{AES_128_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use ringway::{Encryption, Group, Op, Result, Transport};

use crate::common::MIB;
use crate::common::job::{Exit, Job, parameter};
use crate::lab::{Host, Lab};
use crate::samples::{largest, median_ms, report, verdict};

const BYTES: usize = 32 * MIB;
const RATE_MBPS: u32 = 1000;
/// A frame of 1,514 bytes carries 1,448 of TCP's.
const GOODPUT: f64 = 1448.0 / 1514.0;
const ROUNDS: usize = 15;
/// The machine's speed drifts, so the two kinds take turns in short batches.
const SMALL_BATCHES: usize = 501;
const SMALL_CALLS: u32 = 100;
const RECORD_BYTES: usize = 16 << 10;
const TARGET_PERCENT: f64 = 97.0;
const TARGET_ADDED_MICROS: f64 = 2.0;
const KINDS: [(&str, Encryption); 2] =
    [("plain", Encryption::Never), ("encrypted", Encryption::Always)];

pub fn run() {
    let ends = [("west", "203.0.113"), ("east", "198.51.100")];
    let host = |(name, subnet): (&str, &str)| {
        let host = Host::new(name).nic("eth0", name, format!("{subnet}.1/24")).rate(RATE_MBPS);
        host.route(format!("default via {subnet}.254"))
    };
    let side = |router: Host, (name, subnet)| router.nic(name, name, format!("{subnet}.254/24"));
    let router = ends.into_iter().fold(Host::new("router").router(), side);
    let Some(lab) = Lab::new(ends.map(host).into_iter().chain([router])) else { return };
    let jobs = [lab.job("203.0.113.1", &["west", "east"]), Job::new(2)];
    let [wire, loopback] = jobs.map(|job| job.quiet().run(measure));
    print_table(&wire, &loopback);
}

/// Both kinds of link join the same two processes, and take turns.
fn measure(world: Group) -> Result<()> {
    let build =
        |encryption| Group::builder().transports([Transport::Tcp]).encrypt(encryption).build();
    let groups = [build(KINDS[0].1)?, build(KINDS[1].1)?];
    let mut values = vec![0f32; BYTES / size_of::<f32>()];
    pin_to_core(parameter("RANK"));
    for round in 0..=ROUNDS {
        for ((name, _), group) in KINDS.iter().zip(&groups) {
            values.fill(1.0);
            group.barrier()?;
            let large = time(|| group.all_reduce(&mut values, Op::Sum))?;
            assert!(values.iter().all(|&value| value == 2.0));
            // The first round opens the links and their congestion windows.
            if round > 0 {
                report(&format!("{name} large"), large);
            }
        }
        if round > 0 {
            report("cipher", time_cipher());
        }
    }
    for _ in 0..SMALL_BATCHES {
        for ((name, _), group) in KINDS.iter().zip(&groups) {
            let call = |_| group.all_reduce(&mut [0u64], Op::Sum);
            (0..SMALL_CALLS / 10).try_for_each(call)?;
            report(
                &format!("{name} small"),
                time(|| (0..SMALL_CALLS).try_for_each(call))? / SMALL_CALLS,
            );
        }
    }
    world.barrier()
}

fn pin_to_core(index: usize) {
    let (cores, mut set) = (ringway_base::os::cores(), nix::sched::CpuSet::new());
    set.set(cores[index % cores.len()].into()).unwrap();
    nix::sched::sched_setaffinity(nix::unistd::Pid::from_raw(0), &set).unwrap();
}

fn time(work: impl FnOnce() -> Result<()>) -> Result<Duration> {
    let began = Instant::now();
    work().map(|()| began.elapsed())
}

/// Encrypts and decrypts as much as a rank does in one large call, in a record that stays in the cache.
fn time_cipher() -> Duration {
    let key = LessSafeKey::new(UnboundKey::new(&AES_128_GCM, &[7; 16]).unwrap());
    let (nonce, mut record) = (|| Nonce::assume_unique_for_key([0; 12]), vec![0; RECORD_BYTES]);
    let began = Instant::now();
    for _ in 0..BYTES / RECORD_BYTES {
        key.seal_in_place_append_tag(nonce(), Aad::empty(), &mut record).unwrap();
        black_box(key.open_in_place(nonce(), Aad::empty(), &mut record).unwrap());
        record.truncate(RECORD_BYTES);
    }
    began.elapsed()
}

fn print_table(wire: &[Exit], loopback: &[Exit]) {
    let gbps = |millis: f64| 8.0 * BYTES as f64 / millis / 1e6;
    println!("## Encryption\n");
    println!(
        "Allreduces of {} MiB and of 8 B on two ranks. Each rank sends and receives that much.",
        BYTES / MIB
    );
    println!(
        "Medians of {ROUNDS} large calls and of {SMALL_BATCHES} batches of small ones, each of its slower rank.\n"
    );
    println!(
        "| Path | Plain (Gbit/s) | Encrypted (Gbit/s) | Plain, 8 B (µs) | Encrypted, 8 B (µs) | Added (µs) | Target: {TARGET_ADDED_MICROS} µs |"
    );
    println!("|---|--:|--:|--:|--:|--:|---|");
    let median = |exits, name: &str| median_ms(largest(exits, name));
    for (title, exits) in [("routed, 1 Gbit/s", wire), ("loopback", loopback)] {
        let [plain, encrypted] =
            KINDS.map(|(name, _)| gbps(median(exits, &format!("{name} large"))));
        let [before, after] = KINDS.map(|(name, _)| 1e3 * median(exits, &format!("{name} small")));
        let (added, verdict) = (after - before, verdict(after - before <= TARGET_ADDED_MICROS));
        println!(
            "| {title} | {plain:.3} | {encrypted:.3} | {before:.2} | {after:.2} | {added:.2} | {verdict} |"
        );
    }
    let percent =
        100.0 * gbps(median(wire, "encrypted large")) / (GOODPUT * f64::from(RATE_MBPS) / 1e3);
    let verdict = verdict(percent >= TARGET_PERCENT);
    println!(
        "\nThe encrypted link holds {percent:.1}% of what TCP can carry on the wire. Target: {TARGET_PERCENT}%, {verdict}."
    );
    println!(
        "The cipher alone encrypts and decrypts {:.1} Gbit/s on one core.\n",
        gbps(median(loopback, "cipher"))
    );
}
