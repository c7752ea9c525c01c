//! The TCP store's handshake, requests and responses.

use bincode::{Decode, Encode};
use ringway_control::claim::Claim;
use ringway_control::key::Key;

use crate::limits::MAX_OFFER_BYTES;

/// Clients may write the keys that have this among their parts, but only rank 0 may read them.
pub const INBOX: &str = "slot";
pub const MAX_KEY_BYTES: usize = 128;
/// Room for the largest offer, with a rank's name and settings.
pub const MAX_REQUEST_BYTES: usize = MAX_OFFER_BYTES + (16 << 10);
pub const MAX_RESPONSE_BYTES: usize = 512;

/// A random number that stands for one rank in one attempt.
pub type Nonce = [u8; 16];

/// What a client presents in the handshake, and the server checks.
#[derive(Clone, Debug)]
pub struct Credentials {
    /// The key of the start-up.
    pub key: Key,
    pub claim: Claim,
}

impl Credentials {
    /// The random number that a server with these credentials publishes beside its addresses.
    pub fn ticket(&self) -> u128 {
        u128::from_le_bytes(self.claim.nonce)
    }

    /// Credentials that only the server with that [`ticket`](Self::ticket) accepts, even among jobs with no label.
    pub fn with_ticket(&self, ticket: u128) -> Self {
        Self { key: self.key.clone(), claim: Claim { ticket: Some(ticket), ..self.claim.clone() } }
    }
}

#[derive(Debug, Encode, Decode)]
pub struct Request {
    pub(super) key: String,
    pub(super) action: Action,
}

#[derive(Debug, Encode, Decode)]
pub enum Action {
    Set(Vec<u8>),
    Get {
        wait_millis: u32,
        remove: bool,
    },
    /// Adds one to this counter, and sets the key that has the sum after a slash.
    Append {
        counter: String,
        value: Vec<u8>,
    },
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
