//! The stores' own protocols: ours over TCP from both ends, torchrun's agent, PMI and the folder.

#![no_main]

use libfuzzer_sys::fuzz_target;
use ringway_bootstrap::fuzzing;
use ringway_fuzz::{Input, assert_printable, block_on};
use tokio::io::{join, sink};

fuzz_target!(|bytes: &[u8]| {
    let mut input = Input(bytes);
    let kind = input.below(6);
    let (bytes, text) = (input.0, String::from_utf8_lossy(input.0));
    let errors = match kind {
        0 => block_on(fuzzing::tcp_requests(join(&with_lengths(input)[..], sink()))),
        1 => block_on(fuzzing::tcp_responses(join(bytes, sink()))),
        2 => block_on(fuzzing::agent_replies(join(bytes, sink()))),
        3 => fuzzing::pmi_reply(&text),
        4 => return fuzzing::advertisement(&text),
        _ => fuzzing::folder_counter(bytes).err().into_iter().collect(),
    };
    errors.iter().for_each(assert_printable);
});

/// Each chunk as a message. Bad lengths are for the responses, which pass through the same reader.
fn with_lengths(mut input: Input<'_>) -> Vec<u8> {
    let mut stream = Vec::new();
    while !input.is_empty() {
        let chunk = input.chunk();
        stream.extend((chunk.len() as u32).to_le_bytes());
        stream.extend(chunk);
    }
    stream
}
