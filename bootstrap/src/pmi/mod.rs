//! Learning where rank 0 is from a launcher's process management interface.
//!
//! Rank 0 publishes its addresses, a port that the kernel chose and a random label. The others look
//! that up, and then all meet at rank 0's ordinary store. This uses PMI's name service. Its
//! key-value store shows a value only after a barrier of all ranks, where one missing rank would
//! hold up the rest with nobody able to name it.
//!
//! A launcher holds one conversation with a process, so the outcome is kept for later groups.

mod notice;
mod wire;

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::RawFd;
use std::sync::OnceLock;
use std::time::Duration;
use std::{io, thread};

use ringway_base::{Fault, FaultKind, Log, digest, os, text};
use ringway_transport::interface;
use socket2::{Domain, Socket, Type};

use self::notice::Notice;
use self::wire::Launcher;
#[cfg(fuzzing)]
pub use self::{notice::fuzz_notice, wire::fuzz_reply};
use crate::clock::{Backoff, Vigil};
use crate::{Launch, RendezvousAddress};

/// Where, and under which label, the ranks of this process's job meet.
pub struct Invitation {
    pub rendezvous: RendezvousAddress,
    pub job_label: String,
    /// Rank 0's hold on the port, between one group and the next.
    _reservation: Option<Socket>,
}

/// Asks the launcher behind `descriptor`, unless this process has done so before.
pub fn invitation(
    descriptor: RawFd,
    launch: &Launch,
    timeout: Duration,
    log: &Log,
) -> Result<&'static Invitation, Fault> {
    static OUTCOME: OnceLock<Result<Invitation, Fault>> = OnceLock::new();
    let outcome = OUTCOME.get_or_init(|| converse(descriptor, launch, Vigil::new(timeout), log));
    outcome.as_ref().map_err(Fault::clone)
}

fn converse(
    descriptor: RawFd,
    launch: &Launch,
    mut vigil: Vigil,
    log: &Log,
) -> Result<Invitation, Fault> {
    let failed = |error| unusable(descriptor, launch.rank, &error);
    let mut launcher = Launcher::greet(descriptor, vigil.deadline).map_err(failed)?;
    // Several jobs may share a name server.
    let name = format!("ringway-{:x}", digest(launcher.job_name().map_err(failed)?.as_bytes()));
    let own = if launch.one_host { Vec::new() } else { interface::discover()? };
    // Like any rendezvous, this one is not bound by the user's choice of interfaces.
    let own = interface::Policy::default().select(own, false).addresses;
    let (notice, reservation) = if launch.rank == 0 {
        let (socket, port) = reserve_port(launch.one_host)
            .map_err(|error| os::refused("choose a port for the rendezvous", &error))?;
        let label = os::random().map_err(|error| os::refused("draw a random number", &error))?;
        let usable = own.iter().filter(|address| address.unused.is_none());
        let addresses = usable.map(|address| address.endpoint.ip);
        let notice = Notice::new(u64::from_le_bytes(label), port, addresses);
        launcher.publish(&name, &notice.to_string()).map_err(failed)?;
        (notice, Some(socket))
    } else {
        let notice = await_notice(&mut launcher, &name, &mut vigil, log).map_err(failed)?;
        (notice.ok_or_else(|| no_notice(&vigil))?, None)
    };
    let rendezvous = match (launch.one_host, launch.rank) {
        (true, _) => {
            RendezvousAddress::Tcp { host: Ipv4Addr::LOCALHOST.to_string(), port: notice.port }
        }
        // Its messages should show the addresses that the others were given.
        (false, 0) => RendezvousAddress::Published { addresses: notice.targets(&[]) },
        (false, _) => RendezvousAddress::Published { addresses: notice.targets(&own) },
    };
    let job_label = format!("pmi {:x}", notice.label);
    Ok(Invitation { rendezvous, job_label, _reservation: reservation })
}

/// Rank 0's notice, or `None` at the deadline.
fn await_notice(
    launcher: &mut Launcher,
    name: &str,
    vigil: &mut Vigil,
    log: &Log,
) -> io::Result<Option<Notice>> {
    let mut pause = Backoff::millis(5, 1_000);
    loop {
        if let Some(text) = launcher.look_up(name)? {
            let malformed = || io::Error::new(io::ErrorKind::InvalidData, "a malformed address");
            return Notice::parse(&text).map(Some).ok_or_else(malformed);
        }
        if vigil.deadline.has_passed() {
            return Ok(None);
        }
        if vigil.should_warn() {
            let waited = text::duration(vigil.waited());
            log.warn(format_args!("start-up has waited {waited} for rank 0 to give its address"));
        }
        thread::sleep(pause.step().min(vigil.quiet()));
    }
}

/// A socket that is bound but does not listen. The kernel draws its port for nobody else, yet the
/// store can listen there, since both set `SO_REUSEADDR`.
fn reserve_port(loopback_only: bool) -> io::Result<(Socket, u16)> {
    let bind = |address: SocketAddr| {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.bind(&address.into())?;
        // Only now, or the kernel might draw a port that another such socket holds.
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
        .blaming(rank)
        .note("a wrapper may have closed it, or MPI or an earlier program may have used it up")
        .note("to do without it, set MASTER_ADDR and MASTER_PORT, or RINGWAY_RENDEZVOUS")
}

fn no_notice(vigil: &Vigil) -> Fault {
    let waited = text::duration(vigil.waited());
    Fault::new(FaultKind::Timeout, format!("start-up timed out after {waited}, waiting for rank 0"))
        .blaming(0)
        .note("it has not given its address to the launcher")
        .note("look at its output; if it is only slow to start, raise RINGWAY_INIT_TIMEOUT")
}
