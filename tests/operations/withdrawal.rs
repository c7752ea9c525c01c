//! Receives whose handles are dropped.

use std::sync::Arc;
use std::time::Duration;

use ringway::{ErrorKind, OutOfPlace};

use crate::assert_error;
use crate::common::threads::local;
use crate::common::{DEADLINE, MIB, assert_same, wait_until, words};

#[test]
fn a_receive_that_times_out_in_tokio_loses_no_message() {
    let groups = local(2);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let receive = |limit| {
        runtime.block_on(async {
            tokio::time::timeout(limit, groups[1].start().recv([0u32], 0, 0)).await
        })
    };
    assert!(receive(Duration::from_millis(10)).is_err());
    [111u32, 222].into_iter().for_each(|value| groups[0].send(&[value], 1, 0).unwrap());
    assert_eq!([(); 2].map(|()| receive(DEADLINE).unwrap().unwrap()), [[111], [222]]);
}

#[test]
fn messages_that_were_taken_are_first_in_line_again_in_their_own_order() {
    for (count, sender) in [(0, 0), (1, 0), (MIB, 0), (1, 1), (MIB, 1)] {
        let groups = local(2);
        let send = |at| groups[sender].start().send(words(0, count, at), 1, 0);
        let sends: Vec<_> = (0..4).map(send).collect();
        let receive = || groups[1].start().recv(vec![0u32; count], sender, 0);
        let [first, second, third] = [(); 3].map(|()| receive());
        assert!(first.wait_for(DEADLINE) && second.wait_for(DEADLINE) && third.wait_for(DEADLINE));
        drop((second, third, first));
        // Taking one and giving it back again changes nothing.
        drop(receive());
        let (found, from) = groups[1].start().recv_any(vec![0u32; count], 0).wait().unwrap();
        assert_eq!(from, sender);
        assert_same(&found, &words(0, count, 0), "the first message");
        (1..4).for_each(|at| {
            assert_same(&receive().wait().unwrap(), &words(0, count, at), "a later one")
        });
        assert!(sends.into_iter().all(|send| send.wait().is_ok()));
    }
}

#[test]
fn a_message_that_is_given_back_goes_to_a_receive_that_is_waiting() {
    let groups = local(2);
    let [dropped, waiting] = [(); 2].map(|()| groups[1].start().recv([0u8], 0, 0));
    groups[0].send(&[7u8], 1, 0).unwrap();
    assert!(dropped.wait_for(DEADLINE));
    drop(dropped);
    assert_eq!(waiting.wait().unwrap(), [7]);
}

#[test]
fn a_large_message_survives_receives_that_are_dropped_while_it_arrives() {
    let (groups, count) = (local(2), 8 * MIB);
    let sending = groups[0].start().send(words(0, count, 0), 1, 0);
    let receive = || groups[1].start().recv(vec![0u32; count], 0, 0);
    (0..20).for_each(|_| _ = receive().wait_for(Duration::from_micros(300)));
    assert_same(&receive().wait().unwrap(), &words(0, count, 0), "the message");
    sending.wait().unwrap();
}

/// A program that has one buffer needs it back before it can receive again.
#[test]
fn the_buffer_is_freed_before_the_next_receive() {
    struct Buffer([u8; 1], #[expect(dead_code, reason = "it is only counted")] Arc<()>);
    impl AsMut<[u8]> for Buffer {
        fn as_mut(&mut self) -> &mut [u8] {
            &mut self.0
        }
    }
    let (groups, alive) = (local(2), Arc::new(()));
    groups[0].send(&[7u8], 1, 0).unwrap();
    assert!(groups[1].start().recv(Buffer([0], Arc::clone(&alive)), 0, 0).wait_for(DEADLINE));
    wait_until("the buffer is freed", || Arc::strong_count(&alive) == 1);
    assert_eq!(groups[1].start().recv([0u8], 0, 0).wait().unwrap(), [7]);
}

#[test]
fn a_dropped_send_recv_still_sends_and_a_detached_receive_still_receives() {
    let groups = local(2);
    drop(groups[0].start().send_recv(OutOfPlace([1u8], [0]), 1, 1, 0));
    groups[0].start().recv([0u8], 1, 0).detach();
    assert_eq!(groups[1].start().recv([0u8], 0, 0).wait().unwrap(), [1]);
    [2u8, 3].into_iter().for_each(|value| groups[1].send(&[value], 0, 0).unwrap());
    assert_eq!(groups[0].start().recv([0u8], 1, 0).wait().unwrap(), [3]);
}

#[test]
fn a_message_that_was_given_back_is_still_compared_with_its_receive() {
    let groups = local(2);
    groups[0].send(&[7u8], 1, 0).unwrap();
    assert!(groups[1].start().recv([0u8], 0, 0).wait_for(DEADLINE));
    let error = groups[1].recv(&mut [0u8; 2], 0, 0).unwrap_err();
    assert_error(&error, ErrorKind::Mismatch, &["sent 1 u8", "expected 2 u8"]);
}

#[test]
fn a_header_that_is_given_back_is_not_forced_on_the_receive_of_its_body() {
    let groups = local(2);
    let post = || (groups[1].start().recv([0u64], 0, 0), groups[1].start().recv([0u8; 3], 0, 0));
    let both = post();
    groups[0].send(&[3u64], 1, 0).unwrap();
    assert!(both.0.wait_for(DEADLINE));
    drop(both);
    let (header, body) = post();
    groups[0].send(&[7u8; 3], 1, 0).unwrap();
    assert_eq!((header.wait().unwrap(), body.wait().unwrap()), ([3], [7; 3]));
}
