//! What a rank reads when it is dialled, and when it dials through relays.

use std::collections::BTreeSet;

use ringway_base::codec;
use ringway_bootstrap::Handle;
use ringway_bootstrap::newcomers::{Invitation, Request};
use ringway_control::claim::JobName;
use ringway_control::encryption::Exposure;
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
    let replies = [(); 3].map(|()| input.message::<Result<Exposure, String>>());
    let (outcome, reached) = plane::fuzz_replies(&stream(&replies, input), replies.len()).await;
    assert_eq!(outcome.is_ok(), reached == replies.len());
    outcome.err().into_iter().for_each(assert_printable);
}

/// A hello that is accepted comes from another rank of the job.
pub fn hello(input: &mut Input<'_>) {
    let (me, job) = (input.below(SIZE as usize) as u32, [0; 16]);
    // A fuzzer would seldom guess the job's id.
    let start = if input.flag() { [&[1][..], &job].concat() } else { Vec::new() };
    let bytes = [&start, input.0].concat();
    match codec::decode::<ClientHello>(Input(&bytes).message::<ClientHello>()) {
        Ok(ClientHello::Rank(hello)) => {
            if let Some((from, proof_bytes)) = hello.fuzz_accept(job, me, SIZE) {
                assert!(from < SIZE && from != me && proof_bytes <= MAX_PROOF_BYTES);
            }
        }
        Ok(ClientHello::Claim(claim)) => {
            JobName::new("", &[])
                .difference(&claim.job)
                .into_iter()
                .flatten()
                .for_each(assert_printable);
        }
        Ok(_) => {}
        Err(error) => assert_printable(error),
    }
}

/// A handle, as a user pastes it, or as a newcomer or its contact sends it, comes back from its text.
pub fn handles(input: &mut Input<'_>) {
    let handles = match input.below(3) {
        0 => Vec::from_iter(
            Handle::parse(&String::from_utf8_lossy(input.0)).map_err(assert_printable),
        ),
        1 => Vec::from_iter(
            codec::decode::<Request>(input.message::<Request>()).map(|request| request.handle),
        ),
        _ => {
            let invitation = codec::decode::<Invitation>(input.message::<Invitation>());
            invitation.into_iter().flat_map(|one| one.members).map(|member| member.handle).collect()
        }
    };
    for handle in handles {
        assert_printable(&handle.location);
        assert!(
            Handle::parse(&handle.to_text())
                .map_err(assert_printable)
                .ok()
                .is_none_or(|parsed| parsed == handle)
        );
    }
}
