//! Jobs on this host's RDMA ports, and what the kernel says of them.

use std::process::Command;
use std::{env, fs};

use ringway::{Group, Transport};

use crate::common::job::{Job, in_a_rank};

/// Whether this is the guest, whose devices the tests may rearrange.
pub fn in_guest() -> bool {
    env::var_os("SOFT_ROCE_GUEST").is_some()
}

/// A job that may use only verbs. In the guest, odd and even ranks have different devices.
pub fn job(size: usize) -> Job {
    let mut job = Job::new(size).env("RINGWAY_TRANSPORT", "verbs");
    for name in ["SOFT_ROCE_GUEST", "RINGWAY_HCA", "LD_LIBRARY_PATH"] {
        if let Ok(value) = env::var(name) {
            job = job.env(name, value);
        }
    }
    let ranks = (0..size).filter(|_| in_guest());
    ranks.fold(job, |job, rank| job.rank_env(rank, "RINGWAY_HCA", format!("rxe{}", rank % 2)))
}

/// The output of a shell's command, which must succeed.
#[track_caller]
pub fn shell(command: &str) -> String {
    let output = Command::new("sh").args(["-ec", command]).output().unwrap();
    assert!(output.status.success(), "{command}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// How many packets the guest's devices have received.
pub fn packets() -> u64 {
    packets_by_device().iter().sum()
}

pub fn packets_by_device() -> [u64; 2] {
    let read = |device| {
        fs::read_to_string(format!("/sys/class/infiniband/{device}/ports/1/hw_counters/rcvd_pkts"))
    };
    // The kernel otherwise gives figures that are up to 10 ms old.
    shell(
        "for file in /sys/class/infiniband/*/ports/1/hw_counters/lifespan; do echo 0 >$file; done",
    );
    ["rxe0", "rxe1"].map(|device| read(device).unwrap().trim().parse::<u64>().unwrap())
}

/// The kind and the path of the link to `peer`.
pub fn link(world: &Group, peer: usize) -> (Transport, String) {
    let links = world.counters().unwrap().links;
    let rail = &links.iter().find(|link| link.peer == peer).expect("a link").rails[0];
    (rail.transport, rail.path.clone())
}

/// A change to the guest, which is undone on drop.
pub struct Change(&'static str);

impl Change {
    pub fn new(make: &str, undo: &'static str) -> Option<Self> {
        assert!(in_guest(), "this test rearranges RDMA devices, and runs only in the guest");
        (!in_a_rank()).then(|| {
            let change = Self(undo);
            shell(make);
            change
        })
    }
}

impl Drop for Change {
    fn drop(&mut self) {
        shell(self.0);
    }
}
