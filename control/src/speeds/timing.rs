//! Timing one path. The dialler receives, so that a proxy's buffers cannot flatter the result.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::{OptionFuture, join_all};
use ringway_base::timer::{timeout, timeout_at};
use ringway_base::{Fault, FaultKind, clock, codec, os};
use ringway_transport::socket::TcpSocket;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, ReadBuf};

use super::{LEAST_MBPS, MOST_MBPS, Speed, Trial};
use crate::Roster;
use crate::dial::{DialLimits, Dialler, Progress, Proven, Purpose};
use crate::path::Candidate;
use crate::reactor::Reactor;

const CHUNK_BYTES: usize = 256 << 10;
/// How long a rough and a careful trial may last. A long path gets some round trips more, for TCP's slow start.
const ROUGH_LIMIT: Duration = Duration::from_millis(15);
const CAREFUL_LIMIT: Duration = Duration::from_millis(60);
/// A whole transfer counts without its first bytes, so a slow one needs longer to deliver many more than those.
const WHOLE_LIMIT: Duration = Duration::from_millis(200);
const DISTURBED_LIMIT: Duration = Duration::from_millis(300);
const ROUND_TRIPS: u32 = 16;
const LONGEST_SLOW_START: Duration = Duration::from_millis(250);
/// A rough trial ends once this much has arrived. A careful one also lasts for at least `CAREFUL_TIME`.
const ENOUGH_BYTES: usize = WARM_UP_BYTES + STRETCH_BYTES;
const CAREFUL_TIME: Duration = Duration::from_millis(20);
/// Slow start makes the first bytes slower than the path, and a traffic shaper's burst makes them faster.
const WARM_UP_BYTES: usize = 384 << 10;
/// A stretch of the transfer counts on its own if it is long enough that a burst cannot dominate it.
const STRETCH_BYTES: usize = 1 << 20;
/// What may be in flight on a short path. It is still queued in the network when the trial ends, and delays the next.
const ROUGH_FLIGHT_BYTES: usize = 128 << 10;
const CAREFUL_FLIGHT_BYTES: usize = 384 << 10;
const LIMITS: DialLimits =
    DialLimits { hedged: true, ..DialLimits::new(Duration::from_secs(2), Duration::from_secs(4)) };
/// How long the receiver waits for the first byte, and the longest that a sender sends.
const PATIENCE: Duration = Duration::from_secs(2);
/// How long a sender waits for its turn.
const LONGEST_TURN_WAIT: Duration = Duration::from_secs(60);

/// How a trial is timed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Method {
    Rough,
    Careful,
    /// For a tunnel, whose speed must not be overstated: that would pass it off as a rail of its own. Its daemon queues
    /// packets while it lacks a core and then delivers them at once, so no stretch is safe, but only the whole transfer.
    Whole,
}

/// Runs this rank's part of `trials`, which is none unless it is its host's first rank, and returns its report.
pub fn run(reactor: &Reactor, dialler: &Arc<Dialler>, trials: &[Trial]) -> Vec<u8> {
    let first_ranks = dialler.roster.first_ranks();
    let is_ours = |trial: &&Trial| first_ranks[trial.host as usize] == dialler.me;
    let (ours, dialler) = (Vec::from_iter(trials.iter().filter(is_ours).copied()), dialler.clone());
    codec::encode(&reactor.run(async move {
        let mut samples = Vec::new();
        // Rough trials load every interface, and a handshake would wait in their queues. So they are dialled together.
        for batch in ours.chunk_by(|one, next| one.is_rough && next.is_rough) {
            let dial = |trial: &Trial| dial(&dialler, first_ranks[trial.peer as usize], *trial);
            for dialled in join_all(batch.iter().map(dial)).await {
                let timed = dialled.map(|(proven, method)| time(&dialler, proven, method));
                samples.push(OptionFuture::from(timed).await.flatten());
            }
        }
        samples
    }))
}

/// Rank 0's part: it puts the samples of all ranks' reports in the order of `trials`.
pub fn merge(reports: &[Vec<u8>], trials: &[Trial], roster: &Roster) -> Vec<u8> {
    let decode = |rank: u32| {
        let report = reports.get(rank as usize).map(|bytes| codec::decode(bytes));
        report.and_then(Result::<Vec<Option<Speed>>, _>::ok).unwrap_or_default().into_iter()
    };
    let mut by_host = Vec::from_iter(roster.first_ranks().into_iter().map(decode));
    let samples = trials.iter().map(|trial| by_host[trial.host as usize].next().flatten());
    codec::encode(&Vec::from_iter(samples))
}

