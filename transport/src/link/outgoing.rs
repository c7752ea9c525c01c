//! A frame on its way out, and where its bytes lie.

use super::wire::WireHeader;

/// Finds the bytes of queued frames, whose payloads are tokens of type `P`.
pub trait Payloads<P> {
    /// A non-empty run of a payload's bytes that starts at `offset`. It may reach past the frame's end.
    fn bytes<'a>(&'a self, payload: &'a P, offset: usize) -> &'a [u8];
}

/// A frame's payload.
#[derive(Debug)]
pub enum Body<P> {
    /// The bytes stay with the link's owner, until the link releases this token.
    Lent(P),
    /// The same, but the owner would rather wait for the acknowledgement than have the bytes copied.
    Retained(P),
    /// The link has the bytes.
    Owned(Vec<u8>),
}

#[derive(Debug)]
pub(super) struct Frame<P> {
    pub(super) header: WireHeader,
    pub(super) body: Body<P>,
}

impl<P: Copy> Frame<P> {
    /// The frame's bytes on the wire, after the first `skip`.
    #[inline]
    pub(super) fn pieces<'a>(
        &'a self,
        mut skip: usize,
        payloads: &'a impl Payloads<P>,
    ) -> impl Iterator<Item = &'a [u8]> {
        let total = self.header.frame_bytes();
        std::iter::from_fn(move || {
            let run = match (skip.checked_sub(self.header.header_bytes()), &self.body) {
                (None, _) => &self.header.as_bytes()[skip..],
                _ if skip == total => return None,
                (Some(offset), Body::Lent(payload) | Body::Retained(payload)) => {
                    payloads.bytes(payload, offset)
                }
                (Some(offset), Body::Owned(bytes)) => &bytes[offset..],
            };
            let piece = &run[..run.len().min(total - skip)];
            skip += piece.len();
            Some(piece)
        })
    }

    /// Replaces a lent payload by a copy, and returns its token.
    pub(super) fn copy_payload(&mut self, payloads: &impl Payloads<P>) -> Option<P> {
        let payload = self.body.token()?;
        let mut bytes = Vec::with_capacity(self.header.len as usize);
        self.pieces(self.header.header_bytes(), payloads)
            .for_each(|piece| bytes.extend_from_slice(piece));
        self.body = Body::Owned(bytes);
        Some(payload)
    }
}

impl<P: Copy> Body<P> {
    /// No payload.
    pub const EMPTY: Self = Self::Owned(Vec::new());

    pub(super) fn token(&self) -> Option<P> {
        match *self {
            Self::Lent(payload) | Self::Retained(payload) => Some(payload),
            Self::Owned(_) => None,
        }
    }
}
