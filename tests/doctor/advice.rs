//! What is worth knowing, and leaves the exit code alone.

use std::io;
use std::os::unix::process::CommandExt;

use nix::sys::resource::{Resource, setrlimit};

use crate::job::{DoctorJob, cluster};

#[test]
#[allow(unsafe_code, reason = "it sets a child's limit")]
fn settings_mtus_and_limits_that_differ_are_pointed_out() {
    let Some(lab) = cluster(3, |host, n| if n == 3 { host.mtu(1400) } else { host }) else {
        return;
    };
    let job = DoctorJob::new(&lab, 1..=3).each(|rank, command| match rank {
        // SAFETY: it makes one system call, and allocates nothing.
        0 => unsafe {
            command
                .pre_exec(|| setrlimit(Resource::RLIMIT_NOFILE, 512, 512).map_err(io::Error::from))
        },
        1 => command.env("NCCL_IB_HCA", "mlx5_\x1b[2J"),
        _ => command,
    });
    job.run().assert(0, &["settings 2", "mtu 3", "limit 1"]).says(&[
        "advice: NCCL_IB_HCA differs: unset on node[01,03] and \"mlx5_\\u{1b}[2J\" on node02",
        "advice: the MTU of eth0 differs: 1500 on node[01-02] and 1400 on node03",
        "advice: `ulimit -Hn` is 512 on node01",
    ]);
}

#[test]
#[cfg(feature = "cuda")]
fn ranks_that_share_a_gpu_are_pointed_out() {
    let Some(lab) = cluster(2, |host, _| host) else { return };
    let job = DoctorJob::new(&lab, [1, 2, 1, 2]).each(|rank, command| {
        command.env("LD_LIBRARY_PATH", ringway_cuda_mock::folder());
        command.env("CUDA_VISIBLE_DEVICES", if rank % 2 == 0 { "0,1" } else { "1" })
    });
    job.run().assert(0, &["shared_gpu 2"]).says(&["ranks share a GPU on node02", "ranks 1 and 3"]);
}