/// Reads the samples of `trials` that [`merge`] has made.
pub fn decode(bytes: &[u8], trials: &[Trial]) -> Result<Vec<Option<Speed>>, Fault> {
    let is_sound = |speed: &Speed| (LEAST_MBPS..=MOST_MBPS).contains(&speed.mbps);
    let fits = |samples: &Vec<Option<Speed>>| {
        samples.len() == trials.len() && samples.iter().flatten().all(is_sound)
    };
    let malformed = || Fault::new(FaultKind::Protocol, "the measured speeds are malformed");
    codec::decode(bytes).ok().filter(fits).ok_or_else(malformed)
}

/// The listener's part. It sends from the dialler's first byte until the dialler resets the connection.
pub(crate) async fn send(mut connection: TcpSocket, is_rough: bool) {
    let flight_bytes = if is_rough { ROUGH_FLIGHT_BYTES } else { CAREFUL_FLIGHT_BYTES };
    if connection.least_round_trip().as_micros() * u128::from(MOST_MBPS / 8) <= flight_bytes as u128
    {
        connection.limit_sending(flight_bytes);
    }
    let Ok(Ok(_)) = timeout(LONGEST_TURN_WAIT, connection.read_u8()).await else { return };
    let chunk = vec![0; CHUNK_BYTES];
    let sending = async {
        while connection.write_all(&chunk).await.is_ok() {
            // This thread may have a trial of its own to read.
            tokio::task::yield_now().await;
        }
    };
    let _ = timeout(PATIENCE, sending).await;
}

async fn dial(dialler: &Dialler, peer: u32, trial: Trial) -> Option<(Proven, Method)> {
    let suits = |way: &Candidate| {
        trial.ends.is_none_or(|(from, to)| {
            let nic = &dialler.endpoints()[from].nic;
            way.to == Some(to) && dialler.near(way).is_some_and(|near| near.nic == *nic)
        })
    };
    let way = dialler.proven_candidates(peer).into_iter().find(suits)?;
    let method = match trial.is_rough {
        true => Method::Rough,
        false if trial.ends.is_some() && dialler.is_tunnel(peer, &way) => Method::Whole,
        false => Method::Careful,
    };
    let (purpose, progress) = (Purpose::Timing(trial.is_rough), Progress::default());
    Some((dialler.dial(peer, purpose, &way, LIMITS, &progress).await.ok()?, method))
}

async fn time(dialler: &Dialler, proven: Proven, method: Method) -> Option<Speed> {
    let Proven { peer, connection, path, .. } = proven;
    let mut connection = connection.into_plain();
    connection.reset_on_close();
    let round_trip = connection.least_round_trip();
    let mbps = receive(&mut connection, round_trip, method).await?;
    dialler.log.debug(format_args!("{mbps} Mbit/s from rank {peer} over {path}"));
    Some(Speed { mbps, round_trip_us: round_trip.as_micros().try_into().unwrap_or(u32::MAX) })
}

async fn receive(connection: &mut TcpSocket, round_trip: Duration, method: Method) -> Option<u32> {
    let is_rough = method == Method::Rough;
    let mut chunk = vec![0; CHUNK_BYTES];
    connection.write_u8(0).await.ok()?;
    timeout(PATIENCE, connection.read_u8()).await.ok()?.ok()?;
    let limit = match method {
        Method::Rough => ROUGH_LIMIT,
        Method::Careful => CAREFUL_LIMIT,
        Method::Whole => WHOLE_LIMIT,
    };
    let (began, slow_start) = (clock::now(), (ROUND_TRIPS * round_trip).min(LONGEST_SLOW_START));
    let (mut deadline, mut transfer) = (began + limit + slow_start, Transfer::new(began));
    let (mut earliest, delay) = (began + CAREFUL_TIME.max(slow_start), os::run_delay());
    // A careful trial goes on while this thread is short of a core, in the hope of a quiet stretch.
    let goes_on = |now: Instant| {
        let lasted = now - began;
        !is_rough && lasted < DISTURBED_LIMIT && 4 * os::run_delay().saturating_sub(delay) > lasted
    };
    loop {
        let read = poll_fn(|context| {
            let (before, mut buffer) = (clock::now(), ReadBuf::new(&mut chunk));
            let polled = Pin::new(&mut *connection).poll_read(context, &mut buffer);
            polled.map_ok(|()| (before, buffer.filled().len()))
        });
        if let Ok(read) = timeout_at(deadline, read).await {
            let (before, length) = read.ok().filter(|read| read.1 > 0)?;
            transfer.note(length, length < CHUNK_BYTES, before, clock::now());
        }
        let now = clock::now();
        let has_enough = transfer.bytes >= ENOUGH_BYTES && (is_rough || now >= earliest);
        let is_fastest = transfer.best >= MOST_MBPS && method != Method::Whole;
        if is_fastest || ((has_enough || now >= deadline) && !goes_on(now)) {
            return Some(transfer.mbps(method, now));
        } else if has_enough || now >= deadline {
            earliest = now + CAREFUL_TIME;
            deadline = deadline.max(earliest);
        }
    }
}

