//! The blocking calls between two ranks.

use bytemuck::Zeroable;
use ringway_base::Fault;

use super::refusals::MatchKey;
use super::{Group, Label};
use crate::buffers::sealed::Token;
use crate::driver::Parts;
use crate::{OutOfPlace, Plain, Result, Source, Target};

impl Group {
    /// Sends `source` to rank `to`, where a receive with the same tag, type and length takes it.
    ///
    /// Messages from one rank to another with one tag arrive in order, and are independent of the group's
    /// collectives. A small send may return before the receive has been posted, but do not count on it. Ranks
    /// that send to each other, or to themselves, need [`send_recv`](Self::send_recv) or a
    /// [started](Self::start) send.
    ///
    /// ```
    /// let [first, second] = ringway::Group::local(2)?.try_into().unwrap();
    /// let sender = std::thread::spawn(move || first.send(&[1.5f32, 2.5], 1, 7));
    /// let mut activations = [0.0f32; 2];
    /// second.recv(&mut activations, 0, 7)?;
    /// assert_eq!(activations, [1.5, 2.5]);
    /// # sender.join().unwrap()?;
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn send<T: Plain>(
        &self,
        source: &(impl Source<T> + ?Sized),
        to: usize,
        tag: u64,
    ) -> Result<()> {
        self.check_order(MatchKey::Send { to, tag });
        let part = self.context.prepare_send(source.source(Token), to, tag);
        self.run(Label::Other("send"), part.map(|part| (part, None))).map(drop)
    }

    /// Fills `target` with the next message from rank `from` that has this tag. A message of another type or
    /// length fails the group.
    ///
    /// ```
    /// let world = ringway::Group::from_env()?;
    /// let sending = world.start().send([9u8], world.rank(), 0);
    /// let mut value = [0u8];
    /// world.recv(&mut value, world.rank(), 0)?;
    /// assert_eq!(value, sending.wait()?);
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn recv<T: Plain>(
        &self,
        target: &mut (impl Target<T> + ?Sized),
        from: usize,
        tag: u64,
    ) -> Result<()> {
        self.check_order(MatchKey::Receive { tag });
        let part = self.context.prepare_recv(target.target(Token), Some(from), tag);
        self.run(Label::Other("recv"), part.map(|part| (part, None))).map(drop)
    }

    /// As [`recv`](Self::recv), from whichever rank's message with this tag came first. Returns that rank.
    ///
    /// ```
    /// let [worker, server] = ringway::Group::local(2)?.try_into().unwrap();
    /// let sending = worker.start().send([3u32], 1, 5);
    /// assert_eq!(server.recv_any(&mut [0u32], 5)?, 0);
    /// # sending.wait()?;
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn recv_any<T: Plain>(
        &self,
        target: &mut (impl Target<T> + ?Sized),
        tag: u64,
    ) -> Result<usize> {
        self.check_order(MatchKey::Receive { tag });
        let part = self.context.prepare_recv(target.target(Token), None, tag);
        self.run(Label::Other("recv_any"), part.map(|part| (part, None)))
            .map(|peer| self.sender(peer))
    }

    /// Receives a message whose length only the sender knows, and returns its values and its sender. `from` is a rank, or
    /// `None` for any. The sender makes an ordinary [`send`](Self::send) of the same type, of at most 64 GiB.
    ///
    /// ```
    /// let [client, server] = ringway::Group::local(2)?.try_into().unwrap();
    /// let sending = client.start().send(vec![464u32, 3290, 318], 1, 5);
    /// let (tokens, sender) = server.recv_vec::<u32>(None, 5)?;
    /// assert_eq!((tokens.len(), sender), (3, 0));
    /// # sending.wait()?;
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn recv_vec<T: Plain + Zeroable>(
        &self,
        from: impl Into<Option<usize>>,
        tag: u64,
    ) -> Result<(Vec<T>, usize)> {
        self.check_order(MatchKey::Receive { tag });
        let mut values = Vec::new();
        let part = self.context.prepare_recv_vec(&mut values, from.into(), tag);
        let peer = self.run(Label::Other("recv_vec"), part.map(|part| (part, None)))?;
        Ok((values, self.sender(peer)))
    }

    /// Sends the input to rank `to` and receives the output from rank `from` at the same time. The two
    /// may differ in length.
    ///
    /// ```
    /// use ringway::{Group, OutOfPlace};
    ///
    /// let world = Group::from_env()?;
    /// let (rank, size) = (world.rank(), world.size());
    /// let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    /// let mut halo = [0];
    /// world.send_recv(&mut OutOfPlace([rank], &mut halo), next, previous, 0)?;
    /// assert_eq!(halo, [previous]);
    /// # Ok::<(), ringway::Error>(())
    /// ```
    pub fn send_recv<T: Plain>(
        &self,
        buffers: &mut OutOfPlace<impl Source<T>, impl Target<T>>,
        to: usize,
        from: usize,
        tag: u64,
    ) -> Result<()> {
        self.check_order(MatchKey::Send { to, tag });
        self.check_order(MatchKey::Receive { tag });
        self.run(Label::Other("send_recv"), self.prepare_send_recv(buffers, to, from, tag))
            .map(drop)
    }

    pub(super) fn prepare_send_recv<'a, T: Plain>(
        &self,
        OutOfPlace(source, target): &'a mut OutOfPlace<impl Source<T>, impl Target<T>>,
        to: usize,
        from: usize,
        tag: u64,
    ) -> Result<Parts<'a>, Fault> {
        let send = self.context.prepare_send((*source).source(Token), to, tag);
        match (send, self.context.prepare_recv(target.target(Token), Some(from), tag)) {
            (Ok(send), Ok(receive)) => Ok((send, Some(receive))),
            (Err(fault), Err(_)) => Err(fault),
            // Only one half was refused. The peer of the other half would wait for it in vain, so fail the
            // group.
            (Err(fault), _) | (_, Err(fault)) => {
                self.abort(format_args!("its send_recv was refused: {fault}"));
                Err(fault)
            }
        }
    }

    /// Converts a sender's rank in the job to its rank in this group.
    pub(super) fn sender(&self, peer: u64) -> usize {
        self.context.members.iter().position(|&member| u64::from(member) == peer).unwrap_or(0)
    }
}
