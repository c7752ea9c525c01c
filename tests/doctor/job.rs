//! Running the command on a lab's hosts, and reading its report.

use std::fs;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

use crate::common::{assert_mentions, wait_until};
use crate::lab::{Host, Lab, MASTER_PORT};

/// `node01` and so on. Host n is at 10.0.0.n on `eth0`, and its name resolves to that address. The interface's rate is
/// limited, so that load on this machine does not make a host look slow.
pub fn node(n: usize, switch: &str) -> Host {
    let (name, address) = (format!("node{n:02}"), format!("10.0.0.{n}"));
    Host::new(&name)
        .resolves(&name, &address)
        .nic("eth0", switch, format!("{address}/24"))
        .rate(100)
}

/// A lab of so many such hosts, each with what `equip` adds.
pub fn cluster(count: usize, equip: impl Fn(Host, usize) -> Host) -> Option<Lab> {
    Lab::new((1..=count).map(|n| equip(node(n, "lan"), n)))
}

/// A second network.
pub fn with_fabric(host: Host, n: usize) -> Host {
    host.nic("ib0", "fabric", format!("10.13.0.{n}/24")).rate(200)
}

/// A job that is about to start, or has. Dropping it kills the ranks that are left.
pub struct DoctorJob {
    pub commands: Vec<Command>,
    pub children: Vec<Child>,
    pub folder: TempDir,
}

/// One rank's exit code and output, and the job's JSON report.
pub struct Outcome {
    pub code: i32,
    pub text: String,
    pub report: Value,
}

impl DoctorJob {
    /// One rank on each of the hosts with these numbers. They meet in a folder, which no network fault can block.
    pub fn new(lab: &Lab, hosts: impl IntoIterator<Item = usize>) -> Self {
        let (hosts, folder) = (Vec::from_iter(hosts), TempDir::new().unwrap());
        let command = |(rank, n): (usize, &usize)| {
            let mut command = lab.command(&format!("node{n:02}"), env!("CARGO_BIN_EXE_ringway"));
            let file = |name: String| fs::File::create(folder.path().join(name)).unwrap();
            command.env_clear().env("PATH", std::env::var("PATH").unwrap()).current_dir("/");
            command.env("RANK", rank.to_string()).env("WORLD_SIZE", hosts.len().to_string());
            command.env(
                "RINGWAY_RENDEZVOUS",
                format!("file://{}/rendezvous", folder.path().display()),
            );
            command.arg("doctor").arg("--json").arg(folder.path().join("report.json"));
            command
                .stdin(Stdio::null())
                .stdout(file(format!("{rank}.out")))
                .stderr(file(format!("{rank}.err")));
            command
        };
        Self {
            commands: hosts.iter().enumerate().map(command).collect(),
            children: Vec::new(),
            folder,
        }
    }

    /// Has them meet at rank 0 instead.
    pub fn at(self, address: &str) -> Self {
        self.each(|_, command| {
            command.env("RINGWAY_RENDEZVOUS", format!("tcp://{address}:{MASTER_PORT}"))
        })
    }

    pub fn each(mut self, change: impl Fn(usize, &mut Command) -> &mut Command) -> Self {
        self.commands.iter_mut().enumerate().for_each(|(rank, command)| _ = change(rank, command));
        self
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn start(mut self) -> Self {
        self.children = self.commands.iter_mut().map(|command| command.spawn().unwrap()).collect();
        self
    }

    /// Waits for all ranks, and returns what `rank` said.
    pub fn outcome(&mut self, rank: usize) -> Outcome {
        wait_until("all ranks have ended", || {
            self.children.iter_mut().all(|child| child.try_wait().unwrap().is_some())
        });
        let read = |name: &str| fs::read_to_string(self.file(name)).unwrap_or_default();
        let text = read(&format!("{rank}.out"));
        println!("{text}{}", read(&format!("{rank}.err")));
        let report = serde_json::from_str(&read("report.json")).unwrap_or_default();
        Outcome { code: self.children[rank].wait().unwrap().code().unwrap(), text, report }
    }

    /// Runs the job, in which only rank 0 should have anything to say.
    pub fn run(self) -> Outcome {
        let mut job = self.start();
        let outcome = job.outcome(0);
        for rank in 1..job.children.len() {
            assert_eq!(fs::read_to_string(job.file(&format!("{rank}.out"))).unwrap(), "");
            assert!(job.children[rank].wait().unwrap().success(), "rank {rank}");
        }
        outcome
    }
}

impl Drop for DoctorJob {
    fn drop(&mut self) {
        for child in &mut self.children {
            let _ = (child.kill(), child.wait());
        }
    }
}

impl Outcome {
    /// Asserts the exit code, and that the findings are just these: each as its kind and its hosts' numbers.
    #[track_caller]
    pub fn assert(&self, code: i32, findings: &[&str]) -> &Self {
        let number = |host: &Value| {
            self.report["hosts"][host.as_u64().unwrap() as usize]["name"].as_str().unwrap()[4..]
                .parse::<u32>()
                .unwrap()
        };
        let line = |finding: &Value| {
            let hosts = finding["hosts"]
                .as_array()
                .unwrap()
                .iter()
                .map(|host| format!(" {}", number(host)));
            format!("{}{}", finding["kind"].as_str().unwrap(), hosts.collect::<String>())
        };
        let found: Vec<_> =
            self.report["findings"].as_array().expect("a report").iter().map(line).collect();
        assert_eq!(
            (self.code, &found),
            (code, &findings.iter().map(|line| line.to_string()).collect())
        );
        self
    }

    #[track_caller]
    pub fn says(&self, parts: &[&str]) -> &Self {
        assert_mentions(&self.text, parts);
        self
    }
}
