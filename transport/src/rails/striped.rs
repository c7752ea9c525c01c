//! Writing and reading the records.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::os::fd::BorrowedFd;
use std::time::Instant;

use super::balance::{self, Estimate, MAX_RAILS, Meter};
use crate::connection::{
    Batching, ByteStream, Connection, Medium, PathHealth, PathInfo, RailTraffic, Readiness,
};
use crate::ring::Gather;
use crate::sys::{Delivery, Interest};
use crate::tcp::TcpConnection;

/// A record's length in three bytes, and the next record's rail in one.
const HEADER_BYTES: usize = 4;
/// The most bytes that are divided at once. The reader's kernel must buffer the records that arrive early.
const ROUND_BYTES: usize = 256 << 10;
/// A write of `BULK_BYTES` is divided among the rails. So is a shorter one, after `UNMEASURED_BYTES` of short
/// writes.
const BULK_BYTES: usize = 16 << 10;
const UNMEASURED_BYTES: usize = 64 << 10;
/// More short writes than this between two long ones are small messages, and not just a large transfer's credits.
const SPARSE_WRITES: usize = 16;
const MAX_PARTS: usize = 33;

/// A connection that can report what it has delivered.
pub trait Rail: Connection {
    /// What the kernel has measured of it.
    fn delivery(&self) -> Delivery;
}

/// Several rails as one connection.
pub struct Striped<R> {
    rails: Vec<R>,
    traffic: Vec<RailTraffic>,
    meters: Vec<Meter>,
    path: String,

    /// The planned records. The first may be partly written.
    planned: VecDeque<Record>,
    /// How much of the first planned record's header has been written.
    header_written: usize,
    /// The rail of the record after the planned ones.
    next_out: usize,
    /// The short writes since the rails were measured, and their bytes.
    unmeasured: (usize, usize),
    /// The rail that was written last. Only this rail may batch small writes.
    last_out: usize,
    /// Why a write failed. Reads report it, since the rail that is being read may be a healthy one.
    failure: Option<io::ErrorKind>,

    /// The record that is being read. Once it is over, only its `next` counts.
    incoming: Record,
    header: [u8; HEADER_BYTES],
    header_read: usize,
}

#[derive(Clone, Copy, Default)]
struct Record {
    rail: usize,
    /// How many of its bytes are still to go.
    left: usize,
    next: usize,
}

impl Rail for TcpConnection {
    fn delivery(&self) -> Delivery {
        TcpConnection::delivery(self)
    }
}

impl<R: Rail> Striped<R> {
    /// Both ends must list the rails in the same order.
    pub fn new(rails: Vec<(R, Estimate)>) -> Self {
        let meters =
            rails.iter().map(|(rail, speed)| Meter::new(*speed, rail.delivery())).collect();
        let rails: Vec<_> = rails.into_iter().map(|(rail, _)| rail).collect();
        let paths: Vec<_> = rails.iter().map(PathInfo::path).collect();
        Self {
            traffic: paths
                .iter()
                .map(|&path| RailTraffic::idle(path.into(), Medium::Tcp))
                .collect(),
            path: paths.join(" and "),
            rails,
            meters,
            planned: VecDeque::with_capacity(MAX_RAILS),
            header_written: 0,
            next_out: 0,
            unmeasured: (0, 0),
            last_out: 0,
            failure: None,
            incoming: Record::default(),
            header: [0; HEADER_BYTES],
            header_read: 0,
        }
    }

    /// Decides on the records of the next `bytes`.
    fn plan(&mut self, bytes: usize) {
        let (first, (writes, unmeasured)) = (self.next_out, self.unmeasured);
        if bytes < BULK_BYTES && unmeasured < UNMEASURED_BYTES {
            self.unmeasured = (writes + 1, unmeasured + bytes);
            self.next_out = balance::quickest(&self.meters);
            let record = Record { rail: first, left: bytes, next: self.next_out };
            return self.planned.push_back(record);
        }
        self.unmeasured = (0, 0);
        for (meter, rail) in self.meters.iter_mut().zip(&self.rails) {
            meter.read(rail.delivery(), writes > SPARSE_WRITES);
        }
        let shares = balance::share(&mut self.meters, bytes, Instant::now());
        self.next_out = balance::quickest(&self.meters);
        // The reader expects the next record on rail `first`, so that rail gets one even if its share is empty.
        let mut record = Record { rail: first, left: shares[first], next: self.next_out };
        for rail in (0..self.rails.len()).filter(|&rail| rail != first && shares[rail] > 0) {
            self.planned.push_back(Record { next: rail, ..record });
            (record.rail, record.left) = (rail, shares[rail]);
        }
        self.planned.push_back(record);
    }

    /// Writes as much of the first planned record as `rest` has, and returns whether the rail took it all.
    fn write_record(&mut self, rest: &mut Gather<'_>) -> io::Result<bool> {
        let Some(Record { rail, left, next }) = self.planned.front_mut() else { return Ok(false) };
        let header = (*left as u32 | (*next as u32) << 24).to_le_bytes();
        let header = &header[self.header_written..];
        let (mut parts, mut count, mut offered) = ([IoSlice::new(header); MAX_PARTS], 1, 0);
        for piece in rest.pieces().take(MAX_PARTS - 1) {
            let piece = &piece[..piece.len().min(*left - offered)];
            (parts[count], count, offered) =
                (IoSlice::new(piece), count + 1, offered + piece.len());
        }
        if self.last_out != *rail {
            self.rails[std::mem::replace(&mut self.last_out, *rail)].batch(false);
        }
        let written = self.rails[*rail].write(&parts[..count]);
        let written = written.inspect_err(|error| self.failure = Some(error.kind()))?;
        self.meters[*rail].wrote(written);
        let taken = written.saturating_sub(header.len());
        self.header_written += written - taken;
        self.traffic[*rail].sent += taken as u64;
        *left -= taken;
        rest.skip(taken);
        if (*left, self.header_written) == (0, HEADER_BYTES) {
            self.header_written = 0;
            self.planned.pop_front();
        }
        Ok(written == header.len() + offered)
    }

