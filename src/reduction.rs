//! The ways to combine ranks' values, beyond the plain operations.

use std::fmt;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use ringway_collectives::kernel::{Kernel, ReduceOp, Scalar};
use ringway_engine::{Combine, CustomKernel};

use crate::buffers::sealed::Token;
use crate::{Element, Op, Plain, element};

/// How values of `T` are combined: an [`Op`], a [`ScaledSum`] or a [`Custom`] function. It cannot be
/// implemented elsewhere.
///
/// ```
/// use ringway::{Group, Op, Reduction};
///
/// fn combined(group: &Group, value: f32, how: impl Reduction<f32>) -> ringway::Result<f32> {
///     let mut values = [value];
///     group.all_reduce(&mut values, how)?;
///     Ok(values[0])
/// }
///
/// assert_eq!(combined(&Group::from_env()?, 2.0, Op::Max)?, 2.0);
/// # Ok::<(), ringway::Error>(())
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot combine values of `{T}`",
    note = "an `Op` or a `ScaledSum` needs an `Element`; any other plain type needs a `Custom` function"
)]
pub trait Reduction<T>: sealed::Reduce<T> {}

#[diagnostic::do_not_recommend]
impl<T, R: sealed::Reduce<T>> Reduction<T> for R {}

/// The sum, multiplied once by this factor, which must be the same on all ranks. For floats only.
///
/// An `f16` sum does not overflow on the way. The price is that among n ranks on several hosts, a sum below about
/// n · 2⁻¹⁴ may lose low bits before it is multiplied.
///
/// ```
/// use ringway::{Group, ScaledSum};
///
/// let world = Group::from_env()?;
/// let mut gradients = [8.0f32];
/// world.all_reduce(&mut gradients, ScaledSum(0.25))?;
/// assert_eq!(gradients, [2.0 * world.size() as f32]);
/// # Ok::<(), ringway::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ScaledSum(
    /// The factor.
    pub f64,
);

/// A function of your own that combines two values, of any [`Plain`] type.
///
/// The function should be associative and commutative, since the schedule decides the order in which ranks are
/// combined. Even if it is not, all ranks get the same result, provided that they pass the same pure function;
/// ringway cannot check that they do. The function runs on whichever thread is moving the data, and must not
/// call ringway, which would deadlock. If it panics, the group fails.
///
/// ```
/// use ringway::{Custom, Group};
///
/// let world = Group::from_env()?;
/// let best = Custom::new(|a: [u32; 2], b: [u32; 2]| a.max(b));
/// let mut score_and_rank = [[90, world.rank() as u32]];
/// world.all_reduce(&mut score_and_rank, &best)?;
/// assert_eq!(score_and_rank, [[90, world.size() as u32 - 1]]);
/// # Ok::<(), ringway::Error>(())
/// ```
#[derive(Clone)]
pub struct Custom<T>(Arc<CustomKernel>, PhantomData<fn(T, T) -> T>);

impl<T: Plain> Custom<T> {
    /// The reduction that applies `combine`.
    ///
    /// ```
    /// let saturating = ringway::Custom::new(u8::saturating_add);
    /// ```
    pub fn new(combine: impl Fn(T, T) -> T + Send + Sync + 'static) -> Self {
        let kernel: Arc<CustomKernel> = Arc::new(move |out, mine, theirs, theirs_first| {
            let size = size_of::<T>();
            let read = bytemuck::checked::pod_read_unaligned::<T>;
            let run = || {
                let pairs = out.chunks_exact_mut(size).zip(theirs.chunks_exact(size));
                for (index, (out, theirs)) in pairs.enumerate() {
                    let mine = read(mine.map_or(out, |mine| &mine[index * size..][..size]));
                    let theirs = read(theirs);
                    let result =
                        if theirs_first { combine(theirs, mine) } else { combine(mine, theirs) };
                    out.copy_from_slice(bytemuck::bytes_of(&result));
                }
            };
            catch_unwind(AssertUnwindSafe(run)).is_ok()
        });
        Self(kernel, PhantomData)
    }
}

impl<T> fmt::Debug for Custom<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Custom").finish_non_exhaustive()
    }
}

pub(crate) mod sealed {
    /// The engine's form of a reduction, or why there is none.
    pub type Combining = Result<super::Combine, String>;

    pub trait Reduce<T> {
        fn combining(&self, _: super::Token) -> Combining;
    }
}

fn scalar<T: Element>() -> Scalar {
    element::content::<T>(0).scalar.expect("every element is a scalar")
}

impl<T: Element> sealed::Reduce<T> for Op {
    #[inline]
    fn combining(&self, _: Token) -> sealed::Combining {
        let kernel = Kernel::new(scalar::<T>(), self.operation()).map_err(|pair| pair.to_string());
        kernel.map(|kernel| Combine::Kernel(self.operation(), kernel))
    }
}

impl<T: Element> sealed::Reduce<T> for ScaledSum {
    fn combining(&self, _: Token) -> sealed::Combining {
        let kernel = Kernel::scaled(scalar::<T>(), self.0);
        let refusal = || format!("a scaled sum is for floats, not {}", scalar::<T>().name());
        kernel.map(|kernel| Combine::Kernel(ReduceOp::Sum, kernel)).ok_or_else(refusal)
    }
}

impl<T: Plain> sealed::Reduce<T> for Custom<T> {
    fn combining(&self, _: Token) -> sealed::Combining {
        Ok(Combine::Custom(Arc::clone(&self.0)))
    }
}

impl<T: Plain> sealed::Reduce<T> for &Custom<T> {
    fn combining(&self, _: Token) -> sealed::Combining {
        (*self).combining(Token)
    }
}
