//! What a checkpoint remembers of its run, so that `--resume` needs no other flag.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use zeroshard::checkpoint::{Checkpoint, find};
use zeroshard::launch::restarts_so_far;

use super::Args;

/// The settings of a run, saved as its client state. Checkpoints outlive a release, so a new field
/// needs a default.
#[derive(Serialize, Deserialize)]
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
    pub fn complete(&self, args: &Args) -> Args {
        let Run { model, stage, steps, seq_len, .. } = &self.run;
        Args {
            model: args.model.clone().or(model.as_ref().map(PathBuf::from)),
            stage: args.stage.or(stage.filter(|_| args.config.is_none())),
            steps: args.steps.or(Some(*steps)),
            seq_len: args.seq_len.or(Some(*seq_len)),
            ..args.clone()
        }
    }
}

impl Run {
    /// Warns if this run's batches are not those that the `earlier` one would have had.
    pub fn compare(&self, earlier: &Self) {
        if self.text != earlier.text {
            tracing::warn!("the text is not the one that the checkpoint was trained on");
        }
        if (self.sequences, self.seq_len) != (earlier.sequences, earlier.seq_len) {
            tracing::warn!(
                "a step is now {} x {} tokens, but was {} x {}; to keep it, leave --seq-len out and \
                 set train_batch_size in the config",
                self.sequences,
                self.seq_len,
                earlier.sequences,
                earlier.seq_len
            );
        }
    }
}
