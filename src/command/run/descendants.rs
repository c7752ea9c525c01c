//! Finding every process below this one, whatever group or session it has moved to.

use std::collections::HashMap;
use std::fs;

use nix::unistd::{Pid, getpid};
use procfs::process::all_processes;

/// Parents come before their children. `None` if /proc cannot tell.
pub fn list() -> Option<Vec<Pid>> {
    // In the /proc of another pid namespace, the same numbers mean other processes.
    if fs::read_link("/proc/self").ok()?.to_str()? != getpid().to_string() {
        return None;
    }
    let mut children: HashMap<Pid, Vec<Pid>> = HashMap::new();
    for stat in all_processes().ok()?.flatten().flat_map(|process| process.stat()) {
        children.entry(Pid::from_raw(stat.ppid)).or_default().push(Pid::from_raw(stat.pid));
    }
    let mut found = children.remove(&getpid()).unwrap_or_default();
    let mut next = 0;
    while let Some(parent) = found.get(next) {
        found.extend(children.remove(parent).unwrap_or_default());
        next += 1;
    }
    Some(found)
}
