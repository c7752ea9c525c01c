//! The ways to hand a call its data.

/// What a collective works on. It cannot be implemented elsewhere.
///
/// - **In place:** anything that is `AsMut<[T]>`, such as a slice, an array or a `Vec`. It is both
///   input and output. After a failed call its contents are unspecified.
/// - **Out of place:** an [`OutOfPlace`] pair.
///
/// ```
/// use ringway::{Group, Op};
///
/// let world = Group::from_env()?;
/// let mut values = vec![1u32; 10];
/// world.all_reduce(&mut values, Op::Sum)?;
/// world.all_reduce(&mut values[..5], Op::Sum)?;
/// # Ok::<(), ringway::Error>(())
/// ```
pub trait Buffers<T>: sealed::Split<T> {}

impl<T, B: sealed::Split<T> + ?Sized> Buffers<T> for B {}

/// An input and an output. The input is never written, even if the call fails, and it is not copied
/// first.
///
/// ```
/// use ringway::{Group, Op, OutOfPlace};
///
/// let world = Group::from_env()?;
/// let (mine, mut total) = ([1.5f64, 2.5], [0.0; 2]);
/// world.all_reduce(&mut OutOfPlace(&mine, &mut total), Op::Sum)?;
/// assert_eq!(total[0], 1.5 * world.size() as f64);
/// # Ok::<(), ringway::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct OutOfPlace<I, O>(
    /// The input.
    pub I,
    /// The output.
    pub O,
);

pub(crate) mod sealed {
    use super::OutOfPlace;

    /// Cannot be named outside this crate, so that `Split` cannot be called there either.
    pub struct Token;

    pub trait Split<T> {
        /// The input, unless the call is in place, and the output.
        fn split(&mut self, _: Token) -> (Option<&[T]>, &mut [T]);
    }

    impl<T, B: AsMut<[T]> + ?Sized> Split<T> for B {
        fn split(&mut self, _: Token) -> (Option<&[T]>, &mut [T]) {
            (None, self.as_mut())
        }
    }

    impl<T, I: AsRef<[T]>, O: AsMut<[T]>> Split<T> for OutOfPlace<I, O> {
        fn split(&mut self, _: Token) -> (Option<&[T]>, &mut [T]) {
            (Some(self.0.as_ref()), self.1.as_mut())
        }
    }
}
