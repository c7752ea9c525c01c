//! How the engine reaches a call's buffers.

use std::ops::Range;
use std::task::{Context, Poll};

use ringway_base::Fault;
use ringway_collectives::Extent;

/// A call's input and output, as two ranges of bytes that start at 0. In place, there is only the
/// output.
///
/// The memory need not be in one piece: an accessor may return any non-empty prefix of the range
/// that ends on an element. Nor need it all be at hand: the engine touches a window's bytes only
/// after [`poll_fetch`](Self::poll_fetch) for it is ready and before its first
/// [`poll_store`](Self::poll_store), so a device can stage them through a small pool. Windows are
/// fetched in order and stored in any, and each method is called until it is ready. An operation that
/// fails calls neither again.
///
/// # Safety
///
/// An RDMA adapter may read or write registered bytes after the borrow that returned them has ended. So until
/// the engine has given this value back in an outcome, or has been halted or dropped, the bytes stay
/// where they are even if the value moves, and change only through its methods.
#[allow(unsafe_code)]
pub unsafe trait Memory: Send {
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

    /// Whether it is a receive's output that gets its length from the message.
    fn awaits_length(&self) -> bool {
        false
    }

    /// Gives such an output so many bytes, and returns whether they could be had.
    fn allocate(&mut self, _bytes: usize) -> bool {
        false
    }

    /// Forgets the windows of an operation that has stored them all, so that they can be fetched again.
    fn rewind(&mut self) {}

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

    /// Forgets the windows, which have all been stored.
    fn rewind(&mut self);

    /// Brings a window within reach.
    fn poll_fetch(&mut self, window: Extent<'_>, _: &mut Context<'_>) -> Poll<Result<(), Fault>>;

    /// Takes a finished window. When this is ready for the last to finish, the output is complete.
    fn poll_store(&mut self, window: Extent<'_>, _: &mut Context<'_>) -> Poll<Result<(), Fault>>;
}
