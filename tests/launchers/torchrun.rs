//! torchrun, and things in its agent's place that are not its store.

use std::io::{Read, Write};
use std::net::TcpListener;
use std::thread;

use crate::common::assert_mentions;
use crate::rank::{Listens, assert_one_job};
use crate::sandbox::{self, run, start};

#[test]
fn every_restart_works_over_the_keys_of_the_last() {
    sandbox::with(&["torchrun"], || {
        let torchrun = "torchrun --nproc-per-node 3 --max-restarts 2 --no-python";
        let output = run(&format!("TEST_CRASHES=2 {torchrun} $ONE_RANK"));
        assert_eq!(output.matches("\ncrashing\n").count(), 2);
        assert_one_job(&output, 3, Listens::Loopback);
    });
}

#[test]
fn agents_on_two_hosts_make_one_job() {
    sandbox::with(&["torchrun"], || {
        let torchrun = "torchrun --nnodes 2 --nproc-per-node 2 --rdzv-backend c10d \
                        --rdzv-endpoint h1:29400 --rdzv-id job7 --no-python $ONE_RANK";
        let agents = ["h1", "h2"].map(|host| start(&format!("./on {host} {torchrun}")));
        assert_one_job(&agents.map(|agent| agent.succeed()).concat(), 4, Listens::Network);
    });
}

#[test]
fn another_server_in_the_agents_place_is_named() {
    sandbox::with(&[], || {
        let greeted_then_huge = [&[1][..], &u64::MAX.to_le_bytes()].concat();
        for (answer, cause) in [
            (Some(b"HTTP/1.1 400 Bad Request\r\n".to_vec()), "does not speak its protocol"),
            (Some(greeted_then_huge), "where the limit is"),
            (None, "it hung up"),
            (Some(Vec::new()), "no answer"),
        ] {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let port = listener.local_addr().unwrap().port();
            thread::spawn(move || {
                let (mut stream, _) = listener.accept().unwrap();
                if let Some(answer) = answer {
                    stream.write_all(&answer).unwrap();
                    let _ = stream.read_to_end(&mut Vec::new());
                }
            });
            let timeout = if cause == "no answer" { 1 } else { 60 };
            let rank = start(&format!(
                "TORCHELASTIC_USE_AGENT_STORE=True MASTER_ADDR=127.0.0.1 MASTER_PORT={port} \
                 RANK=1 WORLD_SIZE=2 RINGWAY_INIT_TIMEOUT={timeout} $ONE_RANK"
            ));
            assert_mentions(rank.fail(), &["torchrun's store", cause]);
        }
    });
}
