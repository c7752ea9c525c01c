//! The ranks that run on this host: their environment, their pipes and their processes.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::io::{self, IsTerminal, PipeReader, PipeWriter};
use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use bincode::{Decode, Encode};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use ringway_base::os;
use ringway_bootstrap::Placement;

use super::ports::Reservation;
use super::processes::{Collected, Processes};
use super::sys::{self, Reaped};
use super::{Job, Program, descendants, outcome};
use crate::command::INVOCATION;
use crate::command::failure::{Context, Failure};

/// Descriptors that the supervisor needs beside the two pipes of each rank.
const SPARE_DESCRIPTORS: u64 = 16;
/// These would send the ranks to an enclosing job.
const OF_ANOTHER_JOB: [&str; 4] =
    ["RINGWAY_RENDEZVOUS", "RINGWAY_JOIN", "RINGWAY_OWN_PORT", Placement::VARIABLE];
/// The most other ranks that a restarted one is told of.
const MAX_CONTACTS: usize = 1024;

/// One host's share of a job.
#[derive(Encode, Decode)]
pub struct Plan {
    pub(super) program: Program,
    pub ranks: Range<usize>,
    pub size: usize,
    /// What messages call the host, unless it is the launcher's.
    pub host: Option<String>,
    pub variables: Vec<(Vec<u8>, Vec<u8>)>,
    /// If ranks may be restarted, where each rank of the job listens. Their newcomers look for the others there.
    pub own_addresses: Vec<SocketAddr>,
}

/// The ends of a rank's stdout and stderr that the launcher reads.
pub type Pipes = [PipeReader; 2];

pub struct Local {
    plan: Plan,
    /// The ranks that have not been collected, whose ids therefore cannot have been reused.
    running: HashMap<Pid, usize>,
    /// If ranks may be restarted, the streams of each.
    streams: BTreeMap<usize, Streams>,
    _ports: Vec<Reservation>,
}

struct Streams {
    input: Option<OwnedFd>,
    outputs: [PipeWriter; 2],
}

impl Plan {
    pub fn set(&mut self, name: &str, value: impl ToString) {
        self.variables.push((name.into(), value.to_string().into()));
    }
}

/// A secret that tells a job from any other.
pub fn new_token() -> Result<String, Failure> {
    Ok(format!("{:032x}", u128::from_ne_bytes(os::random_or_fault().map_err(Failure::new)?)))
}

/// This process's input, if rank 0 should get it. Ranks are outside the terminal's job control, so a rank that read the
/// terminal could take the shell's input.
pub fn redirected_input() -> Option<OwnedFd> {
    Some(io::stdin()).filter(|stdin| !stdin.is_terminal())?.as_fd().try_clone_to_owned().ok()
}

impl Local {
    /// A job whose ranks are all on this host. None of them has started yet.
    pub fn whole(job: &Job, ranks: usize) -> Result<Self, Failure> {
        check_descriptor_limit(ranks, job.restarts > 0)?;
        let ports = Reservation::several(
            Ipv4Addr::LOCALHOST,
            if job.restarts > 0 { 1 + ranks } else { 1 },
        )?;
        let own_addresses =
            ports[1..].iter().map(|own| (Ipv4Addr::LOCALHOST, own.port).into()).collect();
        let program = job.program.clone();
        let mut plan = Plan {
            program,
            ranks: 0..ranks,
            size: ranks,
            host: None,
            variables: Vec::new(),
            own_addresses,
        };
        plan.set("MASTER_ADDR", Ipv4Addr::LOCALHOST);
        plan.set("MASTER_PORT", ports[0].port);
        plan.set("RINGWAY_TOKEN", new_token()?);
        Ok(Self::new(plan, ports))
    }

    pub fn new(plan: Plan, ports: Vec<Reservation>) -> Self {
        Self { plan, running: HashMap::new(), streams: BTreeMap::new(), _ports: ports }
    }

    pub fn start(&mut self, rank: usize, input: Option<OwnedFd>) -> Result<Pipes, Failure> {
        let pipe =
            || io::pipe().context(format_args!("cannot make a pipe for {}", self.name(rank)));
        let ((stdout, stdout_writer), (stderr, stderr_writer)) = (pipe()?, pipe()?);
        let streams = Streams { input, outputs: [stdout_writer, stderr_writer] };
        self.running.insert(self.spawn(rank, &streams, false)?, rank);
        if !self.plan.own_addresses.is_empty() {
            self.streams.insert(rank, streams);
        }
        Ok([stdout, stderr])
    }

    fn name(&self, rank: usize) -> String {
        self.plan
            .host
            .as_ref()
            .map_or(format!("rank {rank}"), |host| format!("rank {rank} on {host}"))
    }

