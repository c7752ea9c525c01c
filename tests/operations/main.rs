//! Every collective, messages between two ranks, and started operations, with ranks as threads.

mod buffers;
#[path = "../common/mod.rs"]
mod common;
mod counters;
mod lengths;
mod messages;
mod panics;
mod properties;
mod queues;
mod reductions;
mod refusals;
mod scopes;
mod started;
mod withdrawal;

#[track_caller]
fn assert_error(error: &ringway::Error, kind: ringway::ErrorKind, parts: &[&str]) {
    assert_eq!(error.kind(), kind, "{error}");
    common::assert_mentions(error, parts);
}
