//! How a process asks to join a group that runs. Any member can be its contact.
//!
//! ```text
//! newcomer                              contact
//!   the handshake, as `Newcomer`  ->
//!   its request                   ->
//!                                 <-    `Wait`, every second
//!   one byte, which shows it lives ->
//!                                 <-    `Invited`, when the members admit; or `Refused`
//! ```
//!
//! The connection then stays open while the new group forms, so that each end learns at once if the other gives up.

mod ask;
mod message;
mod waiting;

pub use ask::{Contact, Invited, ask};
pub use message::{Invitation, Invitee, Request};
pub use waiting::{Addressee, Newcomer, Newcomers};
