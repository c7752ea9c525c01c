//! What becomes of the ranks when the launcher's connections break.

use std::fs;

use crate::common::wait_until;
use crate::{Launcher, cluster, finish, ringway, start_ssh, wait_until_nothing_is_left};

#[test]
fn ranks_outlive_resets_and_an_outage_and_no_line_is_lost() {
    let Some(lab) = cluster() else { return };
    let Some(ssh) = start_ssh(&lab) else { return };
    let script = "n=0; until [ -e ~/stop ]; do seq $n $((n + 49)); n=$((n + 50)); sleep 0.02; done; echo $n >~/count-$RANK";
    let mut launcher = Launcher::start(ringway(&ssh, "run --hosts node1 -- sh -c").arg(script), 1);
    let mut lines = vec!["[0] 0".to_owned()];
    let logins = || {
        Vec::from_iter(
            ssh.processes("login").into_iter().filter(|(_, line)| line.starts_with("ssh ")),
        )
    };
    for round in 0..3 {
        let before = logins();
        let outage = (round == 2).then(|| lab.cut("login", "mgmt"));
        if outage.is_none() {
            wait_until("a connection is reset", || lab.reset_all("login") > 0);
        }
        wait_until("the login is replaced", || {
            logins().iter().any(|login| !before.contains(login))
        });
        outage.into_iter().for_each(|outage| outage.lift());
        lines.extend(launcher.lines.by_ref().take(2000));
    }
    fs::write(ssh.home().join("stop"), "").unwrap();
    lines.extend(finish(launcher.wait(), 0, &[]).lines().map(String::from));
    let count: usize =
        fs::read_to_string(ssh.home().join("count-0")).unwrap().trim().parse().unwrap();
    assert!(lines.into_iter().eq((0..count).map(|number| format!("[0] {number}"))));
}

#[test]
fn ranks_end_once_their_launcher_is_out_of_reach() {
    let Some(lab) = cluster() else { return };
    let Some(ssh) = start_ssh(&lab) else { return };
    let mut run = ringway(&ssh, "run --hosts node[1-2] -- sh -c");
    let mut launcher =
        Launcher::start(run.arg("echo ready; exec sleep 600").env("RINGWAY_DEAD_AFTER", "5s"), 2);
    let outage = lab.cut("node2", "mgmt");
    finish(launcher.wait(), 1, &["rank 1 on node2 is lost: it has been out of reach for 5"]);
    wait_until("the rank has ended", || {
        ssh.processes("node2").iter().all(|(_, line)| !line.contains("sleep"))
    });
    outage.lift();
    // Only that tells its sshd that the connection is gone.
    lab.reset_all("node2");
    wait_until_nothing_is_left(&ssh);
}
