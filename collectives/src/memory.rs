//! How the engine reaches a call's buffers.

use std::ops::Range;
use std::task::{Context, Poll};

use ringway_transport::Fault;

use crate::Extent;

/// A call's input and output, as two ranges of bytes that start at 0. In place, there is only the
/// output.
///
/// The memory need not be in one piece: an accessor may return any non-empty prefix of the range
/// that ends on an element. Nor need it all be at hand: the engine touches a window's bytes only
/// after [`poll_fetch`](Self::poll_fetch) for it is ready and before its first
/// [`poll_store`](Self::poll_store), so a device can stage them through a small pool. Windows are
/// fetched in order and stored in any, and each method is called until it is ready. A task that
/// fails calls neither again.
pub trait Memory: Send {
    /// Bytes of the input.
    fn input(&self, range: Range<usize>) -> &[u8];

    /// Bytes of the output.
    fn output(&self, range: Range<usize>) -> &[u8];

    /// Bytes of the output, to be written.
    fn output_mut(&mut self, range: Range<usize>) -> &mut [u8];

    /// Bytes of the input and of the output at once. The two prefixes may differ in length.
    fn both(&mut self, input: Range<usize>, output: Range<usize>) -> (&[u8], &mut [u8]);

    /// Whether it needs its windows fetched. If not, a message between two ranks is one window.
    fn is_staged(&self) -> bool {
        false
    }

    /// Brings a window within reach.
    fn poll_fetch(&mut self, _window: Extent<'_>, _: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        Poll::Ready(Ok(()))
    }

    /// Puts a finished window's output where it belongs.
    fn poll_store(&mut self, _window: Extent<'_>, _: &mut Context<'_>) -> Poll<Result<(), Fault>> {
        Poll::Ready(Ok(()))
    }
}

/// An input or an output that is not at hand. Its methods are those of [`Memory`], but may be
/// called again once they have been ready.
pub trait Stage: Send {
    /// Bytes of a window that is in reach.
    fn bytes(&self, range: Range<usize>) -> &[u8];

    /// The same, to be written.
    fn bytes_mut(&mut self, range: Range<usize>) -> &mut [u8];

    /// Brings a window within reach.
    fn poll_fetch(&mut self, window: Extent<'_>, _: &mut Context<'_>) -> Poll<Result<(), Fault>>;

    /// Takes a finished window. When this is ready for the last to finish, the output is complete.
    fn poll_store(&mut self, window: Extent<'_>, _: &mut Context<'_>) -> Poll<Result<(), Fault>>;
}

/// Copies `source` to `target`, which is as long.
///
/// On AMD's Zen, the instruction that `memcpy` uses from a few KiB on is 15 times slower when the
/// target lies just past the source, modulo the page size. Buffers allocated one after the other do.
#[inline]
pub(crate) fn copy(target: &mut [u8], source: &[u8]) {
    const SHORT_BYTES: usize = 2048;
    let distance = target.as_ptr().addr().wrapping_sub(source.as_ptr().addr()) % 4096;
    if !(1..32).contains(&distance) {
        return target.copy_from_slice(source);
    }
    assert_eq!(target.len(), source.len());
    for (target, source) in target.chunks_mut(SHORT_BYTES).zip(source.chunks(SHORT_BYTES)) {
        target.copy_from_slice(source);
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_copy_is_whole_at_any_distance() {
        for distance in [0, 1, 16, 31, 32] {
            let mut bytes: Vec<u8> = (0..20_000).map(|at| (at % 251) as u8).collect();
            let (source, target) = bytes.split_at_mut(8192 + distance);
            super::copy(&mut target[..7001], &source[..7001]);
            assert!(target[..7001] == source[..7001] && target[7001] != source[7001]);
        }
    }
}
