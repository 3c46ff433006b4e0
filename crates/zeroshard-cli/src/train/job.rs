//! Turns the command line into a job, checking all that can be checked before a rank starts.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use burn::tensor::Device;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;
use zeroshard::frontend::comm::MAX_RANKS;

use super::batches::Batches;
use super::metrics::MetricsFile;
use super::recipe::{Defaults, Recipe};
use super::resume::{Earlier, Run};
use super::{Args, text};
use crate::llama::files::{self, Files};
use crate::llama::{Llama, LlamaConfig, Tokenizer, hub};

/// Fixes the initial weights, the batches and the sample.
const SEED: u64 = 0;
/// The most tokens in one rank's micro-batch.
const MAX_TOKENS: usize = 1 << 16;
/// The most elements in one activation: 4 GiB.
const MAX_ACTIVATION: usize = 1 << 30;

/// All that a rank needs besides the tokens. Paths are `OsString`s, which serialize even if not UTF-8.
#[derive(Serialize, Deserialize)]
pub struct Job {
    /// The folder of a pretrained model.
    model: Option<OsString>,
    pub recipe: Recipe,
    pub batches: Batches,
    pub steps: u64,
    pub out: Option<OsString>,
    pub resume: bool,
    pub save_every: Option<u64>,
    pub run: Run,
}

impl Job {
    /// The job and the text's tokens. Quick checks come before a download.
    pub fn prepare(args: &Args, ranks: usize) -> Result<(Self, Vec<u32>)> {
        ensure!(
            (1..=MAX_RANKS).contains(&ranks),
            "--ranks must be from 1 to {MAX_RANKS}, not {ranks}"
        );
        let earlier = Earlier::find(args)?;
        let args = &earlier.as_ref().map_or_else(|| args.clone(), |earlier| earlier.complete(args));
        let defaults = Defaults::of(args.model.is_some());
        let steps = args.steps.unwrap_or(defaults.steps);
        let done = earlier.as_ref().map_or(0, |earlier| earlier.steps_done);
        ensure!(
            done <= steps,
            "--steps is {steps}, but the run has already taken {done}; raise it"
        );
        let text = text::read(&args.text, args.out.as_deref())?;
        let recipe = Recipe::new(args, earlier.as_ref().map(|e| &*e.run.config), steps, ranks)?;
        let batch = recipe.config()?.batch(ranks)?;

        let folder = args.model.as_deref().map(hub::resolve).transpose()?;
        let llama = llama_config(folder.as_deref())?;
        let batches = Batches {
            seed: SEED,
            seq_len: args.seq_len.unwrap_or(defaults.seq_len.min(llama.max_positions)),
            width: batch.micro.map_or(defaults.sequences, |micro| micro.saturating_mul(ranks)),
            accumulation: batch.accumulation,
            ranks,
        };
        check_sizes(&batches, &llama)?;
        model(folder.as_deref(), &Device::flex())?;

        let tokens = tokenizer(folder.as_deref())?.encode(&text)?;
        check_tokens(&tokens, &args.text, batches.seq_len, llama.vocab)?;
        args.out.as_deref().map(|out| MetricsFile::open(out, done)).transpose()?;
        let absolute = folder.as_deref().map(std::path::absolute).transpose()?;
        let run = Run {
            model: absolute.map(|folder| folder.to_string_lossy().into_owned()),
            config: recipe.text.clone(),
            stage: args.stage,
            steps,
            seq_len: batches.seq_len,
            sequences: batches.width.saturating_mul(batches.accumulation),
            text: format!("{:016x}", xxh3_64(bytemuck::cast_slice(&tokens))),
        };
        let (model, out) = (folder.map(OsString::from), args.out.clone().map(OsString::from));
        let Args { resume, save_every, .. } = *args;
        let job = Self { model, recipe, batches, steps, out, resume, save_every, run };
        Ok((job, tokens))
    }

    pub fn is_pretrained(&self) -> bool {
        self.model.is_some()
    }

    /// The model, with no weight in memory yet.
    pub fn model(&self, device: &Device) -> Result<Llama> {
        model(self.folder(), device)
    }

    pub fn tokenizer(&self) -> Result<Tokenizer> {
        tokenizer(self.folder())
    }

    /// The config and the tokenizer, for checkpoints to carry.
    pub fn files(&self) -> Result<Files> {
        self.folder().map_or_else(|| Ok(files::byte_level()), files::read)
    }

    fn folder(&self) -> Option<&Path> {
        self.model.as_ref().map(Path::new)
    }
}

fn model(folder: Option<&Path>, device: &Device) -> Result<Llama> {
    let config = llama_config(folder)?;
    match folder {
        Some(folder) => Llama::pretrained(&config, folder, device),
        None => Llama::seeded(&config, SEED, device),
    }
}

fn tokenizer(folder: Option<&Path>) -> Result<Tokenizer> {
    folder.map_or(Ok(Tokenizer::Bytes), |folder| Tokenizer::from_file(&folder.join(hub::TOKENIZER)))
}

fn llama_config(folder: Option<&Path>) -> Result<LlamaConfig> {
    folder.map_or(Ok(LlamaConfig::BYTE_LEVEL), |folder| {
        LlamaConfig::from_file(&folder.join(hub::CONFIG))
    })
}

fn check_sizes(batches: &Batches, llama: &LlamaConfig) -> Result<()> {
    let (seq_len, max) = (batches.seq_len, llama.max_positions);
    ensure!(
        (1..=max).contains(&seq_len),
        "--seq-len must be from 1 to {max} for this model, not {seq_len}"
    );
    // Per token, the widest activation is the logits, the attention scores or the MLP's inside.
    let widest = llama.vocab.max(llama.heads * seq_len).max(llama.intermediate);
    let (sequences, limit) =
        (batches.width.div_ceil(batches.ranks), MAX_TOKENS.min(MAX_ACTIVATION / widest));
    ensure!(
        sequences.saturating_mul(seq_len) <= limit,
        "a rank's micro-batch of {sequences} x {seq_len} tokens is over the limit of {limit} for this model \
         and length; lower --seq-len, or train_micro_batch_size_per_gpu in a config"
    );
    Ok(())
}

fn check_tokens(tokens: &[u32], text: &Path, seq_len: usize, vocab: usize) -> Result<()> {
    let needed = seq_len + 1;
    ensure!(
        tokens.len() >= needed,
        "{} is too short: it has {} tokens, and a sequence needs {needed}; give more text or lower --seq-len",
        text.display(),
        tokens.len()
    );
    if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocab) {
        bail!(
            "the tokenizer gives token {token}, but vocab_size is {vocab}; use the model's own tokenizer.json"
        );
    }
    Ok(())
}
