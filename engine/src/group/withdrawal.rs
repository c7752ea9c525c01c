//! Receives whose handles are dropped.
//!
//! One that no message has met just ends. One that has taken a message gives it back at once, to the
//! place that it had in the order of arrival. The sender cannot send it again, so the withdrawn receive
//! goes on until it has all the bytes, saves them in memory of ours, and only then lets go of its
//! buffer. The next receive to take the message is filled from that copy.
//!
//! ```text
//! the withdrawn receive    Receiving -> Saving -> ends
//! the next receive                  Restoring (waits) -> copies -> ends
//! ```

use ringway_base::copy::copy;
use ringway_base::{Fault, FaultKind};
use ringway_transport::link::{Header, Kind};

use super::Group;
use super::matching::{Arrival, Data};
use super::transfer::{State, Transfer};
use crate::outcomes::Receipt;
use crate::{Memory, OperationId, Shared, Signature};

/// The bytes of a message that was given back.
#[derive(Default)]
pub(super) struct Saved {
    bytes: Vec<u8>,
    complete: bool,
    /// The receive that has taken it.
    pub(super) taker: Option<usize>,
}

impl<M: Memory> Group<M> {
    /// Withdraws a receive, whether or not it has ended. Any other task is left as it is.
    pub(crate) fn withdraw(
        &mut self,
        op_id: OperationId,
        shared: &mut Shared<M>,
    ) -> Result<(), Fault> {
        if self.failure.is_some() || self.retired {
            return Ok(());
        }
        if let Some((Receipt { message, sequence }, memory)) = shared.outcomes.reopen(op_id) {
            let key = self.post.insert(message, State::Receiving(None), memory, op_id, shared);
            self.post.transfers[key].sequence = sequence;
            self.give_back(key, shared)?;
            self.start_saving(key, shared)?;
        } else if let Some(key) = shared.outcomes.transfer(op_id) {
            match self.post.transfers[key].state {
                State::Posted(_) => self.post.end(key, Err(withdrawn()), shared),
                State::Receiving(_) | State::Restoring => self.give_back(key, shared)?,
                State::New | State::Offered | State::Sending(_) | State::Saving => {}
            }
        }
        self.advance(shared)
    }

    /// Turns a withdrawn receive that has all of its message to reading that out of its buffer.
    pub(super) fn start_saving(&mut self, key: usize, shared: &mut Shared<M>) -> Result<(), Fault> {
        let transfer = &mut self.post.transfers[key];
        let (saved, len) =
            (transfer.saved.expect("it gave back"), transfer.message.content.bytes());
        self.post.saved[saved].bytes.try_reserve_exact(len).map_err(|_| {
            let me = shared.roster.name(shared.me);
            let text = format!("{me} cannot allocate {len} bytes for a dropped receive's message");
            Fault::new(FaultKind::System, text).blaming(shared.me)
        })?;
        transfer.rewind();
        self.carry_on(key, shared)
    }

    /// Copies between a transfer's buffer and its saved message, as far as its memory allows.
    pub(super) fn copy_saved(&mut self, key: usize, shared: &mut Shared<M>) -> Result<(), Fault> {
        let transfer = &mut self.post.transfers[key];
        let saved_key = transfer.saved.expect("only such a transfer saves or restores");
        let (saved, saving) = (&mut self.post.saved[saved_key], transfer.state == State::Saving);
        if !saving && !saved.complete {
            return Ok(());
        }
        loop {
            let Transfer { memory, moved, reach, .. } = transfer;
            while *moved < *reach {
                *moved += if saving {
                    let run = memory.output(*moved..*reach);
                    saved.bytes.extend_from_slice(run);
                    run.len()
                } else {
                    let run = memory.output_mut(*moved..*reach);
                    copy(run, &saved.bytes[*moved..][..run.len()]);
                    run.len()
                };
            }
            transfer.ended = transfer.moved == transfer.message.content.bytes();
            if transfer.stage(&mut self.post.staging, shared)? {
                break;
            }
            if transfer.reach == transfer.moved {
                return Ok(());
            }
        }
        if !saving {
            self.post.saved.remove(saved_key);
            self.post.end(key, Ok(()), shared);
            return Ok(());
        }
        saved.complete = true;
        let taker = saved.taker;
        self.post.end(key, Err(withdrawn()), shared);
        taker.map_or(Ok(()), |taker| self.carry_on(taker, shared))
    }

    /// Lets another receive have the message that this one has taken.
    fn give_back(&mut self, key: usize, shared: &mut Shared<M>) -> Result<(), Fault> {
        let Transfer { message, sequence, state, saved, .. } = &mut self.post.transfers[key];
        let saved = *saved.get_or_insert_with(|| self.post.saved.insert(Saved::default()));
        let mut header = Header::new(Kind::RequestToSend);
        header.position.window = message.tag;
        header.signature = Signature::message(message.content, self.order).to_words();
        let peer = message.peer.expect("a receive that has a message knows its sender");
        let arrival = Arrival { peer, header, sequence: *sequence, data: Data::Saved(saved) };
        if *state == State::Restoring {
            self.post.saved[saved].taker = None;
            self.post.end(key, Err(withdrawn()), shared);
        }
        self.arrive(arrival, shared)
    }
}

fn withdrawn() -> Fault {
    Fault::new(FaultKind::Closed, "the receive was withdrawn")
}
