//! What a rank reads when it is dialled, and when it dials through relays.

use std::collections::BTreeSet;

use ringway_base::codec;
use ringway_control::dial::Hello;
use ringway_control::hello::ClientHello;
use ringway_control::plane;
use ringway_fuzz::{Input, assert_printable};

use crate::stream;

const SIZE: u32 = 6;
/// The most that a hello may make a rank allocate.
const MAX_PROOF_BYTES: u32 = 128 << 10;

/// A route that is accepted names only other ranks of the job, and none of them twice.
pub async fn route(input: &mut Input<'_>) {
    let me = input.below(SIZE as usize) as u32;
    let stream = stream(&[input.message::<(Vec<u32>, usize)>()], input);
    let ranks = match plane::fuzz_route(&stream, me, SIZE).await {
        Some(Ok(next)) => vec![next],
        Some(Err(relays)) => relays,
        None => return,
    };
    let mut seen = BTreeSet::from([me]);
    assert!(ranks.iter().all(|&rank| rank < SIZE && seen.insert(rank)), "{ranks:?}");
}

pub async fn relay_replies(input: &mut Input<'_>) {
    let replies = [(); 3].map(|()| input.message::<Result<(), String>>());
    let (outcome, reached) = plane::fuzz_replies(&stream(&replies, input), replies.len()).await;
    assert_eq!(outcome.is_ok(), reached == replies.len());
    outcome.err().into_iter().for_each(assert_printable);
}

/// A hello that is accepted comes from another rank of the job.
pub fn hello(input: &mut Input<'_>) {
    let (me, job) = (input.below(SIZE as usize) as u32, [0; 16]);
    // A fuzzer would seldom guess the job's id.
    let start = if input.flag() { codec::encode(&ClientHello::Rank(job)) } else { Vec::new() };
    let bytes = [&start, input.0].concat();
    match codec::decode::<ClientHello<Hello>>(Input(&bytes).message::<ClientHello<Hello>>()) {
        Ok(ClientHello::Rank(hello)) => {
            if let Some((from, proof_bytes)) = hello.fuzz_accept(job, me, SIZE) {
                assert!(from < SIZE && from != me && proof_bytes <= MAX_PROOF_BYTES);
            }
        }
        Ok(_) => {}
        Err(error) => assert_printable(error),
    }
}
