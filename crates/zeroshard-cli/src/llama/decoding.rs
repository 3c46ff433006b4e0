//! Chooses a model's next tokens, one at a time.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use super::attention::Cache;
use super::{LlamaConfig, Manners};
use crate::random::Random;

/// A sequence that is being continued.
pub struct Decoding<'a> {
    config: &'a LlamaConfig,
    manners: &'a Manners,
    /// The prompt, and what has been added to it.
    pub tokens: Vec<u32>,
    /// The model sees at most this many. It then starts again from the later half.
    pub context: usize,
    /// At 0 the likeliest token is taken.
    pub temperature: f64,
    /// Only the likeliest tokens are drawn, until their probabilities add up to this.
    pub top_p: f64,
    random: Random,
    cache: Cache,
}

impl<'a> Decoding<'a> {
    pub fn new(config: &'a LlamaConfig, manners: &'a Manners, tokens: Vec<u32>, seed: u64) -> Self {
        let (context, random, cache) = (usize::MAX, Random::new([seed]), Cache::new(config));
        Self { config, manners, tokens, context, temperature: 0.0, top_p: 1.0, random, cache }
    }

    /// Adds a token, unless the model ends the text. `logits` runs the model on what the cache lacks.
    pub fn advance(
        &mut self,
        logits: impl FnOnce(&[u32], &Cache) -> Result<Vec<f32>>,
    ) -> Result<bool> {
        let fresh = match self.cache.len {
            0 => self.tokens.len().min(self.context),
            len if len < self.context => 1,
            _ => {
                self.cache = Cache::new(self.config);
                self.context.div_ceil(2)
            }
        };
        let mut logits = logits(&self.tokens[self.tokens.len() - fresh..], &self.cache)?;
        self.cache.len += fresh;
        ensure!(
            !logits.iter().any(|logit| logit.is_nan()),
            "the model's output is NaN; check its weights"
        );
        if let Some(penalty) = self.manners.repetition_penalty {
            for &token in BTreeSet::from_iter(&self.tokens) {
                let logit = &mut logits[token as usize];
                *logit =
                    if *logit < 0.0 { *logit * penalty as f32 } else { *logit / penalty as f32 };
            }
        }
        let token = self.choose(&logits);
        let goes_on = !self.manners.stops.contains(&token);
        self.tokens.extend(goes_on.then_some(token));
        Ok(goes_on)
    }

    fn choose(&mut self, logits: &[f32]) -> u32 {
        let mut ranked = Vec::from_iter((0..).zip(logits.iter().map(|&logit| f64::from(logit))));
        let likelier = |a: &(u32, f64), b: &(u32, f64)| b.1.total_cmp(&a.1);
        let best = ranked.iter().copied().min_by(likelier).unwrap_or_default();
        if self.temperature == 0.0 {
            return best.0;
        }
        ranked.sort_by(likelier);
        let mut sum = 0.0;
        for (_, value) in &mut ranked {
            sum += ((*value - best.1) / self.temperature).exp();
            *value = sum;
        }
        let reaching = |mass: f64| ranked.iter().find(|(_, sum)| *sum >= mass).unwrap_or(&best);
        reaching(self.random.unit() * reaching(self.top_p * sum).1).0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn draws_follow_the_tempered_probabilities_of_the_nucleus() {
        let (config, manners) = (LlamaConfig::BYTE_LEVEL, Manners::default());
        let mut decoding = Decoding::new(&config, &manners, Vec::new(), 0);
        (decoding.temperature, decoding.top_p) = (2.0, 0.8);
        let logits = [0.1f32, 0.6, 0.3].map(|share| 2.0 * share.ln());
        let mut counts = [0_u32; 3];
        (0..9000).for_each(|_| counts[decoding.choose(&logits) as usize] += 1);
        assert!(counts[0] == 0 && counts[1].abs_diff(6000) < 200, "{counts:?}");
    }
}
