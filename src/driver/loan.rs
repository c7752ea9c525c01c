//! Lending a blocked caller's buffers to the engine.
//!
//! The engine outlives every call and may be driven by any thread, so it cannot hold a borrow. It
//! holds a [`Loan`] instead, and [`Driver::run`], the only maker of one, does not return until the
//! engine has given the loan back or can never run again.

#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::NonNull;

use ringway_collectives::engine::Call;
use ringway_collectives::{Memory, Slices};
use ringway_transport::Fault;

use super::{Driver, Ended, Seat};
use crate::{Plain, element};

/// A call's buffers, with their lifetime erased.
pub(super) struct Loan(NonNull<Slices<'static>>);

// SAFETY: a loan is an exclusive borrow of `Slices`, which is `Send`.
unsafe impl Send for Loan {}

impl Driver {
    /// Runs a call to its end. An `Err` means that it was never given a number.
    pub(crate) fn run<T: Plain>(
        &self,
        seat: &Seat,
        call: Call,
        input: &[T],
        output: &mut [T],
    ) -> Result<Ended, Fault> {
        let call = Call { check: element::check::<T>(), ..call };
        // SAFETY: `T` has no padding, so its bytes are initialised. It gets only valid values: the
        // engine writes whole elements that come from `input`, or from a peer after passing
        // `call.check` if `T` has invalid ones, or from a kernel, which maps valid values to valid.
        let output = unsafe {
            std::slice::from_raw_parts_mut(output.as_mut_ptr().cast::<u8>(), size_of_val(output))
        };
        let input = if size_of::<T>() == 0 { &[] } else { bytemuck::cast_slice(input) };
        let mut slices = Slices { input, output };
        self.run_loan(seat, call, Loan(NonNull::from(&mut slices).cast()))
    }
}

impl Loan {
    fn slices(&self) -> &Slices<'_> {
        // SAFETY: the engine uses a loan only while `run`, which holds the `Slices` and touches
        // neither it nor its buffers, is still waiting for the loan to come back.
        unsafe { self.0.as_ref() }
    }

    fn slices_mut(&mut self) -> &mut Slices<'static> {
        // SAFETY: as above, and this is the only loan. Nothing taken from it outlives `self`.
        unsafe { self.0.as_mut() }
    }
}

impl Memory for Loan {
    fn input(&self, range: Range<usize>) -> &[u8] {
        self.slices().input(range)
    }

    fn output(&self, range: Range<usize>) -> &[u8] {
        self.slices().output(range)
    }

    fn output_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        self.slices_mut().output_mut(range)
    }

    fn both(&mut self, input: Range<usize>, output: Range<usize>) -> (&[u8], &mut [u8]) {
        self.slices_mut().both(input, output)
    }
}
