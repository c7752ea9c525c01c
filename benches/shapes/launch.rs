//! The commands that start a contender's ranks on a cluster.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, thread};

use crate::cluster::Cluster;
use crate::contender::{Contender, Library};
use crate::lab::{Lab, MASTER_PORT};
use crate::programs::Programs;

/// The calls that `method.h` makes when a batch is a single call.
pub const CALLS: usize = 8;

const MPI_RING: &str =
    "--mca coll_tuned_use_dynamic_rules 1 --mca coll_tuned_allreduce_algorithm 5";

pub struct Launch<'a> {
    pub contender: Contender,
    pub cluster: &'a Cluster,
    pub lab: &'a Lab,
    pub programs: &'a Programs,
    /// An empty folder that all hosts see.
    pub scratch: &'a Path,
}

impl Launch<'_> {
    pub fn commands(&self) -> Vec<Command> {
        let ranks = 0..self.cluster.ranks;
        let mut commands = match self.contender.library {
            Library::Ringway => ranks.map(|rank| self.ringway(rank)).collect(),
            Library::Gloo => ranks.map(|rank| self.gloo(rank)).collect(),
            Library::Mpi => vec![self.mpirun()],
        };
        for command in &mut commands {
            command.args(["0", "all_reduce", &self.cluster.bytes.to_string()]);
        }
        commands
    }

    fn ringway(&self, rank: usize) -> Command {
        let mut command = self.as_rank(rank, &self.programs.ringway());
        command.env("MASTER_ADDR", self.cluster.host_of(0));
        command.env("MASTER_PORT", MASTER_PORT.to_string());
        command
    }

    fn gloo(&self, rank: usize) -> Command {
        let mut command = self.as_rank(rank, &self.programs.peer("python"));
        // Gloo wants as many interfaces on every host, and pairs them in order.
        command.env("GLOO_SOCKET_IFNAME", self.nics(self.cluster.common_nics()));
        command.arg(self.programs.gloo()).arg(self.scratch.join("gloo-store"));
        command
    }

    fn mpirun(&self) -> Command {
        let Cluster { hosts, ranks, .. } = *self.cluster;
        let slots = |host| format!("{}:{}", self.cluster.host_of(host), ranks / hosts);
        // Open MPI spins by default, which is ruinous when ranks share a core.
        let crowded = ranks > thread::available_parallelism().unwrap().get();
        let options = format!(
            "-n {ranks} --host {} --map-by node --bind-to none --allow-run-as-root \
             --mca mpi_yield_when_idle {} --mca pml ob1 --mca btl sm,tcp,self \
             --mca btl_tcp_if_include {} {}",
            Vec::from_iter((0..hosts).map(slots)).join(","),
            u8::from(crowded),
            self.nics(self.cluster.nics_of(0).len()),
            if self.contender.tuned { MPI_RING } else { "" },
        );
        let mut command = self.on_host_of(0, &self.programs.peer("mpirun"));
        command.args(options.split_whitespace());
        command.args(["--mca", "plm_rsh_agent"]).arg(self.remote_shell()).arg(self.programs.mpi());
        command
    }

    /// Writes a stand-in for ssh: `on HOST COMMAND...`.
    fn remote_shell(&self) -> PathBuf {
        let case = |host| {
            let name = self.cluster.host_of(host);
            // It is in the lab's user namespace already, and cannot enter that again.
            let prefix = self.lab.prefix(&name).join(" ").replace(" --user", "");
            format!("{name}) shift; exec {prefix} sh -c \"$*\";;\n")
        };
        let cases: String = (0..self.cluster.hosts).map(case).collect();
        let path = self.scratch.join("on");
        fs::write(&path, format!("#!/bin/sh\ncase $1 in\n{cases}esac\nexit 1\n")).unwrap();
        fs::set_permissions(&path, Permissions::from_mode(0o700)).unwrap();
        path
    }

    /// The first `count` interfaces, or the fastest alone for a tuned peer.
    fn nics(&self, count: usize) -> String {
        self.cluster.nics_of(0)[..if self.contender.tuned { 1 } else { count }].join(",")
    }

    fn as_rank(&self, rank: usize, program: &Path) -> Command {
        let mut command = self.on_host_of(rank, program);
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", self.cluster.ranks.to_string());
        command
    }

    /// It inherits no setting.
    fn on_host_of(&self, rank: usize, program: &Path) -> Command {
        let mut command = self.lab.command(&self.cluster.host_of(rank), program.to_str().unwrap());
        command.env_clear().envs(env::var_os("PATH").map(|path| ("PATH", path)));
        command.env("HOME", self.scratch).env("TMPDIR", self.scratch);
        command
    }
}
