//! Handing the memory from the lower rank to the higher.
//!
//! The higher rank listens under a random abstract name, and sends that name and a secret to the lower rank over
//! their authenticated socket. Any process may connect to the name, but it is sent nothing, and is ignored unless
//! it has the secret. Each step completes before the peer is told of it, so no system call here has to wait.

use std::io;
use std::os::fd::OwnedFd;

use ringway_base::os;
use socket2::{Domain, Socket, Type};

use super::connection::ShmConnection;
use super::file::{self, Secret, address};
use crate::negotiation::{Negotiation, SetupError};
use crate::ring::PeerSocket;
use crate::socket::Detached;
use crate::sys::Mapping;

/// The total size of a rank's rings to the other ranks of its host, unless that makes each smaller than the
/// minimum.
const BUDGET_BYTES: usize = 2 << 20;
const LEAST_RING_BYTES: usize = 4 << 10;
const MOST_RING_BYTES: usize = 1 << 20;
/// A rank's first links are likely to be its only ones, so they have a higher minimum.
const FIRST_LINKS: usize = 16;
const LEAST_FIRST_RING_BYTES: usize = 64 << 10;
const BACKLOG: i32 = 64;

/// Sets up a connection to a rank of this host. `ranks` is the number of ranks on the host, and `earlier` the number
/// of such connections that this rank has set up before.
pub async fn connect(
    negotiation: &mut Negotiation<'_>,
    ranks: usize,
    earlier: usize,
) -> Result<ShmConnection, SetupError> {
    let is_early = earlier < FIRST_LINKS;
    let are_early = negotiation.swap(&is_early).await? && is_early;
    let least = if are_early { LEAST_FIRST_RING_BYTES } else { LEAST_RING_BYTES };
    let share = (BUDGET_BYTES / ranks.saturating_sub(1).max(1)).clamp(least, MOST_RING_BYTES);
    let (ring, first) = (1 << share.ilog2(), negotiation.me < negotiation.peer);
    let why = |error: io::Error| error.to_string();
    let (socket, mapping) = if first {
        let made = create(ring).map(|made| (made, <(Secret, Secret)>::default()));
        let ((file, mapping), (name, secret)) = negotiation.offer(made.map_err(why)).await?;
        let given = give(&file, name, secret).map(|socket| (socket, ()));
        let (socket, ()) = negotiation.offer(given.map_err(why)).await?;
        negotiation.offer(Ok(((), ()))).await?;
        (socket, mapping)
    } else {
        let ((listener, secret), _) = negotiation.offer(listen().map_err(why)).await?;
        negotiation.offer(Ok(((), ()))).await?;
        let taken = take(&listener, secret, ring).map(|taken| (taken, ()));
        negotiation.offer(taken.map_err(why)).await?.0
    };
    Ok(ShmConnection::new(mapping, ring, first, PeerSocket::new(socket)))
}

pub(super) fn create(ring: usize) -> io::Result<(OwnedFd, Mapping)> {
    let len = ShmConnection::bytes(ring);
    let file = file::create(len)?;
    let mapping = Mapping::shared(&file, len)?;
    Ok((file, mapping))
}

fn listen() -> io::Result<((Socket, Secret), (Secret, Secret))> {
    let (listener, name, secret) = (open()?, os::random()?, os::random()?);
    listener.bind(&address(name)?)?;
    listener.listen(BACKLOG)?;
    Ok(((listener, secret), (name, secret)))
}

fn give(file: &OwnedFd, name: Secret, secret: Secret) -> io::Result<Detached> {
    let socket = Detached::new(open()?);
    socket.socket.connect(&address(name)?)?;
    file::send(&socket, file, secret)?;
    Ok(socket)
}

fn take(listener: &Socket, secret: Secret, ring: usize) -> io::Result<(Detached, Mapping)> {
    for _ in 0..=BACKLOG {
        let socket = Detached::new(listener.accept()?.0);
        socket.socket.set_nonblocking(true)?;
        if let Some(file) = file::receive(&socket, secret) {
            return Ok((socket, file::map(&file, ShmConnection::bytes(ring))?));
        }
    }
    Err(io::Error::other("only strangers connected"))
}

fn open() -> io::Result<Socket> {
    Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)
}

#[test]
fn a_stranger_who_connects_first_is_passed_over_and_given_nothing() {
    let ((listener, secret), (name, _)) = listen().unwrap();
    let [(theirs, _), (ours, mapping)] = [(); 2].map(|()| create(LEAST_RING_BYTES).unwrap());
    let stranger = give(&theirs, name, Secret::default()).unwrap();
    let _peer = give(&ours, name, secret).unwrap();
    let (_, taken) = take(&listener, secret, LEAST_RING_BYTES).unwrap();
    mapping.word(0).store(7, std::sync::atomic::Ordering::SeqCst);
    assert_eq!(taken.word(0).load(std::sync::atomic::Ordering::SeqCst), 7);
    assert_eq!(
        rustix::net::recv(&stranger, &mut [0], rustix::net::RecvFlags::empty()).unwrap().0,
        0
    );
}
