//! Waiting on a reactor for a descriptor that is no socket of tokio's.

use std::io;
use std::os::fd::OwnedFd;

use tokio::io::unix::AsyncFd;

/// Attaches a descriptor to the reactor that the calling task runs on.
#[allow(
    deprecated,
    reason = "it is sound for an `OwnedFd`, and its replacement needs a very recent tokio"
)]
pub fn attach(descriptor: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    AsyncFd::new(descriptor)
}
