//! A Llama's dimensions: the built-in one's, or those in a Hugging Face `config.json`.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::family::{Family, Reach};
use super::json::{self, Object};
use super::rope::Rope;

const MAX_LAYERS: usize = 1024;
/// Keeps every product of sizes within `usize`.
const MAX_SIZE: usize = 1 << 24;

/// Everything about a Llama but its weights.
#[derive(Clone, Debug, PartialEq)]
pub struct LlamaConfig {
    pub family: Family,
    pub vocab: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub max_positions: usize,
    pub norm_eps: f64,
    pub rope: Rope,
    /// By layer. One that isn't listed has the full reach.
    pub reaches: Vec<Reach>,
    /// Whether each head's queries and keys are normed.
    pub head_norms: bool,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub mlp_bias: bool,
    pub tied: bool,
}

impl LlamaConfig {
    /// The model that trains from scratch, on bytes.
    pub const BYTE_LEVEL: Self = Self {
        family: Family::Llama,
        vocab: 256,
        hidden: 96,
        intermediate: 256,
        layers: 3,
        heads: 3,
        kv_heads: 3,
        head_dim: 32,
        max_positions: 4096,
        norm_eps: 1e-5,
        rope: Rope::plain(10_000.0),
        reaches: Vec::new(),
        head_norms: false,
        qkv_bias: false,
        output_bias: false,
        mlp_bias: false,
        tied: true,
    };

    /// Reads a `config.json`.
    pub fn from_file(path: &Path) -> Result<Self> {
        let object = json::read(path)?;
        Self::from_json(&object).with_context(|| path.display().to_string())
    }

    pub fn reach(&self, layer: usize) -> Reach {
        self.reaches.get(layer).copied().unwrap_or(Reach::FULL)
    }

    pub fn check_tokens(&self, tokens: &[u32]) -> Result<()> {
        match tokens.iter().find(|&&token| token as usize >= self.vocab) {
            Some(token) => bail!(
                "the tokenizer gives token {token}, but vocab_size is {}; use the model's own tokenizer.json",
                self.vocab
            ),
            None => Ok(()),
        }
    }

    /// Absent keys take transformers' defaults, except for the sizes that every model states.
    fn from_json(json: &Object) -> Result<Self> {
        let family = Family::of(json)?;
        check_options(json)?;
        let size = |key: &str, default: Option<usize>| {
            let usual = family.default_size(key).filter(|_| !json.has(key) || default.is_none());
            let size = json.get(key, "a whole number")?.or(usual).or(default);
            let size =
                size.with_context(|| format!("{key} is missing; use the model's own file"))?;
            let max = if key == "num_hidden_layers" { MAX_LAYERS } else { MAX_SIZE };
            ensure!((1..=max).contains(&size), "{key} must be from 1 to {max}, not {size}");
            Ok(size)
        };
        let flag = |key| json.get(key, "true or false").map(|flag| flag.unwrap_or(false));
        let (hidden, heads) = (size("hidden_size", None)?, size("num_attention_heads", None)?);
        let kv_heads = size("num_key_value_heads", Some(heads))?;
        let head_dim = size("head_dim", Some(hidden / heads))?;
        ensure!(
            heads % kv_heads == 0,
            "num_attention_heads ({heads}) must be a multiple of num_key_value_heads ({kv_heads})"
        );
        ensure!(head_dim % 2 == 0, "head_dim must be even for rotary positions, not {head_dim}");
        let layers = size("num_hidden_layers", None)?;
        let mut reaches = family.reaches(json, layers)?;
        while reaches.pop_if(|last| *last == Reach::FULL).is_some() {}
        let is_smol = family == Family::SmolLM3;
        let output_bias =
            flag("attention_bias")? && ![Family::Mistral, Family::Qwen2].contains(&family);
        Ok(Self {
            family,
            vocab: size("vocab_size", None)?,
            hidden,
            intermediate: size("intermediate_size", None)?,
            layers,
            heads,
            kv_heads,
            head_dim,
            max_positions: size("max_position_embeddings", None)?,
            norm_eps: json.positive("rms_norm_eps")?.unwrap_or(1e-6),
            rope: Rope::from_json(json, if is_smol { 2e6 } else { 1e4 })?,
            reaches,
            head_norms: family == Family::Qwen3,
            qkv_bias: output_bias || family == Family::Qwen2,
            output_bias,
            mlp_bias: flag("mlp_bias")? && (is_smol || family == Family::Llama),
            tied: json.get("tie_word_embeddings", "true or false")?.unwrap_or(is_smol),
        })
    }
}

