//! The engine: it runs every operation of every group over the links of one rank.
//!
//! It has two halves. The executor (`exec/`) moves data. The supervisor (`supervise/`) watches the executor,
//! and fails a group when a rank is dead, late or in disagreement. The executor does not know the supervisor.
//!
//! The engine is a state machine. It has no thread, reads no clock and never blocks, and its only I/O is
//! through the connections and the region that it is handed. Its driver calls [`pump`](Engine::pump) when a link may be
//! ready, [`pump_region`](Engine::pump_region) along with it, [`idle`](Engine::idle) when nothing has moved,
//! [`handle`](Engine::handle) with what the control plane reports, and [`tick`](Engine::tick) when
//! [`next_tick`](Engine::next_tick) has come. It passes each [`request`](Engine::request) to the control plane.
//!
//! This crate is internal to `ringway`, and its interface may change in any release.

mod engine;
mod exec;
mod memory;
mod operation;
mod signature;
pub mod status;
mod supervise;
#[cfg(test)]
mod tests;

pub use engine::{Engine, Successor};
pub use memory::{Memory, Stage};
pub use operation::{
    Call, Check, Combine, CustomKernel, GroupKey, MAX_IN_FLIGHT, Message, Operation, OperationId,
    Origin, Outcome, PlainCall, Sizing,
};
pub use supervise::{BusyKey, Health};
