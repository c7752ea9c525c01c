//! Finding a `MASTER_ADDR` for each host.
//!
//! The name that ssh takes for rank 0's host may mean nothing to the others. So its agent answers at the rendezvous port
//! for a moment, and the other agents try its addresses.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::sys::socket::{Shutdown, shutdown};
use ringway_transport::interface::{self, Class, Policy};

const TIMEOUT: Duration = Duration::from_secs(4);
const MAX_ADDRESSES: usize = 16;

/// Greets whoever connects, until it is dropped.
pub struct Greeter {
    listener: Arc<TcpListener>,
    thread: Option<JoinHandle<()>>,
}

impl Greeter {
    pub fn start(port: u16, greeting: [u8; 16]) -> io::Result<Self> {
        let any = [IpAddr::from(Ipv6Addr::UNSPECIFIED), Ipv4Addr::UNSPECIFIED.into()];
        let listener = Arc::new(TcpListener::bind(&any.map(|ip| SocketAddr::new(ip, port))[..])?);
        let shared = Arc::clone(&listener);
        let greet = move || {
            shared
                .incoming()
                .map_while(Result::ok)
                .for_each(|mut stream| drop(stream.write_all(&greeting)))
        };
        Ok(Self { listener, thread: Some(thread::Builder::new().spawn(greet)?) })
    }
}

impl Drop for Greeter {
    fn drop(&mut self) {
        // This makes `accept` fail.
        let _ = shutdown(self.listener.as_raw_fd(), Shutdown::Both);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// This host's addresses, beginning with the one that ssh has come to.
pub fn own_addresses() -> Vec<IpAddr> {
    let endpoints =
        Policy::default().select(interface::discover().unwrap_or_default(), false).endpoints();
    let is_scoped = |end: &&interface::Endpoint| end.ip.is_ipv6() && end.class == Class::LinkLocal;
    let mut addresses =
        Vec::from_iter(endpoints.iter().filter(|end| !is_scoped(end)).map(|end| end.ip));
    let dialled =
        std::env::var("SSH_CONNECTION").ok().and_then(|text| text.split(' ').nth(2)?.parse().ok());
    addresses.sort_by_key(|&ip| Some(ip) != dialled);
    addresses.truncate(MAX_ADDRESSES);
    addresses
}

/// For each of `targets`, why the greeter does not answer there, if it does not.
pub fn try_all(targets: &[SocketAddr], greeting: [u8; 16]) -> Vec<Option<String>> {
    let try_one = |target| {
        let (mut stream, mut answer) = (TcpStream::connect_timeout(target, TIMEOUT)?, [0; 16]);
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.read_exact(&mut answer)?;
        if answer == greeting { Ok(()) } else { Err(io::Error::other("another program answered")) }
    };
    thread::scope(|scope| {
        let tries = Vec::from_iter(
            targets
                .iter()
                .map(|target| thread::Builder::new().spawn_scoped(scope, move || try_one(target))),
        );
        let outcomes = tries.into_iter().map(|thread| thread?.join().expect("it does not panic"));
        outcomes
            .map(|outcome: io::Result<()>| outcome.err().map(|error| error.to_string()))
            .collect()
    })
}

/// The index of the address for each host, given what each has found. An address that all reach comes first.
pub fn choose(found: &[Vec<Option<String>>]) -> Vec<Option<usize>> {
    let works = |failures: &Vec<Option<String>>, index: usize| failures.get(index) == Some(&None);
    let common =
        (0..MAX_ADDRESSES).find(|&index| found.iter().all(|failures| works(failures, index)));
    found
        .iter()
        .map(|failures| common.or_else(|| failures.iter().position(Option::is_none)))
        .collect()
}

/// The one of a host's `addresses` that is most like `master`, and so likeliest to be on a network that joins the hosts.
pub fn nearest(addresses: &[IpAddr], master: Option<IpAddr>) -> IpAddr {
    let bits = |ip| match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().to_bits(),
        IpAddr::V6(ip) => ip.to_bits(),
    };
    let difference = |ip: &IpAddr| master.map(|master| (bits(master) ^ bits(*ip)).checked_ilog2());
    addresses.iter().copied().min_by_key(difference).unwrap_or(Ipv4Addr::LOCALHOST.into())
}
