//! Starting the ranks: their environment, their pipes and their rendezvous port.

use std::fs::File;
use std::io::{self, IsTerminal, PipeReader, PipeWriter, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use nix::sys::resource::{Resource, getrlimit};
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrIn, sockopt};
use nix::unistd::Pid;

use super::{Job, sys};
use crate::command::failure::{Context, Failure};

/// Descriptors that the supervisor needs beside the two pipes of each rank.
const SPARE_DESCRIPTORS: u64 = 16;

/// The port of a job's rendezvous, and the token that tells the job from any other.
pub struct Rendezvous {
    port: u16,
    token: String,
    /// If ranks may be restarted, the port of each. Their newcomers look for the others there.
    own_ports: Vec<u16>,
    /// Bound with SO_REUSEADDR and never listening: the kernel hands these ports to nobody who asks
    /// for a free one, yet the ranks can bind them by number.
    _reservations: Vec<OwnedFd>,
}

impl Rendezvous {
    pub fn reserve(job: &Job) -> Result<Self, Failure> {
        let count = if job.restarts > 0 { 1 + job.ranks } else { 1 };
        let reserved: nix::Result<(Vec<_>, Vec<_>)> =
            (0..count).map(|_| bind_free_port()).collect();
        let (sockets, mut own_ports) = reserved.context("cannot reserve a port on 127.0.0.1")?;
        let token = random_token().context("cannot make a token from /dev/urandom")?;
        Ok(Self { port: own_ports.remove(0), token, own_ports, _reservations: sockets })
    }
}

/// The ends of a rank's pipes that its process writes to: stdout and stderr.
pub type Writers = [PipeWriter; 2];

pub struct Rank {
    pub pid: Pid,
    pub stdout: PipeReader,
    pub stderr: PipeReader,
}

/// Refuses a job whose pipes would run out halfway, when some ranks have begun their work.
pub fn check_descriptor_limit(job: &Job) -> Result<(), Failure> {
    // For a restart the supervisor also keeps the other ends of the pipes, and a port.
    let (ranks, each) = (job.ranks, if job.restarts > 0 { 5 } else { 2 });
    let (limit, _) = getrlimit(Resource::RLIMIT_NOFILE).context("cannot read `ulimit -n`")?;
    let needed = each * ranks as u64 + SPARE_DESCRIPTORS;
    if needed > limit {
        return Err(Failure::new(format!(
            "{ranks} ranks need {needed} open files and the limit is {limit}\n  \
             raise it with `ulimit -n {needed}`, or start fewer ranks"
        )));
    }
    Ok(())
}

pub fn start(job: &Job, rank: usize, rendezvous: &Rendezvous) -> Result<(Rank, Writers), Failure> {
    let pipe = || io::pipe().context(format_args!("cannot make a pipe for rank {rank}"));
    let ((stdout, stdout_writer), (stderr, stderr_writer)) = (pipe()?, pipe()?);
    let writers = [stdout_writer, stderr_writer];
    let pid = spawn(job, rank, rendezvous, &writers, false)?;
    Ok((Rank { pid, stdout, stderr }, writers))
}

/// Starts a process of `rank`. A restarted one joins the ranks that run.
pub fn spawn(
    job: &Job,
    rank: usize,
    rendezvous: &Rendezvous,
    [stdout, stderr]: &Writers,
    is_restart: bool,
) -> Result<Pid, Failure> {
    let copy = |pipe: &PipeWriter| {
        pipe.try_clone().context(format_args!("cannot pass a pipe to rank {rank}"))
    };
    let mut command = Command::new(&job.command[0]);
    command.args(&job.command[1..]).stdout(copy(stdout)?).stderr(copy(stderr)?).process_group(0);
    // Ranks are outside the terminal's job control, so a rank that read the terminal could take the shell's
    // input.
    if rank != 0 || io::stdin().is_terminal() {
        command.stdin(Stdio::null());
    }
    set_environment(&mut command, rank, job.ranks, rendezvous);
    if is_restart {
        let others =
            (1..job.ranks).map(|distance| rendezvous.own_ports[(rank + distance) % job.ranks]);
        command.env(
            "RINGWAY_JOIN",
            Vec::from_iter(others.map(|port| format!("127.0.0.1:{port}"))).join(","),
        );
    }
    sys::tie_to_this_thread(&mut command);

    let child = command.spawn().map_err(|error| cannot_start(job, rank, &error))?;
    Ok(Pid::from_raw(child.id() as i32))
}

fn set_environment(command: &mut Command, rank: usize, ranks: usize, rendezvous: &Rendezvous) {
    // These would send the ranks to an enclosing job.
    for (name, _) in std::env::vars_os() {
        let is_ours = ["RINGWAY_RENDEZVOUS", "RINGWAY_JOIN", "RINGWAY_OWN_PORT"]
            .iter()
            .any(|ours| name == *ours);
        if is_ours || name.as_encoded_bytes().starts_with(b"TORCHELASTIC_") {
            command.env_remove(name);
        }
    }
    command
        .env("RANK", rank.to_string())
        .env("LOCAL_RANK", rank.to_string())
        .env("WORLD_SIZE", ranks.to_string())
        .env("LOCAL_WORLD_SIZE", ranks.to_string())
        .env("MASTER_ADDR", "127.0.0.1")
        .env("MASTER_PORT", rendezvous.port.to_string())
        .env("RINGWAY_TOKEN", &rendezvous.token)
        .envs(rendezvous.own_ports.get(rank).map(|port| ("RINGWAY_OWN_PORT", port.to_string())));
}

/// The exit codes are those that a shell gives for a program that it cannot start.
fn cannot_start(job: &Job, rank: usize, error: &io::Error) -> Failure {
    let program = &job.command[0];
    let searched = !program.as_encoded_bytes().contains(&b'/');
    let (code, advice) = match error.kind() {
        io::ErrorKind::NotFound if searched => {
            (127, "\n  it is not on PATH; a program in this folder needs ./ before its name")
        }
        io::ErrorKind::NotFound => (127, ""),
        _ => (126, ""),
    };
    Failure::with_code(code, format!("cannot start {program:?} as rank {rank}: {error}{advice}"))
}

fn bind_free_port() -> nix::Result<(OwnedFd, u16)> {
    let fd = socket::socket(AddressFamily::Inet, SockType::Stream, SockFlag::SOCK_CLOEXEC, None)?;
    socket::setsockopt(&fd, sockopt::ReuseAddr, &true)?;
    socket::bind(fd.as_raw_fd(), &SockaddrIn::new(127, 0, 0, 1, 0))?;
    let port = socket::getsockname::<SockaddrIn>(fd.as_raw_fd())?.port();
    Ok((fd, port))
}

fn random_token() -> io::Result<String> {
    let mut bytes = [0; 16];
    File::open("/dev/urandom")?.read_exact(&mut bytes)?;
    Ok(format!("{:032x}", u128::from_ne_bytes(bytes)))
}
