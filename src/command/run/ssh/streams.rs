//! An agent's threads for its ranks' streams: their output, their input, and their requests to the launcher's store.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};

use nix::poll::{PollFd, PollFlags};

use super::channel::{Channel, Window, read_frame};
use super::message::News;
use crate::command::failure::{Context, Failure};
use crate::command::run::local::Pipes;
use crate::command::run::output::wait;
use crate::command::run::processes::start_thread;

const READ_BYTES: usize = 64 << 10;

/// The ranks' streams, before their threads have started.
pub struct Ends {
    channel: Channel<News>,
    outputs: Vec<(usize, usize, PipeReader)>,
    inputs: HashMap<usize, File>,
}

pub struct Streams {
    pub window: Arc<Window>,
    inputs: Sender<(usize, Vec<u8>)>,
    /// Gets the number of each [`News::Drained`] that is to be sent.
    drained: PipeWriter,
}

impl Ends {
    pub fn new(channel: Channel<News>) -> Self {
        Self { channel, outputs: Vec::new(), inputs: HashMap::new() }
    }

    /// A stdin for `rank` that gets the launcher's input.
    pub fn input(&mut self, rank: usize) -> Result<OwnedFd, Failure> {
        let (reader, writer) = io::pipe().context("cannot make a pipe")?;
        self.inputs.insert(rank, OwnedFd::from(writer).into());
        Ok(reader.into())
    }

    /// A stdin for `rank` that leads to the launcher's store.
    pub fn store(&mut self, rank: usize) -> Result<OwnedFd, Failure> {
        let make =
            || UnixStream::pair().and_then(|(ours, theirs)| Ok((ours.try_clone()?, ours, theirs)));
        let ((mut requests, replies, theirs), channel) =
            (make().context("cannot make a socket")?, self.channel.clone());
        self.inputs.insert(rank, OwnedFd::from(replies).into());
        start_thread(move || {
            while let Ok(request) = read_frame(&mut requests, || ()) {
                channel.send(&News::Request(rank, request));
            }
        })?;
        Ok(theirs.into())
    }

    pub fn add_output(&mut self, rank: usize, pipes: Pipes) {
        self.outputs.extend((0..).zip(pipes).map(|(stream, pipe)| (rank, stream, pipe)));
    }

    pub fn forward(self) -> Result<Streams, Failure> {
        let Self { channel, outputs, inputs: mut files } = self;
        let ((asked, drained), window) =
            (io::pipe().context("cannot make a pipe")?, Arc::<Window>::default());
        let (news, room) = (channel.clone(), Arc::clone(&window));
        start_thread(move || drop(send_output(outputs, asked, &news, &room)))?;
        let (inputs, arrivals) = mpsc::channel::<(usize, Vec<u8>)>();
        start_thread(move || {
            for (rank, bytes) in arrivals {
                match files
                    .get_mut(&rank)
                    .filter(|_| !bytes.is_empty())
                    .map(|file| file.write_all(&bytes))
                {
                    Some(Ok(())) => channel.send(&News::Taken(bytes.len())),
                    _ => drop(files.remove(&rank)),
                }
            }
        })?;
        Ok(Streams { window, inputs, drained })
    }
}

impl Streams {
    pub fn pass_input(&self, rank: usize, bytes: Vec<u8>) {
        let _ = self.inputs.send((rank, bytes));
    }

    /// Sends [`News::Drained`] after what is in the pipes.
    pub fn report_drained(&self, starts: usize) {
        let _ = (&self.drained).write_all(&starts.to_ne_bytes());
    }
}

fn send_output(
    mut outputs: Vec<(usize, usize, PipeReader)>,
    mut asked: PipeReader,
    channel: &Channel<News>,
    window: &Window,
) -> io::Result<()> {
    let mut buffer = vec![0; READ_BYTES];
    loop {
        // `asked` is looked at first, so pipes that are found empty after it have nothing left from before.
        let pipes = [&asked].into_iter().chain(outputs.iter().map(|(.., pipe)| pipe));
        let mut fds =
            Vec::from_iter(pipes.map(|pipe| PollFd::new(pipe.as_fd(), PollFlags::POLLIN)));
        wait(&mut fds)?;
        let ready = Vec::from_iter(fds.iter().map(|fd| fd.any().unwrap_or(true)));
        let mut is_ready = ready[1..].iter();
        outputs.retain_mut(|(rank, stream, pipe)| {
            if is_ready.next() != Some(&true) {
                return true;
            }
            let len = pipe.read(&mut buffer).unwrap_or(0);
            window.fill(len);
            channel.send(&News::Output {
                rank: *rank,
                stream: *stream,
                bytes: buffer[..len].into(),
            });
            len > 0
        });
        if !ready[1..].contains(&true) {
            let mut starts = [0; size_of::<usize>()];
            asked.read_exact(&mut starts)?;
            channel.send(&News::Drained(usize::from_ne_bytes(starts)));
        }
    }
}
