//! `ringway status`, asking real processes on loopback.

#![cfg(feature = "cli")]

mod common;

use std::fmt::Display;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::process::{Command, Stdio};
use std::{env, fs, thread};

use common::job::{Job, Ranks, pause};
use common::{assert_mentions, check_all_reduce, process, wait_until};
use nix::sys::signal::Signal;
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;
use ringway::{Group, Op, Result};
use serde_json::{Value, json};

const RINGWAY: &str = env!("CARGO_BIN_EXE_ringway");
const READY: &str = "ready";

fn status(target: impl Display) -> Command {
    let mut command = Command::new(RINGWAY);
    command.args(["status", &target.to_string()]).env_remove("RINGWAY_TOKEN");
    command
}

/// What it prints, and its JSON.
#[track_caller]
fn answer(command: &mut Command) -> (String, Value) {
    let file = tempfile::NamedTempFile::new().unwrap();
    let output = command.arg("--json").arg(file.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let json = serde_json::from_slice(&fs::read(file.path()).unwrap()).unwrap();
    (String::from_utf8(output.stdout).unwrap(), json)
}

/// The first answer that says `words`. Nothing else shows that a rank has entered a call.
#[track_caller]
fn answer_with(words: &str, target: impl Display) -> (String, Value) {
    let mut last = Default::default();
    wait_until(words, || {
        last = answer(&mut status(&target));
        last.0.contains(words)
    });
    println!("{}", last.0);
    last
}

#[track_caller]
fn assert_fails(command: &mut Command, code: i32, words: &[&str]) {
    let output = command.output().unwrap();
    assert_mentions(String::from_utf8_lossy(&output.stderr), words);
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(code), &b""[..]));
}

fn ready(mut ranks: Ranks, size: usize) -> Ranks {
    (0..size).for_each(|rank| ranks.wait_for(rank, READY));
    ranks
}

fn rendezvous(ranks: &Ranks) -> String {
    format!("127.0.0.1:{}", ranks.master_port(0))
}

fn own_address(ranks: &Ranks, rank: usize) -> String {
    let mut ports = process::ports(ranks.pid(rank)).into_iter();
    format!("127.0.0.1:{}", ports.find(|&port| port != ranks.master_port(0)).unwrap())
}

fn pause_between_barriers(world: Group) -> Result<()> {
    world.barrier()?;
    println!("{READY}");
    pause();
    world.barrier()
}

#[test]
fn a_running_job_answers_at_every_address_and_is_not_disturbed() {
    let job = Job::new(3).env("RINGWAY_TOKEN", " secret\n").start(|world| {
        let pausing = thread::spawn(pause);
        check_all_reduce(&world, 1000, 0)?;
        println!("{READY}");
        let mut done = [0];
        while done == [0] {
            check_all_reduce(&world, 1000, 1)?;
            done = [u8::from(pausing.is_finished())];
            world.all_reduce(&mut done, Op::Max)?;
        }
        Ok(())
    });
    let ranks = ready(job, 3);
    for (target, asked) in [
        (rendezvous(&ranks), 0),
        (format!("tcp://localhost:{}", ranks.master_port(0)), 0),
        (own_address(&ranks, 1), 1),
        (ranks.pid(0).to_string(), 0),
        (ranks.pid(2).to_string(), 2),
    ] {
        let (text, json) = answer(&mut status(target));
        assert_mentions(text, &[&format!("as rank {asked} sees them: 3 alive\n"), "all_reduce"]);
        assert_eq!((&json["version"], &json["asked"]), (&json!(1), &json!(asked)));
        assert_eq!(json["ranks"][1]["pid"], ranks.pid(1));
        assert_eq!(json["ranks"][1]["address"], own_address(&ranks, 1));
    }
    ranks.resume(0);
    ranks.finish();
}

