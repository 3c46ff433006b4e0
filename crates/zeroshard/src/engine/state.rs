//! Reading and writing weights and optimizer state from outside a step.

use std::collections::{BTreeMap, BTreeSet};

use zeroshard_kernels::Floats;

use super::Engine;
use crate::error::{Error, Result};
use crate::executor::Slot;
use crate::host::Shards;

/// The elements that a broadcast moves at a time.
const CHUNK: usize = 1 << 20;

/// This rank's flat pieces of one parameter, by kind: `weight`, `grad`, and the moments.
pub type LocalState = BTreeMap<&'static str, Vec<f32>>;

impl Engine {
    /// Waits until every rank has made the call `name`. If any brings a `problem`, all fail with it.
    ///
    /// Writes go between this and [`publish`](Self::publish), when no rank can be gathering.
    pub fn meet(&self, name: &str, problem: Option<String>) -> Result<()> {
        let problems = self.channel().together(Some(self.id), name, &problem)?;
        match problems
            .iter()
            .enumerate()
            .find_map(|(rank, problem)| Some((rank, problem.as_ref()?)))
        {
            Some((_, problem)) if problems.iter().all(|other| other.as_ref() == Some(problem)) => {
                Err(Error::Usage(problem.clone()))
            }
            Some((rank, problem)) => Err(Error::Usage(format!("on rank {rank}, {problem}"))),
            None => Ok(()),
        }
    }

    /// Makes the weights written to `params` what the model sees. Every rank must call it.
    pub fn publish(&self, name: &str, params: &[usize]) -> Result<()> {
        let buckets: BTreeSet<usize> =
            params.iter().map(|&param| self.layout.places[param].bucket).collect();
        self.meet(name, None)?;
        self.channel()
            .execute(self.id, name, |executor| executor.publish(&Vec::from_iter(buckets)))?;
        self.measure_fp8_weights(name, params)
    }

    /// Takes this rank's piece from the `whole` of a parameter's weight or moment.
    pub fn write(&self, param: usize, slot: Slot, whole: Floats<'_>) -> Result<()> {
        let piece = whole.slice(self.layout.piece(param, self.world.rank()).range);
        self.write_piece(param, slot, piece)
    }

    /// Overwrites this rank's piece of a parameter's weight or moment.
    pub fn write_piece(&self, param: usize, slot: Slot, piece: Floats<'_>) -> Result<()> {
        self.channel()
            .execute(self.id, "a write of weights", |executor| executor.write(param, slot, piece))
    }

    /// Writes a weight whose `values` one rank has, and the others pass empty.
    pub fn broadcast(&self, name: &str, param: usize, values: &[f32]) -> Result<()> {
        let range = self.layout.piece(param, self.world.rank()).range;
        let mut piece = Vec::with_capacity(range.len());
        self.meet(name, None)?;
        for start in (0..self.layout.params[param].numel()).step_by(CHUNK) {
            let chunk = values.get(start..values.len().min(start + CHUNK)).unwrap_or_default();
            let chunk = self.channel().exchange_bytes(name, bytemuck::cast_slice(chunk))?.concat();
            let at = |element: usize| (4 * element.saturating_sub(start)).min(chunk.len());
            piece.extend(floats(&chunk[at(range.start)..at(range.end)]));
        }
        self.write_piece(param, Slot::Weight, piece.as_slice().into())
    }

    /// Gives rank 0's `bytes` to every rank.
    pub fn broadcast_bytes(&self, name: &str, bytes: &[u8]) -> Result<Vec<u8>> {
        self.meet(name, None)?;
        let bytes = if self.world.rank() == 0 { bytes } else { &[] };
        Ok(self.channel().exchange_bytes(name, bytes)?.swap_remove(0))
    }

    /// The whole of a parameter's weight or moment, in fp32. Every rank must call it.
    pub fn read(&self, name: &str, param: usize, slot: Slot) -> Result<Vec<f32>> {
        self.meet(name, None)?;
        let mut channel = self.channel();
        let piece = channel.execute(self.id, name, |executor| executor.read(param, slot))?;
        if self.layout.bucket_of(param).cut.is_none() {
            return Ok(piece);
        }
        // In every layout, a higher rank's piece comes later.
        let mut whole = Vec::with_capacity(self.layout.params[param].numel());
        for piece in channel.exchange_bytes(name, bytemuck::cast_slice(&piece))? {
            whole.extend(floats(&piece));
        }
        Ok(whole)
    }

    /// This rank's zero-padded pieces of `param`. It doesn't communicate.
    ///
    /// `grad` is unscaled, and unless passes were given weights, divided as the step will divide it.
    pub fn local_state(&self, param: usize) -> Result<LocalState> {
        let len = self.layout.piece(param, self.world.rank()).padded_len;
        if len == 0 {
            return Ok(LocalState::new());
        }
        let mut channel = self.channel();
        let grad = channel.member(self.id).ledger.has(param).then_some(("grad", Slot::Grad));
        let moments = self.moments(param, &self.hypers()).unwrap_or_default();
        let moments = moments.iter().enumerate().map(|(index, name)| (*name, Slot::Moment(index)));
        let mut state = LocalState::new();
        for (name, slot) in [("weight", Slot::Weight)].into_iter().chain(grad).chain(moments) {
            let mut values =
                channel.execute(self.id, "local_state", |executor| executor.read(param, slot))?;
            values.resize(len, 0.0);
            state.insert(name, values);
        }
        let batches =
            self.window.share.given.map_or(self.window.accumulation * self.world.size(), |_| 1);
        let divisor = (self.loss_scale() * batches as f64) as f32;
        state.get_mut("grad").into_iter().flatten().for_each(|value| *value /= divisor);
        Ok(state)
    }

    /// Runs `action` on the buffers that the kernels update.
    pub fn with_shards<T>(&self, action: impl FnOnce(&mut Shards) -> T) -> Result<T> {
        let mut channel = self.channel();
        let shards = channel.member(self.id).executor.shards();
        shards
            .map(action)
            .ok_or_else(|| Error::Usage("this engine's state is not in host memory".into()))
    }
}

fn floats(bytes: &[u8]) -> impl Iterator<Item = f32> {
    bytes.as_chunks().0.iter().map(|&bytes| f32::from_ne_bytes(bytes))
}
