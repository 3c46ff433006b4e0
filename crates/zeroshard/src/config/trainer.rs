//! Reconciles a config with the arguments of Hugging Face's Trainer.

use serde::Deserialize;
use serde_json::{Value, json};

use super::{Choice, Config};
use crate::error::Result;
use zeroshard_kernels::{Hyper, Rule};

/// What a Trainer knows of its run.
#[derive(Clone, Debug, Deserialize)]
pub struct TrainerArguments {
    ranks: usize,
    micro_batch: usize,
    accumulation: usize,
    max_grad_norm: f64,
    fp16: bool,
    bf16: bool,
    lr: f64,
    betas: [f64; 2],
    eps: f64,
    weight_decay: f64,
    hidden_size: Option<u32>,
    /// The steps of the warm-up and of the whole run, once training starts.
    steps: Option<[u64; 2]>,
}

impl Config {
    /// A copy in which what the Trainer also knows, and is `"auto"` or absent, is the Trainer's.
    /// One error lists all keys that contradict it.
    #[doc(hidden)]
    pub fn for_trainer(&self, args: &TrainerArguments) -> Result<Config> {
        let has_optimizer = self.settings.optimizer.is_some();
        let is_adam = matches!(
            self.settings.optimizer,
            Some(Choice::BuiltIn(Hyper { rule: Rule::Adam { .. }, .. }))
        );
        let total = args.micro_batch.saturating_mul(args.accumulation).saturating_mul(args.ranks);
        let [warmup, steps] = [0, 1].map(|of| args.steps.map(|steps| steps[of]));
        // With each, whether it also applies where the config is silent.
        let shared = [
            ("train_micro_batch_size_per_gpu", json!(args.micro_batch), true),
            ("gradient_accumulation_steps", json!(args.accumulation), true),
            ("train_batch_size", json!(total), false),
            ("gradient_clipping", json!(args.max_grad_norm.max(0.0)), true),
            ("fp16.enabled", json!(args.fp16), args.fp16),
            ("bf16.enabled", json!(args.bf16), args.bf16),
            ("optimizer.params.lr", json!(args.lr), has_optimizer),
            ("optimizer.params.weight_decay", json!(args.weight_decay), has_optimizer),
            ("optimizer.params.betas", json!(args.betas), is_adam),
            ("optimizer.params.eps", json!(args.eps), is_adam),
            ("scheduler.params.warmup_max_lr", json!(args.lr), false),
            ("scheduler.params.warmup_num_steps", json!(warmup), false),
            ("scheduler.params.total_num_steps", json!(steps), false),
        ];
        // The sizes that DeepSpeed's users get. A config may well have others.
        let hidden = args.hidden_size.map(u64::from);
        let hints = [
            ("zero_optimization.reduce_bucket_size", hidden.map(|h| h * h)),
            ("zero_optimization.stage3_prefetch_bucket_size", hidden.map(|h| h * h / 10 * 9)),
            ("zero_optimization.stage3_param_persistence_threshold", hidden.map(|h| 10 * h)),
            ("scheduler.params.warmup_min_lr", Some(0)),
        ];
        let hints = hints.into_iter().filter(|(key, _)| !self.is_set(key));
        let values = shared.iter().map(|(key, value, _)| (*key, value.clone()));
        let values: Vec<(&str, Value)> =
            values.chain(hints.map(|(key, size)| (key, json!(size)))).collect();

        let filled = self.fill(&values)?;
        let mut document = filled.document.clone();
        for (key, value, applies) in shared {
            if applies && !filled.is_set(key) {
                super::edit::set(&mut document, &filled.entries, key, &value)?;
            }
        }
        Config::new(document, &self.entries.origin)
    }
}
