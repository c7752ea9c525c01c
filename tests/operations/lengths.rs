//! Receives whose length only the sender knows.

use ringway::ErrorKind;

use crate::assert_error;
use crate::common::threads::local;
use crate::common::{MIB, assert_same, wait_until, words};

const COUNTS: [usize; 5] = [0, 1, 3000, 70_001, MIB];

#[test]
fn a_message_of_any_length_arrives_whether_it_comes_before_or_after_its_receive() {
    let ranks = local(2);
    for (count, sender, is_posted_first) in
        COUNTS.into_iter().flat_map(|count| [(count, 0, true), (count, 0, false), (count, 1, true)])
    {
        let early = is_posted_first.then(|| ranks[1].start().recv_vec::<u32>(sender, 4));
        let sending = ranks[sender].start().send(words(0, count, 0), 1, 4);
        let (values, from) =
            early.map_or_else(|| ranks[1].recv_vec(None, 4), |early| early.wait()).unwrap();
        assert_same(&values, &sending.wait().unwrap(), "the message");
        assert_eq!(from, sender);
    }
}

#[test]
fn a_withdrawn_receive_leaves_its_message_to_the_next() {
    let ranks = local(2);
    for count in COUNTS {
        let (sending, withdrawn) = (
            ranks[0].start().send(words(0, count, 0), 1, 0),
            ranks[1].start().recv_vec::<u32>(0, 0),
        );
        wait_until("it has the message", || withdrawn.is_finished());
        drop(withdrawn);
        assert_same(
            &ranks[1].recv_vec::<u32>(0, 0).unwrap().0,
            &sending.wait().unwrap(),
            "the message",
        );
    }
}

#[test]
fn the_type_must_still_agree() {
    let ranks = local(2);
    let _sending = ranks[0].start().send([true, false], 1, 0);
    assert_eq!(ranks[1].recv_vec::<bool>(0, 0).unwrap().0, [true, false]);
    assert_error(&ranks[1].recv_vec::<u8>(2, 0).unwrap_err(), ErrorKind::Argument, &["rank 2"]);
    let _sending = ranks[0].start().send([1.0f32; 3], 1, 0);
    assert_error(
        &ranks[1].recv_vec::<u32>(0, 0).unwrap_err(),
        ErrorKind::Mismatch,
        &["sent 3 f32", "expected 3 u32"],
    );
}
