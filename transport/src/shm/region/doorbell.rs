//! Waking a sleeping rank, and handing it the region in the first place.
//!
//! Each rank has one datagram socket, under an abstract name that only the ranks can work out beforehand. Any process
//! may send to it later, which at worst wakes the rank for nothing.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{self, RecvFlags};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::shm::file::{self, Secret};
use crate::socket::Detached;

/// The most datagrams that are taken off the socket at once.
const MAX_DATAGRAMS: usize = 1024;

/// How the ranks of a region wake each other.
pub trait Doorbell: Send {
    /// Wakes the rank with this number in the region.
    fn ring(&self, rank: usize);

    /// What becomes readable when this rank is woken.
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Makes that unreadable again.
    fn clear(&self) {}
}

/// The doorbell of a real rank.
pub struct Datagrams {
    socket: Detached,
    addresses: Vec<SockAddr>,
}

impl Datagrams {
    /// Listens under the name of rank `me`. `names` has those of all the region's ranks.
    pub fn bind(names: impl Iterator<Item = Secret>, me: usize) -> io::Result<Self> {
        let (addresses, socket) =
            (names.map(file::address).collect::<io::Result<Vec<_>>>()?, open()?);
        socket.socket.bind(&addresses[me])?;
        Ok(Self { socket, addresses })
    }

    /// Sends the region's file to a rank that is listening.
    pub fn give(&self, rank: usize, file: &OwnedFd, secret: Secret) -> io::Result<()> {
        let socket = open()?;
        socket.socket.connect(&self.addresses[rank])?;
        file::send(&socket, file, secret)
    }

    /// Takes the file, which must have been given already.
    pub fn take(&self, secret: Secret) -> io::Result<OwnedFd> {
        let file = (0..MAX_DATAGRAMS).find_map(|_| file::receive(&self.socket, secret));
        file.ok_or_else(|| io::Error::other("the memory did not arrive"))
    }
}

impl Doorbell for Datagrams {
    fn ring(&self, rank: usize) {
        let send = |socket: &Detached| socket.socket.send_to(&[0], &self.addresses[rank]);
        // A socket takes only a few hundred datagrams that are unread. If a new one is refused too, the receiver has
        // its fill of them or has gone.
        if send(&self.socket).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
            let _ = open().and_then(|socket| send(&socket));
        }
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.socket.as_fd())
    }

    fn clear(&self) {
        let _ = net::recv(&self.socket, &mut [0], RecvFlags::empty());
    }
}

fn open() -> io::Result<Detached> {
    Socket::new(Domain::UNIX, Type::DGRAM.nonblocking(), None).map(Detached::new)
}

#[test]
fn only_the_file_with_the_secret_is_taken() {
    let names = [(); 2].map(|()| ringway_base::os::random().unwrap());
    let [giver, taker] = [0, 1].map(|me| Datagrams::bind(names.into_iter(), me).unwrap());
    giver.ring(1);
    giver.give(1, &file::create(8).unwrap(), [1; 16]).unwrap();
    giver.give(1, &file::create(16).unwrap(), [2; 16]).unwrap();
    assert!(file::map(&taker.take([2; 16]).unwrap(), 16).is_ok());
    assert!(taker.take([1; 16]).is_err());
}
