//! The started forms of all operations.

use std::any::Any;
use std::sync::Arc;

use bytemuck::Zeroable;
use ringway_base::{Fault, FaultKind};
use ringway_collectives::schedule::Collective;
use ringway_engine::{CustomKernel, Sizing};

use super::arguments::Spec;
use super::pending::Unpack;
use super::refusals::MatchKey;
use super::{Group, Inner, Label, Pending};
use crate::buffers::sealed::{Pieces, Side, Token};
use crate::driver::{Continuation, InFlight, Options, Parts};
use crate::{Buffers, ByteFormat, OutOfPlace, Plain, Reduction, Source, Target};

/// The most bytes that a call of variable length brings to one rank.
const MAX_VARIABLE_BYTES: u64 = 64 << 30;

/// Starts operations that go on while the caller computes, from [`Group::start`].
///
/// Each method takes the same arguments as the blocking method of that name, except that it owns the buffers,
/// and gives them back through a [`Pending`]. Any owner will do that is `AsMut<[T]>`, or for an input
/// `AsRef<[T]>`. A started collective takes its place in the group's order at once, and may be matched with
/// another rank's blocking one. Every error, even a refused argument, comes through the handle.
///
/// An operation's deadline runs from its start, also while it waits behind earlier ones, unless it is
/// [lazy](Self::lazy_deadline). A group may have 1,048,576 operations in progress on a rank, and fails
/// if it is given more.
///
/// ```
/// use ringway::{Group, Op};
///
/// let world = Group::from_env()?;
/// let mut in_flight = Vec::new();
/// for layer in (0..4).rev() {
///     let gradient = vec![layer as f32; 1000]; // the earlier ones travel meanwhile
///     in_flight.push(world.start().all_reduce(gradient, Op::Avg));
/// }
/// for pending in in_flight {
///     assert_eq!(pending.wait()?.len(), 1000);
/// }
/// # Ok::<(), ringway::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct Start<'a> {
    pub(super) group: &'a Group,
    pub(super) options: Options,
}

/// The memory of a call of variable length: the lengths, and then the bytes.
struct VariableBytes {
    lengths: Vec<u64>,
    parts: Vec<Vec<u8>>,
}

