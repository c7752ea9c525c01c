//! Describing hosts to the mock, and reading what it has logged.

use std::fmt::Display;
use std::fs;
use std::path::PathBuf;

use nix::sys::resource::{Resource, getrlimit};
use ringway::{Group, RailState, Result};
use tempfile::TempDir;

use crate::common::job::Job;
use crate::common::{MIB, check_all_reduce, skip};

pub struct Host {
    root: TempDir,
    number: u16,
}

/// An adapter's folder.
pub struct Adapter(PathBuf);

impl Host {
    pub fn new(number: u16) -> Self {
        Self { root: tempfile::tempdir().unwrap(), number }
    }

    /// A host whose adapters `mlx5_N` are in this order on the bus, and each on the switch of its place.
    pub fn with_rails(number: u16, names: impl IntoIterator<Item = u16>) -> Self {
        let host = Self::new(number);
        for (slot, name) in (0..).zip(names) {
            host.infiniband(&format!("mlx5_{name}"), slot).set("switch", slot);
        }
        host
    }

    /// Adds a 400 Gbit/s port. Its LID is its host's number in hundreds, and its `slot` on the bus.
    pub fn infiniband(&self, name: &str, slot: u16) -> Adapter {
        let (adapter, lid) = (self.adapter(name), 100 * self.number + slot);
        let device = self.root.path().join(format!("devices/0000:{:02x}:00.0", 0x18 + 16 * slot));
        fs::create_dir_all(&device).unwrap();
        fs::create_dir_all(&adapter.0).unwrap();
        std::os::unix::fs::symlink(device, adapter.0.join("device")).unwrap();
        adapter
            .set("provider", "mlx5")
            .set("ports/1/state", "4: ACTIVE")
            .set("ports/1/rate", "400 Gb/sec (4X NDR)")
            .set("ports/1/lid", format!("{lid:#x}"))
            .set("ports/1/gids/0", format!("fe80::c42:a103:0:{lid}"))
            .set("ports/1/pkeys/0", "0xffff")
    }

    /// Adds such a port for RoCE, whose one GID is the address that every rank here has.
    pub fn roce(&self, name: &str, slot: u16) -> Adapter {
        self.infiniband(name, slot).set("ports/1/lid", "0x0").gid(0, "127.0.0.1")
    }

    pub fn adapter(&self, name: &str) -> Adapter {
        Adapter(self.root.path().join("class/infiniband").join(name))
    }

    /// The words after the first in each line of the log that begins with `event`.
    pub fn log(&self, event: &str) -> Vec<Vec<String>> {
        let log = fs::read_to_string(self.root.path().join("log")).unwrap_or_default();
        let words = |line: &str| {
            Some(line.strip_prefix(event)?.split_whitespace().map(String::from).collect())
        };
        log.lines().filter_map(words).collect()
    }

    /// How many bytes have arrived by the writes whose device and length of region `picks` accepts.
    pub fn received(&self, picks: impl Fn(&str, usize) -> bool) -> usize {
        let number = |word: &String| word.parse::<usize>().unwrap();
        let writes = self.log("write");
        writes
            .iter()
            .filter(|words| picks(&words[0], number(&words[2])))
            .map(|words| number(&words[1]))
            .sum()
    }

    pub fn path(&self) -> impl Display {
        self.root.path().display()
    }
}

impl Adapter {
    /// Replaces a file in one step, since ranks may be reading it.
    pub fn set(self, file: &str, value: impl Display) -> Self {
        let (path, draft) = (self.0.join(file), self.0.join("draft"));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&draft, format!("{value}\n")).unwrap();
        fs::rename(draft, path).unwrap();
        self
    }

    pub fn gid(self, index: u8, ipv4: &str) -> Self {
        self.set(&format!("ports/1/gids/{index}"), format!("::ffff:{ipv4}"))
            .set(&format!("ports/1/gid_attrs/types/{index}"), "RoCE v2")
    }
}

/// A job that may use only verbs, with a rank on each of `hosts`.
pub fn job(hosts: &[&Host]) -> Job {
    let job = Job::new(hosts.len())
        .env("RINGWAY_TRANSPORT", "verbs")
        .env("RINGWAY_ENCRYPT", "")
        .env("LD_LIBRARY_PATH", ringway_verbs_mock::folder().display());
    (0..hosts.len()).fold(job, |job, rank| job.rank_env(rank, "SYSFS_PATH", hosts[rank].path()))
}

/// Whether a test of several rails or of registered buffers must be skipped. The mock locks nothing, but ranks keep
/// to the limit all the same.
pub fn lacks_locked_memory() -> bool {
    let is_low = getrlimit(Resource::RLIMIT_MEMLOCK).unwrap().0 < 8 * MIB as u64;
    if is_low {
        skip("it needs the usual `ulimit -l` of 8 MiB");
    }
    is_low
}

/// The paths of the rails to `peer` that are up.
pub fn rails(world: &Group, peer: usize) -> Result<Vec<String>> {
    let links = world.counters()?.links;
    let rails = links.into_iter().filter(|link| link.peer == peer).flat_map(|link| link.rails);
    Ok(rails.filter(|rail| rail.state == RailState::Up).map(|rail| rail.path).collect())
}

/// Checks sums of each size that is sent in another way, and prints the rails to the other of two ranks.
pub fn sum_and_show(world: Group) -> Result<()> {
    [0, 1, 20, 47, 1000, MIB]
        .into_iter()
        .try_for_each(|count| check_all_reduce(&world, count, 0))?;
    rails(&world, 1 - world.rank())?.iter().for_each(|path| println!("rail {path}"));
    world.barrier()?;
    world.close()
}

/// The rails that [`sum_and_show`] printed, up to their kind.
pub fn shown(stdout: &str) -> Vec<&str> {
    stdout.lines().filter_map(|line| line.strip_prefix("rail ")?.split(',').next()).collect()
}
