//! What `/proc` tells of this user's ranks on this host: where they listen, and their keys for the status.

use std::collections::{BTreeMap, HashSet};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;

use nix::unistd::geteuid;
use procfs::net::{TcpNetEntry, TcpState};
use procfs::process::{FDInfo, FDTarget, Process, all_processes};
use procfs::{ProcError, ProcResult};
use ringway_bootstrap::status_key;
use ringway_control::key::Key;

use crate::command::failure::Failure;

/// One address for each port that process `pid` listens on, and its keys.
pub fn rank(pid: i32) -> Result<(Vec<SocketAddr>, Vec<Key>), Failure> {
    let explain = |error| {
        Failure::new(match error {
            ProcError::NotFound(_) => {
                format!("there is no process {pid} on this host; an address is HOST:PORT")
            }
            ProcError::PermissionDenied(_) => {
                format!("may not look into process {pid}; ask as its user")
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
    Ok((ports.into_values().collect(), keys(&process)))
}

/// The keys of all this user's jobs that have a rank here.
pub fn all_keys() -> Vec<Key> {
    all_processes().into_iter().flatten().flatten().flat_map(|process| keys(&process)).collect()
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

fn keys(process: &Process) -> Vec<Key> {
    let holds_key = |fd: &FDInfo| matches!(&fd.target, FDTarget::MemFD(name) if name.starts_with(status_key::NAME));
    let is_ours = process.uid().is_ok_and(|uid| uid == geteuid().as_raw());
    let files =
        is_ours.then(|| process.fd()).into_iter().flatten().flatten().flatten().filter(holds_key);
    files
        .filter_map(|file| {
            status_key::read(Path::new(&format!("/proc/{}/fd/{}", process.pid, file.fd)))
        })
        .collect()
}
