//! Cases in which the rendezvous must fail on every rank, with the cause.

use std::sync::Barrier;
use std::time::Duration;

use ringway_base::FaultKind::*;
use ringway_base::{Fault, os};
use ringway_bootstrap::{MAX_OFFER_BYTES, MAX_RESULT_BYTES, Rendezvous};

use crate::harness::*;

fn process() -> String {
    format!("({}, pid {})", os::host_name(), std::process::id())
}

#[test]
fn two_claims_to_one_rank_name_both_processes() {
    together(2, |twice| {
        everywhere(|address| {
            let ranks = [0, 1, twice];
            for outcome in
                together(3, |index| Rank::new(ranks[index as usize], 3, address).join_and_leave())
            {
                let words = format!("two processes claim rank {twice}: {0} and {0}", process());
                assert_fault(&outcome, Mismatch, Some(twice), &[&words]);
            }
        })
    });
}

#[test]
fn different_sizes_are_both_shown() {
    everywhere(|address| {
        for outcome in
            together(3, |rank| Rank::new(rank, 3 + u32::from(rank == 2), address).join_and_leave())
        {
            assert_fault(&outcome, Mismatch, Some(2), &["the size of the job", "has 3", "has 4"]);
        }
    });
}

#[test]
fn different_settings_are_both_shown() {
    everywhere(|address| {
        for (theirs, shown) in [(Some("tree\x1b"), "has tree\\u{1b}"), (None, "has no value")] {
            together(2, |rank| {
                let mut me = Rank::new(rank, 2, address);
                let value = [Some("ring"), theirs][rank as usize];
                me.agreed.extend(value.map(|value| ("RINGWAY_ALGO".into(), value.into())));
                assert_fault(
                    &me.join_and_leave(),
                    Mismatch,
                    Some(1),
                    &["RINGWAY_ALGO", "has ring", shown],
                );
            });
        }
    });
}

#[test]
fn a_ranks_own_fault_fails_all_and_they_can_try_again_at_once() {
    everywhere(|address| {
        together(4, |rank| {
            let me = Rank::new(rank, 4, address);
            for faulty in (0..4).cycle().take(40) {
                let fault = Fault::new(Config, "no eth9\x07").note("it has eth0");
                let offer = if rank == faulty { Err(fault) } else { Ok(vec![]) };
                let outcome =
                    Rendezvous::join(me.options(), offer, concat).map(|(_, result)| result);
                let words = format!("rank {faulty} {} cannot start: no eth9\\u{{7}}\n", process());
                assert_fault(&outcome, Config, Some(faulty), &[&words, "  it has eth0"]);
                assert_eq!(me.join_and_leave(), Ok(vec![0, 1, 2, 3]));
            }
        });
    });
}

#[test]
fn a_late_rank_learns_the_cause() {
    everywhere(|address| {
        let failed = Barrier::new(2);
        together(3, |rank| {
            let me = Rank::new(rank, 3, address);
            if rank == 2 {
                failed.wait();
            }
            let offer = if rank == 1 { Err(Fault::new(Config, "no eth9")) } else { Ok(vec![]) };
            let outcome = Rendezvous::join(me.options(), offer, concat).map(|(_, result)| result);
            if rank == 1 {
                failed.wait();
            }
            assert_fault(&outcome, Config, Some(1), &["no eth9"]);
        });
    });
}

#[test]
fn a_later_exchange_fails_all_and_stays_failed() {
    let fault = || Err(Fault::new(Network, "no path"));
    let fine = || Ok(vec![]);
    let cases = [
        (fault(), fine(), Network, Some(1), "no path"),
        (fine(), fault(), Network, None, "no path"),
        (Ok(vec![0; MAX_OFFER_BYTES + 1]), fine(), Argument, Some(1), "limit is 65536"),
        (fine(), Ok(vec![0; MAX_RESULT_BYTES + 1]), Argument, None, "limit is 8388608"),
    ];
    everywhere(|address| {
        for (offer, combined, kind, blamed, words) in &cases {
            together(3, |rank| {
                let me = Rank::new(rank, 3, address);
                let (mut rendezvous, _) = me.join().unwrap();
                let offer = if rank == 1 { offer.clone() } else { fine() };
                let outcome = rendezvous.exchange(offer, |_| combined.clone());
                assert_fault(&outcome, *kind, *blamed, &[words]);
                assert_eq!(rendezvous.exchange(fine(), concat), outcome);
            });
        }
    });
}

#[test]
fn a_rank_that_leaves_early_is_named() {
    everywhere(|address| {
        for leaver in [0, 2] {
            together(3, |rank| {
                let me = Rank::new(rank, 3, address);
                let (mut rendezvous, _) = me.join().unwrap();
                if rank != leaver {
                    let outcome = rendezvous.exchange(Ok(vec![]), concat);
                    assert_fault(&outcome, RankLeft, Some(leaver), &[&process()]);
                }
            });
        }
    });
}

#[test]
fn missing_ranks_are_named_whoever_gives_up_first() {
    together(2, |impatient| {
        everywhere(|address| {
            let ready = Barrier::new(2);
            together(2, |rank| {
                let mut me = Rank::new(rank, 4, address);
                me.timeout = (rank == impatient).then_some(Duration::from_secs(1));
                ready.wait();
                let first = format!("the first to give up was rank {impatient}");
                assert_fault(
                    &me.join_and_leave(),
                    Timeout,
                    Some(2),
                    &["waiting for ranks 2-3", &first],
                );
            });
        })
    });
}

#[test]
fn a_rank_that_stalls_between_exchanges_is_named() {
    everywhere(|address| {
        let over = Barrier::new(2);
        together(3, |rank| {
            let mut me = Rank::new(rank, 3, address);
            me.timeout = (rank == 1).then_some(Duration::from_secs(2));
            let (mut rendezvous, _) = me.join().unwrap();
            if rank == 2 {
                over.wait();
            }
            let outcome = rendezvous.exchange(Ok(vec![]), concat);
            if rank == 1 {
                over.wait();
            }
            assert_fault(&outcome, Timeout, Some(2), &["waiting for rank 2", "next step"]);
        });
    });
}

#[test]
fn an_absent_rank_0_is_named_with_the_address_and_the_last_error() {
    everywhere(|address| {
        let mut me = Rank::new(1, 2, address);
        me.timeout = Some(Duration::from_millis(1));
        let detail = if address.port().is_some() { "Connection refused" } else { "no attempt" };
        assert_fault(
            &me.join_and_leave(),
            Timeout,
            Some(0),
            &[&format!("rank 0 at {address}"), detail],
        );

        let outcome = Rendezvous::join(me.options(), Err(Fault::new(Config, "no eth9")), concat);
        assert_fault(&outcome.map(|(_, result)| result), Config, Some(1), &["no eth9"]);
    });
}
