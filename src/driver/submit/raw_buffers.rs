//! An operation's buffers as the engine sees them. Only the parent module can make any that are not empty.

use std::ops::Range;
use std::ptr::NonNull;
use std::task::{Context, Poll};

use bytemuck::Zeroable;
use ringway_base::Fault;
use ringway_collectives::Extent;
use ringway_engine::{Memory, Stage};

use crate::Plain;
use crate::buffers::sealed::{Fence, Pieces};

/// An operation's buffers, with their lifetime erased.
#[derive(Default)]
pub(crate) struct RawBuffers {
    input: Region,
    output: Region,
}

/// Whether a copy to or from a stage has ended.
type Progress = Poll<Result<(), Fault>>;

type Allocate = unsafe fn(NonNull<()>, usize) -> Option<NonNull<[u8]>>;

enum Region {
    One(NonNull<[u8]>),
    /// Each non-empty piece, with its offset in the whole.
    Many(Vec<(usize, NonNull<[u8]>)>),
    Staged(Box<dyn Stage>),
    /// A vector that has yet to get its length, and the function that gives it so many bytes.
    Unsized(NonNull<()>, Allocate),
}

// SAFETY: the pointers stand for shared and exclusive borrows of `Plain` values, which are `Send + Sync`.
unsafe impl Send for RawBuffers {}

impl RawBuffers {
    /// Adds to `fences` what must be dropped before the borrows end.
    pub(super) fn new<T: Plain>(
        input: Pieces<&[T]>,
        output: Pieces<&mut [T]>,
        fences: &mut Vec<Fence>,
    ) -> Result<Self, Fault> {
        let input = Region::of(input, false, fences)?;
        Ok(Self { input, output: Region::of(output, true, fences)? })
    }

    /// An output that is replaced by one of the message's length.
    pub(super) fn unsized_output<T: Plain + Zeroable>(values: &mut Vec<T>) -> Self {
        /// # Safety
        ///
        /// `values` stands for an exclusive borrow of a `Vec<T>`.
        unsafe fn allocate<T: Zeroable>(
            values: NonNull<()>,
            bytes: usize,
        ) -> Option<NonNull<[u8]>> {
            // SAFETY: the caller vouches for that.
            let values = unsafe { values.cast::<Vec<T>>().as_mut() };
            *values = bytemuck::try_zeroed_vec(bytes.checked_div(size_of::<T>())?).ok()?;
            let len = size_of_val(&values[..]);
            Some(NonNull::slice_from_raw_parts(NonNull::from(&mut values[..]).cast(), len))
        }
        Self {
            input: Region::default(),
            output: Region::Unsized(NonNull::from(values).cast(), allocate::<T>),
        }
    }

    /// Polls the staged buffers, and is ready when both the input and the output are.
    fn poll_stages(&mut self, mut poll: impl FnMut(&mut dyn Stage) -> Progress) -> Progress {
        let mut ready = true;
        for region in [&mut self.input, &mut self.output] {
            if let Region::Staged(stage) = region {
                ready &= poll(&mut **stage)?.is_ready();
            }
        }
        if ready { Poll::Ready(Ok(())) } else { Poll::Pending }
    }
}

impl Default for Region {
    fn default() -> Self {
        Self::Many(Vec::new())
    }
}

impl Region {
    /// `T` has no padding, so all of its bytes are initialised.
    fn of<T: Plain, S: Into<NonNull<[T]>>>(
        pieces: Pieces<S>,
        output: bool,
        fences: &mut Vec<Fence>,
    ) -> Result<Self, Fault> {
        let bytes = |slice: S| {
            let slice = slice.into();
            NonNull::slice_from_raw_parts(slice.cast::<u8>(), slice.len() * size_of::<T>())
        };
        Ok(match pieces {
            Pieces::Remote(remote) if remote.len() == 0 || size_of::<T>() == 0 => Self::default(),
            Pieces::Remote(remote) => {
                let (stage, fence) = remote.open(output)?;
                fences.push(fence);
                Self::Staged(stage)
            }
            Pieces::One(slice) => Self::One(bytes(slice)),
            Pieces::Many(slices) => {
                let (mut end, mut pieces) = (0, Vec::with_capacity(slices.len()));
                for piece in slices.into_iter().map(bytes).filter(|piece| !piece.is_empty()) {
                    pieces.push((end, piece));
                    end += piece.len();
                }
                Self::Many(pieces)
            }
        })
    }

