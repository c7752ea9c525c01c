//! Other jobs and other programs at the rendezvous port.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Barrier;
use std::thread;

use ringway_base::FaultKind::*;
use ringway_control::key::Key;

use crate::harness::*;

#[test]
fn a_port_held_by_a_silent_program_is_in_use() {
    let port = Port::reserve();
    port.socket.listen(8).unwrap();
    let words = format!("port {} is in use", port.address.port());
    assert_fault(&Rank::new(0, 2, &port.rendezvous()).join_and_leave(), System, Some(0), &[&words]);
}

#[test]
fn another_program_or_version_is_an_error_on_any_rank() {
    let other_version = [&b"ringway\0"[..], &999_u16.to_le_bytes(), &[0; 16]].concat();
    for (greeting, kind, words) in [
        (&b"HTTP/1.1 400 Bad Request\r\n\r\n"[..], Network, "a program other than ringway"),
        (&other_version, Mismatch, "version 999"),
    ] {
        let port = Port::reserve();
        port.socket.listen(8).unwrap();
        let listener = TcpListener::from(port.socket.try_clone().unwrap());
        thread::scope(|scope| {
            scope.spawn(|| {
                for stream in listener.incoming().take(2) {
                    let mut stream = stream.unwrap();
                    stream.write_all(greeting).unwrap();
                    let _ = stream.read_to_end(&mut Vec::new());
                }
            });
            let [coordinator, participant] =
                [0, 1].map(|rank| Rank::new(rank, 2, &port.rendezvous()).join_and_leave());
            assert_fault(&coordinator, System, Some(0), &["is in use", words]);
            assert_fault(&participant, kind, None, &[words]);
        });
    }
}

#[test]
fn other_jobs_and_strangers_are_turned_away_and_the_job_goes_on() {
    let port = Port::reserve();
    let address = port.rendezvous();
    let done = Barrier::new(2);
    together(3, |index| {
        if index == 1 {
            done.wait();
        }
        if index < 2 {
            return assert_eq!(Rank::new(index, 2, &address).join_and_leave(), Ok(vec![0, 1]));
        }
        // A participant first, since it waits for the job to be there.
        for (rank, kind, blamed) in [(1, Mismatch, None), (0, System, Some(0))] {
            let mut other = Rank::new(rank, 2, &address);
            other.launch.job_label = "other".into();
            assert_fault(&other.join_and_leave(), kind, blamed, &["this rank to job \"other\""]);
            let mut other = Rank::new(rank, 2, &address);
            other.key = Key::new(Some("other"));
            assert_fault(&other.join_and_leave(), kind, blamed, &["a different RINGWAY_TOKEN"]);
        }
        let _strangers = [&b"GET /healthz HTTP/1.1\r\n\r\n"[..], b"abc", b""].map(|bytes| {
            let mut stream = TcpStream::connect(port.address).unwrap();
            stream.write_all(bytes).unwrap();
            stream
        });
        done.wait();
    });
    assert!(TcpStream::connect(port.address).is_err(), "the port is still open");
}
