//! The start of every connection, where each end tells the other how many bytes it has read.

use std::io::IoSlice;

use super::attached::{Attached, COUNT_BYTES};
use super::{Link, ReadError, Reader, Sink, State};
use crate::connection::Medium;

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
        self.must_flush = attached.connection.holds_output();
        self.state = match (attached.has_sent_count(), attached.has_received_count()) {
            (true, true) => State::Open,
            (has_sent, _) => State::Resuming { must_write: !has_sent },
        };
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
