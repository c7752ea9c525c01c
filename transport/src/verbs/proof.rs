//! Testing new streams, all at once, with every kind of write that a link will make: a long one, the longest that is
//! sent inline, and an empty one.

use std::io::{self, IoSlice};
use std::time::Duration;

use ringway_base::{clock, text};

use super::stream::{Request, Stream};
use crate::ring::Gather;

/// How long the pattern may take to be acknowledged. It allows for one lost packet.
const TIMEOUT: Duration = Duration::from_millis(1500);
/// The pattern is several packets of the largest MTU, and fits in the smallest ring and staging buffer.
const PATTERN_BYTES: usize = 24 << 10;

/// A stream under test, or why it has failed.
pub(super) type Trial = Result<Stream, String>;

/// Sends the pattern of rank `me`, and waits until the peer's adapters have it.
pub(super) async fn send(trials: &mut [Trial], me: u32) {
    let pattern = pattern(me);
    for stream in trials.iter_mut().flatten() {
        let (long, short) = pattern.split_at(PATTERN_BYTES - stream.inline_bytes().max(1));
        for part in [long, short].map(|part| [IoSlice::new(part)]) {
            let (mut rest, request) = (
                Gather::new(&part),
                Request { limit: PATTERN_BYTES, borrow_from: None, direct: None },
            );
            // SAFETY: all is copied.
            #[allow(unsafe_code)]
            while unsafe { stream.write(&mut rest, request) } > 0 {}
        }
        stream.write_empty(true);
    }
    until(trials, |_, stream| stream.poll_settled()).await;
}

/// Checks that the pattern of rank `peer` has arrived.
pub(super) async fn receive(trials: &mut [Trial], peer: u32) {
    let (pattern, mut arrived) = (pattern(peer), vec![0; trials.len()]);
    until(trials, |index, stream| {
        // Neither end writes anything else until both have read the pattern.
        while stream.input().is_some() {
            let (bytes, arrived) = (stream.lend(PATTERN_BYTES), &mut arrived[index]);
            let len = bytes.len();
            if len == 0 || !pattern[*arrived..].starts_with(bytes) {
                return Err(io::Error::other("the wrong bytes arrived"));
            }
            *arrived += len;
            stream.consume(len);
        }
        stream.check().map(|()| arrived[index] == PATTERN_BYTES)
    })
    .await;
}

fn pattern(rank: u32) -> Vec<u8> {
    (0..PATTERN_BYTES as u32 / 4).flat_map(|index| (index << 16 ^ rank).to_le_bytes()).collect()
}

/// Polls `done` for each stream on a timer, because only the engine may sleep on the completion channel.
async fn until(trials: &mut [Trial], mut done: impl FnMut(usize, &mut Stream) -> io::Result<bool>) {
    let deadline = clock::now() + TIMEOUT;
    loop {
        let (is_late, mut is_waiting) = (clock::now() >= deadline, false);
        for (index, trial) in trials.iter_mut().enumerate() {
            match trial.as_mut().map_or(Ok(true), |stream| done(index, stream)) {
                Ok(true) => {}
                Ok(false) if is_late => {
                    *trial = Err(format!("no reply within {}", text::duration(TIMEOUT)));
                }
                Ok(false) => is_waiting = true,
                Err(error) => *trial = Err(error.to_string()),
            }
        }
        if !is_waiting {
            return;
        }
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}
