//! Runs a test inside user, network, mount and pid namespaces of its own, laid out by `hosts.sh`.
//!
//! The test binary runs itself there, and launchers run it once more as each rank. The namespaces
//! have no route out, and the kernel ends all that is in them when the test ends or its time is up.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::{env, fs, thread};

use crate::common::DEADLINE;
use crate::rank;

/// Where rank 0 leaves its addresses, in the home folder.
pub const ADDRESS_FOLDER: &str = ".ringway-rendezvous";
/// `test` inside the namespaces, and `rank` under a launcher there.
const ROLE: &str = "TEST_ROLE";
const NAMESPACES: &str = "--net --mount --uts --ipc --pid --fork --kill-child --mount-proc";

/// Runs `test` on the host h1, in an empty folder, if all of `tools` are installed.
pub fn with(tools: &[&str], test: fn()) {
    match env::var(ROLE).as_deref() {
        Ok("rank") => rank::main(),
        Ok(_) => test(),
        Err(_) => match lacking(tools) {
            Some(what) => skip(&what),
            None => enter(),
        },
    }
}

/// Passes visibly, or fails in CI.
pub fn skip(lacking: &str) {
    let test = test_name();
    assert!(env::var_os("CI").is_none(), "{test} needs {lacking}; see .ci/tools.sh");
    // The harness captures `eprintln`, but not this.
    let line = format!("SKIPPED {test}: it needs {lacking}; see .ci/tools.sh\n");
    io::stderr().write_all(line.as_bytes()).unwrap();
}

/// Starts a shell command. In it, `$ONE_RANK` is a program that acts as [`rank::main`].
pub fn start(command: &str) -> Running {
    start_with_input(command, Stdio::null())
}

pub fn start_with_input(command: &str, input: Stdio) -> Running {
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("exec 2>&1\n{command}")]).env(ROLE, "rank");
    let child = shell.stdin(input).stdout(Stdio::piped()).spawn().unwrap();
    println!("$ {command}");
    Running(child)
}

/// Runs a shell command, and asserts that it succeeds.
#[track_caller]
pub fn run(command: &str) -> String {
    start(command).succeed()
}

/// Gives each host a second Ethernet, in one subnet that does not join them. The names node1 and node2 lead there.
pub fn split_the_named_network() {
    for n in [1, 2] {
        run(&format!(
            "echo 10.8.0.{n} node{n} >>hosts && ./on h{n} 'ip link add eth1 up type veth peer name \
             edge && ip link set edge up && ip address add 10.8.0.{n}/24 dev eth1'"
        ));
    }
}

pub struct Running(Child);

impl Running {
    /// Reads up to a line with `text`. The rest of the output is passed on as it comes.
    #[track_caller]
    pub fn wait_for(mut self, text: &str) {
        let lines = BufReader::new(self.0.stdout.take().unwrap()).lines();
        let mut lines = lines.map(Result::unwrap).inspect(|line| println!("{line}"));
        assert!(lines.any(|line| line.contains(text)), "it ended without printing {text:?}");
        thread::spawn(move || (lines.for_each(drop), self.0.wait()));
    }

    #[track_caller]
    pub fn succeed(self) -> String {
        let (succeeded, output) = self.finish();
        assert!(succeeded, "the command failed");
        output
    }

    #[track_caller]
    pub fn fail(self) -> String {
        let (succeeded, output) = self.finish();
        assert!(!succeeded, "the command succeeded");
        output
    }

    fn finish(mut self) -> (bool, String) {
        let lines = BufReader::new(self.0.stdout.take().unwrap()).lines();
        let lines = lines.map(Result::unwrap).inspect(|line| println!("{line}"));
        let output = lines.map(|line| line + "\n").collect();
        (self.0.wait().unwrap().success(), output)
    }
}

fn lacking(tools: &[&str]) -> Option<String> {
    let is_missing = |tool: &&&str| !search_path().iter().any(|folder| folder.join(tool).is_file());
    let basics = ["unshare", "nsenter", "timeout", "mount", "hostname", "ip"];
    if let Some(tool) = basics.iter().chain(tools).find(is_missing) {
        return Some(tool.to_string());
    }
    let probe = format!("unshare --map-root-user {NAMESPACES} ip link add type veth");
    let mut shell = Command::new("sh");
    let probe = shell.args(["-c", &probe]).env("PATH", env::join_paths(search_path()).unwrap());
    (!probe.output().unwrap().status.success()).then(|| "the right to make namespaces".into())
}

/// `PATH`, and where `.ci/tools.sh` puts things.
fn search_path() -> Vec<PathBuf> {
    let home = env::home_dir().unwrap_or_default().join(".cache");
    let cache = env::var_os("XDG_CACHE_HOME").map_or(home, PathBuf::from);
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path).chain(["/usr/sbin".into(), cache.join("ringway-tools/bin")]).collect()
}

fn enter() {
    let (binary, test) = (env::current_exe().unwrap(), test_name());
    let itself = format!("{} {test} --exact --nocapture --quiet", binary.display());
    let seconds = DEADLINE.as_secs();
    let script = format!(
        "exec 2>&1; echo; read -r mapped && \
         exec timeout --signal KILL {seconds} unshare {NAMESPACES} sh -c \"$0\" hosts.sh $ONE_RANK"
    );
    let mut child = Command::new("unshare")
        .args(["--user", "sh", "-c", &script, include_str!("hosts.sh")])
        .env_clear()
        .env("PATH", env::join_paths(search_path()).unwrap())
        .envs([("HOME", "/run/home"), ("TMPDIR", "/run/tmp"), ("USER", "root")])
        .envs([(ROLE, "test"), ("ONE_RANK", &itself)])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut stdout = child.stdout.take().unwrap();
    stdout.read_exact(&mut [0]).unwrap();
    map_to_root(child.id());
    writeln!(child.stdin.take().unwrap()).unwrap();
    let output = io::read_to_string(stdout).unwrap();
    let status = child.wait().unwrap();
    assert!(status.success() && output.contains("1 passed"), "{status}:\n{output}");
    print!("{output}");
}

/// As `unshare --map-root-user`, except that root keeps `setgroups`, which Slurm insists on.
fn map_to_root(pid: u32) {
    let (user, group) = (nix::unistd::geteuid(), nix::unistd::getegid());
    let write = |file, text: &str| fs::write(format!("/proc/{pid}/{file}"), text);
    write("uid_map", &format!("0 {user} 1")).unwrap();
    if !user.is_root() {
        write("setgroups", "deny").unwrap();
    }
    write("gid_map", &format!("0 {group} 1")).unwrap();
}

fn test_name() -> String {
    thread::current().name().expect("this belongs on a test's thread").into()
}
