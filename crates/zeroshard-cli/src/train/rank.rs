//! What each rank does: build its share of the model, train, and report. Rank 0 prints.

use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use burn::tensor::Device;
use zeroshard::frontend::Dtype;
use zeroshard_burn::{Engine, World};

use super::batches::Batches;
use super::console::{Progress, show_logs};
use super::job::Job;
use super::metrics::{Metrics, MetricsFile};
use super::saves::{self, MODEL, Saver, Stop};
use super::{memory, sample};
use crate::llama::Llama;
use crate::{export, say};

/// Returns the exit code.
pub fn train(job: &Job, tokens: &[u32], world: &World) -> Result<u8> {
    show_logs();
    let leads = world.rank() == 0;
    let device = Device::flex().autodiff();
    let mut engine = Engine::new(job.model(&device)?, &job.recipe.config()?, world)?;
    if leads {
        introduce(job, tokens.len(), &engine);
    }

    let out = job.out.as_ref().map(Path::new);
    out.map(|out| saves::resume(&mut engine, job, out, world)).transpose()?;
    if let Some(Stop { signal, checkpoint }) = take_steps(&mut engine, job, tokens, world, &device)?
    {
        if leads {
            let (step, path) = (engine.steps(), checkpoint.display());
            say(&format!("Stopped after step {step} and saved {path}; add --resume to go on"));
        }
        return Ok(128 + signal);
    }

    let table = memory::table(&engine.memory_report(), world)?;
    if leads {
        say(&format!("\n{table}\n"));
    }
    let sample = sample::generate(&engine, job, tokens)?;
    if leads {
        say(&sample.show(&job.tokenizer()?)?);
    }
    if let Some(out) = out.filter(|_| leads) {
        export::write(out, &out.join(MODEL), Dtype::F32)?;
    }
    Ok(0)
}

/// Trains to the last step, unless a signal stops the run.
fn take_steps(
    engine: &mut Engine<Llama>,
    job: &Job,
    tokens: &[u32],
    world: &World,
    device: &Device,
) -> Result<Option<Stop>> {
    let (leads, out, done) = (world.rank() == 0, job.out.as_ref().map(Path::new), engine.steps());
    let mut saver = out.map(|out| Saver::new(job, out, world)).transpose()?;
    let mut file = out.filter(|_| leads).map(|out| MetricsFile::open(out, done)).transpose()?;
    let mut progress = leads.then(|| Progress::new(done, job.steps));
    for number in done + 1..=job.steps {
        let metrics = step(engine, job, tokens, number, world, device)?;
        progress.iter_mut().for_each(|progress| progress.show(&metrics));
        file.iter_mut().try_for_each(|file| file.append(&metrics))?;
        if let Some(saver) = &mut saver
            && let Some(stop) = saver.after_step(engine, world)?
        {
            return Ok(Some(stop));
        }
    }
    Ok(None)
}

/// One optimizer step, over all its micro-batches.
fn step(
    engine: &mut Engine<Llama>,
    job: &Job,
    tokens: &[u32],
    number: u64,
    world: &World,
    device: &Device,
) -> Result<Metrics> {
    let (start, batches) = (Instant::now(), &job.batches);
    let mut micro_step = 0;
    let report = loop {
        let batch = batches.micro_batch(tokens, number, micro_step, world.rank());
        let loss = engine.forward(|model, pass| model.loss(pass, &batch.windows, device))?;
        engine.backward(loss * batch.weight)?;
        micro_step += 1;
        if let Some(report) = engine.step()? {
            break report;
        }
    };
    Ok(Metrics {
        step: number,
        loss: report.loss.unwrap_or(f64::NAN),
        lr: report.lr,
        grad_norm: report.grad_norm,
        tokens_per_s: batches.tokens_per_step() as f64 / start.elapsed().as_secs_f64(),
        skipped: report.skipped,
    })
}

fn introduce(job: &Job, tokens: usize, engine: &Engine<Llama>) {
    let what =
        if job.is_pretrained() { "Fine-tuning a Llama" } else { "Training a new byte-level Llama" };
    let Batches { seq_len, width, accumulation, ranks, .. } = job.batches;
    let (steps, sequences) = (job.steps, width * accumulation);
    let noun = if steps == 1 { "step" } else { "steps" };
    say(&format!("{what} on {tokens} tokens: {steps} {noun} of {sequences} x {seq_len} tokens"));
    say(&engine.summary());
    if ranks > width {
        tracing::warn!(
            "{ranks} ranks share {width} sequences, so some only hold shards; set \
             train_micro_batch_size_per_gpu in a config to give each its own"
        );
    }
}
