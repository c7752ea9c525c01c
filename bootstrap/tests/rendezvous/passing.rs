//! Cases in which the rendezvous must succeed.

use std::collections::HashSet;
use std::time::Duration;

use ringway_bootstrap::{MAX_OFFER_BYTES, MAX_RESULT_BYTES, Rendezvous};

use crate::harness::*;

#[test]
fn every_rank_gets_the_offers_in_rank_order() {
    everywhere(|address| {
        for size in [2, 3, 40] {
            let jobs = together(size, |rank| {
                let me = Rank::new(rank, size, address);
                let (mut rendezvous, first) = me.join().unwrap();
                assert_eq!(first, Vec::from_iter(0..size as u8));
                for round in 0..3 {
                    let combine = |offers| {
                        assert_eq!(rank, 0);
                        concat(offers)
                    };
                    let result = rendezvous.exchange(Ok(vec![round]), combine).unwrap();
                    assert_eq!(result, vec![round; size as usize]);
                }
                let job = rendezvous.outcome().id;
                rendezvous.finish();
                job
            });
            assert!(jobs.iter().all(|job| *job == jobs[0]));
        }
    });
}

#[test]
fn one_address_serves_a_thousand_attempts_in_a_row() {
    everywhere(|address| {
        let jobs = together(3, |rank| {
            let me = Rank::new(rank, 3, address);
            Vec::from_iter((0..1_000).map(|_| me.join().unwrap().0.outcome().id))
        });
        assert!(jobs.iter().all(|seen| *seen == jobs[0]));
        assert_eq!(HashSet::<_>::from_iter(&jobs[0]).len(), 1_000);
    });
}

#[test]
fn the_largest_and_smallest_messages_pass() {
    everywhere(|address| {
        together(2, |rank| {
            let mut me = Rank::new(rank, 2, address);
            me.agreed = vec![("LONG".into(), "x".repeat(8_000))];
            me.launch.job_label = "\u{1}".repeat(5_000);
            let combine = |offers: Vec<Vec<u8>>| Ok(offers[1].repeat(128));
            let (mut rendezvous, result) =
                Rendezvous::join(me.options(), Ok(vec![255; MAX_OFFER_BYTES]), combine).unwrap();
            assert!(result == vec![255; MAX_RESULT_BYTES]);
            assert_eq!(rendezvous.exchange(Ok(vec![]), concat), Ok(vec![]));
        });
    });
}

#[test]
fn it_works_inside_a_runtime_and_with_no_limit_on_time() {
    everywhere(|address| {
        together(2, |rank| {
            let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
            runtime.block_on(async {
                let mut me = Rank::new(rank, 2, address);
                me.timeout = [None, Some(Duration::MAX)][rank as usize];
                assert_eq!(me.join_and_leave(), Ok(vec![0, 1]));
            });
        });
    });
}
