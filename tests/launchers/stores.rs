//! A shared folder, and a store of the user's own. Neither keeps a job on loopback.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;
use std::{fs, io, thread};

use ringway::{Group, Store};

use crate::common::{assert_mentions, check_all_reduce};
use crate::rank::{Listens, assert_one_job};
use crate::sandbox::{self, start};

#[test]
fn a_folder_serves_again_after_a_crash_and_is_left_empty() {
    sandbox::with(&[], || {
        let rank = |rank| {
            let settings = format!("RINGWAY_RENDEZVOUS=file://$HOME/a/b RANK={rank} WORLD_SIZE=4");
            format!("{settings} ./on h{} exec $ONE_RANK", rank % 2 + 1)
        };
        let job = || [0, 1, 2, 3].map(|one| start(&rank(one))).map(|one| one.succeed()).concat();
        assert_one_job(&job(), 4, Listens::Network);
        assert_eq!(fs::read_dir("a/b").unwrap().count(), 0);

        let opened = "until ls a/b/*/*call 2>/dev/null; do sleep 0.05; done";
        start(&format!("{} & {opened}; kill -KILL $!; wait $!", rank(0))).fail();
        assert_one_job(&job(), 4, Listens::Network);
    });
}

#[test]
fn a_file_is_no_folder() {
    sandbox::with(&[], || {
        let rank = start("RINGWAY_RENDEZVOUS=file://hosts RANK=1 WORLD_SIZE=2 $ONE_RANK");
        assert_mentions(rank.fail(), &["file://hosts: not a directory", "must be a folder"]);
    });
}

#[test]
fn ones_own_store_works_over_stale_keys_in_constant_round_trips() {
    sandbox::with(&[], || {
        let table = Arc::default();
        // A roster of very few ranks fits in the reply, which saves a call.
        let calls = [16, 16, 40, 40].map(|size| meet(&table, size));
        println!("calls by rank 0, and by each other rank: {calls:?}");
        assert!(calls.iter().all(|(_, others)| others.iter().all(|&n| n == calls[0].1[0])));
    });
}

/// The calls that rank 0 made to the store, and those of each other rank.
fn meet(table: &Arc<Table>, size: usize) -> (usize, Vec<usize>) {
    let be = |rank| {
        let client = Arc::new(Client { table: table.clone(), rank, calls: AtomicUsize::new(0) });
        let world = Group::builder().rank(rank, size).store(client.clone()).build().unwrap();
        check_all_reduce(&world, 1000, 0).unwrap();
        world.close().unwrap();
        client.calls.load(SeqCst)
    };
    thread::scope(|scope| {
        let others: Vec<_> = (1..size).map(|rank| scope.spawn(move || be(rank))).collect();
        (be(0), others.into_iter().map(|other| other.join().unwrap()).collect())
    })
}

/// It never removes a key.
#[derive(Default)]
struct Table {
    values: Mutex<HashMap<String, Vec<u8>>>,
    written: Condvar,
    counters: Mutex<HashMap<String, i64>>,
}

struct Client {
    table: Arc<Table>,
    rank: usize,
    calls: AtomicUsize,
}

impl Store for Client {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.calls.fetch_add(1, SeqCst);
        self.table.values.lock().unwrap().insert(key.into(), value.into());
        self.table.written.notify_all();
        Ok(())
    }

    /// Ranks other than 0 wait as long as it takes, and do not count their reads of rank 0's announcement. Their
    /// counts would otherwise depend on which rank is quicker.
    fn get(&self, key: &str, wait: Duration) -> io::Result<Option<Vec<u8>>> {
        self.calls.fetch_add(usize::from(self.rank == 0 || !key.ends_with("/call")), SeqCst);
        let wait = if self.rank == 0 { wait } else { crate::common::DEADLINE };
        let values = self.table.values.lock().unwrap();
        let absent = |values: &mut HashMap<_, _>| !values.contains_key(key);
        Ok(self.table.written.wait_timeout_while(values, wait, absent).unwrap().0.get(key).cloned())
    }

    fn add(&self, key: &str, amount: i64) -> io::Result<i64> {
        self.calls.fetch_add(1, SeqCst);
        let mut counters = self.table.counters.lock().unwrap();
        let counter = counters.entry(key.into()).or_default();
        *counter += amount;
        Ok(*counter)
    }
}
