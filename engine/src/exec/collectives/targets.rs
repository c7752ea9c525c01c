//! Letting a sender's adapter write a step's data straight into its blocks.

use ringway_collectives::plan::{Step, Work};
use ringway_collectives::schedule::Collective;
use ringway_transport::link::{Header, Kind, Position};

use super::Collectives;
use crate::exec::resources::Io;
use crate::memory::Memory;

impl<M: Memory> Collectives<M> {
    /// Offers targets for a step that is starting: for its own data if it receives, or for the result that comes back
    /// if it sends.
    pub(super) fn offer_targets(&mut self, position: Position, step: u32, io: &mut Io<M>) {
        let Some((window, call)) = self.window(position) else { return };
        let &Step { work, peer, lane: None, .. } = call.step(step) else { return };
        // In an allreduce, a peer can send a result only once it has read this rank's part of it. The header of that
        // result then acknowledges the send, and so makes the receive ready just in time.
        let is_answer = |&receive: &u32| {
            call.collective() == Collective::AllReduce
                && call.step(receive).peer == peer
                && window.waits(receive) == 1
        };
        let receive = match work {
            Work::Send => call.plan().followers(step).iter().copied().find(is_answer),
            _ => Some(step),
        };
        let is_placed = |&receive: &u32| {
            matches!(call.step(receive), Step { work: Work::Receive, lane: None, .. })
                && window.bytes_left(receive) > 0
                && !call.needs_whole_frames(receive)
        };
        let Some(receive) = receive.filter(is_placed) else { return };
        let mut data = Header::new(Kind::StepTarget);
        (data.group, data.position, data.ordinal) =
            (io.flow.group(), position, call.step(receive).ordinal);
        let data = (data, call.len(position.window, receive));
        let call = self.calls.get_mut(position.call).expect("an open window has a call");
        // SAFETY: the receive has bytes left, and is ready by the time that a further frame begins, so `begin_frame`
        // places those frames. No other step then uses its blocks until it is done, and a group that stops is
        // cancelled before its memory is released.
        #[allow(unsafe_code)]
        unsafe {
            io.res.links.offer_targets(peer, data, call, |call, offset| {
                call.place(position.window, receive, offset)
            });
        }
    }
}
