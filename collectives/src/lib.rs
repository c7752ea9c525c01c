//! What to move, and in what order: schedules, their compiled plans, the cost model and reduction kernels.
//!
//! Everything here is a pure function. `ringway-engine` runs the plans.
//!
//! This crate is internal to `ringway`, and its interface may change in any release.

mod byte_format;
pub mod choice;
mod content;
pub mod extent;
pub mod kernel;
pub mod layout;
pub mod plan;
pub mod schedule;

pub use byte_format::ByteFormat;
pub use content::Content;
pub use extent::{Extent, Touch};
pub use layout::Edges;
