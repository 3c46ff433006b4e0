//! Lets the trained model continue the start of the text.

use anyhow::Result;
use burn::tensor::Device;
use zeroshard_burn::Engine;

use super::job::Job;
use super::recipe::Defaults;
use crate::llama::{Llama, Tokenizer};
use crate::random::Random;

const PROMPT_TOKENS: usize = 12;
const TEMPERATURE: f64 = 0.7;

/// The prompt and what the model added to it.
pub struct Sample(Vec<u32>);

/// Every rank must call it, since each token's forward gathers the weights.
pub fn generate(engine: &Engine<Llama>, job: &Job, text: &[u32]) -> Result<Sample> {
    let (device, mut random) = (Device::flex(), Random::new([job.batches.seed]));
    let mut tokens = text[..PROMPT_TOKENS.min(text.len())].to_vec();
    for _ in 0..Defaults::of(job.is_pretrained()).sample_tokens {
        // A new model has seen no longer context than this.
        let context = &tokens[tokens.len().saturating_sub(job.batches.seq_len)..];
        let logits = engine.evaluate(|model, pass| model.next_logits(pass, context, &device))?;
        let logits: Vec<f64> = logits.into_data().iter().collect();
        tokens.push(draw(&logits, &mut random));
    }
    Ok(Sample(tokens))
}

/// Draws from the softmax, as the largest logit after adding Gumbel noise.
fn draw(logits: &[f64], random: &mut Random) -> u32 {
    let scores = logits.iter().map(|logit| logit / TEMPERATURE - (-random.unit().ln()).ln());
    (0..).zip(scores).max_by(|a, b| a.1.total_cmp(&b.1)).map_or(0, |(token, _)| token)
}

impl Sample {
    /// Indented, and without control characters, which a terminal would obey.
    pub fn show(&self, tokenizer: &Tokenizer) -> Result<String> {
        let text = tokenizer.decode(&self.0)?;
        let text = text.replace(|c: char| c.is_control() && c != '\n' && c != '\t', "\u{fffd}");
        let lines: Vec<_> = text.lines().map(|line| format!("  {line}")).collect();
        Ok(format!("Sample, continuing the start of the text:\n{}", lines.join("\n")))
    }
}
