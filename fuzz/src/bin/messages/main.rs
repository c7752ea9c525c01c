//! The messages that proven peers send outside a link's stream. The first byte chooses the parser.

#![no_main]

mod dialling;
mod doctor;
mod status;
mod upgrade;

use libfuzzer_sys::fuzz_target;
use ringway_fuzz::{Input, block_on};

fuzz_target!(|bytes: &[u8]| {
    let mut input = Input(bytes);
    match input.below(10) {
        0 => block_on(dialling::route(&mut input)),
        1 => block_on(dialling::relay_replies(&mut input)),
        2 => dialling::hello(&mut input),
        3 => block_on(upgrade::shared_memory(&mut input)),
        4 => block_on(upgrade::verbs(&mut input)),
        5 => block_on(upgrade::rails(&mut input)),
        6 => status::report(&mut input),
        7 => doctor::examination(&mut input)
            .err()
            .into_iter()
            .for_each(ringway_fuzz::assert_printable),
        8 => dialling::handles(&mut input),
        _ => doctor::timing(&mut input),
    }
});

/// The messages as they lie on a stream, each behind its length. The input may damage them.
fn stream(messages: &[&[u8]], input: &mut Input<'_>) -> Vec<u8> {
    let framed = |message: &&[u8]| [&(message.len() as u32).to_le_bytes(), *message].concat();
    let mut stream = Vec::from_iter(messages.iter().flat_map(framed));
    input.damage(&mut stream);
    stream
}
