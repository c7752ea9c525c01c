//! The shape of the start-up tree, as arithmetic on places.

use std::ops::Range;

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
