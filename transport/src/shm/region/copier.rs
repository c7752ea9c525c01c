//! Copying a large chunk into a slot, in whichever way is quickest at present.
//!
//! The slot's lines were last read by other cores, which must give them up. That is cheap if those cores share this
//! one's last cache. If not, it is over twice as quick to write past the caches. A virtual machine is not told which
//! is the case, and a rank may be moved at any time. So every way is timed now and then.

use std::time::Instant;

use ringway_base::copy::copy;

/// Smaller chunks are not worth reading the clock for.
const LEAST_TIMED_BYTES: usize = 16 << 10;
/// One chunk in this many is copied in a way that is not thought to be the quickest.
const TRIAL_INTERVAL: u32 = 64;
/// How much one timing may raise a cost. A timing can be far too long, if the thread was preempted.
const MOST_GROWTH: f32 = 1.25;

/// Copies its second argument to its first, which is as long.
pub type CopyFn = fn(&mut [u8], &[u8]);

/// Each way, and how much its time counts. Bytes that go past the caches also take longer to read.
#[cfg(target_arch = "x86_64")]
const WAYS: [(CopyFn, f32); 3] = [(copy, 1.0), (x86::prefetching, 1.0), (x86::streaming, 1.5)];
#[cfg(not(target_arch = "x86_64"))]
const WAYS: [(CopyFn, f32); 1] = [(copy, 1.0)];

pub(super) struct Copier {
    /// For each way, in seconds for a byte.
    costs: [f32; WAYS.len()],
    chunks: u32,
}

impl Copier {
    pub(super) fn new() -> Self {
        Self { costs: [f32::INFINITY; WAYS.len()], chunks: 0 }
    }

    /// Has `fill` write `room` with the way that it is given.
    #[inline]
    pub(super) fn fill(&mut self, room: &mut [u8], fill: impl FnOnce(&mut [u8], CopyFn)) {
        if room.len() < LEAST_TIMED_BYTES { fill(room, copy) } else { self.fill_timed(room, fill) }
    }

    #[inline(never)]
    fn fill_timed(&mut self, room: &mut [u8], fill: impl FnOnce(&mut [u8], CopyFn)) {
        let (way, start) = (self.choose(), Instant::now());
        fill(room, WAYS[way].0);
        self.note(way, start.elapsed().as_secs_f32() / room.len() as f32);
    }

    fn choose(&mut self) -> usize {
        let best =
            (0..WAYS.len()).min_by(|&a, &b| self.costs[a].total_cmp(&self.costs[b])).unwrap_or(0);
        self.chunks = self.chunks.wrapping_add(1);
        // The first chunks try every way many times, since they also meet the first touch of each page.
        match self.chunks {
            ..TRIAL_INTERVAL => self.chunks as usize % WAYS.len(),
            chunks if chunks % TRIAL_INTERVAL == 0 => {
                (chunks / TRIAL_INTERVAL) as usize % WAYS.len()
            }
            _ => best,
        }
    }

    fn note(&mut self, way: usize, seconds_per_byte: f32) {
        let cost = (seconds_per_byte * WAYS[way].1).max(f32::MIN_POSITIVE);
        self.costs[way] = cost.min(self.costs[way] * MOST_GROWTH);
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::asm;
    use std::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};

    const LINE_BYTES: usize = 64;
    const AHEAD_BYTES: usize = 1024;

    /// Asks for each line some time before writing it.
    pub(super) fn prefetching(target: &mut [u8], source: &[u8]) {
        let (len, (lines, last)) = (target.len(), source.as_chunks::<LINE_BYTES>());
        let (whole, rest) = target.as_chunks_mut::<LINE_BYTES>();
        for (index, (to, from)) in whole.iter_mut().zip(lines).enumerate() {
            let ahead = to.as_ptr().wrapping_add(AHEAD_BYTES.min(len - (index + 1) * LINE_BYTES));
            // SAFETY: a prefetch changes no memory and cannot fault. Every x86-64 processor takes this one.
            unsafe {
                asm!("prefetchw [{}]", in(reg) ahead, options(nostack, preserves_flags, readonly))
            };
            *to = *from;
        }
        rest.copy_from_slice(last);
    }

    /// Writes whole lines straight to memory.
    pub(super) fn streaming(target: &mut [u8], source: &[u8]) {
        let (head, vectors, tail) = bytemuck::pod_align_to_mut::<u8, __m128i>(target);
        let (first, rest) = source.split_at(head.len());
        let (middle, last) = rest.as_chunks::<16>();
        head.copy_from_slice(first);
        tail.copy_from_slice(last);
        for (to, from) in vectors.iter_mut().zip(middle) {
            // SAFETY: `to` is aligned and ours, and the fence below comes before any other use of it.
            unsafe { _mm_stream_si128(to, bytemuck::cast(*from)) };
        }
        // SAFETY: every x86-64 processor has it.
        unsafe { _mm_sfence() };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_copies_all_and_no_more_at_any_alignment() {
        let source = Vec::from_iter((0..3000).map(|at| (at % 251) as u8 + 1));
        for ((copy, _), start) in
            WAYS.into_iter().flat_map(|way| (0..17).map(move |start| (way, start)))
        {
            for len in [0, 1, 15, 16, 17, 64, 65, 2049] {
                let mut target = vec![0; 2100];
                copy(&mut target[start..][..len], &source[3..][..len]);
                assert_eq!(target[start..][..len], source[3..][..len]);
                assert_eq!(target.iter().filter(|&&byte| byte != 0).count(), len);
            }
        }
    }

    #[test]
    fn it_follows_the_quickest_way_and_is_not_misled_by_a_preemption() {
        let mut copier = Copier::new();
        for quickest in (0..WAYS.len()).chain([0]) {
            let mut right = 0;
            for chunk in 0..2000 {
                let way = copier.choose();
                copier.note(
                    way,
                    if chunk % 50 == 7 {
                        1e3
                    } else if way == quickest {
                        1.0
                    } else {
                        3.0
                    },
                );
                right += usize::from(way == quickest);
            }
            assert!(right > 1700, "{right} for way {quickest}");
        }
    }
}
