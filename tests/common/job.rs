//! Ranks as real processes, on loopback.
//!
//! A rank is the test binary again, running only the current test. There the test runs up to its
//! job's [`run`](Job::run), [`start`](Job::start) or [`prepare`](Job::prepare), joins the world,
//! runs the body and exits. So a test may have many jobs, but only one body, which captures nothing:
//! hand it parameters with [`Job::env`] and [`parameter`].

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::panic::Location;
use std::process::{self, Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};
use std::{env, fmt, thread};

use nix::sys::signal::{Signal, kill};
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, SockaddrIn, sockopt};
use nix::unistd::Pid;
use ringway::{ErrorKind, Group};

use super::{DEADLINE, assert_mentions, only_tcp};

/// What every rank does. An error, from this or from joining, is kept for [`Exit::assert_error`].
pub type Body = fn(Group) -> ringway::Result<()>;

/// What a rank prints just before it joins the world.
pub const JOINING: &str = "joining the world";

/// Set in a rank, to the place in the source that started it.
const ORIGIN: &str = "TEST_JOB_ORIGIN";
/// A rank's exit code after an error of ringway's. A panic gives 101.
const FAILED: i32 = 3;

/// The description of a job.
pub struct Job {
    ranks: Vec<Launch>,
    quiet: bool,
    port: OwnedFd,
}

#[derive(Clone, Default)]
struct Launch {
    prefix: Vec<String>,
    variables: BTreeMap<String, String>,
}

impl Job {
    /// A job whose ranks inherit only `PATH`, and get `RANK`, `WORLD_SIZE` and `MASTER_*`.
    pub fn new(size: usize) -> Self {
        let (socket, port) = reserve_port();
        let job = Self { ranks: vec![Launch::default(); size], quiet: false, port: socket }
            .env("PATH", env::var("PATH").unwrap_or_default())
            .env("RINGWAY_TRANSPORT", if only_tcp() { "tcp" } else { "" })
            .env("RINGWAY_ENCRYPT", env::var("TEST_ENCRYPT").unwrap_or_default())
            .env("WORLD_SIZE", size)
            .env("MASTER_ADDR", "127.0.0.1")
            .env("MASTER_PORT", port);
        (0..size).fold(job, |job, rank| job.rank_env(rank, "RANK", rank))
    }

    /// The `MASTER_PORT` that it was made with.
    pub fn port(&self) -> u16 {
        socket::getsockname::<SockaddrIn>(self.port.as_raw_fd()).unwrap().port()
    }

    /// Sets a variable for all ranks.
    pub fn env(self, name: &str, value: impl fmt::Display) -> Self {
        (0..self.ranks.len()).fold(self, |job, rank| job.rank_env(rank, name, &value))
    }

    /// Sets a variable for one rank.
    pub fn rank_env(mut self, rank: usize, name: &str, value: impl fmt::Display) -> Self {
        self.ranks[rank].variables.insert(name.into(), value.to_string());
        self
    }

    /// Removes a variable from all ranks.
    pub fn unset(mut self, name: &str) -> Self {
        for launch in &mut self.ranks {
            launch.variables.remove(name);
        }
        self
    }

    /// Runs a rank through `prefix`, such as `ip netns exec NAME`. It must `exec` the rest of its
    /// arguments, so that signals reach the rank.
    pub fn wrap(mut self, rank: usize, prefix: &[&str]) -> Self {
        self.ranks[rank].prefix = prefix.iter().map(|&word| word.into()).collect();
        self
    }

    /// Shows a rank's output only if it fails, for a caller whose own output is not captured.
    pub fn quiet(mut self) -> Self {
        self.quiet = true;
        self
    }

    /// Runs all ranks to their end, and asserts that they succeed.
    #[track_caller]
    pub fn run(self, body: Body) -> Vec<Exit> {
        self.start(body).finish()
    }

    /// Spawns all ranks.
    #[track_caller]
    pub fn start(self, body: Body) -> Ranks {
        let mut ranks = self.prepare(body);
        (0..ranks.job.ranks.len()).for_each(|rank| ranks.spawn(rank));
        ranks
    }

