//! Greedy decoding, timed.

use std::time::{Duration, Instant};

use candle_core::{Result, bail};

use super::model::Model;

pub struct Generated {
    pub tokens: Vec<u32>,
    /// The time of all steps but the first, which reads the prompt.
    pub decoding: Duration,
    /// The part of `decoding` that this rank spent in collectives.
    pub communicating: Duration,
}

/// Every rank gets the same logits, bit for bit, and so picks the same tokens.
pub fn generate(model: &mut Model, prompt: &[u32], count: usize) -> Result<Generated> {
    let positions = model.config.positions;
    if prompt.is_empty() || count == 0 || count > positions.saturating_sub(prompt.len()) {
        bail!("the prompt and its continuation each need a token, and may have {positions} in all");
    }
    let mut tokens = vec![next(model, prompt)?];
    let (mut decoding, before) = (Duration::ZERO, model.communicating());
    for last in 0..count - 1 {
        let start = Instant::now();
        tokens.push(next(model, &[tokens[last]])?);
        decoding += start.elapsed();
    }
    Ok(Generated { tokens, decoding, communicating: model.communicating() - before })
}

fn next(model: &mut Model, tokens: &[u32]) -> Result<u32> {
    model.forward(tokens)?.argmax(0)?.to_scalar()
}
