//! The engine's config for a run: the user's file, with defaults where it is silent.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use burn::module::Param;
use burn::tensor::{Device, Tensor};
use serde_json::{Value, json};
use tracing::subscriber::{NoSubscriber, with_default};
use zeroshard_burn::{Config, Engine, World};

use super::resume::Run;

const STAGE: &str = "zero_optimization.stage";
const PERSISTENCE: &str = "zero_optimization.stage3_param_persistence_threshold";
const TOTAL: &str = "train_batch_size";
const MICRO: &str = "train_micro_batch_size_per_gpu";
const ACCUMULATION: &str = "gradient_accumulation_steps";
const PEAK: &str = "scheduler.params.warmup_max_lr";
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
    pub fn of(run: &Run) -> Self {
        if run.model.is_some() {
            Self {
                steps: 20,
                seq_len: 128,
                sequences: 4,
                sample_tokens: 32,
                lr: if run.lora.is_some() { 5e-4 } else { 1e-4 },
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

/// What a config says of a step's size.
pub struct Given {
    pub micro: Option<usize>,
    pub accumulation: Option<usize>,
}

impl Given {
    /// The sequences in a step, with `--batch` and the `usual` ones in a micro-step.
    pub fn sequences(&self, batch: Option<usize>, usual: usize, ranks: usize) -> usize {
        let width = self.micro.map_or(usual, |micro| micro.saturating_mul(ranks));
        batch.unwrap_or(width.saturating_mul(self.accumulation.unwrap_or(1)))
    }
}

/// Fails if the engine would refuse the config, which came from `path`, on this many ranks.
pub fn check(run: &Run, path: Option<&Path>, ranks: usize, device: &Device) -> Result<Given> {
    let check = || {
        let config = config(run, None)?;
        let batch = config.batch(ranks)?;
        rehearse(&config, device)?;
        let own: Config = run.config.parse()?;
        let micro = match run.batch {
            Some(_) => own.with(TOTAL, Value::Null)?.batch(ranks)?.micro,
            None => batch.micro,
        };
        let is_said = batch.micro.is_some() || config.is_set(ACCUMULATION);
        anyhow::Ok(Given { micro, accumulation: is_said.then_some(batch.accumulation) })
    };
    match (check(), path) {
        (Err(error), Some(path)) => Err(error.context(path.display().to_string())),
        (result, _) => result,
    }
}

/// `accumulation` is the micro-steps in a step, if the user's config doesn't say.
pub fn config(run: &Run, accumulation: Option<usize>) -> Result<Config> {
    let Defaults { lr, warmup_steps, .. } = Defaults::of(run);
    let (mut config, lr): (Config, _) = (run.config.parse()?, run.lr.unwrap_or(lr));
    if run.lr.is_some() {
        config = with_rate(config, lr)?;
    }
    // With `--batch`, a config's micro-batch only bounds the micro-steps.
    if run.batch.is_some() {
        let keys = if config.is_set(MICRO) { &[TOTAL, MICRO, ACCUMULATION][..] } else { &[TOTAL] };
        config = keys.iter().try_fold(config, |config, key| config.with(key, Value::Null))?;
    }
    if let Some(accumulation) = accumulation.filter(|&count| count > 1) {
        config = config.with(ACCUMULATION, accumulation)?;
    }
    if run.stage.is_some() || !config.is_set(STAGE) {
        config = config.with(STAGE, run.stage.unwrap_or(3))?;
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
        ("scheduler.params.warmup_num_steps", json!(warmup_steps.min(run.steps))),
        ("scheduler.params.total_num_steps", json!(run.steps)),
        (CLIPPING, json!(1)),
    ];
    let autos: Vec<_> = autos.into_iter().filter(|(key, _)| !config.is_set(key)).collect();
    Ok(config.fill(&autos)?)
}

/// `--lr` beats the rate of a config's own optimizer and warm-up.
fn with_rate(mut config: Config, lr: f64) -> Result<Config> {
    for key in [
        "optimizer.params.muon_lr",
        "optimizer.params.adam_lr",
        "scheduler.params.cycle_max_lr",
        "scheduler.params.lr_range_test_step_rate",
        "scheduler.params.lr_range_test_min_lr",
    ] {
        ensure!(!config.is_set(key), "{key} sets the rate too; remove it, or leave --lr out");
    }
    for (section, key) in [("optimizer.type", "optimizer.params.lr"), (PEAK, PEAK)] {
        if config.is_set(section) {
            config = config.with(key, lr)?;
        }
    }
    Ok(config)
}

pub fn read(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_READ).read_to_end(&mut bytes));
    read.with_context(|| {
        format!("--config must be a JSON file, but {} can't be read", path.display())
    })?;
    Ok(zeroshard::text::decode_file(&bytes, path))
}

/// Starts an engine on a model of one number, so that its refusals come before any rank starts.
fn rehearse(config: &Config, device: &Device) -> Result<()> {
    let config = config.with(TOTAL, Value::Null)?;
    let model = Param::from_tensor(Tensor::<1>::zeros([1], &device.clone().autodiff()));
    // The ranks will give the warnings.
    let start = |world| {
        with_default(NoSubscriber::new(), || Engine::new(vec![model.clone()], &config, &world))
    };
    let started = World::run_threads(1, |world| start(world).map(drop))?;
    Ok(started.into_iter().collect::<Result<(), _>>()?)
}