    /// Spawns no rank yet.
    #[track_caller]
    pub fn prepare(self, body: Body) -> Ranks {
        let origin = Location::caller().to_string();
        if let Ok(wanted) = env::var(ORIGIN) {
            assert_eq!(origin, wanted, "a test can have only one body");
            drop(self);
            be_a_rank(body);
        }
        Ranks { job: self, origin, deadline: Instant::now() + DEADLINE, processes: BTreeMap::new() }
    }
}

/// A running job. Every wait panics at its deadline, and dropping it kills the ranks that are left.
pub struct Ranks {
    job: Job,
    origin: String,
    deadline: Instant,
    processes: BTreeMap<usize, Process>,
}

impl Ranks {
    pub fn spawn(&mut self, rank: usize) {
        let Launch { prefix, variables } = &self.job.ranks[rank];
        let binary = env::current_exe().unwrap();
        let mut words = prefix.iter().map(AsRef::as_ref).chain([binary.as_os_str()]);
        let test = thread::current().name().expect("a job belongs on a test's thread").to_owned();
        let mut child = Command::new(words.next().unwrap())
            .args(words)
            .args([&test, "--exact", "--include-ignored", "--nocapture", "--quiet"])
            .env_clear()
            .envs(variables)
            .env(ORIGIN, &self.origin)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let (sender, lines) = mpsc::channel();
        forward(child.stdout.take().unwrap(), STDOUT, sender.clone());
        forward(child.stderr.take().unwrap(), STDERR, sender);
        let process = Process { child, lines, output: Default::default() };
        assert!(self.processes.insert(rank, process).is_none(), "rank {rank} runs already");
    }

    /// Puts the deadline off, for a job that is meant to run long.
    pub fn allow(&mut self, more: Duration) {
        self.deadline += more;
    }

    pub fn pid(&self, rank: usize) -> u32 {
        self.processes[&rank].child.id()
    }

    /// The `MASTER_PORT` that a rank is given.
    pub fn master_port(&self, rank: usize) -> u16 {
        self.job.ranks[rank].variables["MASTER_PORT"].parse().unwrap()
    }

    pub fn signal(&self, rank: usize, signal: Signal) {
        kill(Pid::from_raw(self.pid(rank) as i32), signal).unwrap();
    }

    /// Lets a rank go on from [`pause`].
    pub fn resume(&self, rank: usize) {
        writeln!(self.processes[&rank].child.stdin.as_ref().unwrap()).unwrap();
    }

    /// Waits until a rank has printed a line that starts with `text`. The log does not count, and
    /// nor does the middle of a line, where an error may happen to use the same word.
    #[track_caller]
    pub fn wait_for(&mut self, rank: usize, text: &str) {
        while !self.processes[&rank].output[STDOUT].lines().any(|line| line.starts_with(text)) {
            assert!(self.read_line(rank), "rank {rank} ended without printing {text:?}");
        }
    }

    /// Waits until a rank has logged `text`.
    #[track_caller]
    pub fn wait_for_log(&mut self, rank: usize, text: &str) {
        while !self.processes[&rank].output[STDERR].contains(text) {
            assert!(self.read_line(rank), "rank {rank} ended without logging {text:?}");
        }
    }

    /// Waits until a rank, and any child that shares its output, has ended.
    #[track_caller]
    pub fn wait(&mut self, rank: usize) -> Exit {
        while self.read_line(rank) {}
        let mut process = self.processes.remove(&rank).unwrap();
        let [stdout, stderr] = std::mem::take(&mut process.output);
        let status = process.child.wait().unwrap();
        if !(self.job.quiet && status.success()) {
            println!("--- rank {rank}\n{stdout}{stderr}");
        }
        Exit { rank, status, stdout, stderr }
    }

    /// Waits for all ranks that are left, however they end.
    #[track_caller]
    pub fn wait_for_all(mut self) -> Vec<Exit> {
        let ranks: Vec<_> = self.processes.keys().copied().collect();
        ranks.into_iter().map(|rank| self.wait(rank)).collect()
    }