/// The arrivals of a transfer. Bytes pile up while the reader is held up, and then seem to come at once. So a stretch
/// begins only where a read has emptied the socket.
struct Transfer {
    bytes: usize,
    /// How many bytes had arrived whenever the socket was emptied, and a time no later than that.
    starts: Vec<(usize, Instant)>,
    /// When the last bytes had arrived.
    last: Instant,
    /// The speed of the fastest stretch, in Mbit/s.
    best: u32,
}

impl Transfer {
    fn new(began: Instant) -> Self {
        Self { bytes: 0, starts: vec![(0, began)], last: began, best: 0 }
    }

    /// Notes a read that began at `before` and has ended by `now`.
    fn note(&mut self, length: usize, has_emptied: bool, before: Instant, now: Instant) {
        (self.bytes, self.last) = (self.bytes + length, now);
        let far_enough = self.starts.partition_point(|start| start.0 + STRETCH_BYTES <= self.bytes);
        if let Some(&start) = self.starts[..far_enough].last().filter(|s| s.0 >= WARM_UP_BYTES) {
            self.best = self.best.max(self.mbps_since(start, now));
        }
        self.starts.extend(has_emptied.then_some((self.bytes, before)));
    }

    fn mbps(&self, method: Method, now: Instant) -> u32 {
        let mbps = match method {
            Method::Whole => {
                self.mbps_since((WARM_UP_BYTES.min(self.bytes), self.starts[0].1), now)
            }
            Method::Rough | Method::Careful => self.best.max(self.mbps_of_second_half(now)),
        };
        mbps.clamp(LEAST_MBPS, MOST_MBPS)
    }

    /// This serves where no stretch was long enough.
    fn mbps_of_second_half(&self, now: Instant) -> u32 {
        let half = (now - self.starts[0].1) / 2;
        let early = self.starts.partition_point(|start| start.1 + half <= now);
        // A slow path delivers in batches, so the wait for the next one does not count.
        let end = if self.last + half / 2 >= now { self.last } else { now };
        self.mbps_since(self.starts[early - 1], end)
    }

    fn mbps_since(&self, (bytes, since): (usize, Instant), now: Instant) -> u32 {
        let bits = 8 * (self.bytes - bytes) as u128;
        (bits / (now - since).as_micros().max(1)).try_into().unwrap_or(u32::MAX)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads a path of `mbps` whose first 256 KiB come at once, each millisecond but those in `held_up`.
    fn measure(mbps: usize, millis: u64, held_up: std::ops::Range<u64>) -> u32 {
        let began = Instant::now();
        let (at, mut transfer) = (|ms| began + Duration::from_millis(ms), Transfer::new(began));
        for ms in (1..=millis).filter(|ms| !held_up.contains(ms)) {
            loop {
                let unread = (256 << 10) + ms as usize * mbps * 125 - transfer.bytes;
                transfer.note(unread.min(CHUNK_BYTES), unread < CHUNK_BYTES, at(ms), at(ms));
                if unread < CHUNK_BYTES {
                    break;
                }
            }
        }
        transfer.mbps(Method::Careful, at(millis))
    }

    #[test]
    fn neither_a_burst_nor_a_reader_that_is_held_up_makes_a_path_look_faster() {
        for mbps in [20, 200, 1000] {
            for held_up in [0..0, 5..12, 10..60, 45..99] {
                assert_eq!(measure(mbps, 100, held_up.clone()), mbps as u32, "{held_up:?}");
            }
        }
    }

    #[test]
    fn a_tunnel_that_catches_up_looks_no_faster_than_the_path_beneath_it() {
        let began = Instant::now();
        let (at, mut transfer) = (|ms| began + Duration::from_millis(ms), Transfer::new(began));
        // 200 Mbit/s reach the daemon. It stops from 20 ms to 80 ms, and then delivers at 1,000 Mbit/s.
        for ms in (1..=20).chain(81..=100) {
            let queued = (256 << 10) + ms as usize * 25_000 - transfer.bytes;
            transfer.note(queued.min(125_000), true, at(ms), at(ms));
        }
        assert!(transfer.mbps(Method::Careful, at(100)) > 500);
        assert_eq!(transfer.mbps(Method::Whole, at(100)), 189);
    }
}
