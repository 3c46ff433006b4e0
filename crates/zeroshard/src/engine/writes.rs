//! Taking over what the user wrote to a model's weights.
//!
//! A write reaches the 16-bit weights at once, and the masters only before a step or a save. So a
//! write that is undone by then, as when averaged weights are swapped in and back, costs no low bits.

use xxhash_rust::xxh3::xxh3_64;
use zeroshard_kernels::{Cpu, Dtype, Floats, FloatsMut};

use super::Engine;
use crate::error::{Error, Result};
use crate::store::{MASTER, WEIGHT};

const CALL: &str = "a write to sharded weights";

impl Engine {
    /// Takes this rank's piece from `whole`, the weight as the model now has it. Returns whether
    /// that changed any element.
    pub async fn adopt(&mut self, param: usize, whole: Floats<'_>) -> Result<bool> {
        let before = self.read_piece(param, WEIGHT).await?;
        let mut after = vec![0.0f32; before.len()];
        Cpu::best().cast(whole.slice(self.own_range(param)), after.as_mut_slice().into());
        let changed = before.iter().zip(&after).any(|(a, b)| a.to_bits() != b.to_bits());
        if changed {
            self.write_piece(param, WEIGHT, after.as_slice().into()).await?;
        }
        self.written.extend((self.layout.params[param].dtype != Dtype::F32).then_some(param));
        Ok(changed)
    }

    /// Lets the front end write to the masters in place, until it [publishes](Self::publish) them.
    /// Every rank must call it.
    pub async fn open_masters(&mut self, call: &str) -> Result<()> {
        self.meet(call, None).await?;
        self.note_write();
        self.merge_writes().await
    }

    /// Makes the masters follow the weights that were written.
    pub(super) async fn merge_writes(&mut self) -> Result<()> {
        for &param in &self.written {
            let masters = self.read_piece(param, MASTER).await?;
            self.write_piece(param, MASTER, masters.as_slice().into()).await?;
        }
        self.written.clear();
        Ok(())
    }

    /// [`adopt`](Self::adopt) for gathered copies of sharded weights, which every rank must have
    /// written alike. Returns whether any element changed.
    pub async fn adopt_together(&mut self, writes: &[(usize, Floats<'_>)]) -> Result<bool> {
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

    /// Takes the checksums of buckets that stay whole, for the next meeting to compare. One of a
    /// bucket that every rank updates for itself is of no concern.
    pub fn set_fingerprints(&mut self, mut checksums: Vec<(usize, i64)>) {
        checksums.retain(|&(bucket, _)| self.layout.buckets[bucket].cut.is_some());
        self.fingerprints = checksums;
    }

    /// Fails if the ranks' copies of a weight differ by more than rounding, since each owner's piece
    /// would then win. Every rank must call it.
    pub async fn check_replicas(&self, call: &str) -> Result<()> {
        let all = self.together(call).share(&self.fingerprints).await?;
        let differs = |own: &&(usize, i64)| all.iter().any(|theirs| !theirs.contains(own));
        for &(bucket, _) in all[0].iter().filter(differs) {
            for &param in &self.layout.buckets[bucket].params {
                let own = self.execute(async |executor| executor.read_replica(param).await).await?;
                let owners = self.join_pieces(param, &own[self.own_range(param)]).await?;
                let spec = &self.layout.params[param];
                let is_alike = is_near(&own, &owners, spec.dtype);
                if self.together(call).share(&is_alike).await?.contains(&false) {
                    return Err(Error::Usage(format!(
                        "the ranks wrote different values to {}, but there is one model for all \
                         ranks; write the same on every rank, or write inside \
                         zeroshard.zero.GatheredParameters(params, modifier_rank=0)",
                        spec.name
                    )));
                }
            }
        }
        Ok(())
    }
}

/// Overwrites those `masters` that don't round to their element of `weights`, which are of `dtype`.
pub(super) fn follow(masters: &mut [f32], weights: &[f32], dtype: Dtype) {
    let (mut rounded, mut scratch) = (vec![0.0f32; masters.len()], vec![0.0f32; masters.len()]);
    let narrow = &mut bytemuck::cast_slice_mut(&mut scratch)[..masters.len() * dtype.size()];
    Cpu::best().cast((&*masters).into(), FloatsMut::new(dtype, narrow));
    Cpu::best().cast(Floats::new(dtype, narrow), rounded.as_mut_slice().into());
    for ((master, rounded), &weight) in masters.iter_mut().zip(rounded).zip(weights) {
        if rounded.to_bits() != weight.to_bits() {
            *master = weight;
        }
    }
}

/// Whether two copies differ by no more than adding and subtracting a perturbation leaves behind.
fn is_near(own: &[f32], other: &[f32], dtype: Dtype) -> bool {
    let epsilon = match dtype {
        Dtype::F32 => 32.0 * f32::EPSILON,
        Dtype::F16 => 2.0 / 1024.0,
        Dtype::Bf16 => 2.0 / 128.0,
        Dtype::Byte => 0.0,
    };
    // The perturbation is taken to be small beside the largest element.
    let floor = Cpu::best().amax(own.into()) / 8.0;
    let is_near = |a: f32, b: f32| (a - b).abs() <= epsilon * a.abs().max(b.abs()).max(floor);
    own.iter().zip(other).all(|(&a, &b)| a.to_bits() == b.to_bits() || is_near(a, b))
}
