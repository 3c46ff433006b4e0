//! The loss on data that the run doesn't train on.

use anyhow::Result;
use burn::tensor::Device;
use zeroshard_burn::{Engine, World};

use super::data::{Data, sequence, targets};
use crate::llama::Llama;

/// How often a run measures it after its start.
const TIMES: u64 = 5;
/// A rank runs about this many tokens at once, or one longer sequence.
const TOKENS: usize = 512;

pub fn is_due(step: u64, steps: u64) -> bool {
    step.is_multiple_of(steps.div_ceil(TIMES)) || step == steps
}

/// The mean over all targets of `data`. Every rank must call it.
pub fn loss(
    engine: &Engine<Llama>,
    data: Data<'_>,
    seq_len: usize,
    world: &World,
    device: &Device,
) -> Result<f64> {
    let pieces = data.pieces(seq_len);
    let width = (TOKENS / data.longest(seq_len)).clamp(1, pieces.len().div_ceil(world.size()));
    let mut sums = [0.0; 2];
    for round in pieces.chunks(width * world.size()) {
        // A rank with no sequence runs one that doesn't count, so that all make the same passes.
        let own = round.chunks(width).nth(world.rank());
        let sequences =
            Vec::from_iter(own.unwrap_or(&round[..1]).iter().map(|piece| sequence(piece)));
        let mean = engine.evaluate(|model, pass| model.loss(pass, &sequences, device))?;
        let count = own.into_iter().flatten().map(|piece| targets(piece)).sum::<usize>() as f64;
        sums = [sums[0] + count * mean.into_scalar::<f64>(), sums[1] + count];
    }
    let all = world.all_gather(&sums)?;
    let [total, count] = [0, 1].map(|nth| all.iter().map(|own| own[nth]).sum::<f64>());
    Ok(total / count)
}
