//! Rank 0's addresses in the home folder, for ranks that a script starts inside a Slurm job.

use std::fs;

use crate::common::{assert_mentions, wait_until};
use crate::rank::{Listens, assert_one_job};
use crate::sandbox::{self, ADDRESS_FOLDER, run, split_the_named_network, start};

/// One of two ranks, on a host of its own. Such a job has no label, so only a ticket tells it from another.
fn rank(rank: usize, settings: &str) -> String {
    format!(
        "env SLURM_JOB_ID=7 MASTER_ADDR=node1 MASTER_PORT=7000 RANK={rank} WORLD_SIZE=2 {settings} \
         $ONE_RANK"
    )
}

fn on_its_host(number: usize, settings: &str) -> String {
    format!("./on h{} exec {}", number + 1, rank(number, settings))
}

fn job(settings: &str) -> [sandbox::Running; 2] {
    [0, 1].map(|number| start(&on_its_host(number, settings)))
}

fn assert_works(settings: &str) {
    assert_one_job(&job(settings).map(|rank| rank.succeed()).concat(), 2, Listens::Network);
}

fn published_files() -> usize {
    let entries = fs::read_dir(ADDRESS_FOLDER).into_iter().flatten().flatten();
    entries.filter(|entry| entry.path().extension().is_some()).count()
}

#[test]
fn a_killed_jobs_file_leads_to_no_other_job_and_is_replaced() {
    sandbox::with(&[], || {
        split_the_named_network();
        let killed = start(&format!("{} & echo $! >pid; wait $!", rank(0, "")));
        wait_until("rank 0 has published", || published_files() == 1);
        wait_until("its id is known", || fs::metadata("pid").is_ok_and(|pid| pid.len() > 0));
        run("kill -KILL $(cat pid)");
        killed.fail();

        // Another job now has that port, and lacks just this rank.
        let other = start(&rank(0, "SLURM_JOB_ID=8"));
        wait_until("the other job has published", || published_files() == 2);
        let output = start(&on_its_host(1, "RINGWAY_INIT_TIMEOUT=3")).fail();
        assert_mentions(output, &["something other than rank 0", "none of them leads to it"]);
        run(&on_its_host(1, "SLURM_JOB_ID=8"));
        other.succeed();

        assert_works("");
        assert!(!fs::exists(ADDRESS_FOLDER).unwrap());
    });
}

#[test]
fn a_home_that_is_missing_read_only_or_unshared_does_no_harm() {
    sandbox::with(&[], || {
        split_the_named_network();
        run("mkdir locked home0 home1 && mount -t tmpfs -o ro tmpfs locked");
        for (home, why) in [
            ("missing", "No such file"),
            ("locked", "Read-only"),
            ("homeRANK", "for hosts that share it"),
        ] {
            let settings =
                |number: usize| format!("HOME=$PWD/{}", home.replace("RANK", &number.to_string()));
            let job = |more: &str| {
                [0, 1].map(|n| start(&on_its_host(n, &format!("{} {more}", settings(n)))))
            };
            let output = job("MASTER_ADDR=h1").map(|rank| rank.succeed()).concat();
            assert_one_job(&output, 2, Listens::Network);
            let [first, second] = job("RINGWAY_INIT_TIMEOUT=2").map(|rank| rank.fail());
            assert_mentions(first, &["a split network", "10.9.0.1", why]);
            assert_mentions(second, &["does not join these hosts", "do not share a writable home"]);
        }
        assert_eq!(run("find home0 home1 -mindepth 1; ls -d missing 2>/dev/null || true"), "");
    });
}

#[test]
fn a_home_that_hangs_holds_up_no_rank() {
    if fs::File::options().read(true).write(true).open("/dev/fuse").is_err() {
        return sandbox::skip("the right to open /dev/fuse");
    }
    sandbox::with(&[], || {
        // Nobody serves this file system, so every access to it waits.
        start(
            "mkdir hung && exec 9<>/dev/fuse && \
             mount -i -t fuse -o fd=9,rootmode=40000,user_id=0,group_id=0 hung hung && \
             echo mounted && exec sleep infinity",
        )
        .wait_for("mounted");
        let settings = "HOME=$PWD/hung MASTER_ADDR=h1";
        for (number, words) in [(0, "could not leave its addresses"), (1, "the home folder")] {
            let alone = on_its_host(number, &format!("{settings} RINGWAY_INIT_TIMEOUT=1"));
            assert_mentions(start(&alone).fail(), &[words, "it has not answered"]);
        }
        assert_works(settings);
    });
}
