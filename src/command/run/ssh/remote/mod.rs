//! The launcher's view of the ranks on all hosts.

mod host;
mod start;

use std::collections::VecDeque;
use std::sync::mpsc::Receiver;
use std::time::Instant;

use nix::sys::signal::Signal;
use nix::unistd::Pid;

use self::host::Host;
use super::message::{News, Order};
use super::session::{EXIT_TIMEOUT, Update};
use crate::command::failure::Failure;
use crate::command::run::processes::{Collected, Processes};

/// Dropping it has the agents exit, and waits for that.
pub struct Remote {
    /// In the user's order, including those that could not be reached.
    hosts: Vec<Host>,
    /// Each with the index of its host.
    updates: Receiver<(usize, Update)>,
    /// The ranks that have ended, and have not been collected.
    ended: VecDeque<(usize, Option<Failure>)>,
}

impl Remote {
    fn catch_up(&mut self) {
        while let Ok(update) = self.updates.try_recv() {
            self.update(update);
        }
    }

    fn update(&mut self, (index, update): (usize, Update)) {
        let host = &mut self.hosts[index];
        match update {
            Update::LoggedIn => host.is_logged_in = true,
            Update::News(News::Ready(Ok(ready))) => host.ready = Some(ready),
            Update::News(News::Ready(Err(failure))) => host.lost = Some(failure.message),
            Update::News(News::Found(failures)) => host.found = Some(failures),
            Update::News(News::Ended(rank, failure)) => {
                self.ended.extend(host.running.remove(&rank).then_some((rank, failure)))
            }
            Update::News(News::Idle(starts)) => host.idle_at = starts,
            Update::News(News::Drained(starts)) => host.drained_at = starts,
            Update::News(_) => {}
            Update::Closed(why) => {
                let (name, why) = (&host.name, host.lost.get_or_insert(why));
                let failure = |rank| {
                    (rank, Some(Failure::new(format!("rank {rank} on {name} is lost: {why}"))))
                };
                self.ended.extend(std::mem::take(&mut host.running).into_iter().map(failure));
                host.is_closed = true;
            }
        }
    }
}

impl Processes for Remote {
    fn collect(&mut self, _: Option<Pid>) -> Collected {
        self.catch_up();
        match self.ended.pop_front() {
            Some((rank, failure)) => Collected::Rank(rank, failure),
            None if self.hosts.iter().any(Host::is_busy) => Collected::StillRunning,
            None => Collected::NoneLeft,
        }
    }

    fn has_output(&mut self) -> bool {
        self.catch_up();
        self.hosts.iter().any(|host| host.drained_at < host.starts)
    }

    fn restart(&mut self, rank: usize) -> Result<String, Failure> {
        let host = self
            .hosts
            .iter_mut()
            .find(|host| host.ranks.contains(&rank))
            .expect("every rank has a host");
        if host.is_closed {
            return Err(Failure::new(format!(
                "rank {rank} cannot be started again without {}",
                host.name
            )));
        }
        host.session.channel.send(&Order::Restart(rank));
        host.starts += 1;
        host.running.insert(rank);
        Ok("there".into())
    }

    fn signal(&mut self, signals: &[Signal]) -> bool {
        for host in self.hosts.iter_mut().filter(|host| host.is_busy()) {
            host.signal(signals);
        }
        self.hosts.iter().any(Host::is_busy)
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        self.hosts.iter().for_each(|host| host.session.close());
        let deadline = Instant::now() + 2 * EXIT_TIMEOUT;
        while self.hosts.iter().any(|host| !host.is_closed)
            && let Ok(update) =
                self.updates.recv_timeout(deadline.saturating_duration_since(Instant::now()))
        {
            self.update(update);
        }
    }
}
