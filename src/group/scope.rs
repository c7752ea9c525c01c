//! Started operations on borrowed memory.
//!
//! The scope owns each operation's buffers and its [`Pending`], and a handle only shares them. So whatever becomes of the
//! handles, the scope can wait for every operation before the borrows end.

#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::fmt;
use std::marker::PhantomData;
use std::panic::{self, AssertUnwindSafe};
use std::ptr::NonNull;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Group, Pending, Start};
use crate::buffers::sealed::{Input, Output, Read, Split, Token, Write};
use crate::{Buffers, Plain, Reduction, Result, Source, Target};

/// Starts operations on memory that is borrowed from outside a [`Group::scope`].
///
/// It has the collectives on buffers, `send` and `recv`. They are as in [`Start`], except that the buffers need not be
/// `'static`.
pub struct Scope<'scope, 'env: 'scope> {
    group: &'env Group,
    /// In the order in which they were started. Their buffers outlive `'scope`, and not necessarily more.
    operations: Mutex<Vec<Arc<dyn Operation>>>,
    /// Both are invariant, as in `std::thread::Scope`.
    lifetimes: PhantomData<(&'scope mut &'scope (), &'env mut &'env ())>,
}

/// An operation in a [`Scope`]. If it is dropped, the operation goes on, even a receive, and the scope reports any
/// failure.
pub struct Scoped<'scope, B> {
    shared: Arc<Shared<B>>,
    scope: PhantomData<&'scope ()>,
}

struct Shared<B> {
    /// `None` once the operation has been waited for. Until then, only the engine may touch the buffers.
    pending: Mutex<Option<Box<dyn Wait>>>,
    buffers: UnsafeCell<Option<B>>,
}

// SAFETY: the buffers are reached only through the engine, and afterwards by the one thread that takes them under the lock.
unsafe impl<B: Send> Sync for Shared<B> {}

/// What the scope needs of a [`Shared`] of any type.
trait Operation: Send + Sync {
    /// Waits unless the handle has, and drops the buffers.
    fn finish(&self) -> Result<()>;

    /// Whether its handle has taken the buffers. Only the last holder may ask.
    fn is_spent(&self) -> bool;
}

/// A [`Pending`] of any type.
trait Wait: Send {
    fn wait(self: Box<Self>) -> Result<()>;

    fn is_finished(&self) -> bool;
}

/// Stands for an exclusive borrow of the buffers in a [`Shared`], which lasts until its operation has been waited for.
struct Borrowed<D: ?Sized>(NonNull<D>);

// SAFETY: it is made only from buffers that are `Send`.
unsafe impl<D: ?Sized> Send for Borrowed<D> {}

impl Group {
    /// Runs `body`, which may start operations on borrowed memory, and then waits for all of them. This is to
    /// [`start`](Self::start) what `std::thread::scope` is to `spawn`.
    ///
    /// ```
    /// use ringway::{Group, Op};
    ///
    /// let world = Group::from_env()?;
    /// let mut gradients = vec![0.0f32; 4000];
    /// world.scope(|scope| {
    ///     for bucket in gradients.chunks_mut(1000).rev() {
    ///         bucket.fill(1.0); // the backward pass, while the earlier buckets travel
    ///         scope.all_reduce(bucket, Op::Avg);
    ///     }
    /// })?;
    /// assert_eq!(gradients, [1.0; 4000]);
    /// # Ok::<(), ringway::Error>(())
    /// ```
    ///
    /// Memory that `body` itself owns would be freed too early, so it is refused:
    ///
    /// ```compile_fail,E0597
    /// # let world = ringway::Group::from_env().unwrap();
    /// world.scope(|scope| {
    ///     let mut bucket = [0.0f32; 10];
    ///     scope.all_reduce(&mut bucket, ringway::Op::Avg);
    /// });
    /// ```
    ///
    /// The scope waits for receives too. So if `body` gives up early, and a message may never come, it should
    /// [`abort`](Self::abort) the group first.
    ///
    /// # Errors
    ///
    /// That of the first operation that has failed, apart from those whose handles have reported it.
    ///
    /// # Panics
    ///
    /// If `body` panics, the group is aborted. The panic goes on once nothing uses the buffers.
    pub fn scope<'env, R>(
        &'env self,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> R,
    ) -> Result<R> {
        let scope = Scope { group: self, operations: Mutex::default(), lifetimes: PhantomData };
        let (mut panics, mut result) = (Vec::new(), Ok(()));
        let output = panic::catch_unwind(AssertUnwindSafe(|| body(&scope)))
            .map_err(|payload| panics.push(payload));
        let abort_after = |panics: &[_]| {
            if !panics.is_empty() {
                self.abort("it has panicked in a scope");
            }
        };
        let take = || std::mem::take(&mut *scope.operations.lock());
        // Dropping a user's value may panic too, or start further operations. Only buffers are dropped in this loop.
        while let operations @ [_, ..] = &take()[..] {
            for operation in operations {
                abort_after(&panics);
                match panic::catch_unwind(AssertUnwindSafe(|| operation.finish())) {
                    Ok(finished) => result = result.and(finished),
                    Err(payload) => panics.push(payload),
                }
            }
        }
        match output {
            Ok(output) if panics.is_empty() => result.map(|()| output),
            _ => {
                abort_after(&panics);
                panic::resume_unwind(panics.swap_remove(0))
            }
        }
    }
}

