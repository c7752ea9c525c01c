//! Running a job's processes together, within a time limit, and telling what state one is in.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

const POLL: Duration = Duration::from_millis(100);
const GRACE: Duration = Duration::from_secs(5);
const ERROR_LINES: usize = 30;

/// Returns all that they printed to stdout. The first to fail ends the rest.
pub fn run(commands: Vec<Command>, limit: Duration, scratch: &Path) -> Result<String, String> {
    let [stdout, stderr] = ["stdout", "stderr"].map(|name| scratch.join(name));
    let append = |path| File::options().create(true).append(true).open(path).unwrap();
    let read = |path| String::from_utf8_lossy(&fs::read(path).unwrap()).into_owned();
    let mut job = Job(Vec::new());
    for mut command in commands {
        command.stdin(Stdio::null()).stdout(append(&stdout)).stderr(append(&stderr));
        job.0.push(command.spawn().map_err(|error| format!("{error}: {command:?}"))?);
    }
    job.wait(limit).map(|()| read(&stdout)).map_err(|why| {
        // Open MPI's messages may end in a NUL.
        let stderr = read(&stderr).replace('\0', "");
        stderr.lines().take(ERROR_LINES).fold(why, |text, line| text + "\n  " + line)
    })
}

/// Whether a process has ended, even if nobody has waited for it yet.
pub fn has_ended(pid: u32) -> bool {
    matches!(state(pid), None | Some('Z' | 'X'))
}

/// Whether a signal has stopped a process.
pub fn is_stopped(pid: u32) -> bool {
    state(pid) == Some('T')
}

fn state(pid: u32) -> Option<char> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    stat.rsplit_once(") ")?.1.chars().next()
}

/// Dropping it ends the processes that are left.
struct Job(Vec<Child>);

impl Job {
    fn wait(&mut self, limit: Duration) -> Result<(), String> {
        let deadline = Instant::now() + limit;
        while Instant::now() < deadline {
            let ended: Vec<_> = self.0.iter_mut().filter_map(|c| c.try_wait().unwrap()).collect();
            if let Some(status) = ended.iter().find(|status| !status.success()) {
                return Err(status.to_string());
            }
            if ended.len() == self.0.len() {
                return Ok(());
            }
            thread::sleep(POLL);
        }
        Err(format!("no end after {limit:?}"))
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.0.retain_mut(|child| matches!(child.try_wait(), Ok(None)));
        // mpirun ends its ranks on SIGTERM. After SIGKILL they would survive, and could disturb the next run.
        for child in &self.0 {
            let _ = kill(Pid::from_raw(child.id() as i32), Signal::SIGTERM);
        }
        let _ = self.wait(GRACE);
        for child in &mut self.0 {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}
