//! The start of every connection, where each end tells the other how many bytes it has read.

use std::io::IoSlice;

use super::{Link, ReadError, Reader, Sink, State};
use crate::connection::{Connection, Medium, RailTraffic};

/// The length of the count that begins a connection.
pub(super) const COUNT_BYTES: usize = size_of::<u64>();

/// A connection, and how far it has got.
pub(super) struct Attached {
    pub(super) connection: Box<dyn Connection>,
    /// The count that each end begins with. `sent` and `received` say how much of it has crossed.
    ours: [u8; COUNT_BYTES],
    theirs: [u8; COUNT_BYTES],
    pub(super) sent: u64,
    pub(super) received: u64,
    is_relayed: bool,
}

impl Attached {
    /// A new connection of a link that has `received` so many bytes.
    pub(super) fn new(connection: Box<dyn Connection>, received: u64, is_relayed: bool) -> Self {
        Self {
            connection,
            ours: received.to_le_bytes(),
            theirs: [0; COUNT_BYTES],
            sent: 0,
            received: 0,
            is_relayed,
        }
    }

    #[inline]
    pub(super) fn has_sent_count(&self) -> bool {
        self.sent >= COUNT_BYTES as u64
    }

    fn state(&self) -> State {
        match [self.sent, self.received].map(|bytes| bytes >= COUNT_BYTES as u64) {
            [true, true] => State::Open,
            [has_sent, _] => State::Resuming { must_write: !has_sent },
        }
    }

    pub(super) fn rails(&self) -> Vec<RailTraffic> {
        let Self { connection, sent, received, .. } = self;
        let (path, medium) = (connection.path().into(), connection.medium());
        let is_relayed = self.is_relayed && medium == Medium::Tcp;
        match connection.rails() {
            [] => vec![RailTraffic {
                path,
                medium,
                sent: *sent,
                received: *received,
                is_up: true,
                is_relayed,
            }],
            rails => rails.to_vec(),
        }
    }
}

impl<P: Copy, C> Link<P, C> {
    #[cold]
    pub(super) fn write_count(&mut self) -> (bool, bool) {
        let Some(attached) = &mut self.attached else { return (false, false) };
        let rest = IoSlice::new(&attached.ours[attached.sent as usize..]);
        let Ok(taken) = attached.connection.write(&[rest]) else {
            self.writable = false;
            return (true, false);
        };
        attached.sent += taken as u64;
        self.state = attached.state();
        (taken > 0, taken > 0)
    }

    /// Reads the peer's count, and returns how many bytes of it came, and how many of the stream after it.
    #[cold]
    pub(super) fn read_count<S: Sink<Cursor = C>>(
        attached: &mut Attached,
        reader: &mut Reader<C>,
        sink: &mut S,
        link: impl Fn(&mut S) -> &mut Self,
    ) -> Result<(usize, usize), ReadError> {
        let lossless = attached.connection.medium() == Medium::Shm;
        let Attached { connection, theirs, sent, received, .. } = attached;
        let missing = &mut theirs[COUNT_BYTES.min(*received as usize)..];
        let wanted = missing.len();
        // The peer writes nothing after its count until it has all of ours, unless it breaks the rules.
        let mut spare = [0];
        let spare = &mut spare[..usize::from(wanted == 0)];
        let (len, stream) = connection.read(missing, spare).map_err(ReadError::Io)?;
        if len > 0 && len == wanted {
            let resumed = link(sink).writer.resume(u64::from_le_bytes(*theirs), lossless);
            resumed.map_err(ReadError::Violation)?;
            if *sent == COUNT_BYTES as u64 {
                link(sink).state = State::Open;
            }
        }
        let stream_len = stream.len();
        if stream_len > 0 && link(sink).state != State::Open {
            return Err(ReadError::Violation("frames before it knew where to resume".into()));
        }
        reader.feed(stream, sink).map_err(ReadError::Violation)?;
        if len + stream_len > 0 {
            connection.recycle();
        }
        Ok((len, stream_len))
    }
}
