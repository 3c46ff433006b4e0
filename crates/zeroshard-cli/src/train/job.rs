//! Turns the command line into a job, checking all that can be checked before a rank starts.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;
use zeroshard::frontend::comm::MAX_RANKS;
use zeroshard_burn::Config;

use super::Args;
use super::batches::Batches;
use super::data::{self, Data, Input, Place};
use super::metrics::{METRICS, MetricsFile};
use super::recipe::{self, Defaults};
use super::resume::{Earlier, Run};
use super::start::Start;
use crate::device;
use crate::llama::LlamaConfig;

/// The most tokens in one rank's micro-batch.
const MAX_TOKENS: usize = 1 << 16;
/// The most elements in one activation: 4 GiB.
const MAX_ACTIVATION: usize = 1 << 30;
/// Unless a config says how, a step is split into micro-steps of at most this many tokens a rank.
const USUAL_TOKENS: usize = 2048;
/// Rows are cut to this many tokens by default.
const ROW_TOKENS: usize = 1024;

/// All that a rank needs besides the words, which are tokens and the ends of rows.
#[derive(Serialize, Deserialize)]
pub struct Job {
    pub model: Start,
    pub device: device::Kind,
    /// The micro-steps in a step, if the config doesn't say.
    accumulation: Option<usize>,
    pub batches: Batches,
    pub training: Place,
    pub validation: Option<Place>,
    /// An `OsString` serializes even if it is not UTF-8.
    pub out: Option<OsString>,
    pub resume: bool,
    pub save_every: Option<u64>,
    pub run: Run,
}

impl Job {
    /// The job and its words. Quick checks come before a download.
    pub fn prepare(args: &Args, ranks: usize) -> Result<(Self, Vec<u32>)> {
        ensure!(
            (1..=MAX_RANKS).contains(&ranks),
            "--ranks must be from 1 to {MAX_RANKS}, not {ranks}"
        );
        let earlier = Earlier::find(args)?;
        let args = &earlier.as_ref().map_or_else(|| Ok(args.clone()), |own| own.complete(args))?;
        let done = earlier.as_ref().map_or(0, |earlier| earlier.steps_done);
        let mut run = Run::new(args, earlier.as_ref())?;
        let defaults = Defaults::of(&run);
        run.steps = args.steps.unwrap_or(defaults.steps);
        ensure!(
            done <= run.steps,
            "--steps is {}, but the run has already taken {done}; raise it",
            run.steps
        );
        let (out, eval) = (args.out.as_deref(), args.eval.as_deref());
        let input = data::read(&args.data, out, eval)?;
        let held_out = eval.map(|path| data::read(path, out, Some(&args.data))).transpose()?;
        let device = args.device.open()?;
        let given = recipe::check(&run, args.config.as_deref(), ranks, &device)?;

        let model = Start::new(args.model.as_deref(), &mut run)?;
        let (llama, tokenizer) = (model.config()?, model.tokenizer()?);
        let usual = if let Input::Rows(_) = input { ROW_TOKENS } else { defaults.seq_len };
        let (seq_len, most) =
            (args.seq_len.unwrap_or(usual.min(llama.max_positions)), llama.max_positions);
        ensure!(
            (1..=most).contains(&seq_len),
            "--seq-len must be from 1 to {most} for this model, not {seq_len}"
        );
        model.build(&device)?;
        let mut words = Vec::new();
        let mut encode = |path: &Path, input: &Input, needed: usize| {
            let place = data::encode(
                (path, input),
                (&tokenizer, &|| model.manners()),
                seq_len,
                &mut words,
            )?;
            check_tokens(place.find(&words), path, needed, &llama).map(|()| place)
        };
        let training = encode(&args.data, &input, seq_len + 1)?;
        let validation =
            eval.zip(held_out).map(|(path, input)| encode(path, &input, 2)).transpose()?;
        let data = training.find(&words);

        let mut batches = Batches {
            seed: run.seed,
            seq_len,
            sequences: given.sequences(run.batch, defaults.sequences, ranks),
            accumulation: given.accumulation.unwrap_or(1),
            ranks,
        };
        let longest = data.longest(seq_len);
        if given.accumulation.is_none() && (run.batch.is_some() || data.rows().is_some()) {
            batches.accumulation =
                batches.width().div_ceil(given.micro.unwrap_or(USUAL_TOKENS / longest).max(1));
        }
        check_size(batches.width(), longest, &llama)?;
        validation
            .iter()
            .try_for_each(|own| check_size(1, own.find(&words).longest(seq_len), &llama))?;
        if let (None, Some(rows)) = (args.steps, data.rows()) {
            run.steps = run.steps.max(rows.div_ceil(batches.sequences) as u64);
        }
        out.map(|out| MetricsFile::open(out, METRICS, done)).transpose()?;
        (run.seq_len, run.sequences) = (seq_len, batches.sequences);
        run.text = format!("{:016x}", xxh3_64(bytemuck::cast_slice(data.tokens)));
        let accumulation = given.accumulation.is_none().then_some(batches.accumulation);
        let (out, Args { device, resume, save_every, .. }) =
            (out.map(OsString::from), args.clone());
        let job = Self {
            model,
            device,
            accumulation,
            batches,
            training,
            validation,
            out,
            resume,
            save_every,
            run,
        };
        Ok((job, words))
    }

    pub fn config(&self) -> Result<Config> {
        recipe::config(&self.run, self.accumulation)
    }
}

fn check_size(sequences: usize, len: usize, llama: &LlamaConfig) -> Result<()> {
    // Per token, the widest activation is the logits or the MLP's inside.
    let limit = MAX_TOKENS.min(MAX_ACTIVATION / llama.vocab.max(llama.intermediate));
    ensure!(
        sequences.saturating_mul(len) <= limit,
        "a rank's micro-batch of {sequences} x {len} tokens is over the limit of {limit} for this \
         model; lower --seq-len, or train_micro_batch_size_per_gpu in a config"
    );
    Ok(())
}

/// A text must have `needed` tokens.
fn check_tokens(data: Data<'_>, path: &Path, needed: usize, llama: &LlamaConfig) -> Result<()> {
    ensure!(
        data.rows().is_some() || data.tokens.len() >= needed,
        "{} is too short: it has {} tokens, and a sequence needs {needed}; give more text or lower --seq-len",
        path.display(),
        data.tokens.len()
    );
    data.tokens.chunks(1 << 16).try_for_each(|some| {
        llama
            .check_tokens(&Vec::from_iter(data::sequence(some).into_iter().map(|(token, _)| token)))
    })
}
