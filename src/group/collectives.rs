//! The blocking collectives.

use ringway_collectives::schedule::Collective;

use super::Group;
use super::arguments::Spec;
use crate::buffers::sealed::{Pieces, Side, Token};
use crate::driver::is_tracing;
use crate::{Buffers, Plain, Reduction, Result};

impl Group {
    /// Combines all ranks' values element by element, and gives every rank the result, bit for bit
    /// the same.
    ///
    /// ```
    /// use ringway::{Group, Op};
    ///
    /// let world = Group::from_env()?;
    /// let mut gradients = vec![0.25f32; 1 << 20];
    /// world.all_reduce(&mut gradients, Op::Avg)?;
    /// assert_eq!(gradients[0], 0.25);
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn all_reduce<T: Plain>(
        &self,
        buffers: &mut (impl Buffers<T> + ?Sized),
        op: impl Reduction<T>,
    ) -> Result<()> {
        self.collective(Spec::new(Collective::AllReduce).reducing(&op), buffers)
    }

    /// Gives every rank the values of `root`.
    ///
    /// ```
    /// let world = ringway::Group::from_env()?;
    /// let mut seed = [if world.rank() == 0 { 42u64 } else { 0 }];
    /// world.broadcast(&mut seed, 0)?;
    /// assert_eq!(seed, [42]);
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn broadcast<T: Plain>(
        &self,
        buffers: &mut (impl Buffers<T> + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.collective(Spec::new(Collective::Broadcast).root(root), buffers)
    }

    /// As [`all_reduce`](Self::all_reduce), but only `root` gets the result. The others' buffers are
    /// left as they were.
    ///
    /// ```
    /// let world = ringway::Group::from_env()?;
    /// let mut samples = [100u64];
    /// world.reduce(&mut samples, ringway::Op::Sum, 0)?;
    /// assert_eq!(samples[0], if world.rank() == 0 { 100 * world.size() as u64 } else { 100 });
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn reduce<T: Plain>(
        &self,
        buffers: &mut (impl Buffers<T> + ?Sized),
        op: impl Reduction<T>,
        root: usize,
    ) -> Result<()> {
        self.collective(Spec::new(Collective::Reduce).reducing(&op).root(root), buffers)
    }

    /// Gives every rank every rank's block, in order of rank.
    ///
    /// The input is this rank's block. In place, put the block at this rank's position in the whole buffer.
    ///
    /// ```
    /// use ringway::{Group, OutOfPlace};
    ///
    /// let world = Group::from_env()?;
    /// let mut pids = vec![0; world.size()];
    /// world.all_gather(&mut OutOfPlace([std::process::id()], &mut pids))?;
    /// assert_eq!(pids[world.rank()], std::process::id());
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn all_gather<T: Plain>(&self, buffers: &mut (impl Buffers<T> + ?Sized)) -> Result<()> {
        self.collective(Spec::new(Collective::AllGather), buffers)
    }

    /// Combines all ranks' values, and gives each rank its own block of the result.
    ///
    /// The input has a block for each rank. In place, the result replaces this rank's block, and the other
    /// blocks are left as they were.
    ///
    /// ```
    /// use ringway::{Group, Op, OutOfPlace};
    ///
    /// let world = Group::from_env()?;
    /// let (gradients, mut shard) = (vec![3.0f32; 10 * world.size()], [0.0; 10]);
    /// world.reduce_scatter(&mut OutOfPlace(&gradients, &mut shard), Op::Avg)?;
    /// assert_eq!(shard, [3.0; 10]);
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn reduce_scatter<T: Plain>(
        &self,
        buffers: &mut (impl Buffers<T> + ?Sized),
        op: impl Reduction<T>,
    ) -> Result<()> {
        self.collective(Spec::new(Collective::ReduceScatter).reducing(&op), buffers)
    }

    /// As [`all_gather`](Self::all_gather), but only `root` gets the blocks. In place, the other ranks
    /// pass just their own block.
    ///
    /// ```
    /// use ringway::{Group, OutOfPlace};
    ///
    /// let world = Group::from_env()?;
    /// let mut losses = vec![0.0; if world.rank() == 0 { world.size() } else { 0 }];
    /// world.gather(&mut OutOfPlace([0.5f32], &mut losses), 0)?;
    /// assert!(losses.iter().all(|&loss| loss == 0.5));
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn gather<T: Plain>(
        &self,
        buffers: &mut (impl Buffers<T> + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.collective(Spec::new(Collective::Gather).root(root), buffers)
    }

    /// Gives each rank its block of the input of `root`. In place, the root's buffer is left as it
    /// was, and the other ranks pass just the room for their own block.
    ///
    /// ```
    /// use ringway::{Group, OutOfPlace};
    ///
    /// let world = Group::from_env()?;
    /// let (seeds, mut mine) = (Vec::from_iter(0..world.size()), [0]);
    /// world.scatter(&mut OutOfPlace(&seeds, &mut mine), 0)?;
    /// assert_eq!(mine, [world.rank()]);
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn scatter<T: Plain>(
        &self,
        buffers: &mut (impl Buffers<T> + ?Sized),
        root: usize,
    ) -> Result<()> {
        self.collective(Spec::new(Collective::Scatter).root(root), buffers)
    }

    /// Sends block r of the input to rank r, and fills block r of the output from rank r.
    ///
    /// ```
    /// let world = ringway::Group::from_env()?;
    /// let mut tokens = vec![world.rank(); world.size()];
    /// world.all_to_all(&mut tokens)?;
    /// assert_eq!(tokens, Vec::from_iter(0..world.size()));
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn all_to_all<T: Plain>(&self, buffers: &mut (impl Buffers<T> + ?Sized)) -> Result<()> {
        self.collective(Spec::new(Collective::AllToAll), buffers)
    }

    /// Returns once every rank has called it, and has completed the group's earlier collectives.
    ///
    /// ```
    /// ringway::Group::from_env()?.barrier()?;
    /// # Ok::<(), ringway::Error>(())
    /// ```
    #[inline]
    pub fn barrier(&self) -> Result<()> {
        self.collective(Spec::new(Collective::Barrier), &mut [(); 0])
    }

    /// Gives every rank the `bytes` of `root`. The other ranks need not know the length: their vectors are
    /// resized.
    ///
    /// ```
    /// let world = ringway::Group::from_env()?;
    /// let mut config = if world.rank() == 0 { b"lr = 0.1".to_vec() } else { Vec::new() };
    /// world.broadcast_bytes(&mut config, 0)?;
    /// assert_eq!(config, b"lr = 0.1");
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn broadcast_bytes(&self, bytes: &mut Vec<u8>, root: usize) -> Result<()> {
        let result;
        (*bytes, result) = self.start().broadcast_bytes(std::mem::take(bytes), root).finish();
        result
    }

    /// Returns every rank's `bytes`, in order of rank, whatever their lengths.
    ///
    /// ```
    /// let world = ringway::Group::from_env()?;
    /// let notes = world.all_gather_bytes("x".repeat(world.rank()).as_bytes())?;
    /// assert_eq!(notes.last().unwrap().len(), world.size() - 1);
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn all_gather_bytes(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.start().all_gather_bytes(bytes.to_vec()).wait()
    }

    #[inline]
    fn collective<T: Plain>(
        &self,
        spec: Spec,
        buffers: &mut (impl Buffers<T> + ?Sized),
    ) -> Result<()> {
        let label = super::Label::Collective(spec.collective);
        let (input, mut output) = buffers.split(Token);
        let whole_input = match input {
            Some(Side { pieces: Pieces::One(input), counts: None }) => Some(Some(input)),
            _ => input.is_none().then_some(None),
        };
        if let (Some(input), Side { pieces: Pieces::One(output), counts: None }) =
            (whole_input, &mut output)
            && self.inner.is_one_region
            && !is_tracing()
            && let Some(call) =
                self.context.plain_call::<T>(&spec, input.map(<[T]>::len), output.len())
        {
            let ended = self.inner.node.driver.run_plain(
                &self.inner.slot,
                call,
                input.unwrap_or_default(),
                output,
            );
            return ended.map_or(Ok(()), |ended| self.explain(label, ended).map(drop));
        }
        self.run(label, Ok((self.context.prepare_sides(spec, input, output), None))).map(drop)
    }
}
