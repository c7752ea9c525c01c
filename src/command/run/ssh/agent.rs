//! The agent: what the launcher runs on each host, to start, watch and end the ranks there.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufReader, Read, Write};
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use nix::sys::prctl;
use nix::sys::signal::Signal;
use nix::unistd::setsid;

use super::channel::Channel;
use super::login::{AGENT_IS_GONE, greeting};
use super::master::{self, Greeter};
use super::message::{News, Order, Preparation, Ready};
use super::streams::{Ends, Streams};
use crate::command::failure::{Context, ExitCode, Failure};
use crate::command::run::local::{self, Local, Plan};
use crate::command::run::ports::Reservation;
use crate::command::run::processes::{self, Collected, Processes, start_thread, watch_signals};
use crate::command::run::supervisor::{GRACE_PERIOD, KILL_TIMEOUT};
use crate::command::run::sys;

const TICK: Duration = Duration::from_millis(100);
/// How long the launcher may be silent before it has said how long.
const FIRST_PATIENCE: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Args {
    /// Join the agent that runs already
    #[arg(long)]
    attach: bool,
    /// The agent's private folder, which it removes when it ends
    folder: PathBuf,
}

enum Event {
    Order(Order),
    Disconnected,
    Process(processes::Event),
}

impl From<processes::Event> for Event {
    fn from(event: processes::Event) -> Self {
        Self::Process(event)
    }
}

struct Agent {
    channel: Channel<News>,
    preparation: Option<Preparation>,
    ports: Vec<Reservation>,
    greeter: Option<Greeter>,
    ranks: Option<(Local, Streams)>,
    /// How many orders to start or restart there have been, and how many when the agent was last idle.
    starts: usize,
    idle_at: usize,
}

pub fn main(Args { attach, folder }: Args) -> Result<ExitCode, Failure> {
    let stdio = |fd: &dyn AsFd| {
        fd.as_fd().try_clone_to_owned().map(File::from).context("cannot use the connection")
    };
    let (input, mut output) = (stdio(&io::stdin())?, stdio(&io::stdout())?);
    // The path of a socket must be short, and the folder's need not be.
    let opened = File::open(&folder).context(format_args!("cannot open {folder:?}"))?;
    let socket = PathBuf::from(format!("/proc/self/fd/{}/socket", opened.as_raw_fd()));
    let mut greet =
        || output.write_all(&greeting(folder.as_os_str().as_bytes())).map_err(Failure::output);
    if attach {
        let Ok(agent) = UnixStream::connect(socket) else { return Ok(AGENT_IS_GONE) };
        greet()?;
        return relay(input, output, agent);
    }
    let signals = sys::take_over_signals().context("cannot handle signals")?;
    // It fails only in the leader of a process group, which the shell does not make us.
    let _ = setsid();
    prctl::set_child_subreaper(true).context("cannot adopt orphans")?;
    let listener =
        UnixListener::bind(&socket).context(format_args!("cannot listen in {folder:?}"))?;
    let ((sender, events), channel) = (mpsc::channel(), Channel::new());
    watch_signals(&signals, sender.clone())?;
    greet()?;
    connect(&channel, input, output, sender.clone())?;
    let later = channel.clone();
    start_thread(move || {
        for (reader, writer) in listener
            .incoming()
            .flatten()
            .filter_map(|stream| Some((stream.try_clone().ok()?, stream)))
        {
            let _ = connect(&later, reader, writer, sender.clone());
        }
    })?;
    let (preparation, ports, greeter, ranks) = Default::default();
    let mut agent = Agent { channel, preparation, ports, greeter, ranks, starts: 0, idle_at: 0 };
    let outcome = agent.serve(&events);
    agent.end_all(&events);
    remove(&folder);
    outcome.map(|()| 0)
}

fn connect(
    channel: &Channel<News>,
    reader: impl Read + Send + 'static,
    writer: impl Write + Send + 'static,
    events: Sender<Event>,
) -> Result<(), Failure> {
    let deliver = move |order: Option<Order>| {
        drop(events.send(order.map_or(Event::Disconnected, Event::Order)))
    };
    channel.connect(BufReader::new(reader), writer, deliver)
}

/// Joins a new ssh connection to the agent, until either ends.
fn relay(input: File, output: File, agent: UnixStream) -> Result<ExitCode, Failure> {
    // `io::copy` would splice, which holds a pipe's lock while it waits for the socket.
    fn pump(mut from: impl Read, mut to: impl Write) {
        let mut buffer = vec![0; 64 << 10];
        while let Ok(len @ 1..) = from.read(&mut buffer)
            && to.write_all(&buffer[..len]).is_ok()
        {}
        std::process::exit(0);
    }
    let news = agent.try_clone().context("cannot use the agent's socket")?;
    start_thread(move || pump(news, output))?;
    pump(input, agent);
    Ok(0)
}

/// Removes what the script and the agent have put there. The script may have been killed with its connection.
fn remove(folder: &Path) {
    for name in ["socket", "ringway", "_native.so"] {
        let _ = fs::remove_file(folder.join(name));
    }
    let _ = fs::remove_dir(folder);
}

impl Agent {
    /// Returns when the ranks must end.
    fn serve(&mut self, events: &Receiver<Event>) -> Result<(), Failure> {
        loop {
            match events.recv_timeout(TICK).ok() {
                Some(Event::Order(Order::Exit) | Event::Process(processes::Event::Signal(_))) => {
                    return Ok(());
                }
                Some(Event::Disconnected) if self.ranks.is_none() => return Ok(()),
                Some(Event::Order(order)) => self.obey(order)?,
                Some(Event::Process(processes::Event::Child(first))) => {
                    _ = self.collect(Some(first))
                }
                _ => {}
            }
            if !self.collect(None) && self.idle_at != self.starts {
                self.idle_at = self.starts;
                self.channel.send(&News::Idle(self.starts));
                self.ranks.iter().for_each(|(_, streams)| streams.report_drained(self.starts));
            }
            let patience =
                self.preparation.as_ref().map_or(Some(FIRST_PATIENCE), |known| known.dead_after);
            if patience.is_some_and(|limit| self.channel.silence() > limit) {
                return Ok(());
            }
        }
    }

