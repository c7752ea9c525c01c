//! `ringway run`, with shell scripts as ranks.

#![cfg(feature = "cli")]

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdout, Command, Output, Stdio};

use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

const RINGWAY: &str = env!("CARGO_BIN_EXE_ringway");

/// Leaves a child in the rank's group and an orphan in a session of its own, then says so.
const FAMILY: &str = "sleep 600 & (setsid sleep 600 &); echo ready";

fn run(ranks: usize, script: &str) -> Command {
    let mut command = Command::new(RINGWAY);
    command.args(["run", "--ranks", &ranks.to_string(), "--", "sh", "-c", script]);
    command
}

/// A shell that runs `script` with the launcher as `$0`.
fn shell(script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", script, RINGWAY]);
    command
}

fn sorted_lines(bytes: &[u8]) -> Vec<&str> {
    let mut lines: Vec<_> = str::from_utf8(bytes).unwrap().lines().collect();
    lines.sort_unstable();
    lines
}

#[track_caller]
fn assert_failed(output: &Output, code: i32, words: &[&str]) {
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(code), "{stderr}");
    for word in words {
        assert!(stderr.contains(word), "no {word:?} in: {stderr}");
    }
}

/// A running launcher, which takes its job along if the test fails.
struct Job {
    launcher: Child,
    stdout: Option<BufReader<ChildStdout>>,
}

impl Job {
    fn start(command: &mut Command) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut launcher = command.process_group(0).spawn().unwrap();
        Self { stdout: launcher.stdout.take().map(BufReader::new), launcher }
    }

    fn line(&mut self) -> String {
        let mut line = String::new();
        self.stdout.as_mut().unwrap().read_line(&mut line).unwrap();
        assert!(line.ends_with('\n'), "the output ended early");
        line.trim_end().to_owned()
    }

    fn await_ready(&mut self, ranks: usize) {
        (0..ranks).for_each(|_| assert!(self.line().ends_with("ready")));
    }

    /// Ends the `read` of rank 0.
    fn release(&mut self) {
        self.launcher.stdin.as_mut().unwrap().write_all(b"go\n").unwrap();
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.launcher.id() as i32)
    }

    fn wait(&mut self) -> Output {
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        if let Some(pipe) = &mut self.stdout {
            pipe.read_to_end(&mut stdout).unwrap();
        }
        self.launcher.stderr.as_mut().unwrap().read_to_end(&mut stderr).unwrap();
        Output { status: self.launcher.wait().unwrap(), stdout, stderr }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let _ = self.launcher.kill();
        let _ = self.launcher.wait();
    }
}

/// A FIFO that every process of a job holds open, so that it hangs up when the last has died.
struct Lifeline {
    folder: tempfile::TempDir,
    reader: std::os::fd::OwnedFd,
}

impl Lifeline {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let (path, mode) = (folder.path().join("lifeline"), nix::sys::stat::Mode::S_IRWXU);
        nix::unistd::mkfifo(&path, mode).unwrap();
        let reader = nix::fcntl::open(&path, OFlag::O_NONBLOCK | OFlag::O_CLOEXEC, mode).unwrap();
        Self { folder, reader }
    }

    fn start(&self, ranks: usize, script: &str) -> Job {
        let script = format!("exec 9>lifeline; {script}");
        Job::start(run(ranks, &script).current_dir(self.folder.path()))
    }

    fn all_died_within(&self, seconds: u16) -> bool {
        let mut fds = [PollFd::new(self.reader.as_fd(), PollFlags::POLLIN)];
        poll(&mut fds, seconds * 1000).unwrap() == 1
    }
}

