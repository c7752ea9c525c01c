//! The store that rank 0 serves over TCP while a job starts, and what crosses its connections.
//!
//! After the handshake a client sends one request at a time, and reads its response. A server lives
//! for one attempt, so it holds no stale key. When it closes in good order it says so, which lets a
//! rank that is early for the next attempt tell that from rank 0's death.

mod client;
mod dial;
mod keeper;
mod server;
#[cfg(test)]
mod tests;

use bincode::{Decode, Encode};
pub use client::{Client, closed_in_order};
pub use dial::{Dialler, Refusal};
pub use keeper::keep_port;
use ringway_base::text;
use ringway_control::handshake::Key;
pub use server::{Server, listen};
#[cfg(fuzzing)]
pub use {client::fuzz_responses, server::fuzz_requests};

const MAX_KEY_BYTES: usize = 128;
/// Room for the largest offer, with a rank's name and settings.
const MAX_REQUEST_BYTES: usize = crate::MAX_OFFER_BYTES + (16 << 10);
const MAX_RESPONSE_BYTES: usize = 512;
const MAX_LABEL_BYTES: usize = 256;

/// A random number that stands for one rank in one attempt.
pub type Nonce = [u8; 16];

/// What one end of a connection shows the other.
#[derive(Clone, Debug)]
pub struct Credentials {
    key: Key,
    hello: Hello,
}

impl Credentials {
    pub fn new(key: &Key, job_label: &str, nonce: Nonce) -> Self {
        let job = key.digest(&[b"rendezvous", job_label.as_bytes()]);
        let label = text::printable(job_label, MAX_LABEL_BYTES);
        Self { key: key.clone(), hello: Hello { job, label, nonce } }
    }
}

#[derive(Clone, Debug, Encode, Decode)]
struct Hello {
    /// A digest of the whole label, since `label` is cut to fit in a handshake.
    job: [u8; 32],
    label: String,
    nonce: Nonce,
}

#[derive(Debug, Encode, Decode)]
enum Answer {
    Welcome,
    OtherJob { label: String },
    Full,
}

#[derive(Debug, Encode, Decode)]
struct Request {
    key: String,
    action: Action,
}

#[derive(Debug, Encode, Decode)]
enum Action {
    Set(Vec<u8>),
    Get { wait_millis: u32 },
    Add(i64),
    Remove,
}

#[derive(Debug, Encode, Decode)]
enum Response {
    /// A write is done, or a key is absent.
    Nothing,
    /// The value follows as this many raw bytes, so that the server need not copy it.
    Value(u32),
    Sum(i64),
    Refused(String),
    Closing,
}
