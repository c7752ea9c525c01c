//! Tensors' memory, from addresses.
//!
//! The Python side vouches for what cannot be checked here: that each piece lies in a storage which the
//! operation's `keep` holds, and that nothing else writes it, or reads it if it is a target, until the
//! operation has ended. That is PyTorch's own rule for every back end.

#![allow(unsafe_code)]

use std::ptr::NonNull;

use ringway::Element;
use ringway::cuda::{Cuda, Raw};

/// An address and a number of elements.
pub(crate) type Piece = (usize, usize);

/// A call's pieces, none of them null, misaligned or written while another use of it is going on.
pub(crate) struct Checked {
    source: Option<Vec<Piece>>,
    target: Vec<Piece>,
}

pub(crate) struct Host<T>(NonNull<[T]>);

// SAFETY: it stands for a borrowed slice of numbers.
unsafe impl<T: Element> Send for Host<T> {}

impl Checked {
    /// `size` is that of an element, which is also its alignment.
    pub(crate) fn new(
        mut source: Option<Vec<Piece>>,
        mut target: Vec<Piece>,
        size: usize,
    ) -> Result<Self, &'static str> {
        source.iter_mut().chain([&mut target]).for_each(|side| side.retain(|piece| piece.1 > 0));
        let sources = source.iter().flatten().map(|piece| (*piece, false));
        let mut pieces: Vec<_> = sources.chain(target.iter().map(|piece| (*piece, true))).collect();
        pieces.sort_unstable();
        let (mut used_until, mut written_until) = (0, 0);
        for ((address, count), written) in pieces {
            let end = count.checked_mul(size).and_then(|bytes| address.checked_add(bytes));
            let Some(end) = end.filter(|_| address != 0 && address % size == 0) else {
                return Err("a tensor has no memory, or is misaligned");
            };
            if address < if written { used_until } else { written_until } {
                return Err("a tensor that the call writes overlaps another of its tensors");
            }
            used_until = used_until.max(end);
            written_until = if written { end } else { written_until };
        }
        Ok(Self { source, target })
    }

    /// `T` has the size that was checked, and any bytes are a value of it.
    pub(crate) fn on_host<T>(self) -> (Option<Vec<Host<T>>>, Vec<Host<T>>) {
        self.map(|(address, count)| {
            let first = NonNull::new(std::ptr::with_exposed_provenance_mut(address));
            Host(NonNull::slice_from_raw_parts(first.expect("it was checked"), count))
        })
    }

    #[expect(clippy::type_complexity)]
    pub(crate) fn on_device<T>(
        self,
        stream: usize,
    ) -> (Option<Vec<Cuda<Raw<T>>>>, Vec<Cuda<Raw<T>>>) {
        // SAFETY: see the top of this file. PyTorch never destroys the streams that it has made, and works
        // in primary contexts.
        self.map(|(address, count)| unsafe { Cuda::from_raw_parts(address as u64, count, stream) })
    }

    fn map<S>(self, make: impl Fn(Piece) -> S) -> (Option<Vec<S>>, Vec<S>) {
        let side = |pieces: Vec<Piece>| pieces.into_iter().map(&make).collect();
        (self.source.map(side), side(self.target))
    }
}

impl<T: Element> AsRef<[T]> for Host<T> {
    fn as_ref(&self) -> &[T] {
        // SAFETY: the piece is aligned and overlaps no target; for the rest, see the top of this file.
        unsafe { self.0.as_ref() }
    }
}

impl<T: Element> AsMut<[T]> for Host<T> {
    fn as_mut(&mut self) -> &mut [T] {
        // SAFETY: as above. Only a target is asked for this, and it overlaps no other piece.
        unsafe { self.0.as_mut() }
    }
}
