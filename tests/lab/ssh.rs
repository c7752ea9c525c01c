//! A real sshd on each of a lab's hosts, and a user whose `~/.ssh/config` leads to them.
//!
//! The hosts cannot see the folder of the command under test, so nothing is installed on them.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

use super::{Lab, skip};

/// Dropping it ends every process on the hosts that have an sshd, since all come from that.
pub struct Ssh<'a> {
    lab: &'a Lab,
    launcher: String,
    home: TempDir,
    daemons: Vec<(String, Child)>,
}

impl<'a> Ssh<'a> {
    /// Starts sshd on `hosts`, each of which is given with the address that its name stands for in the configuration.
    pub fn start(
        lab: &'a Lab,
        launcher: &str,
        hosts: &[(String, String)],
        hidden: &Path,
    ) -> Option<Self> {
        if lab.shell(launcher, "command -v ssh >/dev/null && command -v sshd || true").is_empty() {
            skip("this cluster takes ssh and sshd");
            return None;
        }
        let mut ssh = Self {
            lab,
            launcher: launcher.into(),
            home: TempDir::new().unwrap(),
            daemons: Vec::new(),
        };
        let home = ssh.home().display().to_string();
        let aliases =
            hosts.iter().map(|(name, address)| format!("Host {name}\n HostName {address}\n"));
        let client = "Host *\n User tester\n Port 2200\n StrictHostKeyChecking accept-new\n";
        fs::create_dir(ssh.home().join(".ssh")).unwrap();
        fs::write(ssh.home().join(".ssh/config"), String::from_iter(aliases) + client).unwrap();
        // As a start-up file may, the login shell prints a line of its own.
        fs::write(ssh.home().join("shell"), "#!/bin/sh\necho Welcome\nexec /bin/sh \"$@\"\n")
            .unwrap();
        fs::write(
            ssh.home().join("passwd"),
            format!("root:*:0:0::{home}:/bin/sh\ntester:*:1000:1000::{home}:{home}/shell\n"),
        )
        .unwrap();
        let accounts =
            format!("mount -n --bind {home}/passwd /etc/passwd; mount -n -t tmpfs none /etc/ssh");
        let keys =
            "for key in id_ed25519 host; do ssh-keygen -q -t ed25519 -N '' -f .ssh/$key; done";
        lab.shell(
            launcher,
            &format!("{accounts}; cd {home}; chmod 700 shell; chmod 600 .ssh/config; {keys}"),
        );
        for (name, _) in hosts {
            lab.shell(
                name,
                &format!(
                    "{accounts}; mount -n -t tmpfs none {}; mkdir {home}/tmp-{name}",
                    hidden.display()
                ),
            );
            let sshd = lab.shell(name, "command -v sshd");
            // As root, sshd would change to users that the lab's namespace does not have.
            let mut command = lab.command(name, "unshare");
            command.args([
                "--map-user=1000",
                "--map-group=1000",
                "setpriv",
                "--pdeathsig=KILL",
                sshd.trim(),
            ]);
            command.args([
                "-D",
                "-e",
                "-f",
                "/dev/null",
                "-p",
                "2200",
                "-h",
                &format!("{home}/.ssh/host"),
            ]);
            let options = [
                "AuthorizedKeysFile=.ssh/id_ed25519.pub",
                "StrictModes=no",
                "PidFile=none",
                "AddressFamily=inet",
                &format!("SetEnv=TMPDIR={home}/tmp-{name}"),
            ];
            command.args(options.iter().flat_map(|option| ["-o", option]));
            let mut child = command.stdin(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
            let mut log =
                BufReader::new(child.stderr.take().unwrap()).lines().map_while(Result::ok);
            ssh.daemons.push((name.clone(), child));
            let first = log.next().unwrap_or_default();
            assert!(first.contains("listening"), "sshd on {name}: {first}");
            std::thread::spawn(move || log.count());
        }
        Some(ssh)
    }

    /// The user's home folder, which all hosts share.
    pub fn home(&self) -> &Path {
        self.home.path()
    }

    /// A program to run as the user, on the launcher's host.
    pub fn command(&self, program: &str) -> Command {
        let mut command = self.lab.command(&self.launcher, program);
        command.env_clear().env("PATH", std::env::var("PATH").unwrap()).env("HOME", self.home());
        command
    }

    /// The processes on `host` that are neither its sshd nor the lab's, each with its command line.
    pub fn processes(&self, host: &str) -> Vec<(u32, String)> {
        let holder = self.lab.host(host).pid();
        let network = |pid: u32| fs::read_link(format!("/proc/{pid}/ns/net")).ok();
        let is_daemon =
            |pid| pid == holder || self.daemons.iter().any(|(_, child)| child.id() == pid);
        let pids = fs::read_dir("/proc")
            .unwrap()
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        let line = |pid| {
            Some(
                String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/cmdline")).ok()?)
                    .replace('\0', " "),
            )
        };
        let ours = pids.filter(|&pid| network(pid) == network(holder) && !is_daemon(pid));
        ours.filter_map(|pid| Some((pid, line(pid)?))).collect()
    }

    /// What is in the temporary folder of `host`.
    pub fn litter(&self, host: &str) -> Vec<PathBuf> {
        fs::read_dir(self.home().join(format!("tmp-{host}")))
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .collect()
    }
}

impl Drop for Ssh<'_> {
    fn drop(&mut self) {
        for (host, mut child) in std::mem::take(&mut self.daemons) {
            let _ = (child.kill(), child.wait());
            for (pid, _) in self.processes(&host) {
                let _ = kill(Pid::from_raw(pid as i32), Signal::SIGKILL);
            }
        }
    }
}
