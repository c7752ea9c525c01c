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
mod places;
#[cfg(test)]
mod simulation;
mod subtree;

pub use attach::{Parent, attach_at_store, attach_by_handles, children_by_handles};
pub use children::{Children, Input};
pub use places::{TOP_FAN_OUT, has_inner_parents, parent, subtree_size};
pub use subtree::Subtree;
