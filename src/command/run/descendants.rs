//! Finding every process below this one, whatever group or session it has moved to.

use std::collections::HashMap;
use std::fs;

use nix::unistd::{Pid, getpid};

/// Parents come before their children. `None` if /proc cannot tell.
pub fn list() -> Option<Vec<Pid>> {
    // In the /proc of another pid namespace, the same numbers mean other processes.
    if fs::read_link("/proc/self").ok()?.to_str()? != getpid().to_string() {
        return None;
    }
    let mut children: HashMap<Pid, Vec<Pid>> = HashMap::new();
    for entry in fs::read_dir("/proc").ok()?.flatten() {
        if let Some(pid) = entry.file_name().to_str().and_then(parse_pid)
            && let Ok(stat) = fs::read(entry.path().join("stat"))
            && let Some(parent) = parent_in(&stat)
        {
            children.entry(parent).or_default().push(pid);
        }
    }
    let mut found = children.remove(&getpid()).unwrap_or_default();
    let mut next = 0;
    while let Some(parent) = found.get(next) {
        found.extend(children.remove(parent).unwrap_or_default());
        next += 1;
    }
    Some(found)
}

/// `stat` reads `PID (NAME) STATE PARENT ...`, and the name may hold any bytes.
fn parent_in(stat: &[u8]) -> Option<Pid> {
    let after_name = stat.rsplit(|&byte| byte == b')').next()?;
    parse_pid(str::from_utf8(after_name).ok()?.split_whitespace().nth(1)?)
}

fn parse_pid(text: &str) -> Option<Pid> {
    text.parse().ok().map(Pid::from_raw)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_cannot_pose_as_a_parent() {
        assert_eq!(parent_in(b"12 (a) S 1 \xff) R 34 12 0"), Some(Pid::from_raw(34)));
    }
}
