//! A mock of Flux's PMI server, which has a key-value store but no name service.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Barrier, Mutex};
use std::thread;

use crate::common::assert_mentions;
use crate::rank::{Listens, assert_one_job};
use crate::sandbox::{self, start_with_input};

#[test]
fn flux_needs_no_settings() {
    sandbox::with(&[], || {
        assert_one_job(&flux_run(1, 3, ""), 3, Listens::Loopback);
        assert_one_job(&flux_run(2, 4, ""), 4, Listens::Network);
    });
}

#[test]
fn a_rank_that_never_comes_is_a_timeout_at_the_barrier() {
    sandbox::with(&[], || {
        let output = flux_run(2, 3, "RINGWAY_INIT_TIMEOUT=1 TEST_ABSENT=PMI_RANK=1");
        assert_eq!(output.matches("Timeout: ").count(), 2);
        assert_mentions(output, &["PMI barrier", "a rank has not started"]);
    });
}

struct Server {
    /// Each value, and whether a barrier has made it visible.
    values: Mutex<HashMap<String, (String, bool)>>,
    barrier: Barrier,
}

/// Runs a job, and returns the output of all its ranks.
fn flux_run(hosts: usize, size: usize, settings: &str) -> String {
    let server = Arc::new(Server { values: Mutex::default(), barrier: Barrier::new(size) });
    let start = |rank| {
        let ((ours, theirs), server) = (UnixStream::pair().unwrap(), server.clone());
        thread::spawn(move || server.serve(&ours));
        let command = format!(
            "{settings} PMI_FD=7 PMI_RANK={rank} PMI_SIZE={size} FLUX_TASK_RANK={rank} \
             FLUX_JOB_SIZE={size} FLUX_JOB_NNODES={hosts} ./on h{} exec $ONE_RANK 7<&0",
            rank % hosts + 1
        );
        start_with_input(&command, OwnedFd::from(theirs).into())
    };
    let ranks: Vec<_> = (0..size).map(start).collect();
    ranks.into_iter().map(|rank| rank.succeed()).collect()
}

impl Server {
    fn serve(&self, mut socket: &UnixStream) {
        for line in BufReader::new(socket).lines().map_while(Result::ok) {
            let reply = self.answer(&line.split(' ').filter_map(|w| w.split_once('=')).collect());
            socket.write_all(format!("cmd={reply}\n").as_bytes()).unwrap();
        }
    }

    fn answer(&self, request: &HashMap<&str, &str>) -> String {
        let key = || format!("{} {}", request["kvsname"], request["key"]);
        match request["cmd"] {
            "init" => "response_to_init rc=0 pmi_version=1 pmi_subversion=1".into(),
            "get_my_kvsname" => "my_kvsname rc=0 kvsname=ƒ2Fe8sKq".into(),
            "publish_name" => "publish_result rc=-1 msg=command not implemented".into(),
            "lookup_name" => "lookup_result rc=-1 msg=command not implemented".into(),
            "put" => {
                self.values.lock().unwrap().insert(key(), (request["value"].into(), false));
                "put_result rc=0".into()
            }
            "barrier_in" => {
                self.barrier.wait();
                self.values.lock().unwrap().values_mut().for_each(|value| value.1 = true);
                "barrier_out rc=0".into()
            }
            "get" => match self.values.lock().unwrap().get(&key()) {
                Some((value, true)) => format!("get_result rc=0 value={value}"),
                _ => "get_result rc=4".into(),
            },
            "finalize" => "finalize_ack rc=0".into(),
            other => panic!("{other} would be a protocol error"),
        }
    }
}
