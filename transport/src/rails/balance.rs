//! How to share bytes among rails so that all finish together. It is handed its measurements and its clock.
//!
//! A rail's speed is the bytes that it has delivered over the time that it was busy. One that is given too
//! little is idle between its records, and so is not taken for slow.

use std::time::{Duration, Instant};

use crate::sys::Delivery;

/// The most rails of a link.
pub const MAX_RAILS: usize = 16;
/// How much busy time a speed is averaged over. The kernel counts it in ticks of up to 10 ms.
const MEMORY_SECONDS: f64 = 0.25;
/// How much an interface's own word counts for.
const CLAIM_SECONDS: f64 = 0.002;
/// A rail that is this many times slower than the fastest is not worth the wait for it, and rests.
const RESTING_RATIO: f64 = 16.0;
/// For how long, before it is tried again. A try holds up the stream, so each rest is four times the last.
const FIRST_REST: Duration = Duration::from_secs(10);
const LONGEST_REST: Duration = Duration::from_secs(3600);
/// What a rail may have on its way before it has delivered anything. That grows by half of what it delivers.
const FIRST_TRUST_BYTES: f64 = (32 << 10) as f64;
/// A smaller share is not worth its system calls.
const LEAST_SHARE_BYTES: f64 = (4 << 10) as f64;
/// The size of message by which the quickest rail is chosen.
const TYPICAL_BYTES: f64 = (4 << 10) as f64;

#[derive(Debug)]
pub(super) struct Gauge {
    last: Delivery,
    /// What will have been acknowledged when all that was written has.
    written: u64,
    bytes: f64,
    seconds: f64,
    trust: f64,
    resting_since: Option<Instant>,
    rest: Duration,
}

impl Gauge {
    /// `mbps` is what its interfaces claim.
    pub(super) fn new(mbps: u32, now: Delivery) -> Self {
        let bytes = f64::from(mbps.max(1)) * 125_000.0 * CLAIM_SECONDS;
        Self {
            last: now,
            written: now.acknowledged,
            bytes,
            seconds: CLAIM_SECONDS,
            trust: FIRST_TRUST_BYTES,
            resting_since: None,
            rest: FIRST_REST,
        }
    }

    pub(super) fn wrote(&mut self, bytes: usize) {
        self.written += bytes as u64;
    }

    /// `sparse` says that it has carried many small messages since the last reading. Unless they queue up,
    /// their time is that of the peer's delayed acknowledgements, and says nothing of speed.
    pub(super) fn read(&mut self, now: Delivery, sparse: bool) {
        let last = std::mem::replace(&mut self.last, now);
        let bytes = now.acknowledged.saturating_sub(last.acknowledged) as f64;
        let seconds = now.busy.saturating_sub(last.busy).as_secs_f64();
        self.trust += bytes / 2.0;
        if !sparse || self.queued() >= FIRST_TRUST_BYTES {
            let kept = (MEMORY_SECONDS / (self.seconds + seconds)).min(1.0);
            (self.bytes, self.seconds) =
                ((self.bytes + bytes) * kept, (self.seconds + seconds) * kept);
        }
    }

    fn speed(&self) -> f64 {
        (self.bytes / self.seconds).max(1.0)
    }

    fn queued(&self) -> f64 {
        self.written.saturating_sub(self.last.acknowledged) as f64
    }

    /// When a byte that is written now would arrive.
    fn delay(&self) -> f64 {
        self.last.least_round_trip.as_secs_f64() / 2.0 + self.queued() / self.speed()
    }
}

/// The rail for small messages.
pub(super) fn quickest(gauges: &[Gauge]) -> usize {
    let time = |gauge: &Gauge| {
        gauge.last.least_round_trip.as_secs_f64() / 2.0 + TYPICAL_BYTES / gauge.speed()
    };
    let awake = gauges.iter().enumerate().filter(|(_, gauge)| gauge.resting_since.is_none());
    awake.min_by(|a, b| time(a.1).total_cmp(&time(b.1))).map_or(0, |(index, _)| index)
}

/// Each rail's share of `bytes`.
pub(super) fn share(gauges: &mut [Gauge], bytes: usize, now: Instant) -> [usize; MAX_RAILS] {
    let top = gauges.iter().map(Gauge::speed).fold(1.0, f64::max);
    for gauge in gauges.iter_mut() {
        let slow = gauge.speed() * RESTING_RATIO < top;
        match gauge.resting_since.filter(|_| slow) {
            Some(since) if now - since >= gauge.rest => {
                gauge.rest = (4 * gauge.rest).min(LONGEST_REST);
                (gauge.bytes, gauge.seconds) =
                    (2.0 * top / RESTING_RATIO * CLAIM_SECONDS, CLAIM_SECONDS);
                (gauge.trust, gauge.resting_since) = (FIRST_TRUST_BYTES, None);
            }
            since => gauge.resting_since = since.or(slow.then_some(now)),
        }
    }
    // Each takes what it could deliver by some common time, which is found by halving.
    let room = |gauge: &Gauge| {
        if gauge.resting_since.is_some() { 0.0 } else { (gauge.trust - gauge.queued()).max(0.0) }
    };
    let by =
        |gauge: &Gauge, time: f64| ((time - gauge.delay()) * gauge.speed()).clamp(0.0, room(gauge));
    let alone = gauges
        .iter()
        .filter(|gauge| room(gauge) > 0.0)
        .map(|gauge| gauge.delay() + bytes as f64 / gauge.speed());
    let (mut early, mut late) = (0.0, alone.fold(0.0, f64::max));
    for _ in 0..20 {
        let time = (early + late) / 2.0;
        *if gauges.iter().map(|gauge| by(gauge, time)).sum::<f64>() <= bytes as f64 {
            &mut early
        } else {
            &mut late
        } = time;
    }
    let mut shares = [0; MAX_RAILS];
    for (share, gauge) in shares.iter_mut().zip(gauges.iter()) {
        *share = Some(by(gauge, early)).filter(|&bytes| bytes >= LEAST_SHARE_BYTES).unwrap_or(0.0)
            as usize;
    }
    // The rest goes to the one that has delivered most, which at first is the one that a link of one rail would have.
    let awake = (0..gauges.len()).rev().filter(|&index| gauges[index].resting_since.is_none());
    let proven = awake.max_by(|&a, &b| gauges[a].trust.total_cmp(&gauges[b].trust)).unwrap_or(0);
    shares[proven] += bytes - shares.iter().sum::<usize>();
    shares
}
