//! Version 1 of the process management interface, which Hydra, Flux and Slurm's pmi2 plugin speak.
//!
//! A request is a line of `name=value` words, and so is its reply.

use std::io::{self, Read};
use std::os::fd::{AsFd, RawFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use ringway_base::codec::invalid;
use ringway_base::{os, text};
use socket2::Socket;

use crate::deadline::Deadline;

const MAX_LINE_BYTES: usize = 4 << 10;
/// How long a reply may take beyond the deadline.
const GRACE: Duration = Duration::from_secs(2);

/// A PMI session with the launcher. Dropping it sends `finalize`; otherwise Hydra takes this process's exit for a
/// crash.
pub struct Client {
    socket: Socket,
    deadline: Deadline,
    /// Whether the last request was answered, so that another may follow.
    is_idle: bool,
}

struct Reply(String);

impl Client {
    pub fn init(descriptor: RawFd, deadline: Deadline) -> io::Result<Self> {
        let socket = os::inherited_socket(descriptor)?;
        socket.set_nonblocking(false)?;
        let mut launcher = Self { socket, deadline, is_idle: false };
        launcher.ask("init pmi_version=1 pmi_subversion=1", "response_to_init")?.accepted()?;
        Ok(launcher)
    }

    pub fn job_name(&mut self) -> io::Result<String> {
        let reply = self.ask("get_my_kvsname", "my_kvsname")?;
        reply.field("kvsname").map(Into::into).ok_or_else(|| reply.unexpected())
    }

    /// Fails with `Unsupported` if the launcher has no name service, and so does [`look_up`](Self::look_up).
    pub fn publish(&mut self, name: &str, value: &str) -> io::Result<()> {
        self.ask(&format!("publish_name service={name} port={value}"), "publish_result")?.accepted()
    }

    /// What has been published as `name`. It does not wait.
    pub fn look_up(&mut self, name: &str) -> io::Result<Option<String>> {
        let reply = self.ask(&format!("lookup_name service={name}"), "lookup_result")?;
        match reply.accepted() {
            Err(error) if error.kind() == io::ErrorKind::Unsupported => Err(error),
            outcome => Ok(outcome.ok().and(reply.field("port")).map(Into::into)),
        }
    }

    /// Sets `key` in the key-value store of `job`. Other ranks see it after the next barrier.
    pub fn put(&mut self, job: &str, key: &str, value: &str) -> io::Result<()> {
        self.ask(&format!("put kvsname={job} key={key} value={value}"), "put_result")?.accepted()
    }

    pub fn get(&mut self, job: &str, key: &str) -> io::Result<String> {
        let reply = self.ask(&format!("get kvsname={job} key={key}"), "get_result")?;
        reply.accepted()?;
        reply.field("value").map(Into::into).ok_or_else(|| reply.unexpected())
    }

    pub fn enter_barrier(&mut self) -> io::Result<()> {
        self.send("barrier_in")
    }

    /// Returns `None` if some rank has not entered the barrier within `wait`.
    pub fn leave_barrier(&mut self, wait: Duration) -> io::Result<Option<()>> {
        let wait = PollTimeout::try_from(wait).unwrap_or(PollTimeout::MAX);
        match poll(&mut [PollFd::new(self.socket.as_fd(), PollFlags::POLLIN)], wait) {
            Ok(0) | Err(Errno::EINTR) => Ok(None),
            Ok(_) => self.receive("barrier_out")?.accepted().map(Some),
            Err(errno) => Err(errno.into()),
        }
    }

    fn ask(&mut self, request: &str, expected: &str) -> io::Result<Reply> {
        self.send(request)?;
        self.receive(expected)
    }

    fn send(&mut self, request: &str) -> io::Result<()> {
        self.is_idle = false;
        let line = format!("cmd={request}\n");
        self.socket.set_write_timeout(Some(self.deadline.left() + GRACE))?;
        // Send the line with one call, because Slurm reads it with one.
        if self.socket.send_with_flags(line.as_bytes(), nix::libc::MSG_NOSIGNAL)? < line.len() {
            return Err(io::ErrorKind::WriteZero.into());
        }
        Ok(())
    }

    fn receive(&mut self, expected: &str) -> io::Result<Reply> {
        let reply = Reply(self.read_line(Deadline::after(self.deadline.left() + GRACE))?);
        if reply.field("cmd") != Some(expected) {
            return Err(reply.unexpected());
        }
        self.is_idle = true;
        Ok(reply)
    }

    fn read_line(&mut self, limit: Deadline) -> io::Result<String> {
        let (mut line, mut length) = ([0; MAX_LINE_BYTES], 0);
        while !line[..length].contains(&b'\n') {
            if length == line.len() {
                return Err(invalid(format!("a reply of more than {MAX_LINE_BYTES} bytes")));
            }
            if limit.has_passed() {
                return Err(io::ErrorKind::TimedOut.into());
            }
            // A timeout of zero would mean none.
            self.socket.set_read_timeout(Some(limit.left().max(Duration::from_millis(1))))?;
            match self.socket.read(&mut line[length..]) {
                Ok(0) => return Err(io::Error::other("the launcher has closed it")),
                Ok(more) => length += more,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(String::from_utf8_lossy(&line[..length]).into_owned())
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        if self.is_idle {
            self.deadline = Deadline::now();
            let _ = self.ask("finalize", "finalize_ack");
        }
    }
}

impl Reply {
    fn field(&self, name: &str) -> Option<&str> {
        self.0.split_whitespace().find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
    }

    /// Hydra reports in `rc`, and Slurm at times in `info` alone. Only Flux's message tells a request that it lacks
    /// from one that has failed.
    fn accepted(&self) -> io::Result<()> {
        match (self.field("rc"), self.field("info")) {
            (Some("0"), _) | (None, None | Some("ok")) => Ok(()),
            _ if self.0.contains("not implemented") => {
                Err(io::Error::new(io::ErrorKind::Unsupported, self.unexpected()))
            }
            _ => Err(self.unexpected()),
        }
    }

    fn unexpected(&self) -> io::Error {
        invalid(format!("the launcher replied \"{}\"", text::printable(self.0.trim(), 200)))
    }
}

/// Reads `line` as a reply.
#[cfg(fuzzing)]
pub fn fuzz_reply(line: &str) -> Vec<io::Error> {
    let reply = Reply(line.into());
    assert!(reply.field("port").is_none_or(|value| !value.contains(char::is_whitespace)));
    reply.accepted().err().into_iter().chain([reply.unexpected()]).collect()
}
