//! One ssh connection to a host, from starting `ssh` until the agent has answered.
//!
//! The remote command is just `sh`. Everything else goes through stdin, so no login shell has to parse it, and no list of
//! processes shows it.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use procfs::process::{MMapPath, Process};
use ringway_base::{os, text};

use crate::command::INVOCATION;
use crate::command::failure::{Context, Failure};
use crate::command::run::processes::start_thread;
use crate::command::run::sys;

const SCRIPT: &str = include_str!("agent.sh");
const AWAITING: &str = "ringway: awaiting";
const GREETING: &str = "ringway: agent ";
/// The exit code with which a host says that the agent has ended.
pub const AGENT_IS_GONE: u8 = 86;
/// ssh has no terminal to ask on. The user's own command and forwardings are for other logins.
const OPTIONS: [&str; 3] = ["BatchMode=yes", "RemoteCommand=none", "ClearAllForwardings=yes"];
/// The most that a login may print before our script does.
const MAX_NOISE_BYTES: u64 = 1 << 20;
const MAX_REASON_LINES: usize = 3;
/// How long ssh has to exit and to finish its message. A connection that it leaves for later logins may keep stderr open.
const LAST_WORDS_TIMEOUT: Duration = Duration::from_millis(500);

/// This command, as another host can run it.
pub struct Image {
    /// The interpreter, if the bytes are a Python module.
    python: Vec<u8>,
    bytes: Vec<u8>,
}

/// A process that leads to a host. Dropping it kills the process.
pub struct Login {
    child: Child,
    /// The last lines of its stderr, once that has ended.
    last_words: Receiver<Vec<String>>,
}

/// A connection on which the agent has answered.
pub struct Greeted {
    pub reader: BufReader<ChildStdout>,
    pub writer: ChildStdin,
    /// The agent's folder on its host.
    pub folder: Vec<u8>,
}

pub enum Step {
    Progress,
    Greeted(Greeted),
    /// With the reason, unless ssh's own says more.
    Failed(Option<String>),
}

/// The line with which an agent answers.
pub fn greeting(folder: &[u8]) -> Vec<u8> {
    [format!("{GREETING}{} ", release()).as_bytes(), folder, b"\n"].concat()
}

fn release() -> String {
    format!("{}/{}", env!("CARGO_PKG_VERSION"), ringway_control::handshake::VERSION)
}

impl Image {
    /// Reads the part of this code's file that is loaded into memory. That leaves out the symbols, which are most of it.
    pub fn of_this_command() -> Result<Self, Failure> {
        let python = INVOCATION.get().expect("`main` has set it").interpreter.first();
        let read = || -> io::Result<_> {
            let maps = Process::myself().and_then(|me| me.maps()).map_err(io::Error::other)?;
            let here = release as fn() -> String as usize as u64;
            let own = maps
                .iter()
                .find(|map| (map.address.0..map.address.1).contains(&here))
                .ok_or(io::ErrorKind::NotFound)?;
            let parts = maps.iter().filter(|map| map.pathname == own.pathname);
            let len =
                parts.map(|map| map.offset + map.address.1 - map.address.0).max().unwrap_or(0);
            let file = match (&own.pathname, python) {
                (MMapPath::Path(module), Some(_)) => File::open(module)?,
                _ => File::open("/proc/self/exe")?,
            };
            let mut bytes = Vec::new();
            file.take(len).read_to_end(&mut bytes).map(|_| bytes)
        };
        let bytes = read().context("cannot read this program's own file")?;
        Ok(Self { python: python.map(|path| path.as_bytes().into()).unwrap_or_default(), bytes })
    }
}

