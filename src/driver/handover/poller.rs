//! Finding the links whose connections are ready, and the chunks in the region, either at once or by sleeping in `poll`.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use ringway_transport::connection::Medium;
use ringway_transport::sys::{Interest, PollSet};

use crate::driver::Engine;

/// Up to this many sockets are simply read in turn. More are polled first.
const FEW_SOCKETS: usize = 2;

/// Scratch space for polling. It is kept between calls, so that polling allocates nothing.
#[derive(Default)]
pub(in crate::driver) struct Poller {
    links: Vec<(u32, Medium)>,
    poll_set: PollSet<Source>,
}

/// What a descriptor belongs to.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Source {
    /// The connection to this peer, under this token.
    Link(u32, u8),
    Doorbell,
    EventFd,
}

impl Poller {
    /// Reads and writes what it can without waiting, and returns whether anything moved.
    pub(super) fn pump(&mut self, engine: &mut Engine, now: Instant) -> bool {
        self.list(engine);
        let sockets = self.links.iter().filter(|(_, medium)| *medium == Medium::Tcp).count();
        let mut moved = engine.pump_region(now);
        for &(peer, medium) in &self.links {
            if medium == Medium::Tcp && sockets > FEW_SOCKETS && !arm(engine, peer) {
                watch(&mut self.poll_set, engine, peer);
            } else {
                moved |= engine.pump(peer, now);
            }
        }
        if sockets > FEW_SOCKETS {
            self.poll_set.wait(Some(Duration::ZERO));
            for source in self.poll_set.ready() {
                moved |= matches!(source, Source::Link(peer, _) if engine.pump(peer, now));
            }
        }
        moved || engine.idle()
    }

    /// Gets ready to [`wait`](Self::wait). Returns true if a connection has work already, so the driver must
    /// not sleep.
    pub(super) fn arm(&mut self, engine: &mut Engine) -> bool {
        if engine.arm_region() {
            return true;
        }
        self.list(engine);
        if let Some(doorbell) = engine.doorbell().and_then(|doorbell| doorbell.descriptor()) {
            self.poll_set.add(Source::Doorbell, doorbell, Interest::READ);
        }
        self.links.iter().any(|&(peer, _)| {
            watch(&mut self.poll_set, engine, peer);
            arm(engine, peer)
        })
    }

    /// Makes the wait also end when `eventfd` is readable.
    pub(super) fn add_eventfd(&mut self, eventfd: BorrowedFd<'_>) {
        self.poll_set.add(Source::EventFd, eventfd, Interest::READ);
    }

    pub(super) fn wait(&mut self, timeout: Option<Duration>) {
        self.poll_set.wait(timeout);
    }

    /// Tells the connections what ended the wait, and returns whether an eventfd was readable.
    pub(super) fn wake(&self, engine: &mut Engine) -> bool {
        for source in self.poll_set.ready() {
            match source {
                Source::Link(peer, token) => engine
                    .readiness(peer)
                    .into_iter()
                    .for_each(|(connection, _)| connection.woken(token)),
                Source::Doorbell => {
                    engine.doorbell().into_iter().for_each(|doorbell| doorbell.clear())
                }
                Source::EventFd => {}
            }
        }
        self.poll_set.ready().any(|source| source == Source::EventFd)
    }

    fn list(&mut self, engine: &Engine) {
        self.poll_set.clear();
        self.links.clear();
        self.links.extend(engine.links().iter().copied());
    }
}

/// Whether the connection to `peer` has work that `poll` would not show.
fn arm(engine: &mut Engine, peer: u32) -> bool {
    engine.readiness(peer).is_some_and(|(connection, has_output)| connection.arm(has_output))
}

fn watch(poll_set: &mut PollSet<Source>, engine: &mut Engine, peer: u32) {
    if let Some((connection, has_output)) = engine.readiness(peer) {
        connection.watch(has_output, &mut |token, fd, interest| {
            poll_set.add(Source::Link(peer, token), fd, interest)
        });
    }
}