impl Start<'_> {
    /// Use this if you will call `wait` immediately. Your thread then does the work, which saves waking the
    /// progress thread, and makes a small operation about as quick as its blocking form. If nobody waits, the
    /// operation still goes on within a few milliseconds.
    ///
    /// ```
    /// # let world = ringway::Group::from_env()?;
    /// let pending = world.start().attended().all_reduce([1u8], ringway::Op::Max);
    /// assert!(pending.wait_for(std::time::Duration::from_secs(60)));
    /// # Ok::<(), ringway::Error>(())
    /// ```
    #[must_use]
    pub fn attended(self) -> Self {
        Self { options: Options { attended: true, ..self.options }, ..self }
    }

    /// Starts an operation's deadline late. A message's deadline and warnings run from when it is first [waited
    /// for](Pending::start_deadline), so a receive may stay posted for days. A collective's deadline restarts
    /// whenever another collective of its group ends, so a queue of collectives may be of any length.
    ///
    /// ```
    /// # let world = ringway::Group::from_env()?;
    /// let stop_request = world.start().lazy_deadline().recv_any([0u8], 7);
    /// assert!(!stop_request.is_finished());
    /// # Ok::<(), ringway::Error>(())
    /// ```
    #[must_use]
    pub fn lazy_deadline(self) -> Self {
        Self { options: Options { lazy_deadline: true, ..self.options }, ..self }
    }

    /// Lets a receive take a message with fewer elements than its buffer, as in MPI. The rest of the buffer stays as
    /// it is. This has no effect on a buffer on a GPU, or on other operations.
    ///
    /// ```
    /// # let world = ringway::Group::from_env()?;
    /// let receiving = world.start().take_shorter().recv([0u8; 3], world.rank(), 0);
    /// world.send(&[4u8, 5], world.rank(), 0)?;
    /// assert_eq!(receiving.wait()?, [4, 5, 0]);
    /// # Ok::<(), ringway::Error>(())
    /// ```
    #[must_use]
    pub fn take_shorter(self) -> Self {
        Self { options: Options { takes_shorter: true, ..self.options }, ..self }
    }

    /// Says what a buffer of `u8` stands for, so that ranks that mean different types by their bytes
    /// get an error. It has no effect on other buffers.
    ///
    /// ```
    /// # let world = ringway::Group::from_env()?;
    /// let start = world.start().format(ringway::ByteFormat::F8E5M2);
    /// assert_eq!(start.broadcast([0x3cu8; 4], 0).wait()?, [0x3c; 4]);
    /// # Ok::<(), ringway::Error>(())
    /// ```
    #[must_use]
    pub fn format(self, format: ByteFormat) -> Self {
        Self { options: Options { format: Some(format), ..self.options }, ..self }
    }

    /// Starts [`Group::all_reduce`].
    ///
    /// ```
    /// # let world = ringway::Group::from_env()?;
    /// let pending = world.start().all_reduce(vec![2i64; 8], ringway::Op::Max);
    /// assert_eq!(pending.wait()?, [2; 8]);
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn all_reduce<T: Plain, B: Buffers<T> + Send + 'static>(
        self,
        buffers: B,
        op: impl Reduction<T>,
    ) -> Pending<B> {
        self.collective(Spec::new(Collective::AllReduce).reducing(&op), buffers)
    }

    /// Starts [`Group::broadcast`].
    ///
    /// ```
    /// # let world = ringway::Group::from_env()?;
    /// assert_eq!(world.start().broadcast([world.rank()], 0).wait()?, [0]);
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn broadcast<T: Plain, B: Buffers<T> + Send + 'static>(
        self,
        buffers: B,
        root: usize,
    ) -> Pending<B> {
        self.collective(Spec::new(Collective::Broadcast).root(root), buffers)
    }

    /// Starts [`Group::reduce`].
    ///
    /// ```
    /// # let world = ringway::Group::from_env()?;
    /// assert_eq!(world.start().reduce([5u8], ringway::Op::Min, 0).wait()?, [5]);
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn reduce<T: Plain, B: Buffers<T> + Send + 'static>(
        self,
        buffers: B,
        op: impl Reduction<T>,
        root: usize,
    ) -> Pending<B> {
        self.collective(Spec::new(Collective::Reduce).reducing(&op).root(root), buffers)
    }

    /// Starts [`Group::all_gather`].
    ///
    /// ```
    /// # let world = ringway::Group::from_env()?;
    /// use ringway::OutOfPlace;
    ///
    /// let pending = world.start().all_gather(OutOfPlace([world.rank()], vec![0; world.size()]));
    /// let OutOfPlace(_, ranks) = pending.wait()?;
    /// assert_eq!(ranks, Vec::from_iter(0..world.size()));
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn all_gather<T: Plain, B: Buffers<T> + Send + 'static>(self, buffers: B) -> Pending<B> {
        self.collective(Spec::new(Collective::AllGather), buffers)
    }

    /// Starts [`Group::reduce_scatter`].
    ///
    /// ```
    /// # let world = ringway::Group::from_env()?;
    /// let pending = world.start().reduce_scatter(vec![1; world.size()], ringway::Op::Sum);
    /// assert_eq!(pending.wait()?[world.rank()], world.size());
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn reduce_scatter<T: Plain, B: Buffers<T> + Send + 'static>(
        self,
        buffers: B,
        op: impl Reduction<T>,
    ) -> Pending<B> {
        self.collective(Spec::new(Collective::ReduceScatter).reducing(&op), buffers)
    }

    /// Starts [`Group::gather`].
    ///
    /// ```
    /// # let world = ringway::Group::from_env()?;
    /// let buffers = ringway::OutOfPlace([true], vec![false; world.size()]);
    /// assert_eq!(world.start().gather(buffers, 0).wait()?.1[0], world.rank() == 0);
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn gather<T: Plain, B: Buffers<T> + Send + 'static>(
        self,
        buffers: B,
        root: usize,
    ) -> Pending<B> {
        self.collective(Spec::new(Collective::Gather).root(root), buffers)
    }

    /// Starts [`Group::scatter`].
    ///
    /// ```
    /// # let world = ringway::Group::from_env()?;
    /// let buffers = ringway::OutOfPlace(vec![7u8; world.size()], [0]);
    /// assert_eq!(world.start().scatter(buffers, 0).wait()?.1, [7]);
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn scatter<T: Plain, B: Buffers<T> + Send + 'static>(
        self,
        buffers: B,
        root: usize,
    ) -> Pending<B> {
        self.collective(Spec::new(Collective::Scatter).root(root), buffers)
    }

    /// Starts [`Group::all_to_all`].
    ///
    /// ```
    /// # let world = ringway::Group::from_env()?;
    /// assert_eq!(world.start().all_to_all(vec![world.rank(); world.size()]).wait()?[0], 0);
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn all_to_all<T: Plain, B: Buffers<T> + Send + 'static>(self, buffers: B) -> Pending<B> {
        self.collective(Spec::new(Collective::AllToAll), buffers)
    }

    /// Starts [`Group::barrier`].
    ///
    /// ```
    /// # let world = ringway::Group::from_env()?;
    /// world.start().barrier().wait()?;
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn barrier(self) -> Pending<()> {
        let (spec, context) = (Spec::new(Collective::Barrier), &self.group.context);
        let label = Label::Collective(spec.collective);
        self.submit(label, [(); 0], None, |_, _| (), |none| Ok((context.prepare(spec, none), None)))
    }

    /// Starts [`Group::broadcast_bytes`].
    ///
    /// ```
    /// # let world = ringway::Group::from_env()?;
    /// assert_eq!(world.start().broadcast_bytes(vec![1; 3 + world.rank()], 0).wait()?, [1; 3]);
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn broadcast_bytes(self, bytes: Vec<u8>, root: usize) -> Pending<Vec<u8>> {
        let memory = VariableBytes { lengths: vec![bytes.len() as u64], parts: vec![bytes] };
        let spec = move || Spec::new(Collective::Broadcast).root(root);
        let unpack = |owner, _| unbox::<VariableBytes>(owner, 0).parts.remove(0);
        self.variable_length("broadcast_bytes", spec, memory, unpack)
    }

    /// Starts [`Group::all_gather_bytes`].
    ///
    /// ```
    /// # let world = ringway::Group::from_env()?;
    /// let all = world.start().all_gather_bytes(vec![1; world.rank()]).wait()?;
    /// assert!(all[0].is_empty());
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn all_gather_bytes(self, bytes: Vec<u8>) -> Pending<Vec<Vec<u8>>> {
        let (rank, size) = (self.group.rank(), self.group.size());
        let mut memory = VariableBytes { lengths: vec![0; size], parts: vec![Vec::new(); size] };
        (memory.lengths[rank], memory.parts[rank]) = (bytes.len() as u64, bytes);
        let spec = || Spec::new(Collective::AllGather);
        let unpack = |owner, _| unbox::<VariableBytes>(owner, 0).parts;
        self.variable_length("all_gather_bytes", spec, memory, unpack)
    }

    /// Starts [`Group::send`].
    ///
    /// ```
    /// # let world = ringway::Group::from_env()?;
    /// let sending = world.start().send(vec![1u8; 1 << 20], world.rank(), 0);
    /// world.recv(&mut vec![0u8; 1 << 20], world.rank(), 0)?;
    /// sending.wait()?;
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn send<T: Plain, S: Source<T> + Send + 'static>(
        self,
        source: S,
        to: usize,
        tag: u64,
    ) -> Pending<S> {
        self.messages("send", [self.sending(to, tag), None], source, unbox, |source| {
            Ok((self.group.context.prepare_send((*source).source(Token), to, tag)?, None))
        })
    }

    /// Starts [`Group::recv`]. Dropping the handle [withdraws](Pending#cancel-safety) the receive.
    ///
    /// ```
    /// # let world = ringway::Group::from_env()?;
    /// let receiving = world.start().recv([0u8], world.rank(), 0);
    /// world.send(&[4u8], world.rank(), 0)?;
    /// assert_eq!(receiving.wait()?, [4]);
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn recv<T: Plain, B: Target<T> + Send + 'static>(
        self,
        target: B,
        from: usize,
        tag: u64,
    ) -> Pending<B> {
        self.messages("recv", [self.receiving(from, tag), None], target, unbox, |target| {
            Ok((self.group.context.prepare_recv(target.target(Token), Some(from), tag)?, None))
        })
    }

    /// Starts [`Group::recv_any`]. It ends with the buffer and the rank that sent it.
    ///
    /// ```
    /// # let world = ringway::Group::from_env()?;
    /// let receiving = world.start().recv_any([0u8], 0);
    /// world.send(&[4u8], world.rank(), 0)?;
    /// assert_eq!(receiving.wait()?, ([4], world.rank()));
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn recv_any<T: Plain, B: Target<T> + Send + 'static>(
        self,
        target: B,
        tag: u64,
    ) -> Pending<(B, usize)> {
        let unpack = |owner, sender| (unbox(owner, sender), sender);
        let keys = [Some(MatchKey::Receive { tag }), None];
        self.messages("recv_any", keys, target, unpack, |target| {
            Ok((self.group.context.prepare_recv(target.target(Token), None, tag)?, None))
        })
    }

    /// Starts [`Group::recv_vec`].
    ///
    /// ```
    /// # let world = ringway::Group::from_env()?;
    /// let receiving = world.start().recv_vec::<u8>(None, 0);
    /// world.send(b"four", world.rank(), 0)?;
    /// assert_eq!(receiving.wait()?, (b"four".to_vec(), world.rank()));
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn recv_vec<T: Plain + Zeroable>(
        self,
        from: impl Into<Option<usize>>,
        tag: u64,
    ) -> Pending<(Vec<T>, usize)> {
        let (from, unpack) = (from.into(), |owner, sender| (unbox(owner, sender), sender));
        self.messages(
            "recv_vec",
            [self.receiving(from.unwrap_or(0), tag), None],
            Vec::<T>::new(),
            unpack,
            |values| Ok((self.group.context.prepare_recv_vec(values, from, tag)?, None)),
        )
    }

    /// Starts [`Group::send_recv`].
    ///
    /// ```
    /// # let world = ringway::Group::from_env()?;
    /// let (me, buffers) = (world.rank(), ringway::OutOfPlace([6u8], [0]));
    /// assert_eq!(world.start().send_recv(buffers, me, me, 0).wait()?.1, [6]);
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn send_recv<T: Plain, I, O>(
        self,
        buffers: OutOfPlace<I, O>,
        to: usize,
        from: usize,
        tag: u64,
    ) -> Pending<OutOfPlace<I, O>>
    where
        I: Source<T> + Send + 'static,
        O: Target<T> + Send + 'static,
    {
        let keys = [self.sending(to, tag), self.receiving(from, tag)];
        self.messages("send_recv", keys, buffers, unbox, |buffers| {
            self.group.prepare_send_recv(buffers, to, from, tag)
        })
    }

    /// Starts a message, or two. `keys` has the match key of each message whose peer is in the group.
    fn messages<B: Send + 'static, O>(
        self,
        name: &'static str,
        keys: [Option<MatchKey>; 2],
        owner: B,
        unpack: Unpack<O>,
        make: impl for<'a> FnOnce(&'a mut B) -> Result<Parts<'a>, Fault>,
    ) -> Pending<O> {
        let keys = keys.into_iter().flatten();
        keys.clone().for_each(|key| self.group.check_order(key));
        let mut pending = self.submit(Label::Other(name), owner, None, unpack, make);
        if let Some(why) = pending.in_flight.as_ref().and_then(InFlight::refusal) {
            keys.clone().for_each(|key| self.group.inner.refusals.add(key, why));
            pending.refused.extend(keys);
        }
        pending
    }

    fn sending(self, to: usize, tag: u64) -> Option<MatchKey> {
        (to < self.group.size()).then_some(MatchKey::Send { to, tag })
    }

    fn receiving(self, from: usize, tag: u64) -> Option<MatchKey> {
        (from < self.group.size()).then_some(MatchKey::Receive { tag })
    }

    fn collective<T: Plain, B: Buffers<T> + Send + 'static>(
        self,
        spec: Spec,
        buffers: B,
    ) -> Pending<B> {
        let label = Label::Collective(spec.collective);
        // Keep a user's function alive with the buffers. The engine drops its own reference under the engine
        // lock, and that must not be the last one: the function may have captured the last handle on a group.
        let owner = (buffers, spec.function());
        let unpack = |owner, sender| unbox::<(B, Option<Arc<CustomKernel>>)>(owner, sender).0;
        self.submit(label, owner, None, unpack, |(buffers, _)| {
            Ok((self.group.context.prepare(spec, buffers), None))
        })
    }

    /// Starts two collectives with consecutive numbers. The first carries the lengths. The second carries the
    /// bytes, and gets its memory once the first has ended.
    fn variable_length<O>(
        self,
        name: &'static str,
        spec: impl Fn() -> Spec + Send + 'static,
        memory: VariableBytes,
        unpack: Unpack<O>,
    ) -> Pending<O> {
        let (lengths, deferred) =
            (spec().sizing(Sizing::Announcing), spec().sizing(Sizing::Deferred));
        // The continuation runs under the engine lock, so it must not hold a handle whose drop could close the
        // group.
        let context = self.group.context.clone();
        let continuation: Continuation<VariableBytes> = Box::new(move |memory| {
            let counts = memory.allocate().map_err(|fault| fault.blaming(context.me))?;
            let spec = spec().sizing(Sizing::Deferred);
            let counts = spec.collective.has_blocks().then_some(&counts[..]);
            let pieces = Pieces::Many(memory.parts.iter_mut().map(Vec::as_mut_slice).collect());
            Ok(context.prepare_sides(spec, None, Side { pieces, counts }))
        });
        let context = &self.group.context;
        self.submit(Label::Other(name), memory, Some(continuation), unpack, |memory| {
            let first = context.prepare(lengths, &mut memory.lengths);
            Ok((first, Some(context.prepare_sides::<u8>(deferred, None, Side::none()))))
        })
    }

    fn submit<B: Send + 'static, O>(
        self,
        label: Label,
        owner: B,
        continuation: Option<Continuation<B>>,
        unpack: Unpack<O>,
        make: impl for<'a> FnOnce(&'a mut B) -> Result<Parts<'a>, Fault>,
    ) -> Pending<O> {
        let Inner { node, slot, .. } = &*self.group.inner;
        let in_flight = Some(node.driver.submit(slot, owner, make, continuation, self.options));
        Pending { group: self.group.clone(), label, in_flight, refused: Vec::new(), unpack }
    }
}

impl VariableBytes {
    /// Gives each part the length that the first collective has brought for it, and returns the lengths.
    fn allocate(&mut self) -> Result<Vec<usize>, Fault> {
        let total = self.lengths.iter().fold(0, |sum: u64, len| sum.saturating_add(*len));
        if total > MAX_VARIABLE_BYTES {
            let text =
                format!("the call is for {total} bytes, over the limit of {MAX_VARIABLE_BYTES}");
            return Err(Fault::new(FaultKind::Argument, text));
        }
        let parts = self.parts.iter_mut().zip(&self.lengths);
        for (part, &len) in parts.filter(|(part, len)| part.len() as u64 != **len) {
            let refused =
                |()| Fault::new(FaultKind::System, format!("cannot allocate {len} bytes"));
            *part = bytemuck::try_zeroed_vec(len as usize).map_err(refused)?;
        }
        Ok(self.parts.iter().map(Vec::len).collect())
    }
}

fn unbox<B: 'static>(owner: Box<dyn Any + Send>, _sender: usize) -> B {
    *owner.downcast().expect("an operation returns the owner that it was given")
}
