//! Buffers that an RDMA adapter sends from and receives into directly, without a copy.

#![allow(unsafe_code)]

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use ringway_transport::verbs::Registration;

use crate::Plain;
use crate::node::Node;

/// Pinning a buffer must leave enough locked memory for this many verbs links.
const SPARED_LINKS: usize = 16;

/// A buffer from [`Group::register`](crate::Group::register). Use all or part of it wherever a slice is
/// accepted, in any group of its job. Dropping it ends the registration, and then drops the buffer.
///
/// ```
/// use ringway::{Group, Op};
///
/// let world = Group::from_env()?;
/// let mut gradients = world.register(vec![0.5f32; 1 << 20]);
/// world.all_reduce(&mut gradients, Op::Avg)?;
/// world.all_reduce(&mut gradients[..1000], Op::Max)?;
/// let plain: Vec<f32> = gradients.into_inner();
/// # Ok::<(), ringway::Error>(())
/// ```
pub struct Registered<T, B = Vec<T>> {
    registration: Option<Registration>,
    /// Borrowed from the owner for as long as this exists, so the owner can neither move nor free it.
    values: NonNull<[T]>,
    owner: Owner<B>,
    /// Makes it invariant in `T`, as a `&mut [T]` is.
    element: PhantomData<fn(T) -> T>,
}

/// A `Box` that is not touched while its memory is borrowed.
struct Owner<B>(NonNull<B>);

// SAFETY: it stands for a `Box<B>` and a `&mut [T]`.
unsafe impl<T: Send, B: Send> Send for Registered<T, B> {}
// SAFETY: a shared reference reaches only the values.
unsafe impl<T: Sync, B> Sync for Registered<T, B> {}

impl<T: Plain, B: AsMut<[T]> + 'static> Registered<T, B> {
    pub(crate) fn new(node: &Node, buffer: B) -> Self {
        let mut owner = Owner(NonNull::from(Box::leak(Box::new(buffer))));
        // SAFETY: the box is new, and is not touched again until this borrow is over.
        let values = NonNull::from(unsafe { owner.0.as_mut() }.as_mut());
        let links = (node.roster.size() as usize - 1).min(SPARED_LINKS);
        let registration = node.adapters().and_then(|adapters| {
            // SAFETY: `T` has no padding, so the bytes are initialised, and they are writable. The registration is dropped before
            // the owner. If both are forgotten the memory is never freed, since `B` borrows nothing.
            let registered = unsafe {
                let len = size_of_val(values.as_ref());
                adapters.register(std::slice::from_raw_parts(values.cast().as_ptr(), len), links)
            };
            registered.unwrap_or_else(|why| {
                let warning =
                    format_args!("a buffer cannot be registered, and will be copied: {why}");
                node.log.warn_once(("a buffer", "resources"), warning);
                None
            })
        });
        Self { registration, values, owner, element: PhantomData }
    }
}

impl<T, B> Registered<T, B> {
    /// Whether RDMA adapters have pinned it. If not, it works as any other buffer does.
    ///
    /// ```
    /// let buffer = ringway::Group::local(1)?[0].register(vec![0u8; 1 << 20]);
    /// assert!(!buffer.is_pinned(), "a job of one has no link");
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn is_pinned(&self) -> bool {
        self.registration.is_some()
    }

    /// Ends the registration, and gives the buffer back.
    ///
    /// ```
    /// let buffer = ringway::Group::from_env()?.register([1u8, 2]);
    /// assert_eq!(buffer.into_inner(), [1, 2]);
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn into_inner(self) -> B {
        drop(self.registration);
        let owner = std::mem::ManuallyDrop::new(self.owner);
        // SAFETY: it was leaked from a box, the borrow is over, and it is not dropped again.
        *unsafe { Box::from_raw(owner.0.as_ptr()) }
    }
}

impl<B> Drop for Owner<B> {
    fn drop(&mut self) {
        // SAFETY: it was leaked from a box, and the borrow is over.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

impl<T, B> Deref for Registered<T, B> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the borrow lasts as long as `self`.
        unsafe { self.values.as_ref() }
    }
}

impl<T, B> DerefMut for Registered<T, B> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as above, and it is exclusive. An adapter touches it only while a call has borrowed it.
        unsafe { self.values.as_mut() }
    }
}

impl<T, B> AsRef<[T]> for Registered<T, B> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T, B> AsMut<[T]> for Registered<T, B> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<T, B> fmt::Debug for Registered<T, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Registered");
        fields.field("len", &self.len()).field("pinned", &self.is_pinned()).finish()
    }
}
