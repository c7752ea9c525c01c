//! K-nomial trees: a rank's parent is its distance from the root, less its lowest non-zero digit.
//!
//! ```text
//! radix 3          0
//!          ┌──┬────┴┬───────┐
//!          1  2     3       6        level 0: 1 2 4 5 7
//!                  ┌┴─┐     │        level 1: 3 6
//!                  4  5     7
//! ```
//!
//! Whatever the root, peers are at distances of digit·radix^level.

use std::iter::successors;

use super::{Edge, Node};
use crate::schedule::circle::Circle;

impl Node {
    /// This rank's place in the tree under `root`. Radix 2 gives the binomial tree.
    pub fn knomial(circle: Circle, root: u32, radix: u32) -> Self {
        let distance = circle.distance_from(root);
        let remaining = circle.size - distance;
        let strides = successors(Some(1u32), |stride| stride.checked_mul(radix));
        let mut node = Self::default();
        for (level, stride) in (0..).zip(strides.take_while(|&stride| stride < circle.size)) {
            let digit = distance / stride % radix;
            if digit != 0 {
                let peer = circle.behind(digit * stride);
                node.parent = Some(Edge { peer, level, weight: stride.min(remaining) });
                break;
            }
            let gaps = (1..radix).map(|digit| stride.saturating_mul(digit));
            node.children.extend(gaps.take_while(|&gap| gap < remaining).map(|gap| Edge {
                peer: circle.ahead(gap),
                level,
                weight: stride.min(remaining - gap),
            }));
        }
        node
    }
}