#[test]
fn a_stuck_job_names_its_late_rank_and_its_busy_one() {
    let job = Job::new(5).start(|world| {
        world.broadcast(&mut [0f32; 1000], 0)?;
        world.barrier()?;
        let _busy = (world.rank() == 3).then(|| world.busy("sets\x1b[2J\nHELD\u{202e}"));
        println!("{READY}");
        if [2, 3].contains(&world.rank()) {
            pause();
        }
        world.barrier()
    });
    let ranks = ready(job, 5);
    let (text, json) = answer_with("ranks 0-1 and 4: waiting ", rendezvous(&ranks));
    let label = r"sets\u{1b}[2J\nHELD\u{202e}";
    let lines = [
        "by ranks 2-3\n",
        &format!("pid {}): alive, but not waiting", ranks.pid(2)),
        &format!("pid {}): busy with \"{label}\"\n", ranks.pid(3)),
        "ranks 2-3: behind, after\n      #1 broadcast of 1000 f32 with root 0\n      #2 barrier\n",
        " in barrier #3\n",
    ];
    assert_mentions(&text, &lines);
    assert_eq!((&json["held_up_by"], &json["ranks"][3]["work"]), (&json!([2, 3]), &json!(label)));
    assert_eq!(json["ranks"][4]["groups"][0]["waiting"]["operation"], "barrier #3");
    [2, 3].into_iter().for_each(|rank| ranks.resume(rank));
    ranks.finish();
}

#[test]
fn a_wait_for_a_message_is_traced_to_its_sender() {
    let job = Job::new(3).start(|world| {
        println!("{READY}");
        match world.rank() {
            0 => {}
            1 => drop(world.recv(&mut [0u8], 2, 7)?),
            _ => {
                pause();
                world.send(&[1u8], 1, 7)?;
            }
        }
        world.barrier()
    });
    let ranks = ready(job, 3);
    let (_, json) = answer_with("in recv with tag 7, for rank 2\n", ranks.pid(1));
    assert_eq!(json["held_up_by"], json!([2]));
    ranks.resume(2);
    ranks.finish();
}

#[test]
fn a_stopped_rank_is_named_by_the_others_and_cannot_hang_the_command() {
    let job = Job::new(4).env("RINGWAY_DEAD_AFTER", "none");
    let ranks = ready(job.start(pause_between_barriers), 4);
    ranks.signal(2, Signal::SIGSTOP);
    waitpid(Pid::from_raw(ranks.pid(2) as i32), Some(WaitPidFlag::WUNTRACED)).unwrap();
    (0..4).for_each(|rank| ranks.resume(rank));
    assert_fails(&mut status(ranks.pid(2)), 1, &["did not answer within 10s", "stopped"]);
    let (text, _) = answer_with("ranks 0-1 and 3: waiting ", rendezvous(&ranks));
    let silent = format!("pid {}): silent", ranks.pid(2));
    assert_mentions(text, &["3 alive, 1 silent\nHELD UP", "by rank 2\n", &silent]);
    ranks.signal(2, Signal::SIGCONT);
    ranks.finish();
}

#[test]
fn any_rank_tells_of_a_killed_rank_0_and_of_one_that_left() {
    let job = Job::new(4).start(|world| {
        let error = pause_between_barriers(world.clone()).unwrap_err();
        println!("failed: {error}");
        pause();
        Ok(())
    });
    let mut ranks = ready(job, 4);
    ranks.signal(0, Signal::SIGKILL);
    ranks.wait(0);
    for rank in 1..4 {
        ranks.resume(rank);
        ranks.wait_for(rank, "failed: ");
    }
    ranks.resume(3);
    ranks.wait(3);
    assert_fails(&mut status(rendezvous(&ranks)), 1, &["refused", "a rank's own address"]);
    let (text, json) = answer_with("2 alive, 1 dead, 1 left\n", own_address(&ranks, 2));
    assert_mentions(
        text,
        &["a group has failed", "): dead: died", "): left\n", "  failed: rank 0 ("],
    );
    assert_eq!(json["ranks"][0]["state"], "dead");
}

#[test]
fn a_given_token_must_be_the_jobs_unless_a_process_is_named() {
    let ranks = ready(Job::new(2).env("RINGWAY_TOKEN", "right").start(pause_between_barriers), 2);
    for address in [rendezvous(&ranks), own_address(&ranks, 1)] {
        let words = ["has a different RINGWAY_TOKEN"];
        assert_fails(status(&address).env("RINGWAY_TOKEN", "wrong"), 1, &words);
        answer(status(&address).env("RINGWAY_TOKEN", "right"));
    }
    let (text, _) = answer(status(ranks.pid(1)).env("RINGWAY_TOKEN", "wrong"));
    assert_mentions(text, &["no rank has been waiting", "ranks 0-1: last call #1, barrier\n"]);
}

