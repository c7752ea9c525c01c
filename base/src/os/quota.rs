//! The CPU quota of this process's cgroup.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use bincode::{Decode, Encode};

/// A limit on the processor time of all the processes in a cgroup.
#[derive(Clone, Copy, Debug, PartialEq, Encode, Decode)]
pub struct Quota {
    /// Tells the cgroup from the others of the running kernel.
    pub cgroup: u64,
    /// How many cores' worth of time they may use.
    pub cores: f32,
}

/// The tightest quota of this process's cgroup and those above it.
pub fn quota() -> Option<Quota> {
    quota_under(Path::new("/sys/fs/cgroup"), &fs::read_to_string("/proc/self/cgroup").ok()?)
}

/// A container may see only its own cgroup, as the root. The folders that it lacks are passed over.
fn quota_under(root: &Path, memberships: &str) -> Option<Quota> {
    let folders = memberships.lines().filter_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let mount = match controllers {
            "" => root.to_owned(),
            _ => root.join(controllers.split(',').find(|&controller| controller == "cpu")?),
        };
        Some(Path::new(path.trim_start_matches('/')).ancestors().map(move |path| mount.join(path)))
    });
    folders
        .flatten()
        .filter_map(|folder| quota_of(&folder))
        .min_by(|a, b| a.cores.total_cmp(&b.cores))
}

fn quota_of(folder: &Path) -> Option<Quota> {
    let files = ["cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"];
    let text =
        files.map(|name| fs::read_to_string(folder.join(name)).unwrap_or_default()).join(" ");
    let mut micros =
        text.split_whitespace().map(|word| word.parse::<f32>().ok().filter(|&micros| micros > 0.0));
    Some(Quota {
        cores: micros.next()?? / micros.next()??,
        cgroup: fs::metadata(folder).ok()?.ino(),
    })
}

#[test]
fn the_tightest_quota_is_found_in_either_version_of_cgroups() {
    let root = tempfile::tempdir().unwrap();
    let files = [
        ("job/cpu.max", "150000 100000\n"),
        ("job/step/cpu.max", "400000 100000\n"),
        ("job/step/task/cpu.max", "max 100000\n"),
        ("cpu/cpu.cfs_quota_us", "50000\n"),
        ("cpu/cpu.cfs_period_us", "100000\n"),
        ("cpu/free/cpu.cfs_quota_us", "-1\n"),
        ("cpu/free/cpu.cfs_period_us", "100000\n"),
    ];
    for (path, text) in files.map(|(path, text)| (root.path().join(path), text)) {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    let find = |memberships| quota_under(root.path(), memberships);
    assert_eq!(find("0::/job/step/task\n").map(|quota| quota.cores), Some(1.5));
    assert_eq!(find("0::/job/step/task\n"), find("0::/job/other\n"));
    assert_eq!(
        find("5:cpuset:/job\n4:cpu,cpuacct:/free/unseen\n").map(|quota| quota.cores),
        Some(0.5)
    );
    assert_eq!(find("0::/\n"), None);
}
