//! The TCP store's handshake, requests and responses.

use bincode::{Decode, Encode};
use ringway_base::text;
use ringway_control::handshake::Key;

use crate::limits::MAX_OFFER_BYTES;

pub const MAX_KEY_BYTES: usize = 128;
/// Room for the largest offer, with a rank's name and settings.
pub const MAX_REQUEST_BYTES: usize = MAX_OFFER_BYTES + (16 << 10);
pub const MAX_RESPONSE_BYTES: usize = 512;
pub const MAX_LABEL_BYTES: usize = 256;

/// A random number that stands for one rank in one attempt.
pub type Nonce = [u8; 16];

/// What a client presents in the handshake, and the server checks.
#[derive(Clone, Debug)]
pub struct Credentials {
    pub(super) key: Key,
    pub(super) hello: Hello,
}

impl Credentials {
    pub fn new(key: &Key, job_label: &str, nonce: Nonce) -> Self {
        let job = key.digest(&[b"rendezvous", job_label.as_bytes()]);
        let label = text::printable(job_label, MAX_LABEL_BYTES);
        Self { key: key.clone(), hello: Hello { job, label, nonce } }
    }

    /// The random number that a server with these credentials publishes beside its addresses.
    pub fn ticket(&self) -> u64 {
        u128::from_le_bytes(self.hello.nonce) as u64
    }

    /// Credentials that only the server with that [`ticket`](Self::ticket) accepts, even among jobs with no label.
    pub fn with_ticket(&self, ticket: u64) -> Self {
        let job = self.key.digest(&[b"ticket", &self.hello.job, &ticket.to_le_bytes()]);
        Self { key: self.key.clone(), hello: Hello { job, ..self.hello.clone() } }
    }
}

#[derive(Clone, Debug, Encode, Decode)]
pub struct Hello {
    /// A digest of the whole label, since `label` is cut to fit in a handshake.
    pub(super) job: [u8; 32],
    pub(super) label: String,
    pub(super) nonce: Nonce,
}

#[derive(Debug, Encode, Decode)]
pub enum Answer {
    Welcome,
    OtherJob { label: String },
    Full,
}

#[derive(Debug, Encode, Decode)]
pub struct Request {
    pub(super) key: String,
    pub(super) action: Action,
}

#[derive(Debug, Encode, Decode)]
pub enum Action {
    Set(Vec<u8>),
    Get { wait_millis: u32 },
    Add(i64),
    Remove,
}

#[derive(Debug, Encode, Decode)]
pub enum Response {
    /// A write is done, or a key is absent.
    Nothing,
    /// The value follows as this many raw bytes, so that the server need not copy it.
    Value(u32),
    Sum(i64),
    Refused(String),
    Closing,
}
