//! `--restarts`: starting a failed rank again, with the pipes that it had.

use nix::unistd::Pid;

use super::Job;
use super::ranks::{self, Rendezvous, Writers};
use crate::command::failure::Failure;

pub struct Restarts<'a> {
    job: &'a Job,
    rendezvous: &'a Rendezvous,
    used: usize,
    /// The pipes of each rank, if ranks may be restarted.
    ranks: Vec<Writers>,
    /// Whether a rank has succeeded. The job is then ending, and would admit no newcomer.
    is_ending: bool,
}

impl<'a> Restarts<'a> {
    pub fn new(job: &'a Job, rendezvous: &'a Rendezvous) -> Self {
        Self { job, rendezvous, used: 0, ranks: Vec::new(), is_ending: false }
    }

    /// Takes the pipes of the next rank.
    pub fn keep(&mut self, writers: Writers) {
        self.ranks.extend((self.job.restarts > 0).then_some(writers));
    }

    pub fn note_success(&mut self) {
        self.is_ending = true;
    }

    /// Starts `rank` again if that is allowed, and returns its process and a note for the user.
    pub fn restart(&mut self, rank: usize) -> Option<Result<(Pid, String), Failure>> {
        let limit = self.job.restarts;
        let writers = self.ranks.get(rank).filter(|_| self.used < limit && !self.is_ending)?;
        self.used += 1;
        let pid = ranks::spawn(self.job, rank, self.rendezvous, writers, true);
        Some(pid.map(|pid| {
            (pid, format!("started it again as pid {pid} (restart {} of {limit})", self.used))
        }))
    }
}