    /// Starts a process of `rank`. A restarted one joins the ranks that run.
    fn spawn(&self, rank: usize, streams: &Streams, is_restart: bool) -> Result<Pid, Failure> {
        let mut command = self.command()?;
        let mut pass_streams = || -> io::Result<_> {
            let input = streams.input.as_ref().map(OwnedFd::try_clone).transpose()?;
            command.stdin(input.map_or(Stdio::null(), Stdio::from));
            command.stdout(streams.outputs[0].try_clone()?).stderr(streams.outputs[1].try_clone()?);
            Ok(())
        };
        pass_streams().context(format_args!("cannot pass a pipe to {}", self.name(rank)))?;
        self.set_environment(command.process_group(0), rank);
        if is_restart {
            let Plan { size, own_addresses, .. } = &self.plan;
            let others = (1..*size)
                .take(MAX_CONTACTS)
                .map(|distance| own_addresses[(rank + distance) % size].to_string());
            command.env("RINGWAY_JOIN", Vec::from_iter(others).join(","));
        }
        sys::tie_to_this_thread(&mut command);
        let child = command
            .spawn()
            .map_err(|error| cannot_start(command.get_program(), &self.name(rank), &error))?;
        Ok(Pid::from_raw(child.id() as i32))
    }

    fn command(&self) -> Result<Command, Failure> {
        let Program { is_ringway, words } = &self.plan.program;
        let mut line = if *is_ringway {
            INVOCATION.get().expect("`main` has set it").interpreter.clone()
        } else {
            Vec::new()
        };
        if *is_ringway && line.is_empty() {
            line.push(
                std::env::current_exe().context("cannot find this program's own file")?.into(),
            );
        }
        line.extend(words.iter().map(|word| OsStr::from_bytes(word).into()));
        let (program, args) =
            line.split_first().ok_or(Failure::new("there is no program to run"))?;
        let mut command = Command::new(program);
        command.args(args);
        Ok(command)
    }

    fn set_environment(&self, command: &mut Command, rank: usize) {
        let Plan { ranks, size, variables, own_addresses, .. } = &self.plan;
        for (name, _) in std::env::vars_os().filter(|(name, _)| is_of_another_job(name)) {
            command.env_remove(name);
        }
        command
            .envs(
                variables
                    .iter()
                    .map(|(name, value)| (OsStr::from_bytes(name), OsStr::from_bytes(value))),
            )
            .env("RANK", rank.to_string())
            .env("LOCAL_RANK", (rank - ranks.start).to_string())
            .env("WORLD_SIZE", size.to_string())
            .env("LOCAL_WORLD_SIZE", ranks.len().to_string())
            .envs(own_addresses.get(rank).map(|own| ("RINGWAY_OWN_PORT", own.port().to_string())));
    }
}

impl Processes for Local {
    fn collect(&mut self, child: Option<Pid>) -> Collected {
        loop {
            let (pid, status) = match sys::reap(child) {
                Reaped::Child(pid, status) => (pid, status),
                Reaped::StillRunning => return Collected::StillRunning,
                Reaped::NoChildren => return Collected::NoneLeft,
            };
            if let Some(rank) = self.running.remove(&pid) {
                let failure =
                    (!status.success()).then(|| outcome::of_process(&self.name(rank), pid, status));
                return Collected::Rank(rank, failure);
            }
        }
    }

    fn restart(&mut self, rank: usize) -> Result<String, Failure> {
        let streams = self
            .streams
            .get(&rank)
            .ok_or_else(|| Failure::new(format!("{} has never started", self.name(rank))))?;
        let pid = self.spawn(rank, streams, true)?;
        self.running.insert(pid, rank);
        Ok(format!("as pid {pid}"))
    }

    fn signal(&mut self, signals: &[Signal]) -> bool {
        let everyone = descendants::list();
        let mut any = false;
        for &signal in signals {
            let sent = match &everyone {
                Some(pids) => pids.iter().filter(|&&pid| kill(pid, signal).is_ok()).count(),
                None => self.running.keys().filter(|&&pid| killpg(pid, signal).is_ok()).count(),
            };
            any |= sent > 0;
        }
        any
    }
}

pub fn is_of_another_job(name: &OsStr) -> bool {
    OF_ANOTHER_JOB.iter().any(|ours| name == *ours) || name.as_bytes().starts_with(b"TORCHELASTIC_")
}

/// Refuses ranks whose pipes would run out halfway, when some have begun their work.
pub fn check_descriptor_limit(ranks: usize, may_restart: bool) -> Result<(), Failure> {
    // For a restart the supervisor also keeps the other ends of the pipes, and a port.
    let (limit, _) = getrlimit(Resource::RLIMIT_NOFILE).context("cannot read `ulimit -n`")?;
    let needed = if may_restart { 5 } else { 2 } * ranks as u64 + SPARE_DESCRIPTORS;
    if needed > limit {
        return Err(Failure::new(format!(
            "{ranks} ranks need {needed} open files and the limit is {limit}\n  \
             raise it with `ulimit -n {needed}`, or start fewer ranks"
        )));
    }
    Ok(())
}

/// The exit codes are those that a shell gives for a program that it cannot start.
fn cannot_start(program: &OsStr, rank: &str, error: &io::Error) -> Failure {
    let searched = !program.as_bytes().contains(&b'/');
    let (code, advice) = match error.kind() {
        io::ErrorKind::NotFound if searched => {
            (127, "\n  it is not on PATH; a program in this folder needs ./ before its name")
        }
        io::ErrorKind::NotFound => (127, ""),
        _ => (126, ""),
    };
    Failure::with_code(code, format!("cannot start {program:?} as {rank}: {error}{advice}"))
}