    /// Waits for all ranks that are left, and asserts that they succeed.
    #[track_caller]
    pub fn finish(self) -> Vec<Exit> {
        let exits = self.wait_for_all();
        for Exit { rank, status, stdout, .. } in &exits {
            assert!(status.success(), "rank {rank} ended with {status}");
            assert!(stdout.contains(JOINING), "rank {rank} never reached the job");
        }
        exits
    }

    /// Returns false at the end of the rank's output.
    #[track_caller]
    fn read_line(&mut self, rank: usize) -> bool {
        let process = self.processes.get_mut(&rank).unwrap();
        let left = self.deadline.checked_duration_since(Instant::now());
        match left.map(|left| process.lines.recv_timeout(left)) {
            Some(Ok((stream, line))) => process.output[stream].extend([&line, "\n"]),
            Some(Err(mpsc::RecvTimeoutError::Disconnected)) => return false,
            _ => panic!("the job's deadline passed while waiting for rank {rank}"),
        }
        true
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        for (rank, process) in &mut self.processes {
            let _ = process.child.kill();
            let _ = process.child.wait();
            let unread: String = process.lines.try_iter().map(|(_, line)| line + "\n").collect();
            println!("--- rank {rank}, killed\n{}{unread}", process.output.concat());
        }
    }
}

/// How a rank ended.
pub struct Exit {
    pub rank: usize,
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Exit {
    /// Asserts that the rank ended with an error of `kind` that mentions all of `parts`, and that
    /// none of its threads panicked.
    #[track_caller]
    pub fn assert_error(&self, kind: ErrorKind, parts: &[&str]) -> &Self {
        assert_eq!(self.status.code(), Some(FAILED), "rank {}: {}", self.rank, self.status);
        assert!(!self.stderr.contains("panicked"), "{}", self.stderr);
        assert_mentions(&self.stdout, &[&format!("error kind: {kind:?}\n")]);
        assert_mentions(self.stdout.split_once("error text: ").unwrap().1, parts);
        self
    }

    /// Asserts what `Error::rank` gave.
    #[track_caller]
    pub fn assert_blames(&self, culprit: usize) {
        assert_mentions(&self.stdout, &[&format!("error rank: Some({culprit})\n")]);
    }
}

/// Whether this process is a rank, on its way through the test to the job.
pub fn in_a_rank() -> bool {
    env::var_os(ORIGIN).is_some()
}

/// In a rank: a number that the test set with [`Job::env`].
pub fn parameter(name: &str) -> usize {
    env::var(name).unwrap().parse().unwrap()
}

/// In a rank: waits for [`Ranks::resume`], or for the end of the job.
pub fn pause() {
    io::stdin().read_line(&mut String::new()).unwrap();
}

const STDOUT: usize = 0;
const STDERR: usize = 1;

struct Process {
    child: Child,
    lines: Receiver<(usize, String)>,
    output: [String; 2],
}

fn be_a_rank(body: Body) -> ! {
    // Leaves no orphan even if the test's process is killed.
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL).unwrap();
    println!("{JOINING}");
    let Err(error) = Group::from_env().and_then(body) else { process::exit(0) };
    println!("error kind: {:?}\nerror rank: {:?}\nerror text: {error}", error.kind(), error.rank());
    process::exit(FAILED)
}

fn forward(pipe: impl Read + Send + 'static, stream: usize, lines: Sender<(usize, String)>) {
    thread::spawn(move || {
        let mut read = BufReader::new(pipe).lines().map_while(Result::ok);
        let _ = read.try_for_each(|line| lines.send((stream, line)));
    });
}

/// A socket that is bound but does not listen: the kernel hands its port to nobody else, yet rank 0
/// can listen on it, since both set `SO_REUSEADDR`.
fn reserve_port() -> (OwnedFd, u16) {
    let flags = SockFlag::SOCK_CLOEXEC;
    let socket = socket::socket(AddressFamily::Inet, SockType::Stream, flags, None).unwrap();
    socket::setsockopt(&socket, sockopt::ReuseAddr, &true).unwrap();
    socket::bind(socket.as_raw_fd(), &SockaddrIn::new(127, 0, 0, 1, 0)).unwrap();
    let port = socket::getsockname::<SockaddrIn>(socket.as_raw_fd()).unwrap().port();
    (socket, port)
}
