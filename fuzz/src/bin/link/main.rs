//! A link and the connections beneath it, against a peer that keeps to no rule. The first byte chooses the part.

#![no_main]

mod records;
mod resume;

use libfuzzer_sys::fuzz_target;
use ringway_fuzz::Input;

fuzz_target!(|bytes: &[u8]| {
    let mut input = Input(bytes);
    match input.below(6) {
        0 => records::shared_memory(&mut input),
        1 => records::rails(&mut input),
        2 => records::credits(&mut input),
        _ => resume::run(&mut input),
    }
});
