//! The protocol and the slots under loom, which tries every order of threads that the memory model allows.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};

use loom::cell::UnsafeCell;
use loom::sync::Notify;
use loom::sync::atomic::{AtomicU64, fence};

use super::geometry::Geometry;
use super::protocol::{Holding, Label, Protocol, State, Words};
use super::slots::{Slots, Unpublished};
use crate::link::{GroupId, Position};

/// What is left of an ordering that the protocol asks for, given whether it is a fence's.
type Weaken = fn(Ordering, bool) -> Ordering;

/// A region in which a rank has one slot.
struct Model {
    words: BTreeMap<usize, AtomicU64>,
    /// By rank. Loom reports any race on the data, and any rank that sleeps for ever.
    data: Vec<UnsafeCell<u64>>,
    doorbells: Vec<Notify>,
    weaken: Weaken,
}

struct Rank {
    protocol: Protocol<Rc<Model>>,
    slots: Slots,
}

impl Words for Rc<Model> {
    fn load(&self, offset: usize, order: Ordering) -> u64 {
        self.words[&offset].load((self.weaken)(order, false))
    }

    fn store(&self, offset: usize, value: u64, order: Ordering) {
        self.words[&offset].store(value, (self.weaken)(order, false));
    }

    fn swap(&self, offset: usize, value: u64) -> u64 {
        self.words[&offset].swap(value, Relaxed)
    }

    fn fence(&self, order: Ordering) {
        if (self.weaken)(order, true) == order {
            fence(order);
        }
    }
}

fn ranks<const N: usize>(weaken: Weaken) -> [Rank; N] {
    let geometry = Geometry::with_sizes(N, 1, 1, 64);
    let offsets = (0..N).flat_map(|rank| {
        let header = (0..5).map(move |word| geometry.header(rank, 0) + 8 * word);
        header
            .chain((0..N).map(move |writer| geometry.receipt(rank, writer, 0)))
            .chain([geometry.asleep(rank)])
    });
    let model = Rc::new(Model {
        words: offsets.map(|offset| (offset, AtomicU64::new(0))).collect(),
        data: (0..N).map(|_| UnsafeCell::new(0)).collect(),
        doorbells: (0..N).map(|_| Notify::new()).collect(),
        weaken,
    });
    std::array::from_fn(|me| Rank {
        protocol: Protocol { words: Rc::clone(&model), geometry, me },
        slots: Slots::new(&geometry),
    })
}

fn label(serial: u64, call: u64) -> Label {
    let (group, position) = (GroupId { family: 1, serial }, Position { call, window: 0 });
    Label { group, position, stage: 0, offset: 0, digest: 10 * serial + call }
}

impl Rank {
    fn publish(
        &mut self,
        label: &Label,
        readers: &[u16],
        fill: impl FnOnce(),
    ) -> Result<(), Unpublished> {
        let (index, area, slot) = self.slots.take(&self.protocol, (label, 32, 1), &[false; 3])?;
        slot.readers.extend(readers);
        fill();
        self.protocol.retract(index);
        self.protocol.publish(index, State::new(slot.ticket, 32, area), label, None);
        Ok(())
    }

    fn find(&self, writer: usize, label: &Label) -> Option<State> {
        match self.protocol.look(writer, 0, label, false) {
            Holding::Chunk(state) => Some(state),
            Holding::Differing => panic!("half of a header was believed"),
            Holding::Other => None,
        }
    }

    fn wake(&self, ranks: &[u16]) {
        let sleepers = self.protocol.take_sleepers(ranks.iter().map(|&rank| rank.into()), false);
        sleepers.for_each(|rank| self.protocol.words.doorbells[rank].notify());
    }

    /// Sleeps until `attempt` succeeds.
    fn wait<T>(
        &mut self,
        awaited: Option<usize>,
        mut attempt: impl FnMut(&mut Self) -> Option<T>,
    ) -> T {
        let mut is_armed = false;
        loop {
            match attempt(self) {
                Some(value) => return value,
                None if is_armed => self.protocol.words.doorbells[self.protocol.me].wait(),
                None => self.protocol.arm(awaited),
            }
            is_armed = !is_armed;
        }
    }
}

