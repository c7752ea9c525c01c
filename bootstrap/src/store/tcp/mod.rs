//! The store that rank 0 serves over TCP while a job starts.
//!
//! After the handshake, a client sends one request at a time and reads its response. A server lives for one
//! attempt, so it holds no stale key. A server that closes in good order says so, which lets a rank that is early
//! for the next attempt tell the closing from rank 0's death.

mod client;
mod dial;
mod failure;
mod kept_port;
mod protocol;
mod server;
#[cfg(test)]
mod tests;

pub use client::{Client, closed_in_order, closing};
pub use dial::{Dialler, Reached, Refusal};
pub use failure::{Failure, Failures, Source};
pub use kept_port::keep_port;
pub use protocol::{Credentials, INBOX, Nonce};
pub use server::{Server, connection_limit, listen};
#[cfg(fuzzing)]
pub use {client::fuzz_responses, server::fuzz_requests};
