//! Shared stores: stale keys, other jobs, round trips, and stores that do the least they may.

use std::io;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Barrier};
use std::time::Duration;

use ringway_base::FaultKind::*;
use ringway_bootstrap::{MemoryStore, RendezvousAddress, Store};
use ringway_control::key::Key;

use crate::harness::*;

/// One rank's view of a store, which counts its calls.
#[derive(Default)]
struct Wrapper {
    inner: Arc<MemoryStore>,
    calls: AtomicUsize,
    /// Replaces the wait that a `get` asks for.
    wait: Option<Duration>,
    keeps_keys: bool,
    breaks_after_set: bool,
    /// The store waits at this barrier after the first `set`.
    wrote: Option<Arc<Barrier>>,
    sets: AtomicUsize,
}

impl Wrapper {
    fn around(inner: &Arc<MemoryStore>) -> Self {
        Self { inner: inner.clone(), ..Self::default() }
    }

    fn address(self) -> RendezvousAddress {
        RendezvousAddress::Store(Arc::new(self))
    }

    fn call(&self) -> io::Result<&MemoryStore> {
        self.calls.fetch_add(1, SeqCst);
        let broken = self.breaks_after_set && self.sets.load(SeqCst) > 0;
        if broken { Err(io::Error::other("disk full")) } else { Ok(&self.inner) }
    }
}

impl Store for Wrapper {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        assert!(key.starts_with("ringway/") && key.is_ascii() && key.len() < 128, "{key}");
        self.call()?.set(key, value)?;
        if let (0, Some(wrote)) = (self.sets.fetch_add(1, SeqCst), &self.wrote) {
            wrote.wait();
        }
        Ok(())
    }

    fn get(&self, key: &str, wait: Duration) -> io::Result<Option<Vec<u8>>> {
        self.call()?.get(key, self.wait.unwrap_or(wait))
    }

    fn add(&self, key: &str, amount: i64) -> io::Result<i64> {
        self.call()?.add(key, amount)
    }

    fn remove(&self, key: &str) -> io::Result<()> {
        if self.keeps_keys { Ok(()) } else { self.call()?.remove(key) }
    }
}

#[test]
fn a_participants_round_trips_do_not_grow_with_the_job_and_no_key_is_left() {
    for size in [2, 64] {
        let store = Arc::default();
        together(size, |rank| {
            // Every `get` waits until its key exists, so the count does not depend on which rank is quicker.
            let wait = (rank > 0).then_some(Duration::from_secs(60));
            let counted = Arc::new(Wrapper { wait, ..Wrapper::around(&store) });
            let me = Rank::new(rank, size, &RendezvousAddress::Store(counted.clone()));
            let (mut rendezvous, _) = me.join().unwrap();
            let joining = counted.calls.swap(0, SeqCst);
            rendezvous.exchange(Ok(vec![]), concat).unwrap();
            let exchanging = counted.calls.swap(0, SeqCst);
            rendezvous.finish();
            if rank > 0 {
                assert_eq!([joining, exchanging, counted.calls.load(SeqCst)], [5, 4, 2]);
            }
        });
        assert!(store.is_empty());
    }
}

#[test]
fn a_store_need_neither_wait_nor_remove() {
    let least = Wrapper { wait: Some(Duration::ZERO), keeps_keys: true, ..Wrapper::default() };
    let address = least.address();
    together(3, |rank| {
        let me = Rank::new(rank, 3, &address);
        (0..20).for_each(|_| assert_eq!(me.join_and_leave(), Ok(vec![0, 1, 2])));
    });
}

/// Leaves in `store` the announcement of a rank 0 that is gone.
fn abandon_an_attempt(store: &Arc<MemoryStore>) {
    let dying = Wrapper { breaks_after_set: true, ..Wrapper::around(store) }.address();
    assert_fault(
        &Rank::new(0, 2, &dying).join_and_leave(),
        Network,
        None,
        &["job's store", "disk full"],
    );
    assert!(!store.is_empty());
}

#[test]
fn a_participant_that_answered_a_stale_announcement_moves_to_the_new_one() {
    let store = Arc::default();
    abandon_an_attempt(&store);
    let answered = Arc::new(Barrier::new(2));
    together(2, |rank| {
        let wrote = (rank == 1).then(|| answered.clone());
        if rank == 0 {
            answered.wait();
        }
        let address = Wrapper { wrote, ..Wrapper::around(&store) }.address();
        assert_eq!(Rank::new(rank, 2, &address).join_and_leave(), Ok(vec![0, 1]));
    });
}

#[test]
fn a_stale_announcement_does_not_pass_for_rank_0() {
    let store = Arc::default();
    abandon_an_attempt(&store);
    let mut me = Rank::new(1, 2, &RendezvousAddress::Store(store));
    me.timeout = Some(Duration::from_millis(1));
    assert_fault(
        &me.join_and_leave(),
        Timeout,
        Some(0),
        &["waiting for rank 0", "an earlier attempt"],
    );
}

#[test]
fn jobs_with_different_labels_or_tokens_share_a_store_without_mixing() {
    let address = RendezvousAddress::Store(Arc::new(MemoryStore::default()));
    let jobs = together(6, |index| {
        let (label, token) = [("", None), ("other", None), ("", Some("other"))][index as usize / 2];
        let mut me = Rank::new(index % 2, 2, &address);
        (me.launch.job_label, me.key) = (label.into(), Key::new(token));
        me.join().unwrap().0.outcome().id
    });
    assert!(jobs.chunks(2).all(|pair| pair[0] == pair[1]));
    assert!(jobs[0] != jobs[2] && jobs[2] != jobs[4] && jobs[4] != jobs[0]);
}

#[test]
fn jobs_that_differ_only_in_their_schedulers_ids_share_a_store_without_mixing() {
    let (address, started) =
        (RendezvousAddress::Store(Arc::new(MemoryStore::default())), std::sync::Barrier::new(8));
    let jobs = together(8, |index| {
        let mut me = Rank::new(index % 2, 2, &address);
        me.launch.scheduler_ids = vec![("Slurm job".into(), (index / 2).to_string())];
        started.wait();
        ringway_bootstrap::Rendezvous::join(me.options(), Ok(vec![index as u8]), concat).unwrap().1
    });
    assert_eq!(jobs.concat(), [0, 1, 0, 1, 2, 3, 2, 3, 4, 5, 4, 5, 6, 7, 6, 7]);
}
