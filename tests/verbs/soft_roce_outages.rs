//! RDMA ports that go down under a running job, and come back.

use ringway::{ErrorKind, Group, Op, Result, Transport};

use crate::common::job::{Job, Ranks};
use crate::common::{assert_mentions, assert_same, sum_of_words, words};
use crate::host::{Change, job, link, shell};

const COUNT: usize = 100_000;

/// A second pair of devices, on a cable of their own.
fn spare_cable() -> Option<Change> {
    Change::new(
        "ip link add left type veth peer name right; ip link set left up; ip link set right up
         ip addr add 10.66.0.1/24 dev left; ip addr add 10.66.0.2/24 dev right
         rdma link add rxe_b type rxe netdev left; rdma link add rxe_c type rxe netdev right",
        "rdma link delete rxe_b; rdma link delete rxe_c; ip link delete left",
    )
}

fn on_devices(first: &str, second: &str) -> Job {
    job(2).rank_env(0, "RINGWAY_HCA", first).rank_env(1, "RINGWAY_HCA", second)
}

/// Checks sums of registered memory, and says what each new connection runs over. It ends once the link is back on
/// the route that it began with.
fn sum_until_the_route_is_back(world: Group) -> Result<()> {
    let (mut values, mut shown) = (world.register(words(0, COUNT, 0)), None);
    world.barrier()?;
    let first_route = link(&world, 1 - world.rank());
    for round in 0.. {
        values.copy_from_slice(&words(world.rank(), COUNT, round));
        world.all_reduce(&mut values, Op::Sum)?;
        assert_same(&values, &sum_of_words(2, COUNT, round), "the sum");
        let (route, repairs) = (link(&world, 1 - world.rank()), world.counters()?.links[0].repairs);
        if shown.replace(repairs) != Some(repairs) {
            println!("summed over {:?} {}", route.0, route.1);
        }
        let mut is_back = [u8::from(repairs > 0 && route == first_route)];
        world.all_reduce(&mut is_back, Op::Min)?;
        if is_back == [1] {
            break;
        }
    }
    world.close()
}

fn lose_the_port(job: Job) -> Ranks {
    let mut ranks = job.start(sum_until_the_route_is_back);
    ranks.all_say(0..2, &format!("summed over {:?} rxe_", Transport::Verbs));
    shell("ip link set right down");
    ranks
}

fn assert_goes_on_over(job: Job, stand_in: &str) {
    let mut ranks = lose_the_port(job);
    ranks.wait_for(0, stand_in);
    shell("ip link set right up");
    assert_mentions(
        &ranks.finish()[0].stderr,
        &["rail over rxe_b:1 has failed", "rail over rxe_b:1 is back"],
    );
}

#[test]
#[ignore = "needs the guest: see tests/verbs/run.sh"]
fn tcp_stands_in_for_a_port_that_goes_down_in_a_call() {
    let _cable = spare_cable();
    let job = on_devices("rxe_b", "rxe_c").env("RINGWAY_TRANSPORT", "verbs,tcp");
    assert_goes_on_over(job.env("MASTER_ADDR", "10.77.0.1"), "summed over Tcp");
}

#[test]
#[ignore = "needs the guest: see tests/verbs/run.sh"]
fn another_port_stands_in_for_one_that_goes_down_in_a_call() {
    let _cable = spare_cable();
    assert_goes_on_over(on_devices("rxe_b,rxe0", "rxe_c,rxe1"), "summed over Verbs rxe0");
}

#[test]
#[ignore = "needs the guest: see tests/verbs/run.sh"]
fn a_job_that_must_use_verbs_names_the_lack_of_a_port_once_an_outage_would_be_over() {
    let _cable = spare_cable();
    let ranks = lose_the_port(on_devices("rxe_b", "rxe_c").env("RINGWAY_DEAD_AFTER", "5s"));
    for exit in ranks.wait_for_all() {
        exit.assert_error(ErrorKind::Network, &["there is no link between", "no verbs"]);
    }
}