impl<'scope> Scope<'scope, '_> {
    /// Starts [`Group::all_reduce`].
    pub fn all_reduce<T: Plain, B: Buffers<T> + Send + 'scope>(
        &'scope self,
        buffers: B,
        op: impl Reduction<T>,
    ) -> Scoped<'scope, B> {
        self.start(buffers, |start, buffers| start.all_reduce(Borrowed::of_buffers(buffers), op))
    }

    /// Starts [`Group::broadcast`].
    pub fn broadcast<T: Plain, B: Buffers<T> + Send + 'scope>(
        &'scope self,
        buffers: B,
        root: usize,
    ) -> Scoped<'scope, B> {
        self.start(buffers, |start, buffers| start.broadcast(Borrowed::of_buffers(buffers), root))
    }

    /// Starts [`Group::reduce`].
    pub fn reduce<T: Plain, B: Buffers<T> + Send + 'scope>(
        &'scope self,
        buffers: B,
        op: impl Reduction<T>,
        root: usize,
    ) -> Scoped<'scope, B> {
        self.start(buffers, |start, buffers| start.reduce(Borrowed::of_buffers(buffers), op, root))
    }

    /// Starts [`Group::all_gather`].
    pub fn all_gather<T: Plain, B: Buffers<T> + Send + 'scope>(
        &'scope self,
        buffers: B,
    ) -> Scoped<'scope, B> {
        self.start(buffers, |start, buffers| start.all_gather(Borrowed::of_buffers(buffers)))
    }

    /// Starts [`Group::reduce_scatter`].
    pub fn reduce_scatter<T: Plain, B: Buffers<T> + Send + 'scope>(
        &'scope self,
        buffers: B,
        op: impl Reduction<T>,
    ) -> Scoped<'scope, B> {
        self.start(buffers, |start, buffers| {
            start.reduce_scatter(Borrowed::of_buffers(buffers), op)
        })
    }

    /// Starts [`Group::gather`].
    pub fn gather<T: Plain, B: Buffers<T> + Send + 'scope>(
        &'scope self,
        buffers: B,
        root: usize,
    ) -> Scoped<'scope, B> {
        self.start(buffers, |start, buffers| start.gather(Borrowed::of_buffers(buffers), root))
    }

    /// Starts [`Group::scatter`].
    pub fn scatter<T: Plain, B: Buffers<T> + Send + 'scope>(
        &'scope self,
        buffers: B,
        root: usize,
    ) -> Scoped<'scope, B> {
        self.start(buffers, |start, buffers| start.scatter(Borrowed::of_buffers(buffers), root))
    }

    /// Starts [`Group::all_to_all`].
    pub fn all_to_all<T: Plain, B: Buffers<T> + Send + 'scope>(
        &'scope self,
        buffers: B,
    ) -> Scoped<'scope, B> {
        self.start(buffers, |start, buffers| start.all_to_all(Borrowed::of_buffers(buffers)))
    }

    /// Starts [`Group::send`].
    pub fn send<T: Plain, B: Source<T> + Send + 'scope>(
        &'scope self,
        buffers: B,
        to: usize,
        tag: u64,
    ) -> Scoped<'scope, B> {
        self.start(buffers, |start, buffers| start.send(Borrowed::of_source(buffers), to, tag))
    }

    /// Starts [`Group::recv`].
    pub fn recv<T: Plain, B: Target<T> + Send + 'scope>(
        &'scope self,
        buffers: B,
        from: usize,
        tag: u64,
    ) -> Scoped<'scope, B> {
        self.start(buffers, |start, buffers| start.recv(Borrowed::of_target(buffers), from, tag))
    }

    fn start<B: Send + 'scope, O: 'static>(
        &'scope self,
        buffers: B,
        start: impl FnOnce(Start<'_>, &mut B) -> Pending<O>,
    ) -> Scoped<'scope, B> {
        let shared =
            Arc::new(Shared { pending: Mutex::new(None), buffers: UnsafeCell::new(Some(buffers)) });
        let operation: Arc<dyn Operation + 'scope> = shared.clone();
        // SAFETY: `Group::scope` finishes every operation, which drops its buffers, before `'scope` ends.
        let operation = unsafe {
            std::mem::transmute::<Arc<dyn Operation + 'scope>, Arc<dyn Operation>>(operation)
        };
        let mut operations = self.operations.lock();
        if operations.len() == operations.capacity() {
            operations.retain(|earlier| Arc::strong_count(earlier) > 1 || !earlier.is_spent());
            let live = operations.len();
            operations.reserve(live);
        }
        operations.push(operation);
        drop(operations);
        // SAFETY: there is no handle yet, and the scope finishes nothing while one of its methods runs.
        let buffers =
            unsafe { &mut *shared.buffers.get() }.as_mut().expect("they have just been put there");
        *shared.pending.lock() = Some(Box::new(start(self.group.start(), buffers)));
        Scoped { shared, scope: PhantomData }
    }
}

