//! The arithmetic of sparse sums. PyTorch's own would overflow in an average, and would run partly on its
//! worker threads, each of which has a floating-point mode of its own.

use bytemuck::{Pod, bytes_of, pod_read_unaligned};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use ringway::{bf16, f16};

use crate::element::{Element, with_type};

#[pyfunction]
pub(crate) fn sum_rows<'py>(
    py: Python<'py>,
    element: Element,
    width: usize,
    rows: Vec<u8>,
    counts: Vec<usize>,
    divisor: u16,
) -> PyResult<Bound<'py, PyByteArray>> {
    let sums = py.detach(|| with_type!(element, T => sums::<T>(width, &rows, &counts, divisor)));
    let sums = sums.ok_or_else(|| PyValueError::new_err("the rows do not match their counts"))?;
    Ok(PyByteArray::new(py, &sums))
}

fn sums<T: Summand>(
    width: usize,
    mut rows: &[u8],
    counts: &[usize],
    divisor: u16,
) -> Option<Vec<u8>> {
    let (mut sums, mut totals) = (Vec::new(), vec![T::ZERO; width]);
    for &count in counts {
        totals.fill(T::ZERO);
        for _ in 0..count {
            let row = rows.split_off(..width * size_of::<T>())?;
            for (total, value) in totals.iter_mut().zip(row.chunks_exact(size_of::<T>())) {
                *total += pod_read_unaligned::<T>(value).widen();
            }
        }
        for &total in &totals {
            sums.extend_from_slice(bytes_of(&T::quotient(total, divisor)));
        }
    }
    rows.is_empty().then_some(sums)
}

trait Summand: Pod {
    type Total: Copy + std::ops::AddAssign;
    const ZERO: Self::Total;

    fn widen(self) -> Self::Total;
    fn quotient(total: Self::Total, divisor: u16) -> Self;
}

macro_rules! summands {
    ($($type:ty => $total:ty, $zero:expr, $narrow:expr;)*) => {$(
        impl Summand for $type {
            type Total = $total;
            const ZERO: $total = $zero;

            fn widen(self) -> $total {
                self.into()
            }

            fn quotient(total: $total, divisor: u16) -> Self {
                $narrow(if divisor > 1 { total / <$total>::from(divisor) } else { total })
            }
        }
    )*};
    // A sum wraps, as that of dense tensors does. A mean always fits.
    ($($type:ty),*) => {
        summands!($($type => i128, 0, |total| total as $type;)*);
    };
}

// Adding to the negative zero changes nothing, not even the sign of another zero.
summands! {
    f16 => f32, -0.0, f16::from_f32;
    bf16 => f32, -0.0, bf16::from_f32;
    f32 => f32, -0.0, f32::from;
    f64 => f64, -0.0, f64::from;
}
summands!(i8, i16, i32, i64, u8, u16, u32, u64);
