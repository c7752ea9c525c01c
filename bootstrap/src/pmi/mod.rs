//! Learning where rank 0 is from a launcher's process management interface.
//!
//! Rank 0 publishes its addresses, a port that the kernel chose and a random secret. The other ranks look these up,
//! and then connect to rank 0's TCP store. This prefers PMI's name service to its key-value store, which shows a value
//! only after a barrier: one missing rank blocks all others there, and none can say which rank it was. Flux has no
//! name service. Every rank learns that from its first request, so all of them turn to the key-value store.
//!
//! A launcher allows each process one PMI session, so the result is kept for later groups.

mod client;

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::RawFd;
use std::sync::OnceLock;
use std::time::Duration;

use ringway_base::codec::invalid;
use ringway_base::{Fault, FaultKind, Log, digest, os};
use socket2::{Domain, Socket, Type};

use self::client::Client;
#[cfg(fuzzing)]
pub use self::client::fuzz_reply;
use crate::address::RendezvousAddress;
use crate::advertisement::{Advertisement, own_addresses, usable};
use crate::deadline::{self, Backoff, WaitTimer};
use crate::launch::Launch;

const BARRIER: &str = "all ranks to reach the launcher's PMI barrier";

/// Where, and with which secret, the ranks of this process's job meet.
pub struct Location {
    pub rendezvous: RendezvousAddress,
    pub secret: [u8; 16],
    /// On rank 0, keeps the port reserved between one group and the next.
    _reservation: Option<Socket>,
}

/// Asks the launcher behind `descriptor`, unless this process has done so before.
pub fn locate(
    descriptor: RawFd,
    launch: &Launch,
    timeout: Duration,
    log: &Log,
) -> Result<&'static Location, Fault> {
    static OUTCOME: OnceLock<Result<Location, Fault>> = OnceLock::new();
    let outcome = OUTCOME.get_or_init(|| ask_launcher(descriptor, launch, timeout, log));
    outcome.as_ref().map_err(Fault::clone)
}

fn ask_launcher(
    descriptor: RawFd,
    launch: &Launch,
    timeout: Duration,
    log: &Log,
) -> Result<Location, Fault> {
    let mut timer = WaitTimer::new(timeout);
    let failed = |error| unusable(descriptor, launch.rank, &error);
    let mut launcher = Client::init(descriptor, timer.deadline).map_err(failed)?;
    let job = launcher.job_name().map_err(failed)?;
    // Several jobs may share a name server.
    let name = format!("ringway-{:x}", digest(job.as_bytes()));
    let own = if launch.one_host { Vec::new() } else { own_addresses()? };
    let (mut reservation, mut ours) = (None, None);
    if launch.rank == 0 {
        let (socket, port) = reserve_port(launch.one_host)
            .map_err(|error| os::refused("choose a port for the rendezvous", &error))?;
        let label = os::random_or_fault()?;
        ours = Some(Advertisement::new(u128::from_le_bytes(label), port, usable(&own)).to_string());
        reservation = Some(socket);
    }
    let text = match through_name_service(&mut launcher, &name, ours.as_deref(), &mut timer, log) {
        Err(error) if error.kind() == io::ErrorKind::Unsupported => {
            through_barrier(&mut launcher, &job, &name, ours.as_deref(), &mut timer, log)
                .map_err(failed)?
                .ok_or_else(|| no_barrier(&timer))?
        }
        found => found.map_err(failed)?.ok_or_else(|| no_advertisement(&timer))?,
    };
    let advertisement =
        Advertisement::parse(&text).ok_or_else(|| failed(invalid("a malformed address")))?;
    let rendezvous = if launch.one_host {
        RendezvousAddress::Tcp { host: Ipv4Addr::LOCALHOST.to_string(), port: advertisement.port }
    } else {
        // Rank 0's error messages should show the addresses that the other ranks were given.
        let addresses = advertisement.targets(if launch.rank == 0 { &[] } else { &own });
        RendezvousAddress::Published { addresses }
    };
    Ok(Location {
        rendezvous,
        secret: advertisement.label.to_le_bytes(),
        _reservation: reservation,
    })
}

/// Passes rank 0's advertisement, which is `ours` on that rank, to all ranks. It returns `None` at the deadline.
fn through_name_service(
    launcher: &mut Client,
    name: &str,
    ours: Option<&str>,
    timer: &mut WaitTimer,
    log: &Log,
) -> io::Result<Option<String>> {
    if let Some(text) = ours {
        return launcher.publish(name, text).map(|()| Some(text.into()));
    }
    let (whom, pause) = ("rank 0 to give its address", Backoff::millis(5, 1_000));
    timer.poll(log, whom, pause, |_| launcher.look_up(name))
}

/// The same, through the key-value store of the job `job`.
fn through_barrier(
    launcher: &mut Client,
    job: &str,
    key: &str,
    ours: Option<&str>,
    timer: &mut WaitTimer,
    log: &Log,
) -> io::Result<Option<String>> {
    if let Some(text) = ours {
        launcher.put(job, key, text)?;
    }
    launcher.enter_barrier()?;
    let passed =
        timer.poll(log, BARRIER, Backoff::millis(1, 1), |wait| launcher.leave_barrier(wait))?;
    passed.map(|()| launcher.get(job, key)).transpose()
}

/// Reserves a port with a socket that is bound but does not listen. The kernel assigns the port to nobody else, yet
/// the store can listen on it, because both sockets set `SO_REUSEADDR`.
fn reserve_port(loopback_only: bool) -> io::Result<(Socket, u16)> {
    let bind = |address: SocketAddr| {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.bind(&address.into())?;
        // Set after `bind`. Otherwise the kernel might pick a port that another such socket holds.
        socket.set_reuse_address(true)?;
        let bound = socket.local_addr()?.as_socket().ok_or(io::ErrorKind::Unsupported)?;
        Ok((socket, bound.port()))
    };
    if loopback_only {
        return bind((Ipv4Addr::LOCALHOST, 0).into());
    }
    bind((Ipv6Addr::UNSPECIFIED, 0).into()).or_else(|_| bind((Ipv4Addr::UNSPECIFIED, 0).into()))
}

fn unusable(descriptor: RawFd, rank: u32, error: &io::Error) -> Fault {
    let kind = match error.kind() {
        io::ErrorKind::TimedOut => FaultKind::Timeout,
        io::ErrorKind::InvalidData => FaultKind::Protocol,
        _ => FaultKind::Config,
    };
    let host = os::host_name();
    Fault::new(kind, format!("rank {rank} ({host}) cannot use PMI_FD={descriptor}: {error}"))
        .caused_by(error)
        .blaming(rank)
        .note("a wrapper may have closed it, or MPI or an earlier program may have used it up")
        .note("to do without it, set MASTER_ADDR and MASTER_PORT, or RINGWAY_RENDEZVOUS")
}

fn no_barrier(timer: &WaitTimer) -> Fault {
    deadline::timeout(timer.waited(), BARRIER)
        .note("likely cause: a rank has not started or has exited; the launcher does not say which")
        .note("look at the ranks' output; if one is only slow to start, raise RINGWAY_INIT_TIMEOUT")
}

fn no_advertisement(timer: &WaitTimer) -> Fault {
    deadline::timeout(timer.waited(), "rank 0")
        .blaming(0)
        .note("it has not given its address to the launcher")
        .note("look at its output; if it is only slow to start, raise RINGWAY_INIT_TIMEOUT")
}
