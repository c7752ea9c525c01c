//! The queue under loom, which tries every order of two threads that the memory model allows.

use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::Ordering::{self, Relaxed, SeqCst};

use loom::cell::UnsafeCell;
use loom::sync::Notify;
use loom::sync::atomic::{AtomicU64, fence};

use super::queue::{CONTROL_BYTES, LINE_BYTES, Memory, Reader, Writer};

/// A record has at most two lines.
const RING: usize = 16 * LINE_BYTES;

/// Each line's first word, and its bytes. Loom reports any race on the latter.
#[derive(Clone)]
struct Model {
    lines: Rc<Vec<(AtomicU64, UnsafeCell<u8>)>>,
    /// What is left of the orderings and fences that the queue asks for.
    weaken: fn(Ordering) -> Ordering,
}

impl Model {
    fn lines(&self, range: Range<usize>) -> &[(AtomicU64, UnsafeCell<u8>)] {
        &self.lines[range.start / LINE_BYTES..range.end.div_ceil(LINE_BYTES)]
    }
}

#[allow(unsafe_code, reason = "loom's cells hand out pointers")]
impl Memory for Model {
    fn load(&self, offset: usize, order: Ordering) -> u64 {
        self.lines[offset / LINE_BYTES].0.load((self.weaken)(order))
    }

    fn store(&self, offset: usize, value: u64, order: Ordering) {
        self.lines[offset / LINE_BYTES].0.store(value, (self.weaken)(order));
    }

    fn swap(&self, offset: usize, value: u64) -> u64 {
        self.lines[offset / LINE_BYTES].0.swap(value, Relaxed)
    }

    fn fence(&self) {
        if (self.weaken)(SeqCst) == SeqCst {
            fence(SeqCst);
        }
    }

    fn fill(&mut self, range: Range<usize>, write: impl FnOnce(&mut [u8])) {
        let mut bytes = vec![0; range.len()];
        write(&mut bytes);
        for (index, (word, cell)) in self.lines(range).iter().enumerate() {
            // SAFETY: loom checks that nothing else reaches the cell.
            cell.with_mut(|byte| unsafe { *byte = bytes[0] });
            if index > 0 {
                word.store(u64::MAX, Relaxed);
            }
        }
    }
}

/// From a ring that is nearly full, the writer adds records that wrap round it. Either end sleeps when it must.
#[allow(unsafe_code, reason = "loom's cells hand out pointers")]
fn explore(weaken: fn(Ordering) -> Ordering) {
    const EARLY: u8 = 7;
    const ALL: u8 = EARLY + 3;
    // After the first lap, records begin where the bytes of earlier ones lay.
    let len = |number: u8| if number == 0 { 1 } else { 100 };
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(move || {
        let lines = (0..(CONTROL_BYTES + RING) / LINE_BYTES).map(|_| Default::default());
        let mut memory = Model { lines: Rc::new(lines.collect()), weaken };
        let (mut writer, mut reader) = (Writer::new(RING), Reader::new(RING));
        for number in 0..EARLY {
            assert!(writer.push(&mut memory, len(number), |to| to.fill(number)) > 0);
        }
        let bells = Rc::new([Notify::new(), Notify::new()]);
        let (mut theirs, their_bells) = (memory.clone(), Rc::clone(&bells));
        let thread = loom::thread::spawn(move || {
            for number in EARLY..ALL {
                while writer.push(&mut theirs, len(number), |to| to.fill(number)) == 0 {
                    if !writer.arm(&theirs) {
                        their_bells[0].wait();
                    }
                }
                if writer.must_wake(&theirs) {
                    their_bells[1].notify();
                }
            }
        });
        for number in 0..ALL {
            let record = loop {
                match reader.peek(&memory).expect("old bytes were taken for a length") {
                    record if !record.is_empty() => break record,
                    _ if reader.arm(&memory) => {}
                    _ => bells[1].wait(),
                }
            };
            for (_, cell) in memory.lines(record) {
                // SAFETY: loom checks that nothing writes the cell.
                assert_eq!(cell.with(|byte| unsafe { *byte }), number);
            }
            if reader.pop(&memory) {
                bells[0].notify();
            }
        }
        thread.join().unwrap();
    });
}

#[test]
fn no_order_of_threads_loses_a_record_or_a_wake_up() {
    explore(|order| order);
}

#[test]
#[should_panic(expected = "Causality violation")]
fn the_model_catches_a_missing_release() {
    explore(|order| if order == Ordering::Release { Relaxed } else { order });
}
