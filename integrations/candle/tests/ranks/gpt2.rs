//! The example's GPT-2, with small random weights.

use std::collections::HashMap;
use std::time::Duration;

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::VarBuilder;
use ringway_candle::TensorGroup;

use crate::generate::generate;
use crate::model::{Config, Model};
use crate::{assert_close, on_ranks, on_threads, random};

/// No group of 2 to 4 ranks divides the heads or the vocabulary evenly.
const CONFIG: Config =
    Config { layers: 2, heads: 5, width: 20, positions: 16, vocabulary: 53, epsilon: 1e-5 };
const PROMPT: [u32; 4] = [0, 52, 17, 30];
const TOKENS: usize = 12;

fn load(group: &TensorGroup) -> Result<Model> {
    let Config { width, .. } = CONFIG;
    let mut shapes = vec![
        ("wte".to_owned(), vec![CONFIG.vocabulary, width]),
        ("wpe".to_owned(), vec![CONFIG.positions, width]),
        ("ln_f".to_owned(), vec![width]),
    ];
    for layer in 0..CONFIG.layers {
        let parts = [
            ("ln_1", vec![width]),
            ("attn.c_attn", vec![width, 3 * width]),
            ("attn.c_proj", vec![width, width]),
            ("ln_2", vec![width]),
            ("mlp.c_fc", vec![width, 4 * width]),
            ("mlp.c_proj", vec![4 * width, width]),
        ];
        shapes.extend(parts.map(|(name, dims)| (format!("h.{layer}.{name}"), dims)));
    }
    let mut weights = HashMap::new();
    for (name, dims) in shapes {
        weights.insert(format!("{name}.weight"), random(&name, &dims));
        weights.insert(
            format!("{name}.bias"),
            (random((&name, "bias"), &dims[dims.len() - 1..]) * 0.1)?,
        );
    }
    Model::load(group, CONFIG, VarBuilder::from_tensors(weights, DType::F32, &Device::Cpu))
}

/// The tokens that one process generates, and its logits after them. It reads the whole text afresh at each step,
/// so it does not depend on the cache.
fn alone() -> Result<(Vec<u32>, Tensor)> {
    let run = |group| {
        let (group, mut text) = (TensorGroup::new(group), PROMPT.to_vec());
        for _ in 0..TOKENS {
            text.push(load(&group)?.forward(&text)?.argmax(0)?.to_scalar()?);
        }
        Ok((text[PROMPT.len()..].to_vec(), load(&group)?.forward(&text)?))
    };
    on_threads(1, run).remove(0)
}

#[test]
fn ranks_generate_the_tokens_of_one_process() {
    let (tokens, logits) = alone().unwrap();
    assert!(
        tokens.windows(2).filter(|pair| pair[0] != pair[1]).count() > 3,
        "{tokens:?} shows little"
    );
    for size in 2..=4 {
        on_ranks(size, |group| {
            let mut model = load(group)?;
            let generated = generate(&mut model, &PROMPT, TOKENS)?;
            assert_eq!(generated.tokens, tokens);
            assert_close(&model.forward(&tokens[TOKENS - 1..])?, &logits);
            assert!(
                Duration::ZERO < generated.communicating
                    && generated.communicating < generated.decoding
            );
            Ok(())
        });
    }
}
