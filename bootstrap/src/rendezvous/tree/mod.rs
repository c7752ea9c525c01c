//! The start-up tree, along which offers are merged on their way to rank 0 and results are passed back.
//!
//! ```text
//!                     0                 up to 64 children, so a small job has no other parent
//!          1 . . . . . . . . . 64       up to 16 children each
//!    65 . . 80          1073 . . 1088   and so on: 16,384 ranks need three levels below rank 0
//! ```
//!
//! These numbers are places. Ranks that hold each other's handles have their ranks as places, and every edge is a
//! connection to the parent's port. Ranks that meet at a store take places in the order of their arrival, so a parent
//! is always there before its children, and the edges to rank 0 go through the store. So does that of a rank that
//! cannot reach its parent.

mod attach;
mod children;
#[cfg(test)]
mod simulation;
mod subtree;

use std::ops::Range;

pub use attach::{Parent, attach_at_store, attach_by_handles, children_by_handles};
pub use children::{Children, Input};
pub use subtree::Subtree;

pub const TOP_FAN_OUT: u32 = 64;
const FAN_OUT: u32 = 16;

/// Whether any rank but 0 is a parent in a job of `size`.
pub fn has_inner_parents(size: u32) -> bool {
    size > TOP_FAN_OUT + 1
}

/// The place of the parent of `place`, which is not 0.
pub fn parent(place: u32) -> u32 {
    place.checked_sub(TOP_FAN_OUT + 1).map_or(0, |index| index / FAN_OUT + 1)
}

/// The places of the children of `places`, which do not include 0, in a job of `size`.
fn children(places: Range<u32>, size: u32) -> Range<u32> {
    let first_child = |place: u32| (TOP_FAN_OUT + 1 + FAN_OUT * (place.min(size) - 1)).min(size);
    first_child(places.start)..first_child(places.end)
}

/// How many ranks are at `place`, which is not 0, and below it.
pub fn subtree_size(place: u32, size: u32) -> usize {
    let own = Some(place.min(size)..place.min(size) + 1);
    let levels = std::iter::successors(own, |level| Some(children(level.clone(), size)));
    levels.take_while(|level| !level.is_empty()).map(|level| level.len()).sum()
}

#[test]
fn subtrees_agree_with_parents() {
    for size in [2, 65, 66, 81, 82, 1089, 1090, 16_384] {
        let mut below = vec![1; size as usize];
        (1..size).rev().for_each(|place| below[parent(place) as usize] += below[place as usize]);
        assert!((1..size).all(|place| subtree_size(place, size) == below[place as usize]));
        assert_eq!(subtree_size(u32::MAX, size), 1);
    }
}
