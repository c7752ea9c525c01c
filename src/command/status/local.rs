//! What `/proc` tells of a rank on this host: where it listens, and its token.
//!
//! A token is only ever taken from a process of our own user, for a port that it holds.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::net::{Ipv4Addr, SocketAddr};

use nix::unistd::geteuid;
use procfs::net::{TcpNetEntry, TcpState};
use procfs::process::{FDTarget, Process, all_processes};
use procfs::{ProcError, ProcResult};
use ringway_bootstrap::Variables;

use crate::command::failure::Failure;

pub const TOKEN: &str = "RINGWAY_TOKEN";

/// One address for each port that process `pid` listens on, and its token.
pub fn rank(pid: i32) -> Result<(Vec<SocketAddr>, Option<String>), Failure> {
    let explain = |error| {
        Failure::new(match error {
            ProcError::NotFound(_) => {
                format!("there is no process {pid} on this host; an address is HOST:PORT")
            }
            ProcError::PermissionDenied(_) => {
                format!("may not look into process {pid}; ask as its user, or at its address")
            }
            error => format!("cannot look into process {pid}: {error}"),
        })
    };
    let process = Process::new(pid).map_err(explain)?;
    let sockets = sockets(&process).map_err(explain)?;
    let mut ports = BTreeMap::new();
    for listener in listeners().filter(|listener| sockets.contains(&listener.inode)) {
        let mut address = listener.local_address;
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        if address.ip().is_loopback() || !ports.contains_key(&address.port()) {
            ports.insert(address.port(), address);
        }
    }
    if ports.is_empty() {
        return Err(Failure::new(format!(
            "process {pid} listens on no port in this network namespace\n  \
             give the process id of a rank itself, not of its launcher; a job of one has no port"
        )));
    }
    Ok((ports.into_values().collect(), token(&process)))
}

/// The token of the process that listens at `address`, if that is on loopback.
pub fn token_at(address: SocketAddr) -> Option<String> {
    let ip = Some(address.ip().to_canonical()).filter(|ip| ip.is_loopback())?;
    let takes_it =
        |at: SocketAddr| at.port() == address.port() && (at.ip() == ip || at.ip().is_unspecified());
    // The kernel too prefers the exact address to a wildcard.
    let listener = listeners()
        .filter(|listener| takes_it(listener.local_address))
        .min_by_key(|listener| listener.local_address.ip().is_unspecified())?;
    let holds_it = |process: &Process| sockets(process).is_ok_and(|s| s.contains(&listener.inode));
    token(&all_processes().ok()?.flatten().filter(is_ours).find(holds_it)?)
}

/// All in our network namespace. A host without IPv6 lacks that table.
fn listeners() -> impl Iterator<Item = TcpNetEntry> {
    let tables = [procfs::net::tcp(), procfs::net::tcp6()];
    tables.into_iter().flatten().flatten().filter(|entry| entry.state == TcpState::Listen)
}

/// By inode.
fn sockets(process: &Process) -> ProcResult<HashSet<u64>> {
    let inodes = process.fd()?.flatten().filter_map(|fd| match fd.target {
        FDTarget::Socket(inode) => Some(inode),
        _ => None,
    });
    Ok(inodes.collect())
}

fn is_ours(process: &Process) -> bool {
    process.uid().is_ok_and(|uid| uid == geteuid().as_raw())
}

/// As the rank itself would read it.
fn token(process: &Process) -> Option<String> {
    let environment = is_ours(process).then(|| process.environ())?.ok()?;
    let value = environment.get(OsStr::new(TOKEN))?.to_str()?;
    Variables::from_pairs([(TOKEN, value)]).text(TOKEN).ok()?
}