#[test]
fn ranks_get_their_place_and_nothing_of_an_enclosing_job() {
    let script = "echo $RANK $WORLD_SIZE $LOCAL_RANK $LOCAL_WORLD_SIZE $MASTER_ADDR \
                  $RINGWAY_RENDEZVOUS $TORCHELASTIC_USE_AGENT_STORE $OTHER";
    let output = run(2, script)
        .env("RANK", "7")
        .env("RINGWAY_RENDEZVOUS", "tcp://127.0.0.1:1")
        .env("TORCHELASTIC_USE_AGENT_STORE", "True")
        .env("OTHER", "kept")
        .output()
        .unwrap();
    assert!(output.status.success() && output.stderr.is_empty());
    let expected = ["[0] 0 2 0 2 127.0.0.1 kept", "[1] 1 2 1 2 127.0.0.1 kept"];
    assert_eq!(sorted_lines(&output.stdout), expected);
}

#[test]
fn each_job_has_one_token_of_its_own() {
    let mut tokens = BTreeSet::from(["inherited".to_owned()]);
    for _ in 0..2 {
        let mut command = run(3, "echo $RINGWAY_TOKEN");
        let output = command.env("RINGWAY_TOKEN", "inherited").output().unwrap();
        tokens.extend(sorted_lines(&output.stdout).iter().map(|line| line[4..].to_owned()));
    }
    assert_eq!(tokens.len(), 3, "{tokens:?}");
}

#[test]
fn the_port_is_held_yet_open_to_a_listener() {
    use nix::sys::socket::{AddressFamily, SockFlag, SockType, SockaddrIn, bind, socket};
    use std::os::fd::AsRawFd;

    let mut job = Job::start(&mut run(1, "echo $MASTER_PORT; read go"));
    let port: u16 = job.line()[4..].parse().unwrap();
    let plain =
        socket(AddressFamily::Inet, SockType::Stream, SockFlag::SOCK_CLOEXEC, None).unwrap();
    let taken = bind(plain.as_raw_fd(), &SockaddrIn::new(127, 0, 0, 1, port));
    assert_eq!(taken, Err(nix::errno::Errno::EADDRINUSE));
    TcpListener::bind(("127.0.0.1", port)).unwrap();
    job.release();
    assert!(job.wait().status.success());
}

#[test]
fn streams_stay_apart_and_keep_any_bytes() {
    let output = run(1, r"printf 'a\377\000b\nlast'; printf oops >&2").output().unwrap();
    assert_eq!(output.stdout, b"[0] a\xff\0b\n[0] last\n");
    assert_eq!(output.stderr, b"[0] oops\n");
}

#[test]
fn busy_ranks_lose_and_mix_no_line() {
    let output = run(4, "seq 50000").output().unwrap();
    let stdout = str::from_utf8(&output.stdout).unwrap();
    for rank in 0..4 {
        let prefix = format!("[{rank}] ");
        let numbers = stdout.lines().filter_map(|line| line.strip_prefix(&prefix));
        assert!(numbers.map(|number| number.parse::<u32>().unwrap()).eq(1..=50000));
    }
}

#[test]
fn an_endless_line_is_cut_and_kept() {
    let output = run(1, "head -c 200000 /dev/zero").output().unwrap();
    let lengths: Vec<_> = sorted_lines(&output.stdout).iter().map(|line| line.len() - 4).collect();
    assert_eq!(lengths, [3392, 65536, 65536, 65536]);
}

#[test]
fn a_progress_bar_shows_while_the_rank_runs() {
    let mut job = Job::start(&mut run(1, r"printf '1/2\r2/2'; read go"));
    let mut shown = [0; 15];
    job.stdout.as_mut().unwrap().read_exact(&mut shown).unwrap();
    assert_eq!(&shown, b"[0] 1/2\r[0] 2/2");
    job.release();
    assert_eq!(job.wait().stdout, b"\n");
}

#[test]
fn a_closed_stdout_ends_the_job_quietly() {
    let mut job = Job::start(&mut run(2, "yes"));
    job.line();
    job.stdout = None;
    let output = job.wait();
    assert_eq!((output.status.code(), &output.stderr[..]), (Some(141), &b""[..]));
}

#[test]
fn output_that_is_lost_is_a_failure() {
    let full = std::fs::File::create("/dev/full").unwrap();
    let output = run(1, "echo result").stdout(full).output().unwrap();
    assert_failed(&output, 1, &["cannot write the output"]);
}