    #[inline]
    fn bytes(&self, range: Range<usize>) -> &[u8] {
        match self {
            Self::Staged(stage) => stage.bytes(range),
            // SAFETY: the borrow that the region stands for lasts as long as the engine uses it, and it
            // is written only through `&mut self`.
            _ => unsafe { self.run(range).as_ref() },
        }
    }

    /// The region must be an output.
    #[inline]
    fn bytes_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        match self {
            Self::Staged(stage) => stage.bytes_mut(range),
            // SAFETY: as above; and an output's borrow is exclusive, so it does not overlap the input.
            _ => unsafe { self.run(range).as_mut() },
        }
    }

    /// As much of `range` as lies in one piece. It panics rather than point outside the region.
    #[inline]
    fn run(&self, range: Range<usize>) -> NonNull<[u8]> {
        let (start, piece) = match self {
            Self::One(piece) => (0, *piece),
            Self::Staged(_) => unreachable!("a stage provides its own bytes"),
            Self::Unsized(..) => unreachable!("no bytes come before their length"),
            Self::Many(pieces) => {
                pieces[pieces.partition_point(|(start, _)| *start <= range.start) - 1]
            }
        };
        let offset = range.start - start;
        assert!(offset < piece.len(), "{range:?} is outside the call's buffer");
        // SAFETY: the offset is within the piece.
        let first = unsafe { piece.cast::<u8>().add(offset) };
        NonNull::slice_from_raw_parts(first, range.len().min(piece.len() - offset))
    }
}

// SAFETY: `RawBuffers` points to memory outside itself, which stays borrowed until the engine has given the
// buffers back or has been halted.
unsafe impl Memory for RawBuffers {
    #[inline]
    fn input(&self, range: Range<usize>) -> &[u8] {
        self.input.bytes(range)
    }

    #[inline]
    fn output(&self, range: Range<usize>) -> &[u8] {
        self.output.bytes(range)
    }

    #[inline]
    fn output_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        self.output.bytes_mut(range)
    }

    #[inline]
    fn both(&mut self, input: Range<usize>, output: Range<usize>) -> (&[u8], &mut [u8]) {
        (self.input.bytes(input), self.output.bytes_mut(output))
    }

    #[inline]
    fn is_staged(&self) -> bool {
        matches!(self.input, Region::Staged(_)) || matches!(self.output, Region::Staged(_))
    }

    #[inline]
    fn awaits_length(&self) -> bool {
        matches!(self.output, Region::Unsized(..))
    }

    fn allocate(&mut self, bytes: usize) -> bool {
        let Region::Unsized(values, allocate) = self.output else { return false };
        // SAFETY: the pointer and the function were made together, from a borrow that lasts as long as the engine uses it.
        unsafe { allocate(values, bytes) }.map(|piece| self.output = Region::One(piece)).is_some()
    }

    fn rewind(&mut self) {
        if let Region::Staged(stage) = &mut self.output {
            stage.rewind();
        }
    }

    fn poll_fetch(&mut self, window: Extent<'_>, context: &mut Context<'_>) -> Progress {
        self.poll_stages(|stage| stage.poll_fetch(window, context))
    }

    fn poll_store(&mut self, window: Extent<'_>, context: &mut Context<'_>) -> Progress {
        self.poll_stages(|stage| stage.poll_store(window, context))
    }
}
