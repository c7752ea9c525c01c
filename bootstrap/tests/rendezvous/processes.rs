//! Ranks as real processes, which can be killed, be short of descriptors, and write to stderr.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::sync::{Barrier, Mutex};

use nix::sys::resource::{Resource, setrlimit};
use ringway_base::FaultKind::*;
use ringway_bootstrap::{Explicit, Variables, detect};

use crate::harness::*;

/// What the processes below run: it joins, and then waits to be killed.
#[test]
#[ignore = "run by the other tests, as a rank"]
fn rank() {
    let variables = Variables::from_process();
    let launch = detect(&variables, &Explicit::default()).unwrap();
    let Some(address) = &launch.rendezvous else { return };
    if let Some(limit) = variables.parse("NOFILE", "a number", |text| text.parse().ok()).unwrap() {
        setrlimit(Resource::RLIMIT_NOFILE, limit, limit).unwrap();
    }
    let me = Rank::new(launch.rank, launch.size, address);
    let _rendezvous = me.join();
    let _ = std::io::stdin().read(&mut [0]);
}

struct Process(Child);

impl Process {
    fn start(rank: u32, size: u32, port: &Port, descriptors: &str) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(["--exact", "processes::rank", "--ignored", "--nocapture"]);
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", size.to_string());
        command.env("RINGWAY_RENDEZVOUS", port.rendezvous().to_string()).env("NOFILE", descriptors);
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
        Self(command.spawn().unwrap())
    }

    fn first_warning(&mut self) -> String {
        BufReader::new(self.0.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

#[test]
fn a_killed_rank_is_named_by_the_others() {
    for victim in [0, 2] {
        let port = Port::reserve();
        let process = Process::start(victim, 3, &port, "");
        let named = format!("pid {}) was lost", process.0.id());
        let process = Mutex::new(Some(process));
        let joined = Barrier::new(2);
        together(2, |index| {
            let me = Rank::new(index + u32::from(victim == 0), 3, &port.rendezvous());
            let (mut rendezvous, _) = me.join().unwrap();
            joined.wait();
            drop(process.lock().unwrap().take());
            assert_fault(
                &rendezvous.exchange(Ok(vec![]), concat),
                RankLost,
                Some(victim),
                &[&named],
            );
        });
    }
}

#[test]
fn rank_0s_lack_of_descriptors_reaches_the_others() {
    let port = Port::reserve();
    let _coordinator = Process::start(0, 40, &port, "24");
    together(39, |index| {
        let outcome = Rank::new(index + 1, 40, &port.rendezvous()).join_and_leave();
        assert_fault(&outcome, System, Some(0), &["the limit is 24", "are needed"]);
    });
}

#[test]
fn waiting_ranks_say_who_is_missing() {
    let (port, unserved) = (Port::reserve(), Port::reserve());
    let ranks =
        [(0, &port, "ranks 1 and 3"), (2, &port, "ranks 1 and 3"), (1, &unserved, "rank 0")];
    let mut processes =
        ranks.map(|(rank, port, missing)| (Process::start(rank, 4, port, ""), missing));
    for (process, missing) in &mut processes {
        let warning = process.first_warning();
        assert!(warning.contains(&format!("s for {missing}")), "{warning}");
    }
}
