//! When a run saves: as it goes, at its end, and when a signal asks it to stop.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::flag;
use zeroshard::launch::restarts_so_far;
use zeroshard_burn::{Engine, LoadOptions, SaveOptions, World};

use super::console;
use super::job::Job;
use super::resume::Run;
use crate::llama::Llama;
use crate::llama::files::Files;
use crate::say;

/// The finished model's folder in `--out`.
pub const MODEL: &str = "model";

/// The second is there in case the newest is damaged.
const KEEP: usize = 2;

/// Without `--save-every`, a run trains this long between saves, or so many times as long as the
/// last save took.
const LEAST_INTERVAL: Duration = Duration::from_secs(10);
const TRAINING_PER_SAVE: u32 = 20;

/// Loads the newest checkpoint in `out`, if the job resumes or has been started again.
pub fn resume(engine: &mut Engine<Llama>, job: &Job, out: &Path, world: &World) -> Result<()> {
    if job.config()?.settings().rescue.is_some() && world.rank() == 0 {
        engine.carry_in_rescue(serde_json::to_value(&job.run)?, job.model.files()?);
    }
    if !job.resume && restarts_so_far() == 0 {
        return Ok(());
    }
    match engine.load_checkpoint(out, &LoadOptions::new())? {
        _ if world.rank() > 0 => {}
        None => tracing::warn!("{} has no checkpoint, so the run starts anew", out.display()),
        Some(restored) => {
            say(&format!(
                "Resuming after step {} from {}",
                engine.steps(),
                restored.path.display()
            ));
            if let Ok(earlier) = serde_json::from_value::<Run>(restored.client_state) {
                job.run.compare(&earlier);
            }
        }
    }
    Ok(())
}

/// Saves a run to its `--out`. While it lives, a signal waits for the end of the step.
pub struct Saver<'a> {
    job: &'a Job,
    out: &'a Path,
    files: Files,
    next: Instant,
    /// The signal that has come, or 0.
    signal: Arc<AtomicUsize>,
    /// Whether signals have their usual effect again.
    is_done: Arc<AtomicBool>,
}

/// A save that a signal asked for.
pub struct Stop {
    pub signal: u8,
    pub checkpoint: PathBuf,
}

impl<'a> Saver<'a> {
    pub fn new(job: &'a Job, out: &'a Path, world: &World) -> Result<Self> {
        let files = if world.rank() == 0 { job.model.files()? } else { Files::new() };
        let (signal, is_done) = Default::default();
        let saver =
            Self { job, out, files, next: Instant::now() + LEAST_INTERVAL, signal, is_done };
        for signal in [SIGINT, SIGTERM, SIGHUP] {
            flag::register_conditional_default(signal, Arc::clone(&saver.is_done))?;
            flag::register_usize(signal, Arc::clone(&saver.signal), signal as usize)?;
        }
        Ok(saver)
    }

    /// Saves if it is time to. Every rank calls it after each step, and gets the same answer.
    pub fn after_step(
        &mut self,
        engine: &mut Engine<Llama>,
        world: &World,
    ) -> Result<Option<Stop>> {
        let step = engine.steps();
        let is_due = match self.job.save_every {
            Some(every) => step.is_multiple_of(every),
            None => Instant::now() >= self.next,
        };
        // Clocks and signals differ from rank to rank.
        let own = [f64::from(is_due), self.signal.load(Ordering::Relaxed) as f64];
        let all = world.all_gather(&own)?;
        let signal = all.iter().map(|rank| rank[1] as u8).find(|&signal| signal != 0);
        if all[0][0] == 0.0 && signal.is_none() && step < self.job.run.steps {
            return Ok(None);
        }
        let start = Instant::now();
        let options = SaveOptions::new().keep(KEEP).progress(console::saving());
        let options = options.exclude_frozen(self.job.run.lora.is_some());
        let run = serde_json::to_value(&self.job.run)?;
        let checkpoint = engine.save_checkpoint_with_files(self.out, &options, run, &self.files)?;
        self.next = Instant::now() + LEAST_INTERVAL.max(TRAINING_PER_SAVE * start.elapsed());
        Ok(signal.map(|signal| Stop { signal, checkpoint }))
    }
}

impl Drop for Saver<'_> {
    fn drop(&mut self) {
        self.is_done.store(true, Ordering::Relaxed);
    }
}
