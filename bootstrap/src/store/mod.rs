//! Keys and values that all ranks can reach before they can reach each other.

pub mod agent;
mod api;
pub mod folder;
mod memory;
pub mod remote;
pub mod tcp;

pub use api::Store;
pub use memory::MemoryStore;