impl Login {
    /// Logs in, and starts an agent or joins the one in `folder`. Another thread tells `report` how that goes. The process
    /// dies with the calling thread. With `is_unshared`, ssh makes a connection of its own even if the user has it share one.
    pub fn start(
        destination: &str,
        image: Arc<Image>,
        folder: Option<Vec<u8>>,
        is_unshared: bool,
        report: impl Fn(Step) + Send + 'static,
    ) -> Result<Self, Failure> {
        let is_here = destination == "localhost" || destination == os::host_name();
        let mut command = Command::new(if is_here { "sh" } else { "ssh" });
        if !is_here {
            let options = OPTIONS.into_iter().chain(is_unshared.then_some("ControlPath=none"));
            command.args(["-T", "-x"]).args(options.flat_map(|option| ["-o", option])).args([
                "--",
                destination,
                "sh",
            ]);
        }
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0);
        sys::tie_to_this_thread(&mut command);
        let mut child = command
            .spawn()
            .context(format_args!("cannot start {}", command.get_program().display()))?;
        let streams = child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take());
        let ((writer, reader), errors) = streams.expect("all three are piped");
        let (sender, last_words) = mpsc::channel();
        let login = Self { child, last_words };
        start_thread(move || drop(sender.send(last_lines(errors))))?;
        start_thread(move || {
            report(
                greet(BufReader::new(reader), writer, &image, folder, &report)
                    .unwrap_or(Step::Failed(None)),
            )
        })?;
        Ok(login)
    }

    /// Ends the process, after a moment in which it may exit by itself. Returns its exit code, and what it has said last.
    pub fn end(mut self) -> (Option<i32>, Option<String>) {
        let deadline = Instant::now() + LAST_WORDS_TIMEOUT;
        let early = self.last_words.recv_timeout(LAST_WORDS_TIMEOUT).ok();
        while Instant::now() < deadline && matches!(self.child.try_wait(), Ok(None)) {
            std::thread::sleep(LAST_WORDS_TIMEOUT / 100);
        }
        let code = self.kill().and_then(|status| status.code());
        let lines = early.or_else(|| self.last_words.recv_timeout(LAST_WORDS_TIMEOUT).ok());
        (code, lines.filter(|lines| !lines.is_empty()).map(|lines| lines.join("; ")))
    }

    fn kill(&mut self) -> Option<std::process::ExitStatus> {
        // Until it has been waited for, its id cannot be reused.
        if let Ok(None) = self.child.try_wait() {
            let _ = killpg(Pid::from_raw(self.child.id() as i32), Signal::SIGKILL);
        }
        self.child.wait().ok()
    }
}

impl Drop for Login {
    fn drop(&mut self) {
        self.kill();
    }
}

fn greet(
    mut reader: BufReader<ChildStdout>,
    mut writer: ChildStdin,
    image: &Image,
    folder: Option<Vec<u8>>,
    report: &impl Fn(Step),
) -> io::Result<Step> {
    // A login that has ended already may have said why.
    let _ = writer.write_all(SCRIPT.as_bytes());
    if let Err(last_line) = find_line(&mut reader, AWAITING)? {
        return Ok(Step::Failed(last_line));
    }
    report(Step::Progress);
    let (folder, bytes) = folder.map_or((Vec::new(), &image.bytes[..]), |folder| (folder, &[]));
    writer.write_all(
        &[&folder[..], &image.python, bytes.len().to_string().as_bytes(), b""].join(&b'\n'),
    )?;
    for part in bytes.chunks(64 << 10) {
        writer.write_all(part)?;
        report(Step::Progress);
    }
    let Ok(line) = find_line(&mut reader, GREETING)? else { return Ok(Step::Failed(None)) };
    Ok(match line.strip_prefix(format!("{} ", release()).as_bytes()) {
        Some(folder) => Step::Greeted(Greeted { reader, writer, folder: folder.into() }),
        None => {
            Step::Failed(Some("the ringway that is installed there is of another release".into()))
        }
    })
}

/// The rest of the first line that begins with `marker`, or else the last line that has any text. A login's start-up files
/// may print anything before it.
fn find_line(
    reader: &mut impl BufRead,
    marker: &str,
) -> io::Result<Result<Vec<u8>, Option<String>>> {
    let mut last = None;
    for line in reader.take(MAX_NOISE_BYTES).split(b'\n') {
        let line = line?;
        if let Some(rest) = line.strip_prefix(marker.as_bytes()) {
            return Ok(Ok(rest.into()));
        }
        last = shown(&line).or(last);
    }
    Ok(Err(last))
}

fn shown(line: &[u8]) -> Option<String> {
    Some(text::printable(String::from_utf8_lossy(line).trim(), 250)).filter(|text| !text.is_empty())
}

fn last_lines(errors: impl Read) -> Vec<String> {
    let (mut errors, mut lines, mut line) = (BufReader::new(errors), Vec::new(), Vec::new());
    while let Ok(1..) = errors.by_ref().take(4 << 10).read_until(b'\n', &mut line) {
        if let Some(text) = shown(&std::mem::take(&mut line))
            .filter(|text| !text.starts_with("Warning: Permanently added"))
        {
            lines.push(text);
            lines.drain(..lines.len().saturating_sub(MAX_REASON_LINES));
        }
    }
    lines
}
