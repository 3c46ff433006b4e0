//! What each rank does: build its share of the model, train, and report. Rank 0 prints.

use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use burn::tensor::Device;
use serde_json::json;
use zeroshard::frontend::Dtype;
use zeroshard_burn::{Engine, World, ops};

use super::batches::{Batches, Dealer};
use super::console::{Progress, say_above, show_logs};
use super::data::{Data, sequence};
use super::job::Job;
use super::metrics::{EVALUATIONS, METRICS, Metrics, MetricsFile};
use super::saves::{self, MODEL, Saver, Stop};
use super::{curve, memory, sample, validation};
use crate::llama::Llama;
use crate::{device, export, say};

/// Returns the exit code.
pub fn train(job: &Job, words: &[u32], world: &World) -> Result<u8> {
    show_logs();
    let (leads, data) = (world.rank() == 0, job.training.find(words));
    let device = job.device.open()?;
    let mut engine =
        Engine::new(job.model.build(&device.clone().autodiff())?, &job.config()?, world)?;
    if leads {
        introduce(job, data, &engine)?;
        device::name(&device).inspect(|name| say(&format!("Rank 0 computes on {name}")));
    }

    let out = job.out.as_ref().map(Path::new);
    out.map(|out| saves::resume(&mut engine, job, out, world)).transpose()?;
    ops::keep_freed_memory();
    let stop = take_steps(&mut engine, job, words, world, &device)?;
    let out = out.filter(|_| leads);
    out.map(curve::draw).transpose()?;
    if let Some(Stop { signal, checkpoint }) = stop {
        if leads {
            let (step, path) = (engine.steps(), checkpoint.display());
            say(&format!("Stopped after step {step} and saved {path}; add --resume to go on"));
        }
        return Ok(128 + signal);
    }

    let table = memory::table(&engine.memory_report(), world)?;
    let sample = sample::generate(&engine, job, data, &device);
    if leads {
        let sample = sample.as_ref().map_or("", String::as_str);
        say(&format!("\n{table}\n\n{sample}"));
    }
    if let Some(out) = out {
        export::write(out, &out.join(MODEL), Dtype::F32)?;
    }
    // Every rank has the same outcome.
    sample.map(|_| 0).or_else(|error| if leads { Err(error) } else { Ok(0) })
}

/// Trains to the last step, unless a signal stops the run.
fn take_steps(
    engine: &mut Engine<Llama>,
    job: &Job,
    words: &[u32],
    world: &World,
    device: &Device,
) -> Result<Option<Stop>> {
    let (leads, out, done) = (world.rank() == 0, job.out.as_ref().map(Path::new), engine.steps());
    let open =
        |name| out.filter(|_| leads).map(|out| MetricsFile::open(out, name, done)).transpose();
    let has_evaluations =
        job.validation.is_some() || out.is_some_and(|out| out.join(EVALUATIONS).exists());
    let (mut file, mut evaluations) =
        (open(METRICS)?, if has_evaluations { open(EVALUATIONS)? } else { None });
    let mut validate = |engine: &Engine<Llama>| {
        let step = engine.steps();
        if let Some(place) = job.validation.filter(|_| validation::is_due(step, job.run.steps)) {
            let loss =
                validation::loss(engine, place.find(words), job.batches.seq_len, world, device)?;
            evaluations
                .iter_mut()
                .try_for_each(|own| own.append(&json!({"step": step, "loss": loss})))?;
            if leads {
                say_above(&format!("Validation loss after step {step}: {loss:.4}"));
            }
        }
        anyhow::Ok(())
    };
    if done == 0 {
        validate(engine)?;
    }
    let mut saver = out.map(|out| Saver::new(job, out, world)).transpose()?;
    let mut progress = leads.then(|| Progress::new(done, job.run.steps));
    let device = &device.clone().autodiff();
    let mut dealer = Dealer::new(job.batches, job.training.find(words));
    for number in done + 1..=job.run.steps {
        let metrics = step(engine, &job.batches, &dealer.draw(number), world, device)?;
        progress.iter_mut().for_each(|progress| progress.show(&metrics));
        file.iter_mut().try_for_each(|file| file.append(&metrics))?;
        validate(engine)?;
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
    batches: &Batches,
    batch: &[&[u32]],
    world: &World,
    device: &Device,
) -> Result<Metrics> {
    let (start, mut micro_step) = (Instant::now(), 0);
    let report = loop {
        let (own, weight) = batches.deal(batch, micro_step, world.rank());
        let sequences = Vec::from_iter(own.iter().map(|piece| sequence(piece)));
        let loss = engine.forward(|model, pass| model.loss(pass, &sequences, device))?;
        engine.backward(loss * weight)?;
        micro_step += 1;
        if let Some(report) = engine.step()? {
            break report;
        }
    };
    let tokens: usize = batch.iter().map(|piece| piece.len() - 1).sum();
    Ok(Metrics {
        step: engine.steps(),
        loss: report.loss.unwrap_or(f64::NAN),
        lr: report.lr,
        grad_norm: report.grad_norm,
        tokens_per_s: tokens as f64 / start.elapsed().as_secs_f64(),
        skipped: report.skipped,
    })
}

fn introduce(job: &Job, data: Data<'_>, engine: &Engine<Llama>) -> Result<()> {
    let family = job.model.config()?.family;
    let what = match (&job.run.model, job.run.lora) {
        (None, _) => "Training a new byte-level Llama".into(),
        (_, None) => format!("Fine-tuning a {family:?}"),
        (_, Some(rank)) => format!("Training adapters of rank {rank} for a {family:?}"),
    };
    let Batches { seq_len, sequences, accumulation, ranks, .. } = job.batches;
    let (steps, tokens) = (job.run.steps, data.tokens.len());
    let steps = format!("{steps} {} of {sequences}", if steps == 1 { "step" } else { "steps" });
    say(&match data.rows() {
        Some(rows) => format!("{what} on {rows} rows of {tokens} tokens in all: {steps} rows"),
        None => format!("{what} on {tokens} tokens: {steps} x {seq_len} tokens"),
    });
    say(&engine.summary());
    let width = sequences.div_ceil(accumulation);
    if ranks > width {
        tracing::warn!(
            "{ranks} ranks share {width} sequences, so some only hold shards; raise --batch to give \
             each its own"
        );
    }
    Ok(())
}
