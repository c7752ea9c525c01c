//! A host loses every path for less than `RINGWAY_DEAD_AFTER`, and no call fails.

use std::thread;
use std::time::Duration;

use super::report::Report;
use super::stream::{Stream, sums};
use super::{BEYOND_DEAD_AFTER, SHORT_DEAD_AFTER, on_one_rail};
use crate::checks::{cluster, nodes};
use crate::common::job::pause;
use crate::common::{assert_same, check_all_reduce, words};

/// An empty `dead_after` leaves the default.
fn assert_goes_on_after_an_outage(length: Duration, dead_after: &str) {
    let Some(lab) = cluster(3, on_one_rail) else { return };
    let job = lab.job("10.0.0.1", &nodes(3)).env("RINGWAY_DEAD_AFTER", dead_after);
    let stream = Stream::start(job, 0..3, sums);
    let fault = lab.cut("node1", "eth0");
    let before = stream.report(1).rounds;
    stream.endures(length);
    assert!(stream.report(1).rounds <= before + 1, "calls finished during the outage");
    fault.lift();
    stream.goes_on();
    stream.wait_for_all("every link is direct again", |report| {
        (0..3).all(|peer| report.relays_to(peer).iter().all(Option::is_none))
    });
    stream.finish();
}

#[test]
fn a_host_that_is_cut_off_for_most_of_the_limit_goes_on() {
    // TCP retransmits after about 6.5 s and then after 13 s, so waiting for it would miss the limit.
    assert_goes_on_after_an_outage(Duration::from_secs(7), "10s");
}

#[test]
#[ignore = "takes half a minute"]
fn a_host_that_is_cut_off_for_25_seconds_goes_on_under_the_default_limit() {
    assert_goes_on_after_an_outage(Duration::from_secs(25), "");
}

#[test]
fn a_firewall_that_rejects_the_only_path_for_a_while_fails_no_call() {
    let Some(lab) = cluster(2, on_one_rail) else { return };
    let stream = Stream::start(lab.job("10.0.0.1", &nodes(2)), 0..2, sums);
    let fault = lab.reject("node0", "node1");
    stream.endures(Duration::from_secs(3));
    fault.lift();
    stream.wait_for_all("the link is repaired", |report| report.repairs > 0 && report.all_up());
    stream.finish();
}

#[test]
fn a_host_whose_only_address_is_replaced_goes_on() {
    let Some(lab) = cluster(3, |host, n| on_one_rail(host, n).ipv4_only()) else { return };
    let job = lab.job("10.0.0.1", &nodes(3)).env("RINGWAY_DEAD_AFTER", SHORT_DEAD_AFTER);
    let stream = Stream::start(job, 0..3, sums);
    // Rank 1 is the lower rank of one link and the higher of the other, and only it can dial either.
    lab.shell(
        "node1",
        "ip address delete 10.0.0.2/24 dev eth0; ip address add 10.0.0.77/24 dev eth0",
    );
    stream.endures(BEYOND_DEAD_AFTER);
    let is_repaired = |report: &Report| report.repairs > 0 && report.uses("eth0");
    stream.wait_for_all("the links are repaired", is_repaired);
    stream.finish();
}

#[test]
fn a_rank_that_closes_during_an_outage_still_delivers() {
    const COUNT: usize = 100;
    let Some(lab) = cluster(2, on_one_rail) else { return };
    let mut ranks = lab.job("10.0.0.1", &nodes(2)).start(|world| {
        check_all_reduce(&world, COUNT, 0)?;
        println!("ready");
        let message = words(0, COUNT, 1);
        if world.rank() == 0 {
            pause();
            // A send this small returns before it has arrived.
            world.send(&message, 1, 0)?;
            println!("closing");
        } else {
            let mut received = vec![0u32; COUNT];
            world.recv(&mut received, 0, 0)?;
            assert_same(&received, &message, "the last message");
        }
        world.close()
    });
    ranks.all_say(0..2, "ready");
    let fault = lab.cut("node0", "eth0");
    ranks.resume(0);
    ranks.wait_for(0, "closing");
    // The kernel's copy of the message is lost with its connection.
    assert!(lab.reset_all("node0") > 0, "`ss --kill` reset nothing");
    thread::sleep(Duration::from_secs(2));
    fault.lift();
    ranks.finish();
}