    /// The rail of the next byte to read.
    fn next_in(&self) -> usize {
        if self.incoming.left > 0 { self.incoming.rail } else { self.incoming.next }
    }

    /// Reads headers until a record has bytes to give, and returns whether one has.
    fn find_record(&mut self) -> io::Result<bool> {
        // The loop is bounded, so that a peer cannot stall the caller with empty records.
        for _ in 0..MAX_RAILS {
            if self.incoming.left > 0 {
                break;
            }
            let rail = self.incoming.next;
            self.header_read +=
                self.rails[rail].read(&mut self.header[self.header_read..], &mut [])?.0;
            if self.header_read < HEADER_BYTES {
                break;
            }
            let (word, next) = (u32::from_le_bytes(self.header), usize::from(self.header[3]));
            if next >= self.rails.len() {
                let text = format!("the peer named rail {next} of {}", self.rails.len());
                return Err(io::Error::other(text));
            }
            (self.incoming, self.header_read) =
                (Record { rail, left: word as usize & 0xff_ffff, next }, 0);
        }
        Ok(self.incoming.left > 0)
    }
}

impl<R: Rail> ByteStream for Striped<R> {
    fn write(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let (mut rest, total) =
            (Gather::new(parts), parts.iter().map(|part| part.len()).sum::<usize>());
        while !rest.is_empty() {
            if self.planned.is_empty() {
                let left = total - rest.taken();
                self.plan(if left < ROUND_BYTES + BULK_BYTES { left } else { ROUND_BYTES });
            }
            match self.write_record(&mut rest) {
                Ok(true) => {}
                Err(error) if rest.taken() == 0 => return Err(error),
                // The next write or read reports the failure.
                Ok(false) | Err(_) => break,
            }
        }
        Ok(rest.taken())
    }

    fn holds_output(&self) -> bool {
        self.rails.iter().any(ByteStream::holds_output)
    }

    fn flush(&mut self) -> io::Result<()> {
        let flushed = self.rails.iter_mut().try_for_each(ByteStream::flush);
        flushed.inspect_err(|error| self.failure = Some(error.kind()))
    }

    fn read<'a>(
        &'a mut self,
        direct: &mut [u8],
        spare: &'a mut [u8],
    ) -> io::Result<(usize, &'a [u8])> {
        if !self.find_record()? {
            return self.failure.map_or(Ok((0, &[])), |kind| Err(kind.into()));
        }
        let Record { rail, left, .. } = &mut self.incoming;
        let direct_len = direct.len().min(*left);
        let spare_len = spare.len().min(*left - direct_len);
        let (placed, lent) =
            self.rails[*rail].read(&mut direct[..direct_len], &mut spare[..spare_len])?;
        *left -= placed + lent.len();
        self.traffic[*rail].received += (placed + lent.len()) as u64;
        match self.failure {
            Some(kind) if placed + lent.len() == 0 => Err(kind.into()),
            _ => Ok((placed, lent)),
        }
    }

    fn abort(&mut self) {
        self.rails.iter_mut().for_each(ByteStream::abort);
    }
}

impl<R: Rail> Batching for Striped<R> {
    fn batch(&mut self, on: bool) {
        self.rails[self.last_out].batch(on);
    }

    fn acknowledge(&mut self) {
        self.rails[self.incoming.rail].acknowledge();
    }
}

impl<R: Rail> Readiness for Striped<R> {
    fn arm(&mut self, _: bool) -> bool {
        let rail = self.next_in();
        self.failure.is_some() || self.rails[rail].arm(false)
    }

    fn watch(&self, has_output: bool, add: &mut dyn FnMut(u8, BorrowedFd<'_>, Interest)) {
        self.rails[self.next_in()].watch(false, add);
        if has_output {
            // The link writes nothing more until every rail has been flushed.
            let held = self.rails.iter().enumerate().filter(|(_, rail)| rail.holds_output());
            let planned = self.planned.front().map_or(self.next_out, |record| record.rail);
            for rail in held.map(|(rail, _)| rail).chain((!self.holds_output()).then_some(planned))
            {
                self.rails[rail].watch(true, &mut |token, socket, _| {
                    add(token, socket, Interest { read: false, write: true })
                });
            }
        }
    }
}

impl<R: Rail> PathInfo for Striped<R> {
    fn medium(&self) -> Medium {
        Medium::Tcp
    }

    fn health(&self) -> PathHealth {
        let worse = |a: PathHealth, b: PathHealth| PathHealth {
            is_waiting: a.is_waiting || b.is_waiting,
            stalled_rails: a.stalled_rails << 1 | b.stalled_rails,
            round_trip: a.round_trip.max(b.round_trip),
        };
        self.rails.iter().rev().map(PathInfo::health).fold(PathHealth::default(), worse)
    }

    fn rails(&self) -> &[RailTraffic] {
        &self.traffic
    }

    fn path(&self) -> &str {
        &self.path
    }
}
