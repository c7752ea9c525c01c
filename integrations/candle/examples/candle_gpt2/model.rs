//! One rank's part of GPT-2, divided as in Megatron-LM.
//!
//! A rank holds a block of the attention heads, of each MLP's hidden units, and of the vocabulary. The blocks
//! need not be equal. A step takes one all-reduce for the embedding, two for each layer, and one all-gather for
//! the logits.

use std::ops::Range;
use std::time::{Duration, Instant};

use candle_core::{Module, Result, Tensor, bail};
use candle_nn::kv_cache::KvCache;
use candle_nn::{LayerNorm, VarBuilder, layer_norm, ops};
use ringway_candle::TensorGroup;
use ringway_candle::ringway::Op;

#[derive(Clone, Copy)]
pub struct Config {
    pub layers: usize,
    pub heads: usize,
    pub width: usize,
    pub positions: usize,
    pub vocabulary: usize,
    pub epsilon: f64,
}

pub struct Model {
    pub config: Config,
    collectives: TimedCollectives,
    /// The tokens whose rows of the embedding this rank holds. The same rows give their logits.
    own_tokens: Range<usize>,
    token_embedding: Tensor,
    position_embedding: Tensor,
    layers: Vec<Layer>,
    last_norm: LayerNorm,
    /// How many tokens the layers have cached.
    position: usize,
}

struct Layer {
    attention_norm: LayerNorm,
    /// The queries, keys and values of this rank's heads.
    attention_in: Projection,
    attention_out: Projection,
    head_width: usize,
    cache: KvCache,
    mlp_norm: LayerNorm,
    mlp_in: Projection,
    mlp_out: Projection,
}

/// Part of a linear layer. GPT-2 stores its weight with a row for each input and a column for each output.
struct Projection {
    weight: Tensor,
    bias: Tensor,
}

struct TimedCollectives {
    group: TensorGroup,
    elapsed: Duration,
}

impl Model {
    pub fn load(group: &TensorGroup, config: Config, weights: VarBuilder) -> Result<Self> {
        let Config { heads, width, vocabulary, .. } = config;
        if group.size() > heads {
            bail!("{} ranks cannot share {heads} attention heads", group.size());
        }
        let own_tokens = group.block(vocabulary);
        let layer = |index| Layer::load(group, config, weights.pp("h").pp(index));
        Ok(Self {
            config,
            collectives: TimedCollectives { group: group.clone(), elapsed: Duration::ZERO },
            token_embedding: keep_rows(
                &weights.get((vocabulary, width), "wte.weight")?,
                &own_tokens,
            )?,
            own_tokens,
            position_embedding: weights.get((config.positions, width), "wpe.weight")?,
            layers: (0..config.layers).map(layer).collect::<Result<_>>()?,
            last_norm: layer_norm(width, config.epsilon, weights.pp("ln_f"))?,
            position: 0,
        })
    }

    /// Appends `tokens` to the text so far, and returns the logits of the token after them.
    pub fn forward(&mut self, tokens: &[u32]) -> Result<Tensor> {
        let (start, count) = (self.position, tokens.len());
        let embedded = self.collectives.sum(&self.embed_own(tokens)?)?;
        let mut state = (embedded + self.position_embedding.narrow(0, start, count)?)?;

        let mask = (start..start + count).flat_map(|query| {
            (0..start + count).map(move |key| if key > query { f32::NEG_INFINITY } else { 0.0 })
        });
        let mask = Tensor::from_vec(mask.collect(), (count, start + count), state.device())?;
        for layer in &mut self.layers {
            state = layer.forward(&state, &mask, &mut self.collectives)?;
        }
        self.position += count;

        let last = self.last_norm.forward(&state.narrow(0, count - 1, 1)?)?;
        self.collectives.concatenate(&last.matmul(&self.token_embedding.t()?)?.squeeze(0)?)
    }

    /// The time that this rank has spent in collectives, which includes waiting for slower ranks.
    pub fn communicating(&self) -> Duration {
        self.collectives.elapsed
    }

    /// The embeddings of `tokens`, with zeros for those that another rank holds.
    fn embed_own(&self, tokens: &[u32]) -> Result<Tensor> {
        let row = |&token: &u32| match token as usize {
            token if self.own_tokens.contains(&token) => {
                self.token_embedding.get(token - self.own_tokens.start)
            }
            token if token < self.config.vocabulary => self.position_embedding.get(0)?.zeros_like(),
            token => bail!("token {token} is not in the model's vocabulary"),
        };
        Tensor::stack(&tokens.iter().map(row).collect::<Result<Vec<_>>>()?, 0)
    }
}

