//! Bytes between two ranks: a link, and the TCP, shared-memory and verbs connections that it runs on.
//!
//! This crate is internal to `ringway`, and its interface may change in any release.

pub mod connection;
pub mod interface;
pub mod link;
pub mod negotiation;
pub mod rails;
mod ring;
pub mod shm;
pub mod socket;
pub mod sys;
pub mod tcp;
pub mod tls;
pub mod verbs;
