//! The blocking calls between two ranks.

use ringway_base::Fault;

use super::refusals::Envelope;
use super::{Group, Label};
use crate::buffers::sealed::Token;
use crate::driver::Jobs;
use crate::{OutOfPlace, Plain, Result, Source, Target};

impl Group {
    /// Sends `source` to rank `to`, where a receive with the same tag, type and length takes it.
    ///
    /// Messages from one rank to another with one tag arrive in order, and are independent of the
    /// group's collectives. A small message may be on its way when this returns, but do not count on
    /// that: ranks that send to each other, or to themselves, need [`send_recv`](Self::send_recv) or a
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
        self.keep_order(Envelope::Send { to, tag });
        let job = self.place.send_job(source.source(Token), to, tag);
        self.run(Label::Other("send"), job.map(|job| (job, None))).map(drop)
    }

    /// Fills `target` with the next message from rank `from` that has this tag. One of another type
    /// or length fails the group.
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
        self.keep_order(Envelope::Receive { tag });
        let job = self.place.recv_job(target.target(Token), Some(from), tag);
        self.run(Label::Other("recv"), job.map(|job| (job, None))).map(drop)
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
        self.keep_order(Envelope::Receive { tag });
        let job = self.place.recv_job(target.target(Token), None, tag);
        self.run(Label::Other("recv_any"), job.map(|job| (job, None))).map(|peer| self.sender(peer))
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
        self.keep_order(Envelope::Send { to, tag });
        self.keep_order(Envelope::Receive { tag });
        self.run(Label::Other("send_recv"), self.exchange_jobs(buffers, to, from, tag)).map(drop)
    }

    pub(super) fn exchange_jobs<'a, T: Plain>(
        &self,
        OutOfPlace(source, target): &'a mut OutOfPlace<impl Source<T>, impl Target<T>>,
        to: usize,
        from: usize,
        tag: u64,
    ) -> Result<Jobs<'a>, Fault> {
        let send = self.place.send_job((*source).source(Token), to, tag);
        match (send, self.place.recv_job(target.target(Token), Some(from), tag)) {
            (Ok(send), Ok(receive)) => Ok((send, Some(receive))),
            (Err(fault), Err(_)) => Err(fault),
            // The rank that the sound half names is counting on it.
            (Err(fault), _) | (_, Err(fault)) => {
                self.abort(format_args!("its send_recv was refused: {fault}"));
                Err(fault)
            }
        }
    }

    /// The number in this group of the rank of the world that a receive heard from.
    pub(super) fn sender(&self, peer: u64) -> usize {
        self.place.members.iter().position(|&member| u64::from(member) == peer).unwrap_or(0)
    }
}
