//! Lets the trained model continue the start of the text, or answer the first row.

use anyhow::Result;
use burn::tensor::Device;
use zeroshard_burn::Engine;

use super::data::{Data, sequence};
use super::job::Job;
use super::recipe::Defaults;
use crate::llama::{Decoding, Llama, printable};

const PROMPT_TOKENS: usize = 12;
const TEMPERATURE: f64 = 0.7;

/// The prompt and what the model adds to it, indented. Every rank must call it, since each token's
/// forward gathers the weights.
pub fn generate(
    engine: &Engine<Llama>,
    job: &Job,
    data: Data<'_>,
    device: &Device,
) -> Result<String> {
    let start = sequence(
        data.rows().map_or(&data.tokens[..PROMPT_TOKENS.min(data.tokens.len())], |_| data.row(0)),
    );
    let asked = start.iter().take_while(|(_, is_target)| !is_target).count();
    let prompt = start.iter().take(if asked > 0 { asked } else { PROMPT_TOKENS });
    let model = &job.model;
    // A text needs no side file, so a damaged one must not cost its run the finished model.
    let (config, manners) = (model.config()?, model.manners().unwrap_or_default());
    let tokens = prompt.map(|(token, _)| *token).collect();
    let mut decoding = Decoding::new(&config, &manners, tokens, job.batches.seed);
    // A new model has seen no longer context than this.
    decoding.context = job.batches.seq_len;
    decoding.temperature = if asked > 0 { 0.0 } else { TEMPERATURE };
    for _ in 0..Defaults::of(&job.run).sample_tokens {
        let goes_on = decoding.advance(|new, cache| {
            Ok(engine.evaluate(|model, pass| model.next_logits(Some(pass), new, cache, device))?)
        })?;
        if !goes_on {
            break;
        }
    }
    let text = printable(&model.tokenizer()?.decode(&decoding.tokens)?);
    let lines: Vec<_> = text.lines().map(|line| format!("  {line}")).collect();
    let what =
        if asked > 0 { "answering the first row" } else { "continuing the start of the text" };
    Ok(format!("Sample, {what}:\n{}", lines.join("\n")))
}
