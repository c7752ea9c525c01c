//! Tensors' memory, from addresses.

#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::Arc;

use pyo3::prelude::*;
use ringway::cuda::{Cuda, Raw};

/// An address and a number of elements.
pub(crate) type Piece = (usize, usize);

/// A call's memory, as Python describes it.
pub(crate) struct Unchecked {
    /// With none, the call is in place.
    pub(crate) source: Option<Vec<Piece>>,
    pub(crate) target: Vec<Piece>,
    /// The CUDA stream, if the memory is on a device.
    pub(crate) stream: Option<usize>,
    pub(crate) storages: Py<PyAny>,
}

/// A call's pieces of `T`, none of them null, misaligned, or written and overlapping another.
pub(crate) struct Checked<T>(Unchecked, PhantomData<T>);

/// A call's buffers.
pub(crate) enum Buffers<T> {
    Host(Sides<Host<T>>),
    /// A raw buffer cannot own its storage, so the storages must be kept until the operation has ended.
    Device(Sides<Cuda<Raw<T>>>, Py<PyAny>),
}

/// The source, unless the call is in place, and the target.
pub(crate) type Sides<S> = (Option<Vec<S>>, Vec<S>);

/// A piece in the host's memory, which keeps its storage alive. Any thread may drop it: pyo3 puts off the
/// release until some thread is attached to the interpreter.
pub(crate) struct Host<T> {
    slice: NonNull<[T]>,
    _storages: Arc<Py<PyAny>>,
}

// SAFETY: it stands for a slice of numbers, and its owner is `Send`.
unsafe impl<T: Send> Send for Host<T> {}

impl<T: bytemuck::Pod> Checked<T> {
    /// # Safety
    ///
    /// From now until the operation that is given these pieces has ended:
    ///
    /// - Each piece lies within one allocation, which stays where it is while `memory.storages` lives. The
    ///   allocation is on the device of `memory.stream` if there is one, and otherwise on the host.
    /// - The stream and its context stay alive.
    /// - Nothing else writes a piece, or reads one that the operation writes. Work that has already been
    ///   queued on the stream may do both.
    ///
    /// The caller also keeps the storages of [`Buffers::Device`] for that long.
    pub(crate) unsafe fn new(mut memory: Unchecked) -> Result<Self, &'static str> {
        let Unchecked { source, target, .. } = &mut memory;
        source.iter_mut().chain([&mut *target]).for_each(|side| side.retain(|piece| piece.1 > 0));
        let sources = source.iter().flatten().map(|piece| (*piece, false));
        let mut pieces: Vec<_> = sources.chain(target.iter().map(|piece| (*piece, true))).collect();
        pieces.sort_unstable();
        let (mut used_until, mut written_until) = (0, 0);
        for ((address, count), written) in pieces {
            let end = count.checked_mul(size_of::<T>()).and_then(|len| address.checked_add(len));
            let Some(end) = end.filter(|_| address != 0 && address % align_of::<T>() == 0) else {
                return Err("a tensor has no memory, or is misaligned");
            };
            if address < if written { used_until } else { written_until } {
                return Err("a tensor that the call writes overlaps another of its tensors");
            }
            used_until = used_until.max(end);
            written_until = if written { end } else { written_until };
        }
        Ok(Self(memory, PhantomData))
    }

    pub(crate) fn into_buffers(self) -> Buffers<T> {
        let Unchecked { source, target, stream, storages } = self.0;
        if let Some(stream) = stream {
            // SAFETY: the caller of `new` has promised all that this asks, and any bytes are a `T`.
            let raw =
                |(address, count)| unsafe { Cuda::from_raw_parts(address as u64, count, stream) };
            return Buffers::Device(sides(source, target, raw), storages);
        }
        let storages = Arc::new(storages);
        Buffers::Host(sides(source, target, |(address, count)| {
            let first = NonNull::new(std::ptr::with_exposed_provenance_mut(address));
            let slice = NonNull::slice_from_raw_parts(first.expect("it was checked"), count);
            Host { slice, _storages: Arc::clone(&storages) }
        }))
    }
}

fn sides<S>(source: Option<Vec<Piece>>, target: Vec<Piece>, make: impl Fn(Piece) -> S) -> Sides<S> {
    let side = |pieces: Vec<Piece>| pieces.into_iter().map(&make).collect();
    (source.map(side), side(target))
}

impl<T> AsRef<[T]> for Host<T> {
    fn as_ref(&self) -> &[T] {
        // SAFETY: `Checked::new` has found the piece aligned and apart from every target, and any bytes are a
        // `T`. Its caller has promised that the storages, which this holds, keep the piece allocated.
        unsafe { self.slice.as_ref() }
    }
}

impl<T> AsMut<[T]> for Host<T> {
    fn as_mut(&mut self) -> &mut [T] {
        // SAFETY: as above. Only a target is asked for this, and it overlaps no other piece.
        unsafe { self.slice.as_mut() }
    }
}