/// Refuses whatever would make this crate's forward differ from the model's own.
fn check_options(json: &Object) -> Result<()> {
    if let Some(name) = json.get::<String>("hidden_act", "a name")? {
        ensure!(
            name == "silu" || name == "swish",
            "unsupported hidden_act {name:?}; only silu is supported"
        );
    }
    let dropout = json.get("attention_dropout", "a number")?.unwrap_or(0.0);
    ensure!(dropout == 0.0, "unsupported attention_dropout {dropout}; set it to 0");
    let quantized = json.get::<Value>("quantization_config", "an object")?.is_some();
    ensure!(
        !quantized,
        "quantized weights can't be trained; choose the model's unquantized release"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(changes: Value) -> Result<LlamaConfig> {
        let mut all = json!({"model_type": "llama", "vocab_size": 50, "hidden_size": 24,
            "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4});
        all.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        LlamaConfig::from_json(&serde_json::from_value(all).unwrap())
    }

    #[test]
    fn absent_and_null_keys_take_the_defaults_of_transformers() {
        let config = read(json!({"head_dim": null, "rope_scaling": null})).unwrap();
        assert_eq!((config.kv_heads, config.head_dim, config.tied), (4, 6, false));
        assert_eq!((config.norm_eps, config.rope), (1e-6, Rope::plain(10_000.0)));
    }

    #[test]
    fn old_and_new_spellings_of_rope_agree() {
        let old = read(json!({"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 2}}));
        let new =
            json!({"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}});
        assert_eq!(old.unwrap(), read(new.clone()).unwrap());
        assert_ne!(read(new).unwrap().rope, Rope::plain(500.0));
    }

    #[test]
    fn refusals_name_the_cause() {
        for (changes, cause) in [
            (json!({"model_type": "gemma"}), "gemma"),
            (
                json!({"model_type": "mistral", "num_key_value_heads": 1, "sliding_window": 0}),
                "above 0",
            ),
            (json!({"model_type": "smollm3", "no_rope_layers": [1]}), "each of the 2 layers"),
            (json!({"model_type": null}), "model_type is missing"),
            (
                json!({"architectures": ["LlamaForTokenClassification"]}),
                "LlamaForTokenClassification",
            ),
            (json!({"hidden_size": null}), "hidden_size is missing"),
            (json!({"hidden_size": "24"}), "hidden_size must be a whole number"),
            (json!({"num_attention_heads": 0}), "num_attention_heads must be from 1"),
            (json!({"num_hidden_layers": 1_000_000}), "from 1 to 1024"),
            (json!({"num_key_value_heads": 3}), "multiple"),
            (json!({"head_dim": 5}), "even"),
            (json!({"hidden_act": "gelu"}), "gelu"),
            (json!({"attention_dropout": 0.1}), "attention_dropout"),
            (json!({"quantization_config": {"bits": 4}}), "quantized"),
            (json!({"rope_theta": 0}), "rope_theta must be"),
            (json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
            (json!({"rope_scaling": {"rope_type": "yarn", "factor": 4}}), "yarn"),
            (json!({"rope_scaling": {"rope_type": "llama3", "factor": 8}}), "low_freq_factor"),
        ] {
            let message = format!("{:#}", read(changes).unwrap_err());
            assert!(message.contains(cause), "{message}");
        }
    }
}
