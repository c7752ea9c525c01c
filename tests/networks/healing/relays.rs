//! Links that move to a relay, from one relay to another, and back to a direct path.

use nix::sys::signal::Signal;
use ringway::{Group, Result};

use super::stream::{Stream, sums};
use super::{BEYOND_DEAD_AFTER, RATE_MBPS, SHORT_DEAD_AFTER, on_one_rail};
use crate::checks::{cluster, nodes};
use crate::common::job::pause;
use crate::lab::faults::Fault;
use crate::lab::{Host, Lab};

fn assert_relayed_until_the_path_returns(sever: for<'a> fn(&'a Lab, &str, &str) -> Fault<'a>) {
    let Some(lab) = cluster(3, on_one_rail) else { return };
    let job = lab.job("10.0.0.1", &nodes(3)).env("RINGWAY_DEAD_AFTER", SHORT_DEAD_AFTER);
    let stream = Stream::start(job, 0..3, sums);
    let fault = sever(&lab, "node1", "node2");
    stream.endures(BEYOND_DEAD_AFTER);
    stream.goes_on();
    let during = stream.report(1);
    assert_eq!(
        (during.relays_to(0), during.relays_to(2)),
        (vec![None], vec![Some(0)]),
        "{during:?}"
    );

    fault.lift();
    stream.wait_for(1, "the link is direct again", |report| {
        report.relays_to(2) == [None] && report.repairs > during.repairs
    });
    stream.finish();
}

#[test]
fn a_pair_whose_path_drops_every_packet_is_relayed_until_it_returns() {
    assert_relayed_until_the_path_returns(Lab::block);
}

#[test]
fn a_pair_whose_path_is_rejected_is_relayed_until_it_returns() {
    assert_relayed_until_the_path_returns(Lab::reject);
}

/// Ranks 0 and 1 are gateways, and make no call. Ranks 2 and 3 are in different partitions.
fn sums_without_the_gateways(world: Group) -> Result<()> {
    if world.rank() < 2 {
        pause();
        return Ok(());
    }
    sums(world.subgroup(&[2, 3])?)
}

/// `lose` is given the gateway that the subgroup uses.
fn assert_the_other_gateway_takes_over(lose: fn(&Lab, &Stream, usize)) {
    let nic = |host: Host, side: usize, n| {
        let partition = ["east", "west"][side];
        host.nic(partition, partition, format!("10.{side}.0.{n}/24")).rate(RATE_MBPS)
    };
    let Some(lab) = cluster(4, |host, n| match n {
        1 | 2 => nic(nic(host, 0, n), 1, n),
        _ => nic(host, n - 3, n),
    }) else {
        return;
    };
    let job = lab.job("10.0.0.1", &nodes(4)).rank_env(3, "MASTER_ADDR", "10.1.0.1");
    let job = job.env("RINGWAY_DEAD_AFTER", SHORT_DEAD_AFTER);
    let stream = Stream::start(job, 2..4, sums_without_the_gateways);
    let before = stream.report(2);
    let [Some(gateway)] = before.relays_to(3)[..] else { panic!("no single relay: {before:?}") };

    lose(&lab, &stream, gateway);
    stream.endures(BEYOND_DEAD_AFTER);
    stream.wait_for(2, "the other gateway relays", |report| {
        report.relays_to(3) == [Some(1 - gateway)] && report.repairs > 0
    });
    stream.finish();
}

#[test]
fn a_subgroup_goes_on_through_the_other_gateway_when_one_is_killed() {
    assert_the_other_gateway_takes_over(|_, stream, gateway| {
        stream.ranks.signal(gateway, Signal::SIGKILL);
    });
}

#[test]
fn a_subgroup_goes_on_through_the_other_gateway_when_one_goes_silent() {
    assert_the_other_gateway_takes_over(|lab, _, gateway| {
        for nic in ["east", "west"] {
            lab.cut(&format!("node{gateway}"), nic);
        }
    });
}
