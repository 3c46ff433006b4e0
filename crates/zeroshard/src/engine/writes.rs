//! Taking over what the user wrote to a model's weights.

use xxhash_rust::xxh3::xxh3_64;
use zeroshard_kernels::{Cpu, Floats, FloatsMut};

use super::Engine;
use crate::error::{Error, Result};
use crate::store::MASTER;

const CALL: &str = "a write to sharded weights";

impl Engine {
    /// Takes this rank's piece from `whole`, the weight as the model now has it. An element that
    /// wasn't written keeps its master's low bits. Returns whether any element was.
    pub async fn adopt(&self, param: usize, whole: Floats<'_>) -> Result<bool> {
        let mut masters = self.read_piece(param, MASTER).await?;
        let changed = take_changes(&mut masters, whole.slice(self.own_range(param)));
        if changed {
            self.write_piece(param, MASTER, masters.as_slice().into()).await?;
        }
        Ok(changed)
    }

    /// [`adopt`](Self::adopt) for gathered copies of sharded weights, which every rank must have
    /// written alike. Returns whether any element changed.
    pub async fn adopt_together(&self, writes: &[(usize, Floats<'_>)]) -> Result<bool> {
        let hashes: Vec<_> =
            writes.iter().map(|(param, whole)| (*param, xxh3_64(whole.bytes()))).collect();
        let all = self.together(CALL).share(&hashes).await?;
        if let Some(other) = all.iter().position(|hashes| *hashes != all[0]) {
            let mut either = all[0].iter().chain(&all[other]);
            let odd = either.find(|write| !all[0].contains(write) || !all[other].contains(write));
            return Err(Error::Usage(format!(
                "rank 0 and rank {other} wrote different values to the sharded parameter {}, so the \
                 write was undone; write the same on every rank, or write inside \
                 zeroshard.zero.GatheredParameters(params, modifier_rank=0)",
                odd.map_or("", |&(param, _)| &self.layout.params[param].name)
            )));
        }
        let mut changed = false;
        for &(param, whole) in writes {
            changed |= self.adopt(param, whole).await?;
        }
        self.publish(CALL, &writes.iter().map(|&(param, _)| param).collect::<Vec<_>>()).await?;
        Ok(self.together(CALL).share(&changed).await?.contains(&true))
    }
}

/// Overwrites those of `values` that don't round to their element of `seen`. Returns whether any.
fn take_changes(values: &mut [f32], seen: Floats<'_>) -> bool {
    let (mut before, mut after) = (vec![0.0f32; values.len()], vec![0.0f32; values.len()]);
    let rounded = &mut bytemuck::cast_slice_mut(&mut after)[..seen.bytes().len()];
    Cpu::best().cast((&*values).into(), FloatsMut::new(seen.dtype(), rounded));
    Cpu::best().cast(Floats::new(seen.dtype(), rounded), before.as_mut_slice().into());
    Cpu::best().cast(seen, after.as_mut_slice().into());
    let mut changed = false;
    for ((value, before), after) in values.iter_mut().zip(before).zip(after) {
        if before.to_bits() != after.to_bits() {
            (*value, changed) = (after, true);
        }
    }
    changed
}
