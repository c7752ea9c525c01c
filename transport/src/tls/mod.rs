//! TLS 1.3, by rustls.
//!
//! A session by itself keeps out only those who listen, since its keys are thrown away and nobody can vouch for them.
//! The two ends must then prove a secret over its [`binding`](Tls::binding), which differs on the two sides of anyone
//! who stands between them.
//!
//! A stream ends when its socket does, with no `close_notify`. Every protocol above has a goodbye of its own, and
//! nothing may be left unread when a socket goes on without TLS.

mod config;
mod one_shot;
mod records;
mod stream;
#[cfg(test)]
mod tests;

pub use one_shot::{SecretRequest, send_secret};
pub(crate) use records::Records;
pub use stream::{Tls, TlsSocket};