#[test]
fn a_job_that_is_starting_says_who_is_missing() {
    let mut ranks = Job::new(4).env("RINGWAY_TOKEN", "secret").prepare(|world| world.barrier());
    [0, 2].into_iter().for_each(|rank| ranks.spawn(rank));
    let port = ranks.master_port(0);
    wait_until("the rendezvous is open", || process::ports(ranks.pid(0)).contains(&port));
    let (text, json) = answer_with("waiting for ranks 1 and 3\n", rendezvous(&ranks));
    assert_mentions(text, &["a job of 4 ranks is still starting"]);
    assert_eq!(json["state"], "starting");
    [1, 3].into_iter().for_each(|rank| ranks.spawn(rank));
    ranks.finish();
}

#[test]
fn a_second_world_takes_the_rendezvous_over_whichever_rank_comes_first() {
    for first in 0..2 {
        let job = Job::new(2).env("RINGWAY_LOG", "info").start(|world| {
            println!("{READY}");
            pause();
            drop(Group::local(17)?);
            let second = Group::from_env()?;
            (0..7).try_for_each(|_| second.barrier())?;
            println!("met again");
            pause();
            drop((world, second));
            println!("closed");
            pause();
            Ok(())
        });
        let mut ranks = ready(job, 2);
        ranks.resume(first);
        ranks.wait_for_log(0, "gave up port");
        ranks.resume(1 - first);
        (0..2).for_each(|rank| ranks.wait_for(rank, "met again"));
        assert_mentions(answer(&mut status(rendezvous(&ranks))).0, &["last call #7"]);
        (0..2).for_each(|rank| ranks.resume(rank));
        ranks.wait_for(0, "closed");
        assert_eq!(process::ports(ranks.pid(0)), [].into());
    }
}

#[test]
fn a_job_under_ringway_run_is_asked_without_knowing_its_token() {
    if env::var_os("TEST_IS_A_RANK").is_some() {
        let world = Group::from_env().unwrap();
        world.barrier().unwrap();
        if world.rank() == 0 {
            println!("\n{READY} {} {}", std::process::id(), env::var("MASTER_PORT").unwrap());
            pause();
        }
        return world.barrier().unwrap();
    }
    let mut launcher = Command::new(RINGWAY)
        .args(["run", "--ranks", "3", "--"])
        .arg(env::current_exe().unwrap())
        .args([thread::current().name().unwrap(), "--exact", "--nocapture"])
        .env("TEST_IS_A_RANK", "1")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(launcher.stdout.take().unwrap()).lines().map(|l| l.unwrap());
    let line = lines.find(|line| line.starts_with("[0] ready")).unwrap();
    let [_, _, pid, port] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
    let address = format!("127.0.0.1:{port}");
    for target in [pid, &address] {
        answer_with("by rank 0\n", target);
    }
    assert_fails(status(address).env("RINGWAY_TOKEN", "guess"), 1, &["different RINGWAY_TOKEN"]);
    assert_fails(&mut status(launcher.id()), 1, &["listens on no port", "not of its launcher"]);
    assert!(launcher.wait().unwrap().success());
}

#[test]
fn another_program_or_version_is_told_apart() {
    let other_version = [&b"ringway\0"[..], &999_u16.to_le_bytes(), &[0; 16]].concat();
    for (reply, words) in [
        (&b"HTTP/1.1 400 Bad Request\r\n\r\n"[..], &["other than ringway", "process id"][..]),
        (b"", &["did not finish the handshake", "torchrun"]),
        (&other_version, &["version 999"]),
    ] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, reply) = (listener.local_addr().unwrap(), reply.to_vec());
        thread::spawn(move || {
            let (mut stream, _) = listener.accept().unwrap();
            stream.read_exact(&mut [0; 26]).unwrap();
            stream.write_all(&reply).unwrap();
        });
        assert_fails(&mut status(address), 1, words);
    }
}

#[test]
fn bad_targets_are_explained() {
    for target in ["", "0", "node7", "node7:0", "node7:99999", "::1:80", "file:///tmp", "a b:1"] {
        assert_fails(&mut status(target), 2, &["expected HOST:PORT"]);
    }
    assert_fails(&mut status(i32::MAX), 1, &["there is no process 2147483647"]);
}
