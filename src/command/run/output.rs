//! The thread that copies the ranks' pipes to our stdout and stderr.
//!
//! One thread writes both, so lines stay whole under `2>&1`. While it waits for a slow reader the
//! pipes fill and the ranks wait too: nothing piles up in memory.

use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::lines::Merger;
use super::local::Pipes;
use crate::command::failure::Failure;

const READ_BYTES: usize = 64 << 10;

pub enum Event {
    /// A stream could not be written. What comes for it from now on is dropped.
    Failed(io::Error),
    /// Everything is written, after [`Output::finish`].
    Drained,
}

pub struct Output {
    /// Gets a byte for each reported failure, and is closed at the end. Either wakes the thread.
    running: PipeWriter,
    failures: Sender<Failure>,
}

impl Output {
    /// Starts copying. `ranks` is in order of rank.
    pub fn forward(
        ranks: Vec<Pipes>,
        prefix_stdout: bool,
        notify: impl Fn(Event) + Send + 'static,
    ) -> io::Result<Self> {
        let (finished, running) = io::pipe()?;
        let (failures, to_print) = mpsc::channel::<Failure>();
        thread::Builder::new().spawn(move || {
            let (stdout, stderr) = (io::stdout(), io::stderr());
            let mut sinks = [
                Sink { fd: Some(stdout.as_fd()), merger: Merger::new(ranks.len(), prefix_stdout) },
                Sink { fd: Some(stderr.as_fd()), merger: Merger::new(ranks.len(), true) },
            ];
            if let Err(error) = copy(sources(ranks), &mut sinks, &finished, &to_print, &notify) {
                notify(Event::Failed(error));
            }
            to_print.iter().for_each(|failure| failure.print());
            notify(Event::Drained);
        })?;
        Ok(Self { running, failures })
    }

    /// Has the thread print how a rank ended, after what is in the pipes. This does not block,
    /// since a pipe holds more bytes than a job has ranks and restarts.
    pub fn report(&self, failure: Failure) {
        let _ = self.failures.send(failure);
        let _ = (&self.running).write(&[0]);
    }

    /// Has the thread copy what is in the pipes, and then print `failure`. It does not wait for
    /// the pipes to close, since a process outside the job may have been handed one.
    pub fn finish(self, failure: Option<Failure>) {
        if let Some(failure) = failure {
            let _ = self.failures.send(failure);
        }
        drop(self.running);
    }
}

struct Source {
    pipe: PipeReader,
    rank: usize,
    sink: usize,
}

fn sources(ranks: Vec<Pipes>) -> Vec<Source> {
    let both = |(rank, [stdout, stderr]): (usize, Pipes)| {
        [Source { pipe: stdout, rank, sink: 0 }, Source { pipe: stderr, rank, sink: 1 }]
    };
    ranks.into_iter().enumerate().flat_map(both).collect()
}

struct Sink<'a> {
    /// `None` once a write has failed.
    fd: Option<BorrowedFd<'a>>,
    merger: Merger,
}

impl Sink<'_> {
    /// No bytes mean that the rank's stream has ended.
    fn pass_on(&mut self, rank: usize, bytes: &[u8]) -> io::Result<()> {
        let Some(fd) = self.fd else { return Ok(()) };
        let merged = match bytes {
            [] => self.merger.close(rank),
            _ => self.merger.push(rank, bytes),
        };
        write_all(fd, merged).inspect_err(|_| self.fd = None)
    }
}

fn copy(
    mut sources: Vec<Source>,
    sinks: &mut [Sink; 2],
    mut finished: &PipeReader,
    failures: &Receiver<Failure>,
    notify: &impl Fn(Event),
) -> io::Result<()> {
    let mut buffer = vec![0; READ_BYTES];
    while !sources.is_empty() {
        // `finished` is looked at first, so a pipe found empty after it is empty for good.
        let pipes = [finished].into_iter().chain(sources.iter().map(|source| &source.pipe));
        let mut fds: Vec<_> =
            pipes.map(|pipe| PollFd::new(pipe.as_fd(), PollFlags::POLLIN)).collect();
        wait(&mut fds)?;
        let ready: Vec<bool> = fds.iter().map(|fd| fd.any().unwrap_or(true)).collect();
        let job_is_over = ready[0] && finished.read(&mut [0])? == 0;

        let mut open = Vec::with_capacity(sources.len());
        for (mut source, &readable) in sources.into_iter().zip(&ready[1..]) {
            if readable || job_is_over {
                let length = if readable { source.pipe.read(&mut buffer)? } else { 0 };
                if let Err(error) = sinks[source.sink].pass_on(source.rank, &buffer[..length]) {
                    notify(Event::Failed(error));
                }
                if length == 0 {
                    continue;
                }
            }
            open.push(source);
        }
        sources = open;
        if ready[0] && !job_is_over {
            let Sink { fd, merger } = &mut sinks[1];
            let _ = fd.map(|fd| write_all(fd, merger.end_open_line()));
            failures.try_recv().iter().for_each(Failure::print);
        }
    }
    Ok(())
}

/// Unlike std's, this copes with a descriptor that another of its users made non-blocking.
fn write_all(fd: BorrowedFd, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match nix::unistd::write(fd, bytes) {
            Ok(written) => bytes = &bytes[written..],
            Err(Errno::EAGAIN | Errno::EINTR) => wait(&mut [PollFd::new(fd, PollFlags::POLLOUT)])?,
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

pub fn wait(fds: &mut [PollFd]) -> io::Result<()> {
    loop {
        match poll(fds, PollTimeout::NONE) {
            Err(Errno::EINTR) => {}
            result => return Ok(result.map(drop)?),
        }
    }
}