#[test]
fn a_stalled_reader_does_not_keep_the_job_from_ending() {
    let mut job = Job::start(&mut run(2, "yes"));
    job.line();
    kill(job.pid(), Signal::SIGTERM).unwrap();
    assert_eq!(job.launcher.wait().unwrap().code(), Some(143));
}

#[test]
fn a_failure_ends_every_process_and_gives_its_code() {
    let lifeline = Lifeline::new();
    let script = format!("{FAMILY}; [ $RANK = 0 ] || wait; read go; echo why >&2; exit 7");
    let mut job = lifeline.start(3, &script);
    job.await_ready(3);
    job.release();
    assert_failed(&job.wait(), 7, &["[0] why\nringway: rank 0 (pid ", "exited with code 7"]);
    assert!(lifeline.all_died_within(0));
}

#[test]
fn a_killed_rank_is_named_with_its_signal() {
    for (signal, code, name) in [("KILL", 137, "SIGKILL"), ("40", 168, "signal 40")] {
        let output = run(3, &format!("[ $RANK != 2 ] || kill -{signal} $$")).output().unwrap();
        assert_failed(&output, code, &["rank 2 (pid ", &format!("was killed by {name}")]);
    }
}

#[test]
fn with_keep_going_a_death_is_told_at_once_and_the_rest_decide() {
    let ranks = "[ $RANK = 0 ] || kill -KILL $$; read go; echo done; exit $CODE";
    for (last, code, verdict) in [(0, 0, ""), (7, 137, "code 7\nringway: no rank succeeded\n")] {
        let mut command =
            shell(&format!("exec $0 run --ranks 2 --keep-going sh -c '{ranks}' 2>&1"));
        let mut job = Job::start(command.env("CODE", last.to_string()));
        let news = job.line();
        assert!(news.starts_with("ringway: rank 1 (") && news.ends_with("by SIGKILL"), "{news}");
        job.release();
        let output = job.wait();
        let rest = String::from_utf8(output.stdout).unwrap();
        assert!(rest.starts_with("[0] done\n") && rest.ends_with(verdict), "{rest}");
        assert_eq!(output.status.code(), Some(code), "{rest}");
    }
}

#[test]
fn with_keep_going_a_signal_still_fails_the_job() {
    let ranks = "trap exit TERM; echo ready; sleep 600 & wait";
    let mut job =
        Job::start(&mut shell(&format!("exec $0 run --ranks 2 --keep-going sh -c '{ranks}'")));
    job.await_ready(2);
    kill(job.pid(), Signal::SIGTERM).unwrap();
    assert_failed(&job.wait(), 143, &["stopped by SIGTERM"]);
}

#[test]
fn signals_end_every_process() {
    for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGQUIT] {
        let lifeline = Lifeline::new();
        let mut job = lifeline.start(2, &format!("trap 'echo bye; exit' TERM; {FAMILY}; wait"));
        job.await_ready(2);
        kill(job.pid(), signal).unwrap();
        let output = job.wait();
        assert_failed(&output, 128 + signal as i32, &[signal.as_str()]);
        assert_eq!(sorted_lines(&output.stdout), ["[0] bye", "[1] bye"]);
        assert!(lifeline.all_died_within(0));
    }
}

#[test]
fn a_hangup_ends_the_job_unless_it_is_ignored() {
    for (disposition, code) in [("--default-signal=HUP", 129), ("--ignore-signal=HUP", 0)] {
        let script = format!("exec env {disposition} $0 run --ranks 1 sh -c 'echo ready; read go'");
        let mut job = Job::start(&mut shell(&script));
        job.await_ready(1);
        kill(job.pid(), Signal::SIGHUP).unwrap();
        if code == 0 {
            job.release();
        }
        assert_eq!(job.wait().status.code(), Some(code));
    }
}

