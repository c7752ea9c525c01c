//! `ringway run` on several hosts: what the ranks get, and how they end.

use std::fs::{self, File};

use nix::sys::signal::Signal;

use crate::common::{assert_mentions, wait_until};
use crate::{
    Launcher, NODES, RINGWAY, cluster, finish, ringway, start_ssh, wait_until_nothing_is_left,
};

/// Leaves a child and an orphan that ignores SIGTERM, and then says so.
const FAMILY: &str = "sleep 600 & (trap '' TERM; setsid sleep 600 &); echo ready; wait";

#[test]
fn ranks_get_their_numbers_their_arguments_as_text_and_rank_0_the_input() {
    let Some(lab) = cluster() else { return };
    let Some(ssh) = start_ssh(&lab) else { return };
    let (input, odd) = (ssh.home().join("input"), "$(touch planted) 'a\" \\ * ; !x é");
    fs::write(&input, vec![b'x'; 3 << 20]).unwrap();
    let script = r#"printf '%s\n' "$(hostname) $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $MASTER_ADDR $(wc -c) $1 $NCCL_X $MINE ${OTHER-no}""#;
    let mut run = ringway(&ssh, "run --hosts node2:2,node1 --env MINE -- sh -c");
    run.args([script, "sh", odd]).envs([
        ("NCCL_X", "n"),
        ("MINE", "m"),
        ("OTHER", "o"),
        ("MASTER_ADDR", "localhost"),
    ]);
    let text = finish(run.stdin(File::open(input).unwrap()).output().unwrap(), 0, &[]);
    let mut lines = Vec::from_iter(text.lines());
    lines.sort_unstable();
    let expected = [
        "[0] node2 0/3 0/2 10.0.0.2 3145728",
        "[1] node2 1/3 1/2 10.0.0.2 0",
        "[2] node1 2/3 0/1 10.0.0.2 0",
    ];
    assert_eq!(lines, expected.map(|start| format!("{start} {odd} n m no")));
    wait_until_nothing_is_left(&ssh);
}

#[test]
fn ranks_meet_and_one_that_never_comes_is_named_by_its_host() {
    let Some(lab) = cluster() else { return };
    let Some(ssh) = start_ssh(&lab) else { return };
    let program = ssh.home().join("program");
    fs::copy(RINGWAY, &program).unwrap();
    let run = |script: &str| {
        ringway(&ssh, "run --hosts node[1-3] -- sh -c").arg(script).arg(&program).output().unwrap()
    };
    finish(run(r#"exec "$0" bench -b 8 -e 8"#), 0, &["[0] # Links: 3 tcp"]);
    let late = r#"[ "$RANK" = 2 ] && exec sleep 600; RINGWAY_INIT_TIMEOUT=3 exec "$0" bench"#;
    finish(run(late), 1, &["rank 2 (on node3)", "ended the remaining processes"]);
    wait_until_nothing_is_left(&ssh);
}

#[test]
fn a_rank_that_fails_ends_the_job_or_is_started_again() {
    let Some(lab) = cluster() else { return };
    let Some(ssh) = start_ssh(&lab) else { return };
    let run = |flags: &str, script: &str| {
        ringway(&ssh, &format!("run --hosts node[1-2] {flags} sh -c")).arg(script).output().unwrap()
    };
    finish(
        run("--", r#"[ "$RANK" = 1 ] && exit 7; sleep 600"#),
        7,
        &["rank 1 on node2 (pid", "exited with code 7"],
    );
    let again = r#"if [ "$RANK" = 0 ]; then until [ -e ~/back ]; do sleep 0.05; done
                   else [ -n "$RINGWAY_JOIN" ] && echo "joins $RINGWAY_JOIN" && touch ~/back; fi"#;
    finish(
        run("--restarts 1 --", again),
        0,
        &["started it again there (restart 1 of 1)", "[1] joins 10.0.0.1:"],
    );
    finish(
        ringway(&ssh, "run --hosts node1 absent").output().unwrap(),
        127,
        &["cannot start \"absent\" as rank 0 on node1"],
    );
    wait_until_nothing_is_left(&ssh);
}

#[test]
fn no_command_line_shows_a_secret_and_no_signal_leaves_a_process_behind() {
    let Some(lab) = cluster() else { return };
    let Some(ssh) = start_ssh(&lab) else { return };
    for signal in [Signal::SIGINT, Signal::SIGKILL] {
        let mut run = ringway(&ssh, "run --hosts node[1-3] --env SECRET -- sh -c");
        run.arg(format!("echo $RINGWAY_TOKEN >~/token-$RANK; {FAMILY}")).env("SECRET", "hunter2");
        let mut launcher = Launcher::start(&mut run, 3);
        let lines = NODES.into_iter().chain(["login"]).flat_map(|host| ssh.processes(host));
        let (lines, token) = (
            String::from_iter(lines.map(|(_, line)| line)),
            fs::read_to_string(ssh.home().join("token-1")).unwrap(),
        );
        assert_mentions(&lines, &["BatchMode", "sleep 600"]);
        assert!(!lines.contains("hunter2") && !lines.contains(token.trim()), "{lines}");
        launcher.signal(signal);
        let output = launcher.wait();
        if signal == Signal::SIGINT {
            finish(output, 130, &["stopped by SIGINT"]);
            let left = String::from_iter(
                NODES.iter().flat_map(|node| ssh.processes(node)).map(|(_, line)| line),
            );
            assert!(!left.contains("sleep"), "{left}");
        }
        wait_until_nothing_is_left(&ssh);
    }
}

#[test]
fn output_waits_for_a_slow_reader_although_the_ranks_have_ended_and_ctrl_c_does_not() {
    let Some(lab) = cluster() else { return };
    let Some(ssh) = start_ssh(&lab) else { return };
    for is_interrupted in [false, true] {
        let script = "echo ready; seq 100000; touch ~/written";
        let mut launcher =
            Launcher::start(ringway(&ssh, "run --hosts node1 -- sh -c").arg(script), 1);
        wait_until("the rank has ended", || fs::remove_file(ssh.home().join("written")).is_ok());
        if is_interrupted {
            launcher.signal(Signal::SIGINT);
            wait_until("the launcher has ended", || {
                launcher.child.as_mut().unwrap().try_wait().unwrap().is_some()
            });
        } else {
            assert_eq!(finish(launcher.wait(), 0, &[]).lines().count(), 100_000);
        }
    }
}
