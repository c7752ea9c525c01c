//! Descriptors that a launcher left open for us.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{FromRawFd, RawFd};

use nix::libc;
use socket2::{Socket, Type};

/// A copy of the descriptor `number`, if that is a stream socket. The original stays open, since
/// only an environment variable says that it is ours.
pub fn inherited_socket(number: RawFd) -> io::Result<Socket> {
    // SAFETY: `fcntl` takes any number and touches no memory. A descriptor that it returns is new,
    // so nothing else owns it.
    let socket = unsafe {
        match libc::fcntl(number, libc::F_DUPFD_CLOEXEC, 3) {
            -1 => return Err(io::Error::last_os_error()),
            copy => Socket::from_raw_fd(copy),
        }
    };
    // This fails for anything but a socket.
    if socket.r#type()? != Type::STREAM {
        return Err(io::Error::new(io::ErrorKind::InvalidInput, "it is not a stream socket"));
    }
    Ok(socket)
}
