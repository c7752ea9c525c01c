//! Calls on GPU memory.
//!
//! Wrap a buffer in [`Cuda`], and pass it wherever a slice may stand. Its bytes are staged through a
//! small pool of pinned memory, and reduced on the host, so the result has the same bits as on host
//! buffers. Other ranks may pass host buffers to the same call.
//!
//! An operation waits for the work that was queued on its buffers' streams when it was called or
//! started. When the call or its handle's wait returns, the result is there for every stream.

#![allow(unsafe_code)]

use std::marker::PhantomData;

use cudarc::driver::{CudaSlice, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice};
use ringway_base::Fault;
/// The release of cudarc whose slices [`Cuda`] takes.
pub use ringway_cuda::cudarc;
use ringway_cuda::{Span, Staging};
use ringway_engine::Stage;

use crate::Joined;
use crate::buffers::sealed::{Fence, Input, Output, Pieces, Read, Remote, Side, Token, Write};

/// A buffer on a GPU: one of cudarc's slices or views, a reference to one, or [`Raw`] memory. The
/// device, the context and the stream are the buffer's own.
///
/// ```no_run
/// use ringway::cuda::Cuda;
/// use ringway::cuda::cudarc::driver::CudaContext;
/// use ringway::{Group, Op, OutOfPlace};
///
/// let world = Group::from_env()?;
/// let stream = CudaContext::new(0)?.default_stream();
/// let mut gradients = stream.alloc_zeros::<f32>(1 << 20)?;
/// world.all_reduce(&mut Cuda(&mut gradients), Op::Avg)?;
///
/// let mut on_host = vec![0.0; 1 << 20];
/// world.broadcast(&mut OutOfPlace(Cuda(&gradients), &mut on_host), 0)?;
/// let Cuda(gradients) = world.start().all_reduce(Cuda(gradients), Op::Max).wait()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Cuda<S>(
    /// The memory, or its owner.
    pub S,
);

/// Device memory that something else owns, from [`Cuda::from_raw_parts`].
#[derive(Debug)]
pub struct Raw<T> {
    address: u64,
    len: usize,
    stream: usize,
    element: PhantomData<T>,
}

/// Device memory that a call can read. It cannot be implemented elsewhere.
pub trait DeviceSource<T>: sealed::Read<T> {}

/// Device memory that a call can write. It cannot be implemented elsewhere.
pub trait DeviceTarget<T>: sealed::Write<T> {}

impl<T, S: sealed::Read<T>> DeviceSource<T> for S {}
impl<T, S: sealed::Write<T>> DeviceTarget<T> for S {}

impl<T> Cuda<Raw<T>> {
    /// `len` elements at a device address, in the order of `stream`: a `CUstream` or `cudaStream_t`,
    /// or 0 for the default stream. This touches nothing. A call checks that the range lies in one
    /// allocation on a device, and is refused if not.
    ///
    /// # Safety
    ///
    /// From when an operation is given this until it has ended, even if its handle is dropped:
    ///
    /// - The memory stays allocated, and the stream and their context stay alive. If the operation fails
    ///   while it waits for the stream, a context that is not a primary one is never destroyed: a thread
    ///   of ours may still be waiting in it.
    /// - Only the work that was queued on `stream` beforehand writes the memory, or if the operation
    ///   writes it, reads it. That work leaves valid values of `T`.
    ///
    /// ```no_run
    /// # let (data_ptr, numel, cuda_stream) = (0, 0, 0);
    /// # let world = ringway::Group::from_env()?;
    /// // SAFETY: the tensor is contiguous and ours alone, and outlives the call.
    /// let mut tensor = unsafe { ringway::cuda::Cuda::from_raw_parts(data_ptr, numel, cuda_stream) };
    /// world.all_reduce::<f32>(&mut tensor, ringway::Op::Sum)?;
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub unsafe fn from_raw_parts(address: u64, len: usize, stream: usize) -> Self {
        Self(Raw { address, len, stream, element: PhantomData })
    }
}

mod sealed {
    use super::{Span, Token};

    pub trait Read<T> {
        fn span(&self, _: Token) -> Span;
    }

    pub trait Write<T> {
        fn span_mut(&mut self, _: Token) -> Span;
    }
}

impl<T> sealed::Read<T> for Raw<T> {
    fn span(&self, _: Token) -> Span {
        Span::raw::<T>(self.address, self.len, self.stream)
    }
}

impl<T> sealed::Write<T> for Raw<T> {
    fn span_mut(&mut self, _: Token) -> Span {
        sealed::Read::span(self, Token)
    }
}

// Asking for the pointer makes the slice's stream wait for the work that cudarc has queued for the slice on
// other streams. The guard that comes with the pointer is not needed, since the operation ends before the
// borrow does.
macro_rules! slices {
    (read: $($source:ty),*; write: $($target:ty),*) => {
        $(impl<T> sealed::Read<T> for $source {
            fn span(&self, _: Token) -> Span {
                Span::of::<T>(self.stream(), self.len(), || self.device_ptr(self.stream()).0)
            }
        })*

        $(impl<T> sealed::Write<T> for $target {
            fn span_mut(&mut self, _: Token) -> Span {
                let stream = self.stream().clone();
                Span::of::<T>(&stream, self.len(), || self.device_ptr_mut(&stream).0)
            }
        })*
    };
}

slices! {
    read: CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>;
    write: CudaSlice<T>, CudaViewMut<'_, T>
}

impl<T, S: sealed::Read<T>> sealed::Read<T> for &S {
    fn span(&self, _: Token) -> Span {
        (**self).span(Token)
    }
}

impl<T, S: sealed::Read<T>> sealed::Read<T> for &mut S {
    fn span(&self, _: Token) -> Span {
        (**self).span(Token)
    }
}

impl<T, S: sealed::Write<T>> sealed::Write<T> for &mut S {
    fn span_mut(&mut self, _: Token) -> Span {
        (**self).span_mut(Token)
    }
}

impl<T, S: DeviceSource<T>> Read<T> for Cuda<S> {
    fn source(&self, _: Token) -> Input<'_, T> {
        side([self.0.span(Token)])
    }
}

impl<T, S: DeviceTarget<T>> Write<T> for Cuda<S> {
    fn target(&mut self, _: Token) -> Output<'_, T> {
        side([self.0.span_mut(Token)])
    }
}

impl<T, S: DeviceSource<T>> Read<T> for Joined<Cuda<S>> {
    fn source(&self, _: Token) -> Input<'_, T> {
        side(self.0.iter().map(|piece| piece.0.span(Token)))
    }
}

impl<T, S: DeviceTarget<T>> Write<T> for Joined<Cuda<S>> {
    fn target(&mut self, _: Token) -> Output<'_, T> {
        side(self.0.iter_mut().map(|piece| piece.0.span_mut(Token)))
    }
}

struct Spans(Vec<Span>);

fn side<'a, S>(spans: impl IntoIterator<Item = Span>) -> Side<'a, S> {
    Side::of(Pieces::Remote(Box::new(Spans(spans.into_iter().collect()))))
}

impl Remote for Spans {
    fn len(&self) -> usize {
        self.0.iter().fold(0, |sum, span| span.len().saturating_add(sum))
    }

    fn open(&self, output: bool) -> Result<(Box<dyn Stage>, Fence), Fault> {
        // SAFETY: the spans are borrowed for as long as the side that holds them, exclusively if it is an
        // output, and an operation drops its fence within that borrow. For raw memory the caller has promised
        // as much.
        let (staging, fence) = unsafe { Staging::open(&self.0, output) }?;
        Ok((Box::new(staging), Box::new(fence)))
    }
}
