//! Newcomers to a group that runs.

use std::thread;

use ringway::{Algorithm, Config, ErrorKind, Group, Grown, Result};

use crate::common::{assert_mentions, check_all_reduce, wait_until};
use crate::endpoints::{each, on_loopback};

fn ask(
    config: Config,
    member: impl ToString,
    rank: Option<usize>,
) -> thread::JoinHandle<Result<Grown>> {
    let member = member.to_string();
    thread::spawn(move || config.open()?.join(member, rank))
}

/// Admits on all `members` once `count` newcomers wait.
fn admit(members: &[Group], count: usize) -> Vec<Grown> {
    each(members, |group| {
        wait_until("the newcomers wait", || group.waiting().unwrap() == count);
        group.admit().unwrap()
    })
}

fn address(group: &Group) -> String {
    let text = format!("{:?}", group.endpoint().unwrap());
    text.trim_start_matches("Endpoint(").trim_end_matches(')').into()
}

#[test]
fn replacements_take_the_lost_numbers_through_any_member() {
    let mut members = Group::local(5).unwrap();
    members.retain(|group| ![0, 3].contains(&group.rank()));
    let members = each(&members, |group| group.shrink().unwrap().group);

    let third = ask(on_loopback(), members[2].endpoint().unwrap().handle(), Some(3));
    let mut grown = admit(&members, 1);
    grown.insert(2, third.join().unwrap().unwrap());
    assert!(grown.iter().all(|one| one.newcomers == [2] && one.lost.is_empty()));
    let members = Vec::from_iter(grown.into_iter().map(|one| one.group));

    let [first, last] = [2, 0].map(|contact| members[contact].endpoint().unwrap().handle());
    let newcomers = [ask(on_loopback(), first, Some(0)), ask(on_loopback(), last, None)];
    let mut grown = admit(&members, 2);
    let [first, last] = newcomers.map(|thread| thread.join().unwrap().unwrap());
    grown.insert(0, first);
    grown.push(last);
    assert!(grown.iter().map(|one| one.group.rank()).eq(0..6));
    assert!(grown.iter().all(|one| one.newcomers == [0, 5]));
    each(&grown, |one| check_all_reduce(&one.group, 100_000, 0).unwrap());
    assert_eq!(members[0].barrier().unwrap_err().kind(), ErrorKind::Aborted);
}

#[test]
fn with_nobody_waiting_the_group_goes_on() {
    let members = Group::local(3).unwrap();
    assert!(admit(&members, 0).iter().all(|one| one.newcomers.is_empty()));
    each(&members, |group| check_all_reduce(group, 10, 0).unwrap());
}

#[test]
fn an_address_takes_the_token_and_a_job_without_one_admits_no_stranger() {
    let members = Group::builder().token("right").build_local(2).unwrap();
    let refused = ask(on_loopback().token("wrong"), address(&members[1]), None);
    let list = format!("127.0.0.1:1, {}", address(&members[1]));
    let newcomer = ask(on_loopback().token("right"), list, None);
    let open = Group::local(2).unwrap();
    let stranger = ask(on_loopback(), address(&open[0]), None).join().unwrap().unwrap_err();
    assert_mentions(stranger, &["takes the job's RINGWAY_TOKEN"]);
    assert_mentions(
        refused.join().unwrap().unwrap_err(),
        &["does not accept this handle or token"],
    );
    assert_eq!(admit(&members, 1)[0].newcomers, [2]);
    assert_eq!(newcomer.join().unwrap().unwrap().group.rank(), 2);
}

#[test]
fn a_number_that_is_held_is_refused() {
    let members = Group::local(2).unwrap();
    let newcomer = ask(on_loopback(), members[0].endpoint().unwrap().handle(), Some(1));
    assert!(admit(&members, 1).iter().all(|one| one.group.size() == 2));
    assert_mentions(newcomer.join().unwrap().unwrap_err(), &["rank 1 cannot be replaced"]);
}

#[test]
fn a_newcomer_with_other_settings_costs_the_members_only_the_attempt() {
    let members = Group::local(3).unwrap();
    let config = on_loopback().algorithm(Algorithm::Ring);
    let newcomer = ask(config, members[1].endpoint().unwrap().handle(), None);
    let mut members = Vec::from_iter(admit(&members, 1).into_iter().map(|one| one.group));
    while !newcomer.is_finished() {
        members = each(&members, |group| group.admit().unwrap().group);
    }
    assert_mentions(newcomer.join().unwrap().unwrap_err(), &["ranks differ on RINGWAY_ALGO"]);
    assert_eq!(members[0].size(), 3);
    each(&members, |group| check_all_reduce(group, 10, 0).unwrap());
}

#[test]
fn a_newcomer_learns_that_the_group_has_ended() {
    let members = Group::local(2).unwrap();
    let endpoint = members[0].endpoint().unwrap();
    let newcomer = ask(on_loopback().init_timeout(None), endpoint.handle(), None);
    each(&members, |group| wait_until("the newcomer waits", || group.waiting().unwrap() == 1));
    drop(members);
    assert_mentions(newcomer.join().unwrap().unwrap_err(), &["no member", "not in any group"]);
}

#[test]
fn a_newcomer_waits_only_for_the_job_whose_token_or_handle_it_has() {
    let port = on_loopback().open().unwrap();
    let job = |token| on_loopback().share_port(&port).token(token).build_local(1).unwrap();
    let (first, second) = (job("first"), job("second"));
    let by_token = ask(on_loopback().token("first"), address(&first[0]), None);
    let by_handle = ask(on_loopback(), first[0].endpoint().unwrap().handle(), None);
    wait_until("both wait", || first[0].waiting().unwrap() == 2);
    assert!(admit(&second, 0)[0].newcomers.is_empty());
    let grown = admit(&first, 2);
    let newcomers = [by_token, by_handle].map(|thread| thread.join().unwrap().unwrap());

    drop((first, grown, newcomers));
    let late = ask(on_loopback().token("first"), address(&second[0]), None);
    assert_mentions(late.join().unwrap().unwrap_err(), &["does not accept this handle or token"]);
}
