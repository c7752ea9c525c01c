//! How to divide bytes among rails so that all finish together. The caller supplies the measurements and the time.
//!
//! A rail's speed is the bytes that it has delivered divided by the time that it was busy. Idle time does not
//! count, so a rail that is given little to send is not mistaken for a slow one.

use std::time::{Duration, Instant};

use crate::sys::Delivery;

/// The most rails of a link.
pub const MAX_RAILS: usize = 16;
/// How much busy time a speed is averaged over. The kernel counts it in ticks of up to 10 ms.
const AVERAGING_SECONDS: f64 = 0.25;
/// The speed that an interface reports counts as a measurement over this much time.
const NOMINAL_SECONDS: f64 = 0.002;
/// The same for a speed that was measured at start-up. It must outweigh one delayed acknowledgement of 40 ms.
const MEASURED_SECONDS: f64 = 0.1;
/// A rail that is this many times slower than the fastest delays more than it helps, and is suspended.
const SUSPEND_RATIO: f64 = 16.0;
/// How long a rail stays suspended before it is tried again. A try delays the stream, so each suspension is four
/// times as long as the last.
const FIRST_SUSPENSION: Duration = Duration::from_secs(10);
const LONGEST_SUSPENSION: Duration = Duration::from_secs(3600);
/// The bytes that a new rail may have in flight. This window grows by half of what the rail delivers.
const FIRST_WINDOW_BYTES: f64 = (32 << 10) as f64;
/// A smaller share is not worth its system calls.
const LEAST_SHARE_BYTES: f64 = (4 << 10) as f64;
/// The size of message by which the quickest rail is chosen.
const TYPICAL_BYTES: f64 = (4 << 10) as f64;

/// What is known of a rail's speed before it has carried anything, in Mbit/s.
#[derive(Clone, Copy, Debug)]
pub enum Estimate {
    /// What its interfaces report.
    Nominal(u32),
    /// What start-up has measured.
    Measured(u32),
}

/// The measured speed and backlog of one rail.
#[derive(Debug)]
pub(super) struct Meter {
    last: Delivery,
    /// The value that `acknowledged` will reach once all that was written is delivered.
    written: u64,
    bytes: f64,
    seconds: f64,
    window: f64,
    suspended_at: Option<Instant>,
    suspension: Duration,
}

impl Meter {
    pub(super) fn new(estimate: Estimate, now: Delivery) -> Self {
        let (mbps, seconds) = match estimate {
            Estimate::Nominal(mbps) => (mbps, NOMINAL_SECONDS),
            Estimate::Measured(mbps) => (mbps, MEASURED_SECONDS),
        };
        let bytes = f64::from(mbps.max(1)) * 125_000.0 * seconds;
        Self {
            last: now,
            written: now.acknowledged,
            bytes,
            seconds,
            window: FIRST_WINDOW_BYTES,
            suspended_at: None,
            suspension: FIRST_SUSPENSION,
        }
    }

    pub(super) fn wrote(&mut self, bytes: usize) {
        self.written += bytes as u64;
    }

    /// Takes a new measurement. `sparse` says that the rail has carried many small messages since the last one.
    /// Unless those queue up, their busy time reflects the peer's delayed acknowledgements, and not the rail's
    /// speed.
    pub(super) fn read(&mut self, now: Delivery, sparse: bool) {
        let last = std::mem::replace(&mut self.last, now);
        let bytes = now.acknowledged.saturating_sub(last.acknowledged) as f64;
        let seconds = now.busy.saturating_sub(last.busy).as_secs_f64();
        self.window += bytes / 2.0;
        if !sparse || self.queued() >= FIRST_WINDOW_BYTES {
            let kept = (AVERAGING_SECONDS / (self.seconds + seconds)).min(1.0);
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
pub(super) fn quickest(meters: &[Meter]) -> usize {
    let time = |meter: &Meter| {
        meter.last.least_round_trip.as_secs_f64() / 2.0 + TYPICAL_BYTES / meter.speed()
    };
    let active = meters.iter().enumerate().filter(|(_, meter)| meter.suspended_at.is_none());
    active.min_by(|a, b| time(a.1).total_cmp(&time(b.1))).map_or(0, |(index, _)| index)
}

/// Each rail's share of `bytes`.
pub(super) fn share(meters: &mut [Meter], bytes: usize, now: Instant) -> [usize; MAX_RAILS] {
    let top = meters.iter().map(Meter::speed).fold(1.0, f64::max);
    for meter in meters.iter_mut() {
        let slow = meter.speed() * SUSPEND_RATIO < top;
        match meter.suspended_at.filter(|_| slow) {
            Some(since) if now - since >= meter.suspension => {
                meter.suspension = (4 * meter.suspension).min(LONGEST_SUSPENSION);
                (meter.bytes, meter.seconds) =
                    (2.0 * top / SUSPEND_RATIO * NOMINAL_SECONDS, NOMINAL_SECONDS);
                (meter.window, meter.suspended_at) = (FIRST_WINDOW_BYTES, None);
            }
            since => meter.suspended_at = since.or(slow.then_some(now)),
        }
    }
    // Each rail takes what it could deliver by a common finishing time, which is found by bisection.
    let room = |meter: &Meter| {
        if meter.suspended_at.is_some() { 0.0 } else { (meter.window - meter.queued()).max(0.0) }
    };
    let by =
        |meter: &Meter, time: f64| ((time - meter.delay()) * meter.speed()).clamp(0.0, room(meter));
    let alone = meters
        .iter()
        .filter(|meter| room(meter) > 0.0)
        .map(|meter| meter.delay() + bytes as f64 / meter.speed());
    let (mut early, mut late) = (0.0, alone.fold(0.0, f64::max));
    for _ in 0..20 {
        let time = (early + late) / 2.0;
        let fits = meters.iter().map(|meter| by(meter, time)).sum::<f64>() <= bytes as f64;
        (early, late) = if fits { (time, late) } else { (early, time) };
    }
    let mut shares = [0; MAX_RAILS];
    for (share, meter) in shares.iter_mut().zip(meters.iter()) {
        let bytes = by(meter, early);
        *share = if bytes >= LEAST_SHARE_BYTES { bytes as usize } else { 0 };
    }
    // The remainder goes to the rail that has delivered most. At first that is rail 0, which a link of one rail
    // would use.
    let active = (0..meters.len()).rev().filter(|&index| meters[index].suspended_at.is_none());
    let best = active.max_by(|&a, &b| meters[a].window.total_cmp(&meters[b].window)).unwrap_or(0);
    shares[best] += bytes - shares.iter().sum::<usize>();
    shares
}
