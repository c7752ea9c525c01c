//! What a process that is not the owner's can get from a job with no setting, and what it can do to it.

#![cfg(feature = "cli")]

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::process::{Command, Output};

use nix::sys::signal::Signal;
use nix::unistd::geteuid;
use ringway::{Endpoint, Group, Result};
use ringway_control::handshake::VERSION;
use tempfile::TempDir;

use crate::checks::{cluster, nodes, on_lan};
use crate::common::job::{Ranks, pause};
use crate::common::{assert_mentions, check_all_reduce, process, wait_until};
use crate::healing::stream::{Stream, sums};
use crate::lab::Lab;
use crate::lab::daemons::Daemon;

const RINGWAY: &str = env!("CARGO_BIN_EXE_ringway");

fn pause_between_sums(world: Group) -> Result<()> {
    check_all_reduce(&world, 1000, 0)?;
    println!("ready");
    pause();
    check_all_reduce(&world, 1000, 1)
}

/// `ringway status` on a host from which no rank's process can be seen, with `home` as the home folder.
fn status_from_afar(lab: &Lab, home: &Path, address: &str) -> Output {
    let mut command = lab.command("node2", "unshare");
    command.args(["--pid", "--fork", "--mount-proc", RINGWAY, "status", address]);
    command.env("HOME", home).env_remove("RINGWAY_TOKEN").output().unwrap()
}

fn key_files(home: &TempDir) -> Vec<fs::Metadata> {
    let entries = fs::read_dir(home.path().join(".ringway-status")).into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.path().extension().is_some())
        .flat_map(|entry| entry.metadata())
        .collect()
}

fn addresses(ranks: &Ranks) -> Vec<String> {
    let of = |rank: usize| {
        process::ports(ranks.pid(rank))
            .into_iter()
            .map(move |port| format!("10.0.0.{}:{port}", rank + 1))
    };
    (0..2).flat_map(of).collect()
}

#[track_caller]
fn assert_refused(output: &Output) {
    assert_mentions(String::from_utf8_lossy(&output.stderr), &["answers only its owner"]);
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(1), &b""[..]));
}

#[test]
fn status_takes_the_owners_home_or_host_and_leaves_no_file() {
    let Some(lab) = cluster(3, on_lan) else { return };
    let (home, other) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let start = || {
        lab.job("10.0.0.1", &nodes(2)).env("HOME", home.path().display()).start(pause_between_sums)
    };
    let mut ranks = start();
    (0..2).for_each(|rank| ranks.wait_for(rank, "ready"));
    wait_until("both ranks have left their files", || key_files(&home).len() == 2);
    assert!(key_files(&home).iter().all(|file| file.mode() & 0o777 == 0o600));
    assert_eq!(home.path().join(".ringway-status").metadata().unwrap().mode() & 0o777, 0o700);
    assert_eq!(addresses(&ranks).len(), 3);
    for address in addresses(&ranks) {
        assert_mentions(
            String::from_utf8_lossy(&status_from_afar(&lab, home.path(), &address).stdout),
            &["2 alive"],
        );
        assert_refused(&status_from_afar(&lab, other.path(), &address));
        let on_its_host = lab
            .command("node1", RINGWAY)
            .args(["status", &address])
            .env("HOME", other.path())
            .output();
        assert!(on_its_host.unwrap().status.success());
    }

    // The next job on these hosts removes what a killed one has left.
    (0..2).for_each(|rank| ranks.signal(rank, Signal::SIGKILL));
    ranks.wait_for_all();
    let left = Vec::from_iter(key_files(&home).iter().map(MetadataExt::mtime_nsec));
    assert_eq!(left.len(), 2);
    let mut ranks = start();
    (0..2).for_each(|rank| ranks.wait_for(rank, "ready"));
    wait_until("the old files are gone", || {
        key_files(&home).iter().all(|file| !left.contains(&file.mtime_nsec()))
    });
    (0..2).for_each(|rank| ranks.resume(rank));
    ranks.finish();
    assert_eq!(fs::read_dir(home.path()).unwrap().count(), 0);
}

