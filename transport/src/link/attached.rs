//! A link's present connection.

use crate::connection::{Connection, Medium, RailTraffic};

/// The length of the count that begins a connection.
pub(super) const COUNT_BYTES: usize = size_of::<u64>();

/// A connection, and how far it has got.
pub(super) struct Attached {
    pub(super) connection: Box<dyn Connection>,
    /// The count that each end begins with. `sent` and `received` say how much of it has crossed.
    pub(super) ours: [u8; COUNT_BYTES],
    pub(super) theirs: [u8; COUNT_BYTES],
    pub(super) sent: u64,
    pub(super) received: u64,
    is_relayed: bool,
}

impl Attached {
    /// A new connection of a link that has `received` so many bytes.
    pub(super) fn new(connection: Box<dyn Connection>, received: u64, is_relayed: bool) -> Self {
        Self {
            connection,
            ours: received.to_le_bytes(),
            theirs: [0; COUNT_BYTES],
            sent: 0,
            received: 0,
            is_relayed,
        }
    }

    #[inline]
    pub(super) fn has_sent_count(&self) -> bool {
        self.sent >= COUNT_BYTES as u64
    }

    pub(super) fn has_received_count(&self) -> bool {
        self.received >= COUNT_BYTES as u64
    }

    pub(super) fn rails(&self) -> Vec<RailTraffic> {
        let Self { connection, sent, received, .. } = self;
        let (path, medium) = (connection.path().into(), connection.medium());
        let is_relayed = self.is_relayed && medium == Medium::Tcp;
        match connection.rails() {
            [] => vec![RailTraffic {
                path,
                medium,
                sent: *sent,
                received: *received,
                is_up: true,
                is_relayed,
            }],
            rails => rails.to_vec(),
        }
    }
}
