//! A link's methods for [targets](super::targets).

use super::Link;
use super::frame::Header;

impl<P: Copy, C> Link<P, C> {
    /// Whether it is worth calling [`offer_target`](Self::offer_target).
    #[inline]
    pub fn takes_targets(&self) -> bool {
        self.targets.as_ref().is_some_and(|targets| targets.has_room())
    }

    /// Opens a target on the registered part of `place`, if it has one. `header` names the data, and the offset in it
    /// of the first byte of `place`. Returns the frame that tells the peer.
    ///
    /// # Safety
    ///
    /// At least one frame of that data has yet to [end](Self::end_frame), and the sink places there every such frame
    /// that has yet to begin. From when the peer may send one, `place` is used for nothing else until the last has ended, its group has been
    /// [cancelled](Self::cancel), or the link has dropped the connection.
    #[allow(unsafe_code)]
    pub unsafe fn offer_target(&mut self, header: Header, place: &mut [u8]) -> Option<Header> {
        self.targets.as_mut()?.open(header, place)
    }

    /// Takes a target from the peer.
    pub fn accept_target(&mut self, header: &Header) {
        self.targets.iter_mut().for_each(|targets| targets.accept(header, self.writer.sent()));
    }

    /// Notes that a frame's payload has arrived. The sink calls this before it acts on the frame.
    #[inline]
    pub fn end_frame(&mut self, header: &Header) {
        self.targets.iter_mut().for_each(|targets| targets.close(header));
    }

    #[inline]
    pub(super) fn revoke_if_due(&mut self) {
        if let Some(attached) = &mut self.attached
            && self.targets.take_if(|targets| targets.must_revoke).is_some()
        {
            attached.connection.revoke();
        }
    }
}
