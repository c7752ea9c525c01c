//! Timing a connection: first some round trips, then a bulk transfer. These functions block, so they run on a thread of
//! their own.
//!
//! The receiver times the transfer. It leaves out the first third, which the sender's buffers, TCP slow start and a
//! traffic shaper's burst would all distort. Both ends also watch their own threads, to tell a slow path from a slow or
//! busy processor.

use std::io::{self, IoSlice};
use std::time::{Duration, Instant};

use ringway_base::clock;
use ringway_transport::connection::Connection;
use ringway_transport::sys::PollSet;

use crate::evidence::Timing;

const ROUND_TRIPS: usize = 10;
const CHUNK_BYTES: usize = 128 << 10;
/// The longest that either end waits, in addition to the time of the transfer.
const TIMEOUT: Duration = Duration::from_secs(5);

/// Shares of a transfer's time.
const MOST_PERCENT: u8 = 80;
const SOME_PERCENT: u8 = 25;

/// The sender's part.
pub(super) fn run_sender(connection: &mut dyn Connection, deadline: Instant) -> io::Result<Timing> {
    let (mut end, mut quickest) =
        (Blocking::new(connection, deadline.min(clock::now() + TIMEOUT)), Duration::MAX);
    for _ in 0..ROUND_TRIPS {
        let start = Instant::now();
        end.send(&[0])?;
        end.receive(&mut [0])?;
        quickest = quickest.min(start.elapsed());
    }
    let (chunk, mut answer, mut received) = (vec![0; CHUNK_BYTES], [0; 6], 0);
    let (thread, before) = (ThreadTimes::now(), end.connection.sending());
    while received < answer.len() {
        let moved =
            (end.connection.write(&[IoSlice::new(&chunk)])?, end.read(&mut answer[received..])?);
        received += moved.1;
        end.wait_if_idle(moved == (0, 0), true)?;
    }
    let [speed @ .., their_running, their_runnable] = answer;
    let mbps = Some(f32::from_le_bytes(speed)).filter(|mbps| mbps.is_normal() && *mbps > 0.0);
    let mbps = mbps.ok_or(io::ErrorKind::InvalidData)?;
    let network = before.zip(end.connection.sending()).map(|(before, after)| {
        thread.percent(after.network_limited.saturating_sub(before.network_limited))
    });
    let [running, runnable] = thread.shares();
    let (running, runnable) = (running.max(their_running), runnable.max(their_runnable));
    // A thread that waits for a core delays nothing while the socket's buffers keep the network busy.
    let is_cpu_bound = match network {
        Some(network) => {
            running > MOST_PERCENT || (runnable > SOME_PERCENT && network < MOST_PERCENT)
        }
        None => runnable > MOST_PERCENT,
    };
    Ok(Timing { round_trip_us: quickest.as_secs_f32() * 1e6, mbps, is_cpu_bound })
}

/// The receiver's part. It always ends in an error, normally because the sender has closed the connection.
pub(super) fn run_receiver(connection: &mut dyn Connection, window: Duration) -> io::Result<()> {
    let (mut end, mut chunk) =
        (Blocking::new(connection, clock::now() + window + TIMEOUT), vec![0; CHUNK_BYTES]);
    for _ in 0..ROUND_TRIPS {
        end.receive(&mut [0])?;
        end.send(&[0])?;
    }
    let (thread, mut counted) = (ThreadTimes::now(), None::<(Instant, usize)>);
    let mbps = loop {
        let (len, now) = (end.read(&mut chunk)?, Instant::now());
        // After a full read, bytes from an earlier time may be left in the socket.
        let is_due = |since: Instant, time: Duration| {
            now - since >= if len < chunk.len() { time } else { time + window / 6 }
        };
        match &mut counted {
            _ if len == 0 => {}
            None => counted = is_due(thread.at, window / 3).then_some((now, 0)),
            Some((since, bytes)) if is_due(*since, window * 2 / 3) => {
                break (*bytes + len) as f32 * 8e-6 / (now - *since).as_secs_f32();
            }
            Some((_, bytes)) => *bytes += len,
        }
        end.wait_if_idle(len == 0, false)?;
    };
    end.send(&[&mbps.to_le_bytes()[..], &thread.shares()].concat())?;
    loop {
        end.receive(&mut chunk)?;
    }
}

/// For how long this thread has run, and has waited for a core. Both stay zero if the kernel does not say.
struct ThreadTimes {
    at: Instant,
    running: Duration,
    waiting: Duration,
}

impl ThreadTimes {
    fn now() -> Self {
        let text = std::fs::read_to_string("/proc/thread-self/schedstat").unwrap_or_default();
        let mut times =
            text.split(' ').map(|nanos| Duration::from_nanos(nanos.parse().unwrap_or(0)));
        Self {
            at: Instant::now(),
            running: times.next().unwrap_or_default(),
            waiting: times.next().unwrap_or_default(),
        }
    }

    /// The percentages of the time since then for which the thread has run, and has run or waited to.
    fn shares(&self) -> [u8; 2] {
        let now = Self::now();
        let running = now.running.saturating_sub(self.running);
        [self.percent(running), self.percent(running + now.waiting.saturating_sub(self.waiting))]
    }

    fn percent(&self, part: Duration) -> u8 {
        (100.0 * part.div_duration_f32(self.at.elapsed())) as u8
    }
}

struct Blocking<'a> {
    connection: &'a mut dyn Connection,
    deadline: Instant,
    poll_set: PollSet<u8>,
}

impl<'a> Blocking<'a> {
    fn new(connection: &'a mut dyn Connection, deadline: Instant) -> Self {
        Self { connection, deadline, poll_set: PollSet::default() }
    }

    /// Returns how many bytes arrived. During the bulk transfer, verbs may deliver more than `into` holds.
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let (placed, lent) = self.connection.read(into, &mut [])?;
        let len = placed + lent.len();
        self.connection.recycle();
        Ok(len)
    }

    fn send(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let len = self.connection.write(&[IoSlice::new(bytes)])?;
            bytes = &bytes[len..];
            self.wait_if_idle(len == 0, true)?;
        }
        Ok(())
    }

    /// Waits for at least one byte.
    fn receive(&mut self, into: &mut [u8]) -> io::Result<()> {
        loop {
            let len = self.read(into)?;
            self.wait_if_idle(len == 0, false)?;
            if len > 0 {
                return Ok(());
            }
        }
    }

    /// Fails at the deadline, and before that sleeps if `idle`.
    fn wait_if_idle(&mut self, idle: bool, has_output: bool) -> io::Result<()> {
        let left =
            self.deadline.checked_duration_since(clock::now()).ok_or(io::ErrorKind::TimedOut)?;
        if idle && !self.connection.arm(has_output) {
            self.poll_set.clear();
            self.connection.watch(has_output, &mut |cue, descriptor, interest| {
                self.poll_set.add(cue, descriptor, interest)
            });
            self.poll_set.wait(Some(left));
            self.poll_set.ready().for_each(|cue| self.connection.woken(cue));
        }
        Ok(())
    }
}
