//! What we ask of Linux about this host and this process.

mod exit;
pub mod fork;
mod inherited;
mod quota;

use std::io;
use std::os::unix::fs::MetadataExt;

pub use exit::at_exit;
pub use inherited::inherited_socket;
use nix::errno::Errno;
use nix::sched::{CpuSet, sched_getaffinity};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::Pid;
pub use quota::{Quota, quota};

use crate::codec::digest;
use crate::fault::{Fault, FaultKind};
use crate::text;

/// The kernel's name for this host. No resolver is asked.
pub fn host_name() -> String {
    let name = nix::unistd::gethostname().unwrap_or_default();
    text::printable(&name.to_string_lossy(), 64)
}

/// Identifiers of the running kernel and of this thread's network namespace. Without `/proc`, both are a hash of
/// the host's name.
pub fn identity() -> (u64, u64) {
    let boot = std::fs::read("/proc/sys/kernel/random/boot_id");
    let namespace = std::fs::metadata("/proc/thread-self/ns/net").map(|file| file.ino());
    let name = digest(host_name().as_bytes());
    (boot.map_or(name, |boot| digest(&boot)), namespace.unwrap_or(name))
}

/// An identifier of the namespace in which this process has its id, among those of the running kernel.
pub fn pid_namespace() -> Option<u64> {
    std::fs::metadata("/proc/self/ns/pid").ok().map(|file| file.ino())
}

/// The ids of this process's parent, of that one's, and so on.
pub fn ancestors() -> impl Iterator<Item = u32> {
    let parent = |pid: &u32| {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok())
    };
    std::iter::successors(Some(std::os::unix::process::parent_id()), parent)
        .take_while(|&pid| pid > 1)
}

/// The cores that this thread may run on.
pub fn cores() -> Vec<u16> {
    let set = sched_getaffinity(Pid::from_raw(0));
    let allowed = |&core: &u16| set.is_ok_and(|set| set.is_set(core.into()) == Ok(true));
    (0..CpuSet::count() as u16).filter(allowed).collect()
}

/// For how long this thread has waited for a core in all, or zero if the kernel does not say.
pub fn run_delay() -> std::time::Duration {
    let figures = std::fs::read_to_string("/proc/thread-self/schedstat").unwrap_or_default();
    let nanos = figures.split(' ').nth(1).and_then(|nanos| nanos.parse().ok());
    std::time::Duration::from_nanos(nanos.unwrap_or(0))
}

/// Bytes from the kernel's secure generator.
pub fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(bytes)
}

/// As [`random`], for a caller that returns faults.
pub fn random_or_fault<const N: usize>() -> Result<[u8; N], Fault> {
    random().map_err(|error| refused("draw a random number", &error))
}

/// The fault for an `error` from this host's kernel. `action` follows the word "cannot".
pub fn refused(action: &str, error: &io::Error) -> Fault {
    let fault =
        Fault::new(FaultKind::System, format!("cannot {action} on {}: {error}", host_name()))
            .caused_by(error);
    match getrlimit(Resource::RLIMIT_NOFILE) {
        Ok((limit, _)) if error.raw_os_error() == Some(Errno::EMFILE as i32) => fault.note(format!(
            "all {limit} file descriptors that this process may have are in use; raise `ulimit -n`"
        )),
        _ => fault,
    }
}

/// The most descriptors that this process could be allowed.
pub fn descriptor_limit() -> u64 {
    getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(_, hard)| hard)
}

/// Checks that `more` descriptors can be opened. The soft limit is raised only if it is in the way,
/// since programs that call `select` rely on it.
pub fn reserve_descriptors(more: u64) -> Result<(), Fault> {
    let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) else { return Ok(()) };
    // From Linux 6.2 on, the folder's size is the count.
    let size =
        std::fs::metadata("/proc/self/fd").ok().map(|folder| folder.len()).filter(|&size| size > 0);
    let list = || {
        Ok::<_, io::Error>((std::fs::read_dir("/proc/self/fd")?.count() as u64).saturating_sub(1))
    };
    let open = match size.map_or_else(list, Ok) {
        Ok(open) => open,
        Err(error) if error.raw_os_error() == Some(Errno::EMFILE as i32) => soft,
        Err(_) => 3,
    };
    let need = open + more;
    let raised = (soft + more).max(need).min(hard);
    if need <= soft || (need <= hard && setrlimit(Resource::RLIMIT_NOFILE, raised, hard).is_ok()) {
        return Ok(());
    }
    let text = format!(
        "too few file descriptors on {}: the limit is {hard}, and {need} are needed \
         ({open} in use and {more} for ringway)",
        host_name()
    );
    Err(Fault::new(FaultKind::System, text).note("raise `ulimit -n`"))
}