#[test]
fn another_user_on_a_jobs_own_host_is_refused_at_every_port() {
    let Some(lab) = cluster(2, on_lan) else { return };
    let (home, programs) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let mut ranks =
        lab.job("10.0.0.1", &nodes(2)).env("HOME", home.path().display()).start(pause_between_sums);
    (0..2).for_each(|rank| ranks.wait_for(rank, "ready"));
    wait_until("both ranks have left their files", || key_files(&home).len() == 2);
    let program = programs.path().join("ringway");
    assert!(Command::new("cp").arg(RINGWAY).arg(&program).status().unwrap().success());
    for folder in [&home, &programs] {
        fs::set_permissions(folder, fs::Permissions::from_mode(0o755)).unwrap();
    }
    for address in addresses(&ranks) {
        // Only root can become another user. Anybody else can hide the owner's processes and home folder.
        let mut command = Command::new("nsenter");
        match geteuid().is_root() {
            true => command
                .args([
                    "--net",
                    "--target",
                    &ranks.pid(0).to_string(),
                    "--setuid",
                    "65534",
                    "--setgid",
                    "65534",
                ])
                .env("HOME", home.path()),
            false => command
                .args(&lab.prefix("node0")[1..])
                .args(["unshare", "--pid", "--fork", "--mount-proc"])
                .env_remove("HOME"),
        };
        assert_refused(
            &command
                .arg(&program)
                .args(["status", &address])
                .env_remove("RINGWAY_TOKEN")
                .output()
                .unwrap(),
        );
    }
    (0..2).for_each(|rank| ranks.resume(rank));
    ranks.finish();
}

/// Connections that send nothing, and ones that stall after the greeting.
fn kinds_of_flood() -> [Vec<u8>; 2] {
    [Vec::new(), [&b"ringway\0"[..], &VERSION.to_le_bytes(), &[0; 16]].concat()]
}

#[test]
fn an_endless_flood_keeps_no_repair_out() {
    for bytes in kinds_of_flood() {
        // Only rank 0 can dial, so every repair must get through the flood.
        let closed = |host, n| match n {
            1 => on_lan(host, n)
                .filter("input", "ip saddr 10.0.0.2 tcp dport 40000 ct state new drop"),
            _ => on_lan(host, n),
        };
        let Some(lab) = cluster(3, closed) else { return };
        let stream =
            Stream::start(lab.job("10.0.0.1", &nodes(2)).env("RINGWAY_PORTS", 40_000), 0..2, sums);
        let Some(_flood) = Daemon::flood(&lab, "node2", "10.0.0.2:40000", &bytes) else { return };
        for _ in 0..3 {
            let (before, fault) = (stream.repairs(), lab.reject("node0", "node1"));
            stream.endures(std::time::Duration::from_millis(100));
            fault.lift();
            stream.wait_until("the link is repaired", || stream.repairs() > before);
            stream.goes_on();
        }
        stream.finish();
    }
}

#[test]
fn an_endless_flood_from_the_same_host_keeps_no_newcomer_out() {
    for bytes in kinds_of_flood() {
        let Some(lab) = cluster(2, on_lan) else { return };
        let mut ranks =
            lab.job("10.0.0.1", &nodes(2)).rank_env(0, "RINGWAY_PORTS", 40_000).start(|world| {
                let handles =
                    world.all_gather_bytes(world.endpoint()?.handle().as_ref().as_bytes())?;
                println!("ready");
                pause();
                let first = String::from_utf8(handles[0].clone()).unwrap();
                let join =
                    || check_all_reduce(&Endpoint::open()?.join(first, None)?.group, 1000, 0);
                let newcomer = (world.rank() == 1).then(|| std::thread::spawn(join));
                let mut group = world;
                while group.size() == 2 {
                    wait_until("the newcomer waits", || group.waiting().unwrap() == 1);
                    group = group.admit()?.group;
                }
                check_all_reduce(&group, 1000, 0)?;
                newcomer.map_or(Ok(()), |thread| thread.join().unwrap())
            });
        (0..2).for_each(|rank| ranks.wait_for(rank, "ready"));
        let Some(_flood) = Daemon::flood(&lab, "node1", "10.0.0.1:40000", &bytes) else { return };
        (0..2).for_each(|rank| ranks.resume(rank));
        ranks.finish();
    }
}
