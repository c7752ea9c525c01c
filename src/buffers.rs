//! The ways to hand a call its data.

use sealed::{Pieces, Side, Token};

#[cfg(feature = "cuda")]
use crate::cuda::{Cuda, DeviceTarget};

/// What a collective works on. It cannot be implemented elsewhere.
///
/// | To say | Pass |
/// |---|---|
/// | in place | a [`Target`], such as a slice, an array or a `Vec` |
/// | out of place | [`OutOfPlace`]`(source, target)` |
/// | the ranks' blocks are uneven | [`Uneven`]`(buffer, counts)`, for the buffer that has them all |
/// | the buffer is many slices | [`Joined`]`(slices)` |
/// | the buffer is on a GPU | `cuda::Cuda(slice)`, wherever a slice may stand |
///
/// An `OutOfPlace` may hold a reference to a `Joined` or an `Uneven`, and an `Uneven` a reference to a
/// `Joined`.
///
/// After a failed call, the contents of whatever it could write are unspecified.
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
#[diagnostic::on_unimplemented(
    message = "a collective cannot work on `{Self}`",
    note = "pass something that is `AsMut<[T]>`, or an `OutOfPlace`, `Uneven` or `Joined` of such"
)]
pub trait Buffers<T>: sealed::Split<T> {}

#[diagnostic::do_not_recommend]
impl<T, B: sealed::Split<T> + ?Sized> Buffers<T> for B {}

/// Memory that a call reads: anything that is `AsRef<[T]>`, or a [`Joined`] or [`Uneven`] of such.
///
/// ```
/// fn pass_on(group: &ringway::Group, values: &(impl ringway::Source<f32> + ?Sized)) -> ringway::Result<()> {
///     group.send(values, (group.rank() + 1) % group.size(), 0)
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "a call cannot read from `{Self}`",
    note = "pass something that is `AsRef<[T]>`, or a `Joined` or `Uneven` of such"
)]
pub trait Source<T>: sealed::Read<T> {}

#[diagnostic::do_not_recommend]
impl<T, B: sealed::Read<T> + ?Sized> Source<T> for B {}

/// Memory that a call writes: anything that is `AsMut<[T]>`, or a [`Joined`] or [`Uneven`] of such.
///
/// ```
/// fn fill(group: &ringway::Group, values: &mut (impl ringway::Target<f32> + ?Sized)) -> ringway::Result<()> {
///     group.recv(values, 0, 0)
/// }
/// ```
#[diagnostic::on_unimplemented(
    message = "a call cannot write to `{Self}`",
    note = "pass something that is `AsMut<[T]>`, or a `Joined` or `Uneven` of such"
)]
pub trait Target<T>: sealed::Write<T> + Buffers<T> {}

#[diagnostic::do_not_recommend]
impl<T, B: sealed::Write<T> + sealed::Split<T> + ?Sized> Target<T> for B {}

/// An input and an output. The input is never written, even if the call fails, and it is not copied first. If a
/// rank has no use for one of the two, as with the input of a broadcast on a rank other than the root, that
/// buffer is ignored and may be empty.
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

/// A buffer that holds a block for each rank, one after the other, and the number of elements in each.
///
/// All ranks give the same counts, even ranks that do not hold the whole buffer. The exception is an
/// all-to-all, where each rank gives its own counts for both its input and its output. In place, one list
/// serves as both, so the two ranks of each pair must send each other equally much.
///
/// ```
/// use ringway::{Group, OutOfPlace, Uneven};
///
/// let world = Group::from_env()?;
/// let counts: Vec<usize> = (1..=world.size()).collect();
/// let mine = vec![7u8; counts[world.rank()]];
/// let mut all = vec![0; counts.iter().sum()];
/// world.all_gather(&mut OutOfPlace(&mine, Uneven(&mut all, &counts)))?;
/// assert!(all.iter().all(|&value| value == 7));
/// # Ok::<(), ringway::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Uneven<B, C>(
    /// The buffer.
    pub B,
    /// The counts, one for each rank.
    pub C,
);

/// Many slices that count as one buffer, in order. They are not copied together first, however small they are,
/// and ranks may divide their buffers differently.
///
/// ```
/// use ringway::{Group, Joined, Op};
///
/// let world = Group::from_env()?;
/// let mut gradients = vec![vec![1.0f32; 4096], vec![2.0; 1], vec![3.0; 64]];
/// world.all_reduce(&mut Joined(gradients.iter_mut().collect()), Op::Avg)?;
/// assert_eq!(gradients[1], [2.0]);
/// # Ok::<(), ringway::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Joined<S>(
    /// The slices, or their owners.
    pub Vec<S>,
);

pub(crate) mod sealed {
    use ringway_base::Fault;
    use ringway_engine::Stage;

    /// Cannot be named outside this crate, so that these traits cannot be called there either.
    pub struct Token;

