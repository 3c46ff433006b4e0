//! Writes a Hugging Face folder of a tiny Llama, with weights that follow from their names.

use std::collections::BTreeMap;

use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use crate::support::{Sandbox, TEXT};

const VOCAB: usize = 40;
const HIDDEN: usize = 12;
const INTERMEDIATE: usize = 20;
const LAYERS: usize = 2;
/// Four query heads and two key heads of 8 features, so wider than the hidden size.
const QUERIES: usize = 32;
const KEYS: usize = 16;

/// The number of tokens that [`TEXT`] becomes: one a word.
pub fn text_tokens() -> usize {
    TEXT.split_whitespace().count()
}

pub struct TinyModel {
    pub config: Value,
    pub tokenizer: Value,
    /// Shapes and values. Every value is exact in bf16 and f16.
    pub tensors: BTreeMap<String, (Vec<usize>, Vec<f32>)>,
    pub dtype: Dtype,
    pub shards: usize,
}

impl TinyModel {
    /// Tied, with no biases and no rope scaling.
    pub fn plain() -> Self {
        Self::with(json!({"tie_word_embeddings": true}))
    }

    pub fn with(options: Value) -> Self {
        let mut config = json!({"architectures": ["LlamaForCausalLM"], "model_type": "llama",
            "vocab_size": VOCAB, "hidden_size": HIDDEN, "intermediate_size": INTERMEDIATE,
            "num_hidden_layers": LAYERS, "num_attention_heads": 4, "num_key_value_heads": 2,
            "head_dim": 8, "max_position_embeddings": 64, "rms_norm_eps": 0.01});
        config.as_object_mut().unwrap().extend(options.as_object().unwrap().clone());
        let mut model = Self {
            config,
            tokenizer: tokenizer(),
            tensors: BTreeMap::new(),
            dtype: Dtype::F32,
            shards: 1,
        };
        model.add("model.embed_tokens.weight", &[VOCAB, HIDDEN]);
        model.add("model.norm.weight", &[HIDDEN]);
        if options["tie_word_embeddings"] != true {
            model.add("lm_head.weight", &[VOCAB, HIDDEN]);
        }
        for layer in (0..LAYERS).map(|n| format!("model.layers.{n}")) {
            model.add(&format!("{layer}.input_layernorm.weight"), &[HIDDEN]);
            model.add(&format!("{layer}.post_attention_layernorm.weight"), &[HIDDEN]);
            for (name, shape, bias) in [
                ("self_attn.q_proj", [QUERIES, HIDDEN], "attention_bias"),
                ("self_attn.k_proj", [KEYS, HIDDEN], "attention_bias"),
                ("self_attn.v_proj", [KEYS, HIDDEN], "attention_bias"),
                ("self_attn.o_proj", [HIDDEN, QUERIES], "attention_bias"),
                ("mlp.gate_proj", [INTERMEDIATE, HIDDEN], "mlp_bias"),
                ("mlp.up_proj", [INTERMEDIATE, HIDDEN], "mlp_bias"),
                ("mlp.down_proj", [HIDDEN, INTERMEDIATE], "mlp_bias"),
            ] {
                model.add(&format!("{layer}.{name}.weight"), &shape);
                if options[bias] == true {
                    model.add(&format!("{layer}.{name}.bias"), &shape[..1]);
                }
            }
        }
        model
    }

    pub fn add(&mut self, name: &str, shape: &[usize]) {
        let next = |state: u32, byte: u8| {
            (state ^ u32::from(byte)).wrapping_mul(1_664_525).wrapping_add(1_013_904_223)
        };
        let mut state = name.bytes().fold(0, next);
        let centre = f32::from(name.ends_with("norm.weight"));
        let values = (0..shape.iter().product()).map(|_| {
            state = next(state, 0);
            centre + (state >> 26) as f32 / 64.0 - 0.5
        });
        self.tensors.insert(name.to_owned(), (shape.to_vec(), values.collect()));
    }

    pub fn write(&self, sandbox: &Sandbox, folder: &str) {
        sandbox.write(&format!("{folder}/config.json"), self.config.to_string());
        sandbox.write(&format!("{folder}/tokenizer.json"), self.tokenizer.to_string());
        let mut files = BTreeMap::new();
        for shard in 0..self.shards {
            let file = match self.shards {
                1 => "model.safetensors".to_owned(),
                all => format!("model-{:05}-of-{all:05}.safetensors", shard + 1),
            };
            let tensors = self.tensors.iter().skip(shard).step_by(self.shards);
            let tensors: Vec<_> =
                tensors.map(|(name, (shape, values))| (name, shape, self.encode(values))).collect();
            files.extend(tensors.iter().map(|(name, ..)| (*name, file.clone())));
            let views = tensors.iter().map(|(name, shape, bytes)| {
                (name, TensorView::new(self.dtype, shape.to_vec(), bytes).unwrap())
            });
            sandbox
                .write(&format!("{folder}/{file}"), safetensors::serialize(views, None).unwrap());
        }
        if self.shards > 1 {
            sandbox.write(
                &format!("{folder}/model.safetensors.index.json"),
                json!({"weight_map": files}).to_string(),
            );
        }
    }

    fn encode(&self, values: &[f32]) -> Vec<u8> {
        match self.dtype {
            Dtype::BF16 => {
                values.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes()).collect()
            }
            Dtype::F16 => {
                values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect()
            }
            _ => values.iter().flat_map(|value| value.to_le_bytes()).collect(),
        }
    }
}

/// One token for each word of [`TEXT`]. The truncation is a leftover that must be ignored.
fn tokenizer() -> Value {
    let mut vocab = serde_json::Map::new();
    for word in ["<unk>"].into_iter().chain(TEXT.split_whitespace()) {
        let id = vocab.len();
        vocab.entry(word).or_insert(id.into());
    }
    json!({"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "WhitespaceSplit"},
        "truncation": {"max_length": 4, "strategy": "LongestFirst", "stride": 0},
        "model": {"type": "WordLevel", "unk_token": "<unk>", "vocab": vocab}})
}
