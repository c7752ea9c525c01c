//! What the launcher knows of one host, and the threads that serve its ranks' streams.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, PipeWriter, Read, Write};
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use parking_lot::Mutex;
use ringway_bootstrap::MemoryStore;

use crate::command::failure::{Context, Failure};
use crate::command::run::local::Pipes;
use crate::command::run::processes::start_thread;
use crate::command::run::ssh::channel::{Channel, Window};
use crate::command::run::ssh::login::Image;
use crate::command::run::ssh::message::{News, Order, Ready};
use crate::command::run::ssh::session::{Session, Update};
use crate::command::run::ssh::store;

/// The least time between two orders to kill.
const KILL_PAUSE: Duration = Duration::from_millis(100);

pub(super) struct Host {
    pub(super) name: String,
    pub(super) session: Session,
    pub(super) began_at: Instant,
    pub(super) is_logged_in: bool,
    pub(super) ready: Option<Ready>,
    pub(super) found: Option<Vec<Option<String>>>,
    /// Why it can run no rank, if it cannot.
    pub(super) lost: Option<String>,
    pub(super) is_closed: bool,
    pub(super) ranks: Range<usize>,
    pub(super) running: BTreeSet<usize>,
    /// How many orders to start or restart it has had, how many when it was last idle, and how many when all its output had
    /// last been passed on.
    pub(super) starts: usize,
    pub(super) idle_at: usize,
    pub(super) drained_at: usize,
    killed_at: Option<Instant>,
    streams: Arc<Streams>,
}

#[derive(Default)]
struct Streams {
    /// By rank and stream.
    outputs: Mutex<HashMap<(usize, usize), Arc<PipeWriter>>>,
    /// By rank.
    requests: Mutex<HashMap<usize, Sender<Vec<u8>>>>,
    input: Window,
}

impl Host {
    /// Begins to log in. `notify` gets the updates that are not about streams.
    pub(super) fn new(
        host: &crate::command::run::Host,
        image: Arc<Image>,
        dead_after: Option<Duration>,
        notify: impl Fn(Update) + Clone + Send + Sync + 'static,
    ) -> Result<Self, Failure> {
        let ((in_order, to_write), streams) = (mpsc::channel(), Arc::<Streams>::default());
        let (shared, at_once) = (Arc::clone(&streams), notify.clone());
        let session =
            Session::start(
                host.destination.clone(),
                image,
                dead_after,
                move |update| match update {
                    Update::News(News::Taken(bytes)) => shared.input.release(bytes),
                    Update::News(News::Request(rank, request)) => {
                        _ = shared.requests.lock().get(&rank).map(|queue| queue.send(request))
                    }
                    Update::News(News::Output { .. } | News::Drained(_)) => {
                        drop(in_order.send(update))
                    }
                    Update::Closed(_) => {
                        let _ = in_order.send(Update::News(News::Drained(usize::MAX)));
                        at_once(update);
                    }
                    update => at_once(update),
                },
            )?;
        let (shared, channel) = (Arc::clone(&streams), session.channel.clone());
        start_thread(move || shared.write_output(to_write, &channel, notify))?;
        Ok(Self {
            name: host.name().into(),
            session,
            began_at: Instant::now(),
            is_logged_in: false,
            ready: None,
            found: None,
            lost: None,
            is_closed: false,
            ranks: 0..0,
            running: BTreeSet::new(),
            starts: 0,
            idle_at: 0,
            drained_at: 0,
            killed_at: None,
            streams,
        })
    }

    /// Whether a process may be left there.
    pub(super) fn is_busy(&self) -> bool {
        !self.is_closed && self.idle_at != self.starts
    }

    pub(super) fn signal(&mut self, signals: &[Signal]) {
        if signals == [Signal::SIGKILL] {
            if self.killed_at.is_some_and(|at| at.elapsed() < KILL_PAUSE) {
                return;
            }
            self.killed_at = Some(Instant::now());
            self.session.hurry();
        }
        self.session
            .channel
            .send(&Order::Signal(signals.iter().map(|&signal| signal as i32).collect()));
    }

    /// Pipes on this host that get the output of `rank`.
    pub(super) fn pipes(&self, rank: usize) -> Result<Pipes, Failure> {
        let pipe = |stream| {
            let (reader, writer) =
                io::pipe().context(format_args!("cannot make a pipe for rank {rank}"))?;
            self.streams.outputs.lock().insert((rank, stream), Arc::new(writer));
            Ok::<_, Failure>(reader)
        };
        Ok([pipe(0)?, pipe(1)?])
    }

    /// Answers the requests of `rank` from `store`.
    pub(super) fn serve_store(&self, rank: usize, store: Arc<MemoryStore>) -> Result<(), Failure> {
        let ((queue, requests), channel) =
            (mpsc::channel::<Vec<u8>>(), self.session.channel.clone());
        self.streams.requests.lock().insert(rank, queue);
        start_thread(move || {
            let replies = requests.iter().filter_map(|request| store::serve(&store, &request));
            replies.for_each(|reply| channel.send(&Order::Input(rank, reply)));
        })
    }

    /// Sends `input` to rank 0, which must have been started.
    pub(super) fn send_input(&self, mut input: File) -> Result<(), Failure> {
        let (streams, channel) = (Arc::clone(&self.streams), self.session.channel.clone());
        start_thread(move || {
            let mut buffer = vec![0; 64 << 10];
            while let Ok(len @ 1..) = input.read(&mut buffer) {
                streams.input.fill(len);
                channel.send(&Order::Input(0, buffer[..len].into()));
            }
            channel.send(&Order::Input(0, Vec::new()));
        })
    }
}

impl Streams {
    fn write_output(
        &self,
        updates: Receiver<Update>,
        channel: &Channel<Order>,
        notify: impl Fn(Update),
    ) {
        for update in updates {
            match update {
                Update::News(News::Output { rank, stream, bytes }) if bytes.is_empty() => {
                    self.outputs.lock().remove(&(rank, stream));
                }
                Update::News(News::Output { rank, stream, bytes }) => {
                    let pipe = self.outputs.lock().get(&(rank, stream)).cloned();
                    let _ = pipe.map(|pipe| (&*pipe).write_all(&bytes));
                    channel.send(&Order::Taken(bytes.len()));
                }
                update => notify(update),
            }
        }
    }
}
