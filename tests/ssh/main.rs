//! `--hosts` and `--hostfile`, through a real sshd.

#![cfg(feature = "cli")]

#[path = "../common/mod.rs"]
mod common;
#[path = "../lab/mod.rs"]
mod lab;

mod commands;
mod outages;
mod run;

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Output, Stdio};

use common::{assert_mentions, wait_until};
use lab::ssh::Ssh;
use lab::{Host, Lab};

const RINGWAY: &str = env!("CARGO_BIN_EXE_ringway");
const NODES: [&str; 3] = ["node1", "node2", "node3"];

/// A login host that reaches the nodes on `mgmt`, over which they do not reach each other. They do on `eth0`, and no name
/// resolves.
fn cluster() -> Option<Lab> {
    let node = |n| {
        let host = Host::new(format!("node{n}")).nic("mgmt", "mgmt", format!("10.9.0.{n}/24"));
        let host = host.filter(
            "input",
            "iifname mgmt ip saddr != 10.9.0.100 meta l4proto tcp reject with tcp reset",
        );
        host.nic("eth0", "lan", format!("10.0.0.{n}/24")).rate(100)
    };
    Lab::new((1..=3).map(node).chain([Host::new("login").nic("mgmt", "mgmt", "10.9.0.100/24")]))
}

fn start_ssh(lab: &Lab) -> Option<Ssh<'_>> {
    let hosts = [1, 2, 3].map(|n| (format!("node{n}"), format!("10.9.0.{n}")));
    Ssh::start(lab, "login", &hosts, Path::new(RINGWAY).parent().unwrap())
}

fn ringway(ssh: &Ssh<'_>, words: &str) -> Command {
    let mut command = ssh.command(RINGWAY);
    command.args(words.split(' ')).stdin(Stdio::null());
    command
}

/// Asserts the exit code, and returns stdout and then stderr.
#[track_caller]
fn finish(output: Output, code: i32, mentions: &[&str]) -> String {
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert_eq!(output.status.code(), Some(code), "{text}");
    assert_mentions(&text, mentions);
    text
}

fn wait_until_nothing_is_left(ssh: &Ssh<'_>) {
    wait_until("no process and no file is left", || {
        ssh.processes("login").is_empty()
            && NODES
                .iter()
                .all(|node| ssh.processes(node).is_empty() && ssh.litter(node).is_empty())
    });
}

/// A running launcher, which is killed if the test fails.
struct Launcher {
    child: Option<Child>,
    lines: Box<dyn Iterator<Item = String>>,
}

impl Launcher {
    /// Starts it, and waits for so many lines of output.
    fn start(command: &mut Command, lines: usize) -> Self {
        let mut child =
            command.process_group(0).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let output = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
        let mut launcher = Self { child: Some(child), lines: Box::new(output) };
        assert_eq!(launcher.lines.by_ref().take(lines).count(), lines, "{:?}", launcher.wait());
        launcher
    }

    fn signal(&self, signal: nix::sys::signal::Signal) {
        nix::sys::signal::killpg(
            nix::unistd::Pid::from_raw(self.child.as_ref().unwrap().id() as i32),
            signal,
        )
        .unwrap();
    }

    fn wait(&mut self) -> Output {
        let stdout = String::from_iter(self.lines.by_ref().map(|line| line + "\n")).into();
        Output { stdout, ..self.child.take().unwrap().wait_with_output().unwrap() }
    }
}

impl Drop for Launcher {
    fn drop(&mut self) {
        if let Some(child) = &mut self.child {
            let _ = (child.kill(), child.wait());
        }
    }
}
