//! A rail that fails is dropped, and taken back when it works again.

use std::time::{Duration, Instant};

use super::report::Report;
use super::stream::{Stream, sums};
use super::{BEYOND_DEAD_AFTER, SHORT_DEAD_AFTER, on_two_rails};
use crate::checks::{cluster, nodes, on_lan};
use crate::common::job::Exit;
use crate::common::{MIB, assert_mentions};
use crate::lab::faults::Fault;
use crate::lab::{Host, Lab};

fn start(lab: &Lab, size: usize) -> Stream {
    let job = lab.job("10.0.0.1", &nodes(size)).env("RINGWAY_DEAD_AFTER", SHORT_DEAD_AFTER);
    Stream::start(job, 0..size, sums)
}

/// Asserts that some rank warned, and that each rank that did gave exactly these warnings about `nic`.
#[track_caller]
fn assert_warnings(exits: &[Exit], nic: &str, events: &[&str]) {
    let mut warned = exits.iter().filter(|exit| !exit.stderr.is_empty()).peekable();
    assert!(warned.peek().is_some(), "no rank warned of {nic}");
    for Exit { rank, stderr, .. } in warned {
        let warnings: Vec<_> = stderr.lines().filter(|line| line.contains("WARN")).collect();
        let matches =
            |(line, event): (&&str, _)| line.contains(&format!("rail over {nic} {event}"));
        let right = warnings.len() == events.len() && warnings.iter().zip(events).all(matches);
        assert!(right, "rank {rank} should have warned that {nic} {events:?}:\n{stderr}");
    }
}

/// Two hosts have a gigabit LAN, and `nic`, which `equip` adds. `fail` takes `nic` from the second host for good.
fn assert_the_lan_is_enough(nic: &str, equip: fn(Host, usize) -> Host, fail: fn(&Lab)) {
    let Some(lab) = cluster(2, |host, n| equip(on_lan(host, n).speed(1000).rate(200), n)) else {
        return;
    };
    let stream = start(&lab, 2);
    assert!(stream.report(1).uses(nic), "{:?}", stream.report(1));
    fail(&lab);
    stream.endures(BEYOND_DEAD_AFTER);
    stream.wait_for_all("only the LAN is left", |report| {
        report.has_dropped(nic) && report.uses("eth0") && report.repairs > 0
    });
    assert_warnings(&stream.finish(), nic, &["has failed"]);
}

#[test]
fn a_job_on_a_cable_goes_on_when_the_wifi_goes_away() {
    assert_the_lan_is_enough(
        "wlan0",
        |host, n| host.nic("wlan0", "air", format!("192.168.1.{n}/24")).speed(100).rate(20),
        |lab| drop(lab.unplug("node1", "wlan0")),
    );
}

#[test]
fn a_job_on_a_lan_goes_on_when_the_vpn_stops() {
    // A tun interface claims 10 Gbit/s, so it outranks the LAN, and it vanishes with its daemon.
    assert_the_lan_is_enough(
        "tun0",
        |host, n| {
            host.nic("tun0", "vpn", format!("10.8.0.{n}/24")).mtu(1420).speed(10_000).rate(50)
        },
        |lab| drop(lab.shell("node1", "ip link delete tun0")),
    );
}

fn assert_dropped_and_taken_back(
    [failing, other]: [&str; 2],
    fail: for<'a> fn(&'a Lab, &str, &str) -> Fault<'a>,
) {
    let Some(lab) = cluster(4, on_two_rails) else { return };
    let stream = start(&lab, 4);
    let fault = fail(&lab, "node2", failing);
    stream.endures(BEYOND_DEAD_AFTER);
    stream.goes_on();
    let during = stream.report(2);
    assert!(during.has_dropped(failing) && !during.has_dropped(other), "{during:?}");
    assert!(during.repairs > 0, "{during:?}");
    for rank in [0, 1, 3] {
        let report = stream.report(rank);
        assert!(report.rails.iter().all(|rail| rail.is_up || rail.peer == 2), "{report:?}");
    }

    fault.lift();
    stream.wait_for_all("every rail is back", Report::all_up);
    stream.wait_for(2, "its return is counted", |report| report.repairs > during.repairs);
    for nic in [failing, other] {
        let received = || lab.traffic("node2", nic).received;
        let before = received();
        stream.wait_until("both rails carry data", || received() > before + MIB);
    }
    assert_warnings(&stream.finish(), failing, &["has failed", "is back"]);
}

#[test]
fn a_first_rail_that_goes_silent_is_dropped_and_taken_back() {
    assert_dropped_and_taken_back(["eth0", "eth1"], Lab::cut);
}

#[test]
fn a_second_rail_that_loses_its_carrier_is_dropped_and_taken_back() {
    assert_dropped_and_taken_back(["eth1", "eth0"], Lab::unplug);
}

#[test]
fn a_flapping_rail_is_held_off_for_longer_each_time() {
    let Some(lab) = cluster(2, on_two_rails) else { return };
    let stream = start(&lab, 2);
    for hold_off in [1, 2, 4].map(Duration::from_secs) {
        // The clock starts before the failure, so a slow machine can only lengthen what it measures.
        let began = Instant::now();
        let fault = lab.unplug("node1", "eth1");
        stream.wait_for(1, "the rail is dropped", |report| report.has_dropped("eth1"));
        fault.lift();
        stream.wait_for(1, "the rail is back", Report::all_up);
        let away = began.elapsed();
        assert!(away >= hold_off, "the rail was back after {away:?}, and not {hold_off:?}");
    }
    stream.finish();
}

#[test]
fn a_rail_that_passes_only_short_packets_is_dropped_and_taken_back() {
    let Some(lab) = cluster(2, on_two_rails) else { return };
    let stream = start(&lab, 2);
    let fault = lab.lose_long_packets("node1", "eth1");
    stream.wait_for_all("the rail is dropped", |report| report.has_dropped("eth1"));
    stream.goes_on();
    fault.lift();
    stream.wait_for_all("the rail is back", |report| report.uses("eth1"));
    let exits = stream.finish();
    assert_mentions(&exits[0].stderr, &["eth1 has failed", "check the MTUs", "eth1 is back"]);
}

#[test]
fn a_rail_whose_own_interface_drops_long_packets_is_dropped() {
    let Some(lab) = cluster(2, on_two_rails) else { return };
    let stream = start(&lab, 2);
    // A long packet that was left in the old queue would block the new one for short packets too.
    lab.shell("node1", "tc qdisc del dev eth1 root; tc qdisc add dev eth1 root tbf rate 1gbit burst 1000 limit 100k");
    stream.wait_for(1, "the rail is dropped", |report| report.has_dropped("eth1"));
    stream.goes_on();
    // Whichever end notices first gives the warning.
    let logs: String = stream.finish().into_iter().map(|exit| exit.stderr).collect();
    assert_mentions(logs, &["eth1 has failed", "check the MTUs"]);
}