impl Layer {
    fn load(group: &TensorGroup, config: Config, weights: VarBuilder) -> Result<Self> {
        let (width, head_width) = (config.width, config.width / config.heads);
        let (heads, hidden) = (group.block(config.heads), group.block(4 * width));
        let own = |part: usize| {
            part * width + heads.start * head_width..part * width + heads.end * head_width
        };
        let whole = |name, inputs, outputs| Projection::load(weights.pp(name), inputs, outputs);
        Ok(Self {
            attention_norm: layer_norm(width, config.epsilon, weights.pp("ln_1"))?,
            attention_in: whole("attn.c_attn", width, 3 * width)?.columns(&[
                own(0),
                own(1),
                own(2),
            ])?,
            attention_out: whole("attn.c_proj", width, width)?.rows(&own(0))?,
            head_width,
            cache: KvCache::new(1, config.positions),
            mlp_norm: layer_norm(width, config.epsilon, weights.pp("ln_2"))?,
            mlp_out: whole("mlp.c_proj", 4 * width, width)?.rows(&hidden)?,
            mlp_in: whole("mlp.c_fc", width, 4 * width)?.columns(&[hidden])?,
        })
    }

    fn forward(
        &mut self,
        state: &Tensor,
        mask: &Tensor,
        collectives: &mut TimedCollectives,
    ) -> Result<Tensor> {
        let attended = self.attend(&self.attention_norm.forward(state)?, mask)?;
        let state = (state + self.attention_out.summed(&attended, collectives)?)?;
        let hidden = self.mlp_in.local(&self.mlp_norm.forward(&state)?)?.gelu()?;
        state + self.mlp_out.summed(&hidden, collectives)?
    }

    /// The outputs of this rank's heads, side by side.
    fn attend(&mut self, state: &Tensor, mask: &Tensor) -> Result<Tensor> {
        let parts =
            self.attention_in.local(state)?.reshape((state.dim(0)?, 3, (), self.head_width))?;
        let parts = parts.permute((1, 2, 0, 3))?.contiguous()?;
        let (keys, values) = self.cache.append(&parts.get(1)?, &parts.get(2)?)?;
        let scores = (parts.get(0)?.matmul(&keys.t()?)? / (self.head_width as f64).sqrt())?;
        let attention = ops::softmax_last_dim(&scores.broadcast_add(mask)?)?;
        attention.matmul(&values)?.transpose(0, 1)?.flatten_from(1)
    }
}

impl Projection {
    fn load(weights: VarBuilder, inputs: usize, outputs: usize) -> Result<Self> {
        Ok(Self {
            weight: weights.get((inputs, outputs), "weight")?,
            bias: weights.get(outputs, "bias")?,
        })
    }

    /// Keeps some outputs, which [`local`](Self::local) computes from the whole input.
    fn columns(self, ranges: &[Range<usize>]) -> Result<Self> {
        let keep = |whole: &Tensor, dim: usize| {
            let blocks = ranges.iter().map(|range| whole.narrow(dim, range.start, range.len()));
            Tensor::cat(&blocks.collect::<Result<Vec<_>>>()?, dim)?.contiguous()
        };
        Ok(Self { weight: keep(&self.weight, 1)?, bias: keep(&self.bias, 0)? })
    }

    /// Keeps some inputs, whose products [`summed`](Self::summed) adds up over the ranks.
    fn rows(self, range: &Range<usize>) -> Result<Self> {
        Ok(Self { weight: keep_rows(&self.weight, range)?, ..self })
    }

    fn local(&self, input: &Tensor) -> Result<Tensor> {
        input.matmul(&self.weight)?.broadcast_add(&self.bias)
    }

    /// The bias is added after the sum, so that it counts once.
    fn summed(&self, input: &Tensor, collectives: &mut TimedCollectives) -> Result<Tensor> {
        collectives.sum(&input.matmul(&self.weight)?)?.broadcast_add(&self.bias)
    }
}

impl TimedCollectives {
    fn sum(&mut self, term: &Tensor) -> Result<Tensor> {
        self.time(|group| group.all_reduce(term, Op::Sum))
    }

    fn concatenate(&mut self, block: &Tensor) -> Result<Tensor> {
        self.time(|group| group.all_gather(block, 0))
    }

    fn time(
        &mut self,
        call: impl FnOnce(&TensorGroup) -> ringway_candle::Result<Tensor>,
    ) -> Result<Tensor> {
        let start = Instant::now();
        let result = call(&self.group)?;
        self.elapsed += start.elapsed();
        Ok(result)
    }
}

/// Copies the rows, because a view would keep the whole weight in memory.
fn keep_rows(whole: &Tensor, rows: &Range<usize>) -> Result<Tensor> {
    whole.narrow(0, rows.start, rows.len())?.force_contiguous()
}
