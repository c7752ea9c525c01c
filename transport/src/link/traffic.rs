//! What a link has carried, over all the connections that it has had.

use bincode::{Decode, Encode};

use crate::connection::RailTraffic;

/// A link's rails and repairs.
#[derive(Clone, Debug, Default, Encode, Decode)]
pub struct Traffic {
    /// Its rails: those that are up, and then those that it has dropped.
    pub rails: Vec<RailTraffic>,
    /// How often it has moved to a new connection.
    pub repairs: u64,
}

impl Traffic {
    /// Adds what a connection has carried, and makes its rails the only ones that are up. A rail continues an
    /// earlier one of the same name.
    pub(super) fn add(&mut self, mut rails: Vec<RailTraffic>, is_up: bool) {
        rails.iter_mut().for_each(|rail| rail.is_up = is_up);
        for earlier in self.rails.drain(..) {
            match rails.iter_mut().find(|rail| rail.name() == earlier.name()) {
                Some(rail) => {
                    rail.sent += earlier.sent;
                    rail.received += earlier.received;
                }
                None => rails.push(RailTraffic { is_up: false, ..earlier }),
            }
        }
        self.rails = rails;
    }
}
