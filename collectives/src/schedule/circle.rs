//! Rank arithmetic modulo the size of the group.

use std::ops::Range;

use super::Run;

/// The ranks in a circle, seen from one of them. No distance exceeds `size`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Circle {
    pub rank: u32,
    pub size: u32,
}

impl Circle {
    pub fn new(rank: u32, size: u32) -> Self {
        assert!(rank < size, "rank {rank} is outside a group of {size}");
        Self { rank, size }
    }

    /// The rank `distance` places after this one.
    pub fn ahead(self, distance: u32) -> u32 {
        distance.checked_sub(self.size - self.rank).unwrap_or_else(|| self.rank + distance)
    }

    /// The rank `distance` places before this one.
    pub fn behind(self, distance: u32) -> u32 {
        self.ahead(self.size - distance)
    }

    /// How many places this rank is after `root`.
    pub fn distance_from(self, root: u32) -> u32 {
        self.behind(root)
    }

    /// The blocks of the ranks at these distances ahead. The second run is empty unless they wrap.
    pub fn blocks_ahead(self, distances: Range<u32>) -> [Run; 2] {
        let (start, count) = (self.ahead(distances.start), distances.end - distances.start);
        let before_wrap = count.min(self.size - start);
        [Run::moved(start..start + before_wrap), Run::moved(0..count - before_wrap)]
    }
}
