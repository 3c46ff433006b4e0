//! The engine's config for a run: the user's file, with defaults where it is silent.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};
use burn::module::Param;
use burn::tensor::{Device, Tensor};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use zeroshard_burn::{Config, Engine, World};

use super::Args;

const STAGE: &str = "zero_optimization.stage";
const PERSISTENCE: &str = "zero_optimization.stage3_param_persistence_threshold";
const CLIPPING: &str = "gradient_clipping";
/// Enough of a config file for the parser to refuse one that is over its own limit.
const MAX_READ: u64 = 4 << 20;

/// What a run uses where neither a flag nor the config says otherwise.
pub struct Defaults {
    pub steps: u64,
    pub seq_len: usize,
    /// In one micro-step, over all ranks.
    pub sequences: usize,
    pub sample_tokens: usize,
    lr: f64,
    warmup_steps: u64,
}

impl Defaults {
    pub fn of(pretrained: bool) -> Self {
        if pretrained {
            Self {
                steps: 20,
                seq_len: 128,
                sequences: 4,
                sample_tokens: 32,
                lr: 1e-4,
                warmup_steps: 2,
            }
        } else {
            Self {
                steps: 500,
                seq_len: 64,
                sequences: 16,
                sample_tokens: 240,
                lr: 3e-3,
                warmup_steps: 20,
            }
        }
    }
}

/// All that decides the config. It holds the file's text, as a pipe can be read only once.
#[derive(Serialize, Deserialize)]
pub struct Recipe {
    pub text: String,
    stage: Option<u8>,
    steps: u64,
    pretrained: bool,
}

impl Recipe {
    /// Fails if the engine would refuse the config on this many ranks. `earlier` is the text of the
    /// config that a resumed run had.
    pub fn new(args: &Args, earlier: Option<&str>, steps: u64, ranks: usize) -> Result<Self> {
        let text = args.config.as_deref().map_or(Ok(earlier.unwrap_or("{}").to_owned()), read)?;
        let recipe = Self { text, stage: args.stage, steps, pretrained: args.model.is_some() };
        match (recipe.config().and_then(|config| rehearse(&config, ranks)), &args.config) {
            (Err(error), Some(path)) => Err(error.context(path.display().to_string())),
            (result, _) => result.map(|()| recipe),
        }
    }

    pub fn config(&self) -> Result<Config> {
        let Defaults { lr, warmup_steps, .. } = Defaults::of(self.pretrained);
        let mut config: Config = self.text.parse()?;
        if self.stage.is_some() || !config.is_set(STAGE) {
            config = config.with(STAGE, self.stage.unwrap_or(3))?;
        }
        let mut absent = Vec::new();
        if config.settings().stage == 3 {
            // DeepSpeed's 100,000 would leave all of a small model whole. This leaves its norms.
            absent.push((PERSISTENCE, json!(1000)));
        }
        // A config with its own optimizer gets no schedule or clipping that it didn't ask for.
        if !config.is_set("optimizer.type") {
            let params = json!({"lr": lr, "betas": [0.9, 0.95]});
            config = config.with("optimizer", json!({"type": "AdamW", "params": params}))?;
            // No decay, so that a step does not depend on how many follow it.
            let ramp = json!({"warmup_type": "linear", "warmup_min_lr": lr / 8.0, "warmup_num_steps": warmup_steps});
            absent.extend([
                ("scheduler", json!({"type": "WarmupLR", "params": ramp})),
                (CLIPPING, json!(1)),
            ]);
        }
        for (key, value) in absent {
            if !config.is_set(key) {
                config = config.with(key, value)?;
            }
        }
        let autos = [
            ("optimizer.params.lr", json!(lr)),
            ("scheduler.params.warmup_num_steps", json!(warmup_steps.min(self.steps))),
            ("scheduler.params.total_num_steps", json!(self.steps)),
            (CLIPPING, json!(1)),
        ];
        let autos: Vec<_> = autos.into_iter().filter(|(key, _)| !config.is_set(key)).collect();
        Ok(config.fill(&autos)?)
    }
}

fn read(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_READ).read_to_end(&mut bytes));
    read.with_context(|| {
        format!("--config must be a JSON file, but {} can't be read", path.display())
    })?;
    Ok(zeroshard::text::decode(&bytes))
}

/// Starts an engine on a model of one number, so that its refusals come before any rank starts.
fn rehearse(config: &Config, ranks: usize) -> Result<()> {
    config.batch(ranks)?;
    let config = config.with("train_batch_size", Value::Null)?;
    let model = Param::from_tensor(Tensor::<1>::zeros([1], &Device::flex().autodiff()));
    let started =
        World::run_threads(1, |world| Engine::new(vec![model.clone()], &config, &world).map(drop))?;
    Ok(started.into_iter().collect::<Result<(), _>>()?)
}
