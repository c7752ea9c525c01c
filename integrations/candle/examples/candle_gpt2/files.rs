//! Finds a model's files, in a folder or on the Hugging Face hub, and reads them.

use std::fs;
use std::path::{Path, PathBuf};

use candle_core::{DType, Device};
use candle_nn::VarBuilder;
use ringway_candle::TensorGroup;
use ringway_candle::ringway::Group;
use tokenizers::Tokenizer;

use crate::model::{Config, Model};
use crate::{Result, hub};

pub struct Files {
    config: PathBuf,
    tokenizer: PathBuf,
    weights: PathBuf,
}

impl Files {
    /// The ranks take turns, so that those which share a cache download the model once.
    pub fn find(model: &str, group: &Group) -> Result<Self> {
        let wait_for = |turns| (0..turns).try_for_each(|_| group.with_timeout(None).barrier());
        wait_for(group.rank())?;
        let find = |name| find(model, name).inspect_err(|error| group.abort(error));
        let files = Self {
            config: find("config.json")?,
            tokenizer: find("tokenizer.json")?,
            weights: find("model.safetensors")?,
        };
        wait_for(group.size() - group.rank())?;
        Ok(files)
    }

    pub fn tokenizer(&self) -> Result<Tokenizer> {
        Tokenizer::from_bytes(read(&self.tokenizer)?)
    }

    /// This rank's part of the model.
    pub fn model(&self, group: &TensorGroup) -> Result<Model> {
        let json: serde_json::Value = serde_json::from_slice(&read(&self.config)?)?;
        if json["model_type"] != "gpt2" || json["activation_function"] != "gelu_new" {
            return Err(format!("{} does not describe GPT-2", self.config.display()).into());
        }
        let fixed = [
            ("scale_attn_weights", true),
            ("scale_attn_by_inverse_layer_idx", false),
            ("tie_word_embeddings", true),
        ];
        if let Some((name, value)) = fixed.iter().find(|(name, value)| json[name] == !value) {
            return Err(format!("this example runs only models whose `{name}` is {value}").into());
        }
        let missing = |name| format!("{} has no `{name}`", self.config.display());
        let count = |name| json[name].as_u64().map(|count| count as usize).ok_or(missing(name));
        let config = Config {
            layers: count("n_layer")?,
            heads: count("n_head")?,
            width: count("n_embd")?,
            positions: count("n_positions")?,
            vocabulary: count("vocab_size")?,
            epsilon: json["layer_norm_epsilon"].as_f64().ok_or(missing("layer_norm_epsilon"))?,
        };
        if config.width.checked_rem(config.heads) != Some(0) {
            return Err(
                format!("in {}, `n_head` does not divide `n_embd`", self.config.display()).into()
            );
        }
        let weights =
            VarBuilder::from_buffered_safetensors(read(&self.weights)?, DType::F32, &Device::Cpu)?;
        // Some checkpoints keep the model under this name.
        let is_nested = weights.contains_tensor("transformer.wte.weight");
        Ok(Model::load(group, config, if is_nested { weights.pp("transformer") } else { weights })?)
    }
}

fn find(model: &str, name: &str) -> Result<PathBuf> {
    if Path::new(model).is_dir() {
        return Ok(Path::new(model).join(name));
    }
    let failed = |why| format!("{model} is not a folder, and its {name} cannot be fetched: {why}");
    Ok(hub::fetch(model, name).map_err(failed)?)
}

fn read(path: &Path) -> Result<Vec<u8>> {
    Ok(fs::read(path).map_err(|why| format!("cannot read {}: {why}", path.display()))?)
}
