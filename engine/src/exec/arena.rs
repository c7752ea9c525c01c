//! Room for frames that arrive before their step can take them.
//!
//! Flow control bounds how much is held. The slabs are mapped lazily by the kernel, so only what
//! has really been used is resident, and holding a frame calls no allocator.

use offset_allocator::{Allocation, Allocator};

const UNIT_BYTES: usize = 64;
const SLAB_BYTES: usize = 2 << 20;
const MAX_FRAMES_PER_SLAB: u32 = 1024;

#[derive(Default)]
pub struct Arena {
    slabs: Vec<(Allocator, Box<[u8]>)>,
}

/// One frame's room. It must be given back through [`Arena::release`].
pub struct Room {
    slab: usize,
    allocation: Allocation,
    len: usize,
}

impl Arena {
    pub fn reserve(&mut self, len: usize) -> Room {
        let units = len.div_ceil(UNIT_BYTES).max(1) as u32;
        let mut slab = 0;
        loop {
            if slab == self.slabs.len() {
                let units = (SLAB_BYTES / UNIT_BYTES) as u32;
                let allocator = Allocator::with_max_allocs(units, MAX_FRAMES_PER_SLAB);
                self.slabs.push((allocator, vec![0; SLAB_BYTES].into()));
            }
            // A payload is at most a quarter of a slab, so a new slab always has room.
            match self.slabs[slab].0.allocate(units) {
                Some(allocation) => return Room { slab, allocation, len },
                None => slab += 1,
            }
        }
    }

    pub fn bytes(&mut self, room: &Room) -> &mut [u8] {
        &mut self.slabs[room.slab].1[room.allocation.offset as usize * UNIT_BYTES..][..room.len]
    }

    pub fn get(&self, room: &Room) -> &[u8] {
        &self.slabs[room.slab].1[room.allocation.offset as usize * UNIT_BYTES..][..room.len]
    }

    pub fn release(&mut self, room: Room) {
        self.slabs[room.slab].0.free(room.allocation);
    }
}