    fn obey(&mut self, order: Order) -> Result<(), Failure> {
        match (order, &mut self.ranks) {
            (Order::Prepare(preparation), None) => {
                let ready = self.prepare(&preparation);
                self.preparation = Some(preparation);
                self.channel.send(&News::Ready(ready));
            }
            (Order::Find(targets), None) => {
                let (channel, greeting) =
                    (self.channel.clone(), self.preparation.as_ref().map(|known| known.greeting));
                start_thread(move || {
                    channel
                        .send(&News::Found(master::try_all(&targets, greeting.unwrap_or_default())))
                })?;
            }
            (Order::Start { plan, has_input }, None) => self.start(plan, has_input)?,
            (Order::Restart(rank), Some((local, _))) => {
                self.starts += 1;
                if let Err(failure) = local.restart(rank) {
                    self.channel.send(&News::Ended(rank, Some(failure)));
                }
            }
            (Order::Signal(numbers), Some((local, _))) => {
                local.signal(&Vec::from_iter(numbers.into_iter().flat_map(Signal::try_from)));
            }
            (Order::Input(rank, bytes), Some((_, streams))) => streams.pass_input(rank, bytes),
            (Order::Taken(bytes), Some((_, streams))) => streams.window.release(bytes),
            _ => {}
        }
        Ok(())
    }

    fn prepare(&mut self, preparation: &Preparation) -> Result<Ready, Failure> {
        let &Preparation { dead_after, is_only_host, rendezvous_port, own_ports, greeting, .. } =
            preparation;
        self.channel.expect_patience(dead_after);
        // A host that lacks the folder stays in the one that ssh has chosen.
        let _ = std::env::set_current_dir(OsStr::from_bytes(&preparation.folder));
        let ip = if is_only_host { Ipv4Addr::LOCALHOST } else { Ipv4Addr::UNSPECIFIED };
        self.ports = Reservation::several(ip, own_ports)?;
        let own_ports = self.ports.iter().map(|own| own.port).collect();
        let rendezvous = rendezvous_port.map(|port| Reservation::new(ip, port)).transpose()?;
        let rendezvous_port = rendezvous.as_ref().map_or(0, |reserved| reserved.port);
        if rendezvous.is_some() && !is_only_host {
            let greeter = Greeter::start(rendezvous_port, greeting);
            self.greeter =
                Some(greeter.context(format_args!("cannot listen on port {rendezvous_port}"))?);
        }
        self.ports.extend(rendezvous);
        let addresses = if is_only_host { vec![ip.into()] } else { master::own_addresses() };
        Ok(Ready { addresses, rendezvous_port, own_ports })
    }

    fn start(&mut self, mut plan: Plan, has_input: bool) -> Result<(), Failure> {
        (self.greeter, self.starts) = (None, 1);
        // The launcher's folders may be missing here, so this host's own follow them.
        for (name, value) in &mut plan.variables {
            let own = std::env::var_os(OsStr::from_bytes(name))
                .filter(|own| !own.is_empty() && own.as_bytes() != value);
            if let (Some(own), b"PATH" | b"LD_LIBRARY_PATH" | b"PYTHONPATH") = (own, &name[..]) {
                value.extend([b":", own.as_bytes()].concat());
            }
        }
        let (ranks, is_ringway) = (plan.ranks.clone(), plan.program.is_ringway);
        let room = local::check_descriptor_limit(
            ranks.len(),
            is_ringway || !plan.own_addresses.is_empty(),
        );
        let (mut local, mut ends) =
            (Local::new(plan, std::mem::take(&mut self.ports)), Ends::new(self.channel.clone()));
        for rank in ranks {
            let mut start = || {
                room.clone()?;
                let input = match is_ringway {
                    true => Some(ends.store(rank)?),
                    false => (rank == 0 && has_input).then(|| ends.input(rank)).transpose()?,
                };
                local.start(rank, input).map(|pipes| ends.add_output(rank, pipes))
            };
            if let Err(failure) = start() {
                self.channel.send(&News::Ended(rank, Some(failure)));
            }
        }
        self.ranks = Some((local, ends.forward()?));
        Ok(())
    }

    /// Reports the ranks that have ended. Returns whether any process is left.
    fn collect(&mut self, child: Option<nix::unistd::Pid>) -> bool {
        let Some((local, _)) = &mut self.ranks else { return false };
        loop {
            match local.collect(child) {
                Collected::Rank(rank, failure) => self.channel.send(&News::Ended(rank, failure)),
                Collected::StillRunning => return true,
                Collected::NoneLeft => return false,
            }
        }
    }

    fn end_all(&mut self, events: &Receiver<Event>) {
        let (start, mut signals) = (Instant::now(), &[Signal::SIGTERM, Signal::SIGCONT][..]);
        while self.collect(None) && start.elapsed() < KILL_TIMEOUT {
            self.ranks
                .iter_mut()
                .filter(|_| !signals.is_empty())
                .for_each(|(local, _)| _ = local.signal(signals));
            let _ = events.recv_timeout(TICK);
            signals = if start.elapsed() < GRACE_PERIOD { &[] } else { &[Signal::SIGKILL] };
        }
    }
}
