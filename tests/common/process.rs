//! What the kernel says a process holds, and forking one.

use std::collections::BTreeSet;
use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use nix::unistd::{ForkResult, Pid};

/// What each of its descriptors leads to, such as `socket:[4026]`.
pub fn descriptors(pid: u32) -> Vec<String> {
    let entries = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
    let targets = entries.filter_map(|entry| fs::read_link(entry.path()).ok());
    targets.map(|target| target.to_string_lossy().into()).collect()
}

/// A number from its `status` file: `Threads`, or in KiB `VmHWM` or `RssAnon`.
pub fn status(pid: u32, name: &str) -> usize {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    value.unwrap().split_whitespace().next().unwrap().parse().unwrap()
}

/// Whether this process has a thread of that name that sleeps in the kernel.
pub fn is_asleep(thread: &str) -> bool {
    let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
    let mut states = tasks.filter_map(|task| fs::read_to_string(task.path().join("stat")).ok());
    states.any(|state| state.contains(&format!("({thread}) S ")))
}

/// Where it listens for TCP connections.
pub fn listeners(pid: u32) -> Vec<SocketAddr> {
    const LISTENING: &str = "0A";
    sockets(pid, LISTENING).into_iter().map(|(local, _)| local).collect()
}

/// The ports at the other ends of its TCP connections.
pub fn remote_ports(pid: u32) -> BTreeSet<u16> {
    const ESTABLISHED: &str = "01";
    sockets(pid, ESTABLISHED).iter().map(|(_, remote)| remote.port()).collect()
}

/// The local and the remote address of each of its TCP sockets that is in `state`.
fn sockets(pid: u32, state: &str) -> Vec<(SocketAddr, SocketAddr)> {
    let own = descriptors(pid);
    let tables = ["tcp", "tcp6"].map(|name| fs::read_to_string(format!("/proc/{pid}/net/{name}")));
    let rows = tables.iter().flatten().flat_map(|table| table.lines().skip(1));
    rows.map(|row| row.split_whitespace().collect::<Vec<_>>())
        .filter(|row| row[3] == state && own.contains(&format!("socket:[{}]", row[9])))
        .map(|row| (address(row[1]), address(row[2])))
        .collect()
}

/// The port numbers of its [`listeners`].
pub fn ports(pid: u32) -> BTreeSet<u16> {
    listeners(pid).iter().map(SocketAddr::port).collect()
}

/// The kernel prints an address as 32-bit words, in the machine's byte order.
fn address(hex: &str) -> SocketAddr {
    let (ip, port) = hex.split_once(':').unwrap();
    let word = |at: usize| u32::from_str_radix(&ip[at..at + 8], 16).unwrap().to_ne_bytes();
    let bytes: Vec<u8> = (0..ip.len()).step_by(8).flat_map(word).collect();
    let ip = <[u8; 16]>::try_from(bytes).map_or_else(|_| word(0).into(), IpAddr::from);
    SocketAddr::new(ip, u16::from_str_radix(port, 16).unwrap())
}

/// Returns the child's pid in the parent, and `None` in the child.
#[allow(unsafe_code)]
pub fn fork() -> Option<Pid> {
    // SAFETY: the children use only the allocator, which libc keeps usable across a fork, stdin,
    // which no other thread locks, and the group, whose safety after a fork is what is under test.
    match unsafe { nix::unistd::fork() }.unwrap() {
        ForkResult::Parent { child } => Some(child),
        ForkResult::Child => None,
    }
}

/// This process's, of all threads, in user and kernel mode.
pub fn processor_time() -> Duration {
    let usage = getrusage(UsageWho::RUSAGE_SELF).unwrap();
    Duration::from_micros((usage.user_time() + usage.system_time()).num_microseconds() as u64)
}
