//! Fresh jobs that lose one rank or two, shrink, and go on.

use std::sync::LazyLock;
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use ringway::{ErrorKind, Group, Op, Result};

use crate::common::job::{Job, parameter};
use crate::common::survival::members;
use crate::common::{assert_mentions, assert_same, noise, wait_until, words};
use crate::holdings::Holdings;
use crate::{Rng, setting};

const LAST_STEPS: usize = 5;

static BEFORE_JOINING: LazyLock<Holdings> = LazyLock::new(Holdings::now);

#[test]
fn jobs_that_lose_ranks_shrink_and_go_on() {
    LazyLock::force(&BEFORE_JOINING);
    let (first, jobs) = (setting("SOAK_SEED", 0), setting("SOAK_JOBS", 10));
    let (mut doubles, mut absorbed, mut times) = (0, 0, Vec::new());
    for seed in first..first + jobs {
        let mut rng = Rng::new(seed);
        let size = 3 + rng.below(6);
        let victim = rng.below(size);
        let mut rest: Vec<_> = (0..size).filter(|&rank| rank != victim).collect();
        // The lowest survivor leads the shrink, so its death is the hardest.
        let second = (size >= 5 && rng.below(2) == 0)
            .then(|| rest.remove(rng.below(2) * rng.below(size - 1)));

        let job = Job::new(size).quiet().env("SEED", seed).env("SURVIVORS", rest.len());
        let mut ranks = job.start(survive);
        println!("seed {seed}: {size} ranks lose {victim}, then {second:?}");
        (0..size).for_each(|rank| ranks.wait_for(rank, "joined"));
        thread::sleep(Duration::from_micros(rng.count(17) as u64));
        ranks.signal(victim, Signal::SIGKILL);
        let killed = Instant::now();
        if let Some(second) = second {
            ranks.wait_for(second, "shrinking");
            thread::sleep(Duration::from_micros(rng.count(13) as u64));
            ranks.signal(second, Signal::SIGKILL);
        }

        let mut histories = Vec::new();
        for &rank in &rest {
            let exit = ranks.wait(rank);
            assert!(exit.status.success(), "seed {seed}: rank {rank} ended with {}", exit.status);
            assert_mentions(&exit.stdout, &[&format!("finished with {rest:?}")]);
            let agreed = exit.stdout.lines().filter(|line| line.starts_with("agreed"));
            histories.push(agreed.map(str::to_owned).collect::<Vec<_>>());
        }
        times.push(killed.elapsed());
        assert!(histories.iter().all(|one| *one == histories[0]), "seed {seed}: {histories:#?}");
        doubles += usize::from(second.is_some());
        absorbed += usize::from(second.is_some() && histories[0].len() == 1);
    }
    times.sort();
    println!("{jobs} jobs; {doubles} lost two ranks, {absorbed} of them within one shrink");
    println!("from kill to exit: median {:.2?}, most {:.2?}", times[jobs / 2], times[jobs - 1]);
}

fn survive(mut group: Group) -> Result<()> {
    println!("joined");
    while let Err(error) = train(&group) {
        if error.kind() != ErrorKind::RankLost {
            return Err(error);
        }
        println!("shrinking after: {error}");
        let shrunk = group.shrink()?;
        println!("agreed on {:?}", shrunk.survivors);
        assert!(!shrunk.lost.is_empty(), "{error}");
        group = shrunk.group;
    }
    println!("finished with {:?}", members(&group));
    group.close()?;
    wait_until("every thread and descriptor is given back", || {
        let now = Holdings::now();
        (now.descriptors, now.threads) == (BEFORE_JOINING.descriptors, BEFORE_JOINING.threads)
    });
    Ok(())
}

/// Goes on until it fails, unless only the survivors are left.
fn train(group: &Group) -> Result<()> {
    let members = members(group);
    let mut rng = Rng::new(parameter("SEED") << 4 | group.size());
    let steps = if group.size() == parameter("SURVIVORS") { LAST_STEPS } else { usize::MAX };
    for step in 0..steps {
        let count = rng.count(19);
        let mut values = words(members[group.rank()], count, step);
        match rng.below(3) {
            0 => values = group.start().all_reduce(values, Op::Sum).wait()?,
            _ => group.all_reduce(&mut values, Op::Sum)?,
        }
        let sum = |at| {
            members.iter().fold(0, |sum, &m| u32::wrapping_add(sum, noise(m, at, step) as u32))
        };
        assert_same(&values, &(0..count).map(sum).collect::<Vec<_>>(), &format!("step {step}"));
    }
    Ok(())
}
