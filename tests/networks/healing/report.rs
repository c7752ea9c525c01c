//! A running rank's progress and counters, which it shows to the test in a file of its host.

use std::fmt::Write;
use std::fs;

use ringway::{Counters, RailState};

/// Each host of a lab has this folder to itself, and the folder ends with the lab.
const FOLDER: &str = "/dev/shm";

#[derive(Debug)]
pub struct Report {
    /// How many rounds of calls the rank has finished.
    pub rounds: usize,
    /// The repairs of all its links together.
    pub repairs: u64,
    pub rails: Vec<Rail>,
}

#[derive(Debug)]
pub struct Rail {
    pub peer: usize,
    pub is_up: bool,
    pub path: String,
}

impl Report {
    /// In a rank: replaces its report.
    pub fn publish(rounds: usize, counters: &Counters) {
        let repairs: u64 = counters.links.iter().map(|link| link.repairs).sum();
        let mut text = format!("{rounds}\n{repairs}\n");
        for link in &counters.links {
            for rail in &link.rails {
                let is_up = rail.state == RailState::Up;
                writeln!(text, "{} {is_up} {}", link.peer, rail.path).unwrap();
            }
        }
        let path = path(std::process::id());
        let draft = format!("{path}.draft");
        fs::write(&draft, text).unwrap();
        fs::rename(draft, path).unwrap();
    }

    /// The latest report of a process, if it has made one.
    pub fn of(pid: u32) -> Option<Self> {
        let text = fs::read_to_string(format!("/proc/{pid}/root{}", path(pid))).ok()?;
        let mut lines = text.lines();
        let rounds = lines.next().unwrap().parse().unwrap();
        let repairs = lines.next().unwrap().parse().unwrap();
        Some(Self { rounds, repairs, rails: lines.map(Rail::parse).collect() })
    }

    /// Whether some link has dropped its rail over `nic`.
    pub fn has_dropped(&self, nic: &str) -> bool {
        self.rails.iter().any(|rail| rail.is_over(nic) && !rail.is_up)
    }

    /// Whether some link has a working rail over `nic`.
    pub fn uses(&self, nic: &str) -> bool {
        self.rails.iter().any(|rail| rail.is_over(nic) && rail.is_up)
    }

    pub fn all_up(&self) -> bool {
        self.rails.iter().all(|rail| rail.is_up)
    }

    /// The relay of each working rail to `peer`, or none for a direct one.
    pub fn relays_to(&self, peer: usize) -> Vec<Option<usize>> {
        self.rails.iter().filter(|rail| rail.peer == peer && rail.is_up).map(Rail::relay).collect()
    }
}

impl Rail {
    fn parse(line: &str) -> Self {
        let [peer, is_up, path] = line.splitn(3, ' ').collect::<Vec<_>>().try_into().unwrap();
        Self { peer: peer.parse().unwrap(), is_up: is_up.parse().unwrap(), path: path.into() }
    }

    fn is_over(&self, nic: &str) -> bool {
        self.path.split(',').next() == Some(nic)
    }

    fn relay(&self) -> Option<usize> {
        let (_, rest) = self.path.split_once("through rank ")?;
        rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
    }
}

fn path(pid: u32) -> String {
    format!("{FOLDER}/report-{pid}")
}
