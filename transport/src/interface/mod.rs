//! This host's interfaces and their addresses, and the choice among them. No name is ever resolved.
//!
//! [`discover`] reports what the kernel has. [`Policy::select`] is a pure function of that list.

mod address;
mod arp;
mod changes;
mod discover;
mod netlink;
mod policy;
mod selector;
#[cfg(test)]
mod tests;

pub use address::{Address, Class, Endpoint, MAX_ENDPOINTS, Tie, Unused};
pub use arp::{arp_rival, filters_reverse_paths};
pub use changes::Changes;
pub use discover::{bare_interfaces, discover, working_addresses};
#[cfg(fuzzing)]
pub use netlink::fuzz_row;
pub use policy::{Policy, Selection};
