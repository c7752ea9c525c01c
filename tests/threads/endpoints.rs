//! Groups that are formed from handles.

use std::thread;
use std::time::Duration;

use ringway::{Config, Endpoint, ErrorKind, Group, Handle, Op, Result};

use crate::common::{assert_mentions, check_all_reduce};

pub fn on_loopback() -> Config {
    Group::builder().interfaces("lo")
}

fn endpoints(count: usize, config: &Config) -> (Vec<Endpoint>, Vec<Handle>) {
    let endpoints = Vec::from_iter((0..count).map(|_| config.open().unwrap()));
    let handles = endpoints.iter().map(|one| one.handle().to_string().parse().unwrap()).collect();
    (endpoints, handles)
}

/// Runs `body` on a thread for each of `items`.
pub fn each<I: Sync, T: Send>(items: &[I], body: impl Fn(&I) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let threads = Vec::from_iter(items.iter().map(|item| scope.spawn(|| body(item))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn form(endpoints: &[Endpoint], epoch: u64, handles: &[Handle]) -> Vec<Group> {
    each(endpoints, |endpoint| endpoint.group(epoch, handles).unwrap())
}

#[test]
fn ranks_go_by_position_whatever_the_endpoints_tokens() {
    let open = |token: &str| on_loopback().token(token).open().unwrap();
    let endpoints = ["trainer", "inference", "inference"].map(open);
    let handles = [2, 0, 1].map(|index| endpoints[index].handle());
    let groups = form(&endpoints, 7, &handles);
    assert_eq!(Vec::from_iter(groups.iter().map(Group::rank)), [1, 2, 0]);
    each(&groups, |group| check_all_reduce(group, 100_000, 0).unwrap());
}

#[test]
fn a_message_of_an_old_epoch_stays_in_it() {
    let (endpoints, handles) = endpoints(2, &on_loopback());
    let old = form(&endpoints, 1, &handles);
    old[0].send(&[1_u32], 1, 0).unwrap();
    let new = form(&endpoints, 2, &handles);
    new[0].send(&[2_u32], 1, 0).unwrap();
    for (group, expected) in [(&new[1], 2_u32), (&old[1], 1)] {
        let mut found = [0];
        group.recv(&mut found, 0, 0).unwrap();
        assert_eq!(found, [expected]);
    }
    let error = endpoints[0].group(1, &handles).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Argument);
    assert_mentions(error, &["epoch 1 before"]);
}

#[test]
fn overlapping_groups_of_one_epoch_form_at_once() {
    let (endpoints, handles) = endpoints(3, &on_loopback());
    let lists: [&[usize]; 4] = [&[0, 1], &[1, 0], &[2, 1], &[0, 1, 2]];
    let parts =
        Vec::from_iter(lists.iter().flat_map(|&list| list.iter().map(move |&me| (list, me))));
    each(&parts, |&(list, me)| {
        let members = Vec::from_iter(list.iter().map(|&index| handles[index].clone()));
        check_all_reduce(&endpoints[me].group(0, &members).unwrap(), 1000, 0).unwrap();
    });
}

#[test]
fn endpoints_that_share_a_port_are_ranks_of_one_group() {
    let first = on_loopback().open().unwrap();
    let (endpoints, handles) = endpoints(3, &on_loopback().share_port(&first));
    assert_eq!(format!("{:?}", handles[0]), format!("{:?}", first.handle()));
    each(&form(&endpoints, 0, &handles), |group| check_all_reduce(group, 1000, 0).unwrap());
}

#[test]
fn a_group_with_parents_below_rank_0_forms() {
    let (endpoints, handles) = endpoints(70, &on_loopback().dead_after(None));
    each(&endpoints, |endpoint| {
        check_all_reduce(&endpoint.group(0, &handles).unwrap(), 10, 0).unwrap()
    });
}

#[test]
fn a_bad_list_is_refused_and_no_error_shows_a_secret() {
    let (endpoints, handles) = endpoints(2, &on_loopback());
    let twice = [handles[0].clone(), handles[0].clone()];
    let cut = &handles[1].as_ref()[..30];
    let errors = [
        (endpoints[0].group(0, &handles[1..]).unwrap_err(), "is not in the list"),
        (endpoints[0].group(0, &[]).unwrap_err(), "is not in the list"),
        (endpoints[0].group(0, &twice).unwrap_err(), "ranks 0 and 1 have the same handle"),
        (cut.parse::<Handle>().unwrap_err(), "cut short"),
        (endpoints[0].join(cut, None).unwrap_err(), "cut short"),
        (endpoints[0].join(" ", None).unwrap_err(), "is empty"),
        (endpoints[0].join(&handles[1], Some(usize::MAX)).unwrap_err(), "outside the largest"),
    ];
    for (error, words) in errors {
        assert_eq!(error.kind(), ErrorKind::Argument, "{error}");
        assert_mentions(&error, &[words]);
        assert!(!format!("{error} {:?}", handles[1]).contains(&cut[8..]));
    }
}

#[test]
fn a_member_that_does_not_come_is_named_and_the_endpoints_go_on() {
    let (endpoints, handles) =
        endpoints(3, &on_loopback().init_timeout(Duration::from_millis(500)));
    let outcomes: Vec<Result<Group>> = each(&endpoints, |endpoint| {
        endpoint.group(if endpoint.handle() == handles[2] { 2 } else { 1 }, &handles)
    });
    for (error, culprit) in outcomes.into_iter().map(Result::unwrap_err).zip([2, 2, 0]) {
        assert_eq!((error.kind(), error.rank()), (ErrorKind::Timeout, Some(culprit)), "{error}");
        assert_mentions(error, &["another epoch or list of handles"]);
    }
    let patient =
        Vec::from_iter(endpoints.iter().map(|one| on_loopback().share_port(one).open().unwrap()));
    let handles = Vec::from_iter(patient.iter().map(Endpoint::handle));
    each(&form(&patient, 1, &handles), |group| group.all_reduce(&mut [1], Op::Sum).unwrap());
}

#[test]
fn a_closed_endpoint_on_this_host_is_not_waited_for_as_rank_0() {
    let (mut endpoints, handles) = endpoints(2, &on_loopback().init_timeout(None));
    drop(endpoints.remove(0));
    let error = endpoints[0].group(0, &handles).unwrap_err();
    assert_eq!((error.kind(), error.rank()), (ErrorKind::RankLost, Some(0)), "{error}");
}