    /// An input or an output, as slices of type `S`.
    pub struct Side<'a, S> {
        pub pieces: Pieces<S>,
        pub counts: Option<&'a [usize]>,
    }

    pub enum Pieces<S> {
        One(S),
        Many(Vec<S>),
        /// Memory that the host cannot touch.
        Remote(Box<dyn Remote>),
    }

    pub trait Remote {
        /// How many elements it has.
        fn len(&self) -> usize;

        /// Checks the memory, and starts to stage it as an input or as an output.
        fn open(&self, output: bool) -> Result<(Box<dyn Stage>, Fence), Fault>;
    }

    /// Dropping a fence waits until no copy touches the memory, and prevents further copies, even if the stage
    /// lives on.
    pub type Fence = Box<dyn Send + Sync>;

    pub type Input<'a, T> = Side<'a, &'a [T]>;
    pub type Output<'a, T> = Side<'a, &'a mut [T]>;

    pub trait Read<T> {
        fn source(&self, _: Token) -> Input<'_, T>;
    }

    pub trait Write<T> {
        fn target(&mut self, _: Token) -> Output<'_, T>;
    }

    pub trait Split<T> {
        /// The input, unless the call is in place, and the output.
        fn split(&mut self, _: Token) -> (Option<Input<'_, T>>, Output<'_, T>);
    }
}

impl<S> Side<'_, S> {
    pub(crate) fn of(pieces: Pieces<S>) -> Self {
        Self { pieces, counts: None }
    }

    /// No memory at all.
    pub(crate) fn none() -> Self {
        Self::of(Pieces::Many(Vec::new()))
    }

    /// How many elements it has.
    pub(crate) fn len<T>(&self) -> usize
    where
        S: AsRef<[T]>,
    {
        match &self.pieces {
            Pieces::One(slice) => slice.as_ref().len(),
            Pieces::Many(slices) => slices.iter().map(|slice| slice.as_ref().len()).sum(),
            Pieces::Remote(remote) => remote.len(),
        }
    }
}

impl<T, B: AsRef<[T]> + ?Sized> sealed::Read<T> for B {
    fn source(&self, _: Token) -> sealed::Input<'_, T> {
        Side::of(Pieces::One(self.as_ref()))
    }
}

impl<T, S: AsRef<[T]>> sealed::Read<T> for Joined<S> {
    fn source(&self, _: Token) -> sealed::Input<'_, T> {
        Side::of(Pieces::Many(self.0.iter().map(S::as_ref).collect()))
    }
}

impl<T, B: Source<T>, C: AsRef<[usize]>> sealed::Read<T> for Uneven<B, C> {
    fn source(&self, _: Token) -> sealed::Input<'_, T> {
        Side { counts: Some(self.1.as_ref()), ..self.0.source(Token) }
    }
}

impl<T, B: AsMut<[T]> + ?Sized> sealed::Write<T> for B {
    fn target(&mut self, _: Token) -> sealed::Output<'_, T> {
        Side::of(Pieces::One(self.as_mut()))
    }
}

impl<T, S: AsMut<[T]>> sealed::Write<T> for Joined<S> {
    fn target(&mut self, _: Token) -> sealed::Output<'_, T> {
        Side::of(Pieces::Many(self.0.iter_mut().map(S::as_mut).collect()))
    }
}

impl<T, B: Target<T>, C: AsRef<[usize]>> sealed::Write<T> for Uneven<B, C> {
    fn target(&mut self, _: Token) -> sealed::Output<'_, T> {
        Side { counts: Some(self.1.as_ref()), ..self.0.target(Token) }
    }
}

// The blanket implementations cover references to slices' owners, but not to these.
macro_rules! borrowed {
    ($([$($generics:tt)*] $type:ty;)*) => {$(
        impl<T, $($generics)*> sealed::Read<T> for &$type where $type: Source<T> {
            fn source(&self, _: Token) -> sealed::Input<'_, T> {
                (**self).source(Token)
            }
        }

        impl<T, $($generics)*> sealed::Read<T> for &mut $type where $type: Source<T> {
            fn source(&self, _: Token) -> sealed::Input<'_, T> {
                (**self).source(Token)
            }
        }

        impl<T, $($generics)*> sealed::Write<T> for &mut $type where $type: Target<T> {
            fn target(&mut self, _: Token) -> sealed::Output<'_, T> {
                (**self).target(Token)
            }
        }
    )*};
}

borrowed! {
    [S] Joined<S>;
    [B, C] Uneven<B, C>;
}

#[cfg(feature = "cuda")]
borrowed! {
    [S] Cuda<S>;
}

// One implementation for all targets would overlap with that for `OutOfPlace`.
macro_rules! in_place {
    ($([$($generics:tt)*] $type:ty;)*) => {$(
        impl<T, $($generics)*> sealed::Split<T> for $type {
            fn split(&mut self, _: Token) -> (Option<sealed::Input<'_, T>>, sealed::Output<'_, T>) {
                (None, sealed::Write::target(self, Token))
            }
        }
    )*};
}

in_place! {
    [B: AsMut<[T]> + ?Sized] B;
    [S: AsMut<[T]>] Joined<S>;
    [B: Target<T>, C: AsRef<[usize]>] Uneven<B, C>;
    [S: AsMut<[T]>] &mut Joined<S>;
    [B: Target<T>, C: AsRef<[usize]>] &mut Uneven<B, C>;
}

#[cfg(feature = "cuda")]
in_place! {
    [S: DeviceTarget<T>] Cuda<S>;
    [S: DeviceTarget<T>] &mut Cuda<S>;
    [S: DeviceTarget<T>] Joined<Cuda<S>>;
    [S: DeviceTarget<T>] &mut Joined<Cuda<S>>;
}

impl<T, I: Source<T>, O: Target<T>> sealed::Split<T> for OutOfPlace<I, O> {
    fn split(&mut self, _: Token) -> (Option<sealed::Input<'_, T>>, sealed::Output<'_, T>) {
        (Some(self.0.source(Token)), self.1.target(Token))
    }
}