impl<B: Send> Scoped<'_, B> {
    /// Blocks until the operation has ended, and gives its buffers back.
    ///
    /// ```
    /// let (world, mut loss) = (ringway::Group::from_env()?, [0.5f32]);
    /// let mean = world.scope(|scope| scope.all_reduce(&mut loss, ringway::Op::Avg).wait().map(|loss| loss[0]))??;
    /// assert_eq!(mean, 0.5);
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn wait(self) -> Result<B> {
        let (buffers, result) = self.shared.wait();
        result.map(|()| buffers.expect("a handle is waited for only once, and within its scope"))
    }

    /// Whether the operation has ended, so that waiting would not block.
    pub fn is_finished(&self) -> bool {
        self.shared.pending.lock().as_ref().is_none_or(|pending| pending.is_finished())
    }
}

impl<B> Shared<B> {
    fn wait(&self) -> (Option<B>, Result<()>) {
        let mut pending = self.pending.lock();
        let result = pending.take().map_or(Ok(()), Wait::wait);
        // SAFETY: the engine has given the buffers back, and the lock keeps other threads out.
        (unsafe { &mut *self.buffers.get() }.take(), result)
    }
}

impl<B: Send> Operation for Shared<B> {
    fn finish(&self) -> Result<()> {
        self.wait().1
    }

    fn is_spent(&self) -> bool {
        // SAFETY: no operation is pending, and nobody else holds this value.
        self.pending
            .try_lock()
            .is_some_and(|pending| pending.is_none() && unsafe { &*self.buffers.get() }.is_none())
    }
}

impl<O> Wait for Pending<O> {
    fn wait(self: Box<Self>) -> Result<()> {
        Pending::wait(*self).map(drop)
    }

    fn is_finished(&self) -> bool {
        Pending::is_finished(self)
    }
}

macro_rules! borrow {
    ($($name:ident: $trait:ident),*) => {$(
        impl<T> Borrowed<dyn $trait<T>> {
            fn $name<'a>(buffers: &mut (impl $trait<T> + Send + 'a)) -> Self {
                let pointer: NonNull<dyn $trait<T> + 'a> = NonNull::from(buffers);
                // SAFETY: only the lifetime changes. The pointer is used only while its operation is started.
                Self(unsafe { std::mem::transmute::<NonNull<dyn $trait<T> + 'a>, NonNull<dyn $trait<T>>>(pointer) })
            }
        }
    )*};
}

borrow!(of_buffers: Split, of_source: Read, of_target: Write);

impl<T> Split<T> for Borrowed<dyn Split<T>> {
    fn split(&mut self, _: Token) -> (Option<Input<'_, T>>, Output<'_, T>) {
        // SAFETY: it stands for an exclusive borrow.
        unsafe { self.0.as_mut() }.split(Token)
    }
}

impl<T> Read<T> for Borrowed<dyn Read<T>> {
    fn source(&self, _: Token) -> Input<'_, T> {
        // SAFETY: it stands for an exclusive borrow.
        unsafe { self.0.as_ref() }.source(Token)
    }
}

impl<T> Write<T> for Borrowed<dyn Write<T>> {
    fn target(&mut self, _: Token) -> Output<'_, T> {
        // SAFETY: it stands for an exclusive borrow.
        unsafe { self.0.as_mut() }.target(Token)
    }
}

impl<T> Split<T> for Borrowed<dyn Write<T>> {
    fn split(&mut self, _: Token) -> (Option<Input<'_, T>>, Output<'_, T>) {
        (None, self.target(Token))
    }
}

impl fmt::Debug for Scope<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").field("group", self.group).finish_non_exhaustive()
    }
}

impl<B> fmt::Debug for Scoped<'_, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scoped").finish_non_exhaustive()
    }
}