#[test]
fn ranks_that_ignore_sigterm_are_killed() {
    let lifeline = Lifeline::new();
    let mut job = lifeline.start(2, &format!("trap '' TERM; {FAMILY}; wait"));
    job.await_ready(2);
    kill(job.pid(), Signal::SIGTERM).unwrap();
    assert_failed(&job.wait(), 143, &["SIGKILL after 3s"]);
    assert!(lifeline.all_died_within(0));
}

#[test]
fn nothing_outlives_a_killed_launcher() {
    let lifeline = Lifeline::new();
    let mut job = lifeline.start(2, &format!("trap '' TERM; {FAMILY}; wait"));
    job.await_ready(2);
    assert!(!lifeline.all_died_within(0));
    killpg(job.pid(), Signal::SIGKILL).unwrap();
    assert!(lifeline.all_died_within(60));
}

#[test]
fn nothing_outlives_a_job_that_succeeds() {
    let lifeline = Lifeline::new();
    assert!(lifeline.start(2, FAMILY).wait().status.success());
    assert!(lifeline.all_died_within(0));
}

#[test]
fn a_child_that_the_launcher_inherited_is_left_alone() {
    let script = "exec 3<&0; (read go <&3; echo survived) & exec $0 run --ranks 2 false </dev/null";
    let mut job = Job::start(&mut shell(script));
    let mut stdin = job.launcher.stdin.take().unwrap();
    assert_eq!(job.launcher.wait().unwrap().code(), Some(1));
    stdin.write_all(b"go\n").unwrap();
    assert_eq!(job.line(), "survived");
}

#[test]
fn bad_command_lines_are_explained() {
    for (script, code, words) in [
        ("$0 run --ranks 0 true", 2, "from 1 to 1024"),
        ("$0 run --ranks -1 true", 2, "from 1 to 1024"),
        ("$0 run --ranks 100000 true", 2, "from 1 to 1024"),
        ("$0 run --ranks 2", 2, "PROGRAM"),
        ("$0 run --ranks 2 -- no-such-program", 127, "\"no-such-program\""),
        ("$0 run --ranks 2 -- /dev/null", 126, "Permission denied"),
        ("ulimit -n 64; $0 run --ranks 100 true", 1, "ulimit -n 216"),
    ] {
        assert_failed(&shell(script).output().unwrap(), code, &[words]);
    }
}

fn with_restarts(restarts: &str, script: &str) -> Output {
    let arguments = ["run", "--ranks", "3", "--restarts", restarts, "--", "sh", "-c", script];
    Command::new(RINGWAY).args(arguments).output().unwrap()
}

#[test]
fn a_failed_rank_is_restarted_with_the_ports_of_the_others() {
    let folder = tempfile::tempdir().unwrap();
    let script = format!(
        "cd '{}'; if [ $RANK != 1 ]; then echo $RINGWAY_OWN_PORT > $RANK; until [ -e back ]; do sleep 0.01; done
         elif [ -z \"$RINGWAY_JOIN\" ]; then kill -KILL $$; else echo $RINGWAY_JOIN; touch back; fi",
        folder.path().display()
    );
    let output = with_restarts("1", &script);
    assert_failed(
        &output,
        0,
        &["rank 1 (pid", "was killed by SIGKILL; started it again", "(restart 1 of 1)"],
    );
    let port = |rank| std::fs::read_to_string(folder.path().join(rank)).unwrap().trim().to_owned();
    assert_eq!(
        sorted_lines(&output.stdout),
        [format!("[1] 127.0.0.1:{},127.0.0.1:{}", port("2"), port("0"))]
    );
}

#[test]
fn the_failure_after_the_last_restart_ends_the_job() {
    let output = with_restarts("2", "[ $RANK != 0 ] || { echo try; exit 7; }; exec sleep 600");
    assert_failed(&output, 7, &["(restart 2 of 2)", "ended the remaining processes"]);
    assert_eq!(sorted_lines(&output.stdout), ["[0] try"; 3]);
    assert_failed(&with_restarts("-1", "true"), 2, &["a number of restarts from 0"]);
}
