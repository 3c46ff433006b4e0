//! What a checkpoint remembers of its run, so that `--resume` needs no other flag.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use zeroshard::checkpoint::{Checkpoint, find};
use zeroshard::launch::restarts_so_far;

use super::{Args, recipe};

/// The settings of a run, saved as its client state. Checkpoints outlive a release, so a new field
/// needs a default.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Run {
    /// The folder of the pretrained model.
    pub model: Option<String>,
    /// The text of the config file.
    pub config: String,
    pub stage: Option<u8>,
    pub steps: u64,
    pub seq_len: usize,
    /// The sequences in one step.
    pub sequences: usize,
    /// A checksum of the tokens.
    pub text: String,
    /// The model's name, if it came from the hub.
    pub hub_name: Option<String>,
    /// The path of the validation data.
    pub eval: Option<String>,
    pub lora: Option<usize>,
    pub lr: Option<f64>,
    pub batch: Option<usize>,
    #[serde(default)]
    pub seed: u64,
}

/// The checkpoint that a run goes on from.
pub struct Earlier {
    pub steps_done: u64,
    pub run: Run,
}

impl Earlier {
    /// Looks in `--out`. Without `--resume` a checkpoint there is an error, since the new run would
    /// delete it.
    pub fn find(args: &Args) -> Result<Option<Self>> {
        let Some(out) = args.out.as_ref().filter(|out| out.is_dir()) else { return Ok(None) };
        let Some(path) = find(out, None)? else { return Ok(None) };
        let name = path.display();
        ensure!(path != *out, "--out {name} is itself a checkpoint; give the folder above it");
        ensure!(
            args.resume || restarts_so_far() > 0,
            "{name} is from an earlier run; add --resume to go on from it, or choose another --out"
        );
        let mut manifest = Checkpoint::open(&path)?.manifest;
        let run = manifest.values.remove("client_state").map(serde_json::from_value);
        let run = run.and_then(Result::ok).with_context(|| {
            format!("{name} was not saved by `zeroshard train`; choose another --out")
        })?;
        Ok(Some(Self { steps_done: manifest.steps, run }))
    }

    /// `args`, with the earlier run's values for the flags that it lacks.
    pub fn complete(&self, args: &Args) -> Result<Args> {
        let (run, lora) = (&self.run, self.run.lora.map(|rank| rank as u16));
        ensure!(
            args.lora.is_none() || args.lora == lora,
            "--lora differs from that of the run in --out; leave it out, or choose another --out"
        );
        // A new config beats the flags that the earlier one had.
        let keeps = args.config.is_none();
        let mut eval = run.eval.as_ref().map(PathBuf::from).filter(|_| args.eval.is_none());
        if let Some(gone) = eval.take_if(|path| !path.exists()) {
            tracing::warn!(
                "{} is gone, so nothing is validated; give --eval again",
                gone.display()
            );
        }
        Ok(Args {
            model: args.model.clone().or(run.model.as_ref().map(PathBuf::from)),
            eval: args.eval.clone().or(eval),
            stage: args.stage.or(run.stage.filter(|_| keeps)),
            lr: args.lr.or(run.lr.filter(|_| keeps)),
            batch: args.batch.or(run.batch.filter(|_| keeps).map(|batch| batch as u32)),
            steps: args.steps.or(Some(run.steps)),
            seq_len: args.seq_len.or(Some(run.seq_len)),
            seed: args.seed.or(Some(run.seed)),
            lora,
            ..args.clone()
        })
    }
}

impl Run {
    /// All that the flags say by themselves.
    pub fn new(args: &Args, earlier: Option<&Earlier>) -> Result<Self> {
        ensure!(args.lora.is_none() || args.model.is_some(), "--lora adapts a model; add --model");
        let is_rate = |lr: f64| lr >= 0.0 && lr.is_finite();
        ensure!(args.lr.is_none_or(is_rate), "--lr must be a number from 0 up, such as 1e-4");
        let first = Self { config: "{}".into(), ..Self::default() };
        let earlier = earlier.map_or(first, |earlier| earlier.run.clone());
        let text = |path: &PathBuf| path.to_string_lossy().into_owned();
        // A pipe can't be read again.
        let eval = args.eval.as_ref().filter(|path| path.is_file() || path.is_dir());
        Ok(Self {
            model: earlier.model.clone().or(args.model.as_ref().map(text)),
            config: args.config.as_deref().map_or(Ok(earlier.config.clone()), recipe::read)?,
            eval: eval.and_then(|path| path.canonicalize().ok()).as_ref().map(text),
            stage: args.stage,
            lora: args.lora.map(usize::from),
            lr: args.lr,
            batch: args.batch.map(|batch| batch as usize),
            seed: args.seed.unwrap_or(0),
            ..earlier
        })
    }

    /// Warns if this run's batches are not those that the `earlier` one would have had.
    pub fn compare(&self, earlier: &Self) {
        if self.text != earlier.text {
            tracing::warn!("the text is not the one that the checkpoint was trained on");
        }
        if self.seed != earlier.seed {
            tracing::warn!("--seed was {}, so the data now comes in another order", earlier.seed);
        }
        if let Some(base) =
            earlier.model.as_ref().filter(|_| self.lora.is_some() && self.model != earlier.model)
        {
            tracing::warn!(
                "the adapters were trained on {base}, and fit only a copy of that model"
            );
        }
        if (self.sequences, self.seq_len) != (earlier.sequences, earlier.seq_len) {
            tracing::warn!(
                "a step is now {} x {} tokens, but was {} x {}; to keep it, leave --seq-len out and \
                 give --batch",
                self.sequences,
                self.seq_len,
                earlier.sequences,
                earlier.seq_len
            );
        }
    }
}