fn explore(preemptions: usize, run: impl Fn() + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(run);
}

/// Rank 0 broadcasts twice from its one slot. Every rank sleeps when it must.
fn broadcast_twice<const N: usize>(weaken: Weaken) {
    let mut ranks = ranks::<N>(weaken).into_iter();
    let (mut root, readers) = (ranks.next().unwrap(), &[1, 2][..N - 1]);
    let read = |mut rank: Rank| {
        for call in [1, 2] {
            let state = rank.wait(Some(0), |rank| rank.find(0, &label(0, call)));
            // SAFETY: loom checks that nothing writes the cell.
            assert_eq!(rank.protocol.words.data[0].with(|data| unsafe { *data }), call);
            assert!(rank.protocol.release(0, 0, state));
            rank.wake(&[0]);
        }
    };
    let threads = Vec::from_iter(ranks.map(|rank| loom::thread::spawn(move || read(rank))));
    let model = Rc::clone(&root.protocol.words);
    for call in [1, 2] {
        // SAFETY: loom checks that nothing else reaches the cell.
        let fill = || model.data[0].with_mut(|data| unsafe { *data = call });
        root.wait(None, |root| root.publish(&label(0, call), readers, fill).ok());
        root.wake(readers);
    }
    threads.into_iter().for_each(|thread| thread.join().unwrap());
}

/// Rank 0 gives a call up and uses its slot for another group, while rank 1 may be reading it.
fn abandon_a_chunk(weaken: Weaken) {
    let ([mut writer, reader], data) = (ranks(weaken), Rc::new(AtomicU64::new(0)));
    writer.publish(&label(0, 1), &[1], || data.store(1, Relaxed)).unwrap();
    let theirs = Rc::clone(&data);
    let thread = loom::thread::spawn(move || {
        if let Some(state) = reader.find(0, &label(0, 1)) {
            let read = theirs.load(Relaxed);
            assert!(
                !reader.protocol.release(0, 0, state) || read == 1,
                "another group's data was believed"
            );
        }
    });
    writer.slots.abandon(label(0, 1).group, |_| true);
    writer.publish(&label(1, 1), &[], || data.store(2, Relaxed)).unwrap();
    thread.join().unwrap();
}

#[test]
fn no_order_of_threads_loses_a_chunk_or_a_wake_up() {
    explore(2, || broadcast_twice::<2>(|order, _| order));
}

#[test]
fn a_reader_never_believes_a_chunk_that_was_taken_back() {
    explore(3, || abandon_a_chunk(|order, _| order));
}

#[test]
#[should_panic(expected = "half of a header was believed")]
fn the_model_catches_a_missing_release() {
    explore(3, || {
        broadcast_twice::<2>(
            |order, is_fence| if order == Release && !is_fence { Relaxed } else { order },
        )
    });
}

#[test]
#[should_panic(expected = "deadlock")]
fn the_model_catches_a_missing_fence_before_sleep() {
    explore(3, || broadcast_twice::<2>(|order, _| if order == SeqCst { Relaxed } else { order }));
}

#[test]
#[should_panic(expected = "was believed")]
fn the_model_catches_a_missing_fence_after_reading() {
    explore(4, || {
        abandon_a_chunk(
            |order, is_fence| if order == Acquire && is_fence { Relaxed } else { order },
        )
    });
}

#[test]
fn a_group_waits_only_for_its_own_earlier_chunks() {
    explore(0, || {
        let [mut writer, _] = ranks(|order, _| order);
        let mut publish = |serial, call| writer.publish(&label(serial, call), &[1], || ());
        assert_eq!(publish(0, 2), Ok(()));
        assert_eq!(publish(0, 3), Err(Unpublished::Later));
        assert_eq!([publish(0, 1), publish(1, 3)], [Err(Unpublished::NoRoom); 2]);
    });
}
