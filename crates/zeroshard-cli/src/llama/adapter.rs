//! Low-rank adapters, and how peft stores them.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use burn::module::{Module, Param};
use burn::tensor::Tensor;
use serde_json::{Value, json};
use zeroshard::pretrained::{ADAPTER, ADAPTER_CONFIG};
use zeroshard_burn::ops;

use super::json;
use super::source::{Scope, Seeded, Source};
use super::weights::Weights;

/// The layers that get a new adapter.
const TARGETS: [&str; 7] =
    ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"];
/// A new adapter's product is scaled by this, which is peft's `lora_alpha` over the rank.
const SCALE: usize = 2;

/// What a model's adapters are made from.
pub struct Lora {
    rank: usize,
    scale: f64,
    /// Fresh weights for all targets, or saved ones for the layers that have them.
    source: Box<dyn Source>,
}

impl Lora {
    pub fn fresh(rank: usize, seed: u64) -> Self {
        Self { rank, scale: SCALE as f64, source: Box::new(Seeded(seed)) }
    }

    /// The adapters in `folder` and the name of their base model, if it is such a folder.
    pub fn open(folder: &Path) -> Result<Option<(Self, PathBuf)>> {
        let path = folder.join(ADAPTER_CONFIG);
        if !path.is_file() {
            return Ok(None);
        }
        let json = json::read(&path)?;
        let read = || {
            for key in ["rank_pattern", "alpha_pattern", "use_dora", "alora_invocation_tokens"] {
                let value: Option<Value> = json.get(key, "plain")?;
                let is_off = value.is_none_or(|value| value == false || value == json!({}));
                ensure!(is_off, "{key} is not supported; merge the adapter with peft first");
            }
            let kind: Option<String> = json.get("peft_type", "a name")?;
            ensure!(kind.as_deref() == Some("LORA"), "peft_type must be LORA");
            let rank: usize = json.get("r", "a whole number")?.unwrap_or(8);
            let is_stabilised = json.get("use_rslora", "true or false")?.unwrap_or(false);
            let divisor = if is_stabilised { (rank as f64).sqrt() } else { rank as f64 };
            let base: Option<PathBuf> = json.get("base_model_name_or_path", "a name")?;
            let scale = json.positive("lora_alpha")?.unwrap_or(8.0) / divisor;
            Ok((rank, scale, base.context("base_model_name_or_path is missing; add it")?))
        };
        let (rank, scale, base) = read().with_context(|| path.display().to_string())?;
        let source = Box::new(Weights::open(&folder.join(ADAPTER), false)?);
        Ok(Some((Self { rank, scale, source }, base)))
    }

    pub fn check_all_used(&self) -> Result<()> {
        self.source.check_all_used()
    }
}

/// peft's config for [fresh](Lora::fresh) adapters on the model `base`.
pub fn config(rank: usize, base: &str) -> Vec<u8> {
    let config = json!({"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base,
        "r": rank, "lora_alpha": SCALE * rank, "lora_dropout": 0.0, "target_modules": TARGETS});
    format!("{config:#}\n").into_bytes()
}

/// One linear layer's adapter. Its fields get their names in a file from [`crate::export::in_peft`].
#[derive(Module, Debug)]
pub struct Adapter {
    a: Param<Tensor<2>>,
    b: Param<Tensor<2>>,
    scale: f64,
}

impl Adapter {
    /// That of the layer at `scope`, if it has one.
    pub fn new([outputs, inputs]: [usize; 2], scope: &Scope) -> Result<Option<Self>> {
        let Some(lora) = scope.lora else { return Ok(None) };
        let [a, b] =
            ["lora.a", "lora.b"].map(|field| crate::export::in_peft(&scope.name_of(field)));
        let is_target =
            TARGETS.iter().any(|target| scope.name_of("").ends_with(&format!("{target}.")));
        if !is_target || !lora.source.has(&a) {
            return Ok(None);
        }
        let param = |name, shape| scope.param_from(&*lora.source, name, shape, true);
        let (a, b) = (param(&a, [lora.rank, inputs])?, param(&b, [outputs, lora.rank])?);
        Ok(Some(Self { a, b, scale: lora.scale }))
    }

    pub fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        ops::linear(ops::linear(x, self.a.val()) * self.scale, self.b.val())
    }
}
