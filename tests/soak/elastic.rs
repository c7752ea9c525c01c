//! Processes that join and are killed at random, also in the middle of a shrink or an admission.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{env, thread};

use ringway::{ErrorKind, Group, Op, Result};

use crate::common::{DEADLINE, noise};
use crate::holdings::Holdings;
use crate::{Rng, setting};

/// Set in a process of the job, to its id. The first is never killed, so that a leak adds up in it.
const ID: &str = "TEST_ELASTIC_ID";
const MEMBERS: &str = "TEST_ELASTIC_MEMBERS";
const MOST: usize = 7;

/// What a process prints whenever it has checked a sum in a new group.
struct Report {
    id: usize,
    handle: String,
    ids: Vec<usize>,
    /// Its heap in KiB, its descriptors and its threads.
    holdings: Vec<usize>,
}

/// The processes, which are killed when this is dropped.
struct Processes(BTreeMap<usize, Child>);

impl Drop for Processes {
    fn drop(&mut self) {
        self.0.values_mut().for_each(|child| drop((child.kill(), child.wait())));
    }
}

fn be_a_member(id: usize) -> Result<()> {
    let config = Group::builder().interfaces("lo");
    let endpoint = config.open()?;
    let mut group = match env::var(MEMBERS).unwrap().as_str() {
        "" => endpoint.group(0, &[endpoint.handle()])?,
        members => endpoint.join(members, None)?.group,
    };
    loop {
        group = match work(&group, id) {
            Ok(next) => next,
            Err(error) if error.kind() == ErrorKind::RankLost => group.shrink()?.group,
            Err(error) => return Err(error),
        };
    }
}

/// Checks sums until there are newcomers, and returns the group that follows.
fn work(group: &Group, id: usize) -> Result<Group> {
    let mut ids = vec![id; group.size()];
    group.all_gather(&mut ids)?;
    for round in 0.. {
        let values =
            |id| (0..[1, 300, 40_000][round % 3]).map(move |index| noise(id, index, round) as u32);
        let mut sum = Vec::from_iter(values(id));
        group.all_reduce(&mut sum, Op::Sum)?;
        for &id in &ids {
            sum.iter_mut().zip(values(id)).for_each(|(sum, value)| *sum = sum.wrapping_sub(value));
        }
        assert!(sum.iter().all(|&rest| rest == 0), "a wrong sum among {ids:?}");
        if round == 3 {
            let Holdings { heap_kib, descriptors, threads, .. } = Holdings::now();
            let (handle, ids) =
                (group.endpoint()?.handle(), Vec::from_iter(ids.iter().map(usize::to_string)));
            println!("report {id} {handle} {} {heap_kib},{descriptors},{threads}", ids.join(","));
        }
        if round >= 3 && group.waiting()? > 0 {
            break;
        }
    }
    Ok(group.admit()?.group)
}

fn spawn(id: usize, members: &str, reports: mpsc::Sender<Report>) -> Child {
    let test = thread::current().name().unwrap().to_owned();
    let mut child = Command::new(env::current_exe().unwrap())
        .args([&test, "--exact", "--nocapture", "--quiet"])
        .env(ID, id.to_string())
        .env(MEMBERS, members)
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let lines = BufReader::new(child.stdout.take().unwrap()).lines().map_while(Result::ok);
    thread::spawn(move || {
        for line in lines {
            let numbers =
                |list: &str| list.split(',').map(|number| number.parse().unwrap()).collect();
            if let ["report", _, handle, ids, holdings] = Vec::from_iter(line.split(' '))[..] {
                let _ = reports.send(Report {
                    id,
                    handle: handle.into(),
                    ids: numbers(ids),
                    holdings: numbers(holdings),
                });
            }
        }
    });
    child
}

#[test]
fn ranks_leave_and_join_with_no_wrong_sum_hang_or_leak() {
    if let Ok(id) = env::var(ID) {
        return be_a_member(id.parse().unwrap()).unwrap();
    }
    let (changes, mut rng) = (setting("SOAK_CHANGES", 60), Rng::new(setting("SOAK_SEED", 0)));
    let (sender, reports) = mpsc::channel();
    let mut processes = Processes(BTreeMap::from([(0, spawn(0, "", sender.clone()))]));
    let (mut latest, mut first_holdings) = (BTreeMap::<usize, Report>::new(), Vec::new());
    let (mut made, mut next_id, began) = (0, 1, Instant::now());
    loop {
        // Wait until all the processes that live are in one group.
        let (living, deadline) =
            (Vec::from_iter(processes.0.keys().copied()), Instant::now() + DEADLINE);
        let is_in_it = |report: &Report| {
            report.ids.len() == living.len() && living.iter().all(|id| report.ids.contains(id))
        };
        while !living.iter().all(|id| latest.get(id).is_some_and(is_in_it)) {
            assert!(
                Instant::now() < deadline,
                "after {made} changes, {living:?} do not come together"
            );
            assert!(
                processes.0.values_mut().all(|child| child.try_wait().unwrap().is_none()),
                "a process has failed"
            );
            latest.extend(
                reports.recv_timeout(Duration::from_millis(100)).map(|report| (report.id, report)),
            );
        }
        first_holdings.push((living.len(), latest[&0].holdings.clone()));
        if made >= changes {
            break;
        }
        // The changes of one burst overlap, so a victim may be a newcomer on its way in, or its contact.
        let contacts =
            Vec::from_iter(living.iter().rev().map(|id| latest[id].handle.as_str())).join(",");
        for _ in 0..=rng.below(3) {
            if rng.below(MOST - 1) + 1 >= processes.0.len() {
                processes.0.insert(next_id, spawn(next_id, &contacts, sender.clone()));
                next_id += 1;
            } else {
                let count = processes.0.len();
                let index = if rng.below(2) == 0 { count - 1 } else { 1 + rng.below(count - 1) };
                let victim = *processes.0.keys().nth(index).unwrap();
                drop(Processes(processes.0.remove_entry(&victim).into_iter().collect()));
            }
            made += 1;
            thread::sleep(Duration::from_micros(rng.below(40_000) as u64));
        }
    }
    let (early, late) = first_holdings.split_at(first_holdings.len() / 2);
    let least = |half: &[(usize, Vec<usize>)], index: usize| {
        half.iter()
            .filter(|(size, _)| *size > 1)
            .map(|(_, holdings)| holdings[index])
            .min()
            .unwrap()
    };
    let [before, after] = [early, late].map(|half| [0, 1, 2].map(|index| least(half, index)));
    println!(
        "{made} changes in {:.0?}; heap in KiB, descriptors and threads: {before:?}, then {after:?}",
        began.elapsed()
    );
    // The smallest group of each half may differ by a few ranks.
    assert!(
        after[0] <= before[0] + 1024 && after[1] <= before[1] + 12 && after[2] <= before[2] + 1
    );
}
