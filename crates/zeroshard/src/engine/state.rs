//! Reading and writing weights and optimizer state from outside a step.

use std::collections::{BTreeMap, BTreeSet};

use zeroshard_kernels::{Dtype, Floats};

use super::Engine;
use super::writes::follow;
use crate::error::{Error, Result};
use crate::schedule::GATHERED;
use crate::schedule::{Edit, Passes};
use crate::store::{GRAD, MASTER, Region, WEIGHT};

/// The elements that a broadcast moves at a time.
const CHUNK: usize = 1 << 20;

impl Engine {
    /// Waits until every rank has made `call`. If any brings a `problem`, all fail with it.
    ///
    /// Writes go between this and [`publish`](Self::publish), when no rank can be gathering.
    pub async fn meet(&self, call: &str, problem: Option<String>) -> Result<()> {
        self.together(call).succeed(problem.map(Error::Usage).map_or(Ok(()), Err)).await
    }

    /// Ends a block in which one rank may have written `params`. Returns whether every rank was in
    /// that block; if not, it returns once the others wait in another call.
    pub async fn end_gathered(&self, params: Vec<usize>) -> Result<bool> {
        let all = self.together(GATHERED).share(&params).await?;
        Ok(all.len() == self.world.size() && all.iter().all(|other| *other == params))
    }

    /// Makes the weights written to `params` what the model sees. Every rank must call it.
    pub async fn publish(&self, call: &str, params: &[usize]) -> Result<()> {
        self.meet(call, None).await?;
        self.publish_at_once(call, params).await
    }

    /// The same, for ranks that have met, and that don't read each other's memory or have all written.
    pub(super) async fn publish_at_once(&self, call: &str, params: &[usize]) -> Result<()> {
        let buckets =
            BTreeSet::from_iter(params.iter().map(|&param| self.layout.places[param].bucket));
        self.execute(async |executor| executor.publish(Vec::from_iter(buckets))).await?;
        self.measure_fp8_weights(call, params).await
    }

    /// Takes this rank's piece from the `whole` of a parameter's state `name`.
    pub async fn write(&self, param: usize, name: &'static str, whole: Floats<'_>) -> Result<()> {
        self.write_piece(param, name, whole.slice(self.own_range(param))).await
    }

    /// Overwrites this rank's piece of a parameter's state `name`.
    pub async fn write_piece(
        &self,
        param: usize,
        name: &'static str,
        piece: Floats<'_>,
    ) -> Result<()> {
        assert_eq!(piece.numel(), self.own_range(param).len(), "a piece must be whole");
        let has_master =
            self.layout.params[param].dtype != Dtype::F32 && self.progress.counts[param] > 0;
        if name != GRAD && !(name == WEIGHT && has_master) {
            self.note_write();
        }
        self.execute(async |executor| executor.write(param, name, piece).await).await
    }

    /// This rank's piece of a parameter's state `name`, in fp32.
    pub(super) async fn read_piece(&self, param: usize, name: &'static str) -> Result<Vec<f32>> {
        let mut piece = self.execute(async |executor| executor.read(param, name).await).await?;
        if name == MASTER && self.written.contains(&param) {
            let weights = self.execute(async |executor| executor.read(param, WEIGHT).await).await?;
            follow(&mut piece, &weights, self.layout.params[param].dtype);
        }
        Ok(piece)
    }

    /// Writes a weight whose `values` one rank has, and the others pass empty.
    pub async fn broadcast(&self, call: &str, param: usize, values: &[f32]) -> Result<()> {
        let range = self.own_range(param);
        let mut piece = Vec::with_capacity(range.len());
        self.meet(call, None).await?;
        for start in (0..self.layout.params[param].numel()).step_by(CHUNK) {
            let chunk = values.get(start..values.len().min(start + CHUNK)).unwrap_or_default();
            let chunk = self.driver().exchange(bytemuck::cast_slice(chunk)).await?.concat();
            let at = |element: usize| (4 * element.saturating_sub(start)).min(chunk.len());
            piece.extend(floats(&chunk[at(range.start)..at(range.end)]));
        }
        self.write_piece(param, MASTER, piece.as_slice().into()).await
    }

    /// Gives rank 0's `bytes` to every rank.
    pub async fn broadcast_bytes(&self, call: &str, bytes: &[u8]) -> Result<Vec<u8>> {
        self.together(call).on_rank_0(|| Ok(bytes.to_vec())).await
    }

    /// The whole of a parameter's state `name`, in fp32. Every rank must call it.
    pub async fn read(&self, call: &str, param: usize, name: &'static str) -> Result<Vec<f32>> {
        self.meet(call, None).await?;
        self.read_whole(param, name).await
    }

    /// The same, for ranks that have met.
    pub(super) async fn read_whole(&self, param: usize, name: &'static str) -> Result<Vec<f32>> {
        let piece = self.read_piece(param, name).await?;
        match self.layout.bucket_of(param).cut {
            None => Ok(piece),
            Some(_) => self.join_pieces(param, &piece).await,
        }
    }

    /// The whole that every rank's `piece` of a sharded `param` makes. The ranks must have met.
    pub(super) async fn join_pieces(&self, param: usize, piece: &[f32]) -> Result<Vec<f32>> {
        // In every layout, a higher rank's piece comes later.
        let mut whole = Vec::with_capacity(self.layout.params[param].numel());
        let pieces = self.driver().exchange(bytemuck::cast_slice(piece)).await?;
        pieces
            .into_iter()
            .take(self.layout.mesh.shard)
            .for_each(|piece| whole.extend(floats(&piece)));
        Ok(whole)
    }

    /// This rank's flat, zero-padded pieces of `param`: `weight` at its best precision, `grad`, and
    /// the moments. It doesn't communicate.
    ///
    /// `grad` is unscaled, and unless passes were given weights, divided as the step will divide it.
    pub async fn local_state(&self, param: usize) -> Result<BTreeMap<&'static str, Vec<f32>>> {
        let (len, mut state) =
            (self.layout.piece(param, self.world.rank()).padded_len, BTreeMap::new());
        let (has_grad, given, edit) = self.passes(|Passes { ledger, window, .. }| {
            let edit = window.edits.get(&param).copied().unwrap_or(Edit::Scale(1.0));
            (ledger.has(param) && edit != Edit::Clear, window.share.given, edit)
        });
        let moments = self.trained_by(param).map_or(&[][..], |updater| updater.moments());
        let names =
            [MASTER].into_iter().chain(has_grad.then_some(GRAD)).chain(moments.iter().copied());
        for name in names.filter(|_| len > 0).collect::<Vec<_>>() {
            let mut values = self.read_piece(param, name).await?;
            values.resize(len, 0.0);
            state.insert(if name == MASTER { WEIGHT } else { name }, values);
        }
        let batches = given.map_or(self.batch.accumulation * self.world.size(), |_| 1);
        let divisor = (self.loss_scale() * batches as f64) as f32;
        for value in state.get_mut(GRAD).into_iter().flatten() {
            *value = edit.apply(f64::from(*value / divisor)) as f32;
        }
        Ok(state)
    }

    /// Where this rank's shard of `bucket` is on the host, for a tensor library to work on.
    pub fn region(&self, bucket: usize, name: &'static str) -> Result<Region> {
        match &mut self.driver().executor(self.id).store {
            Some(store) => Ok(store.region(bucket, name)?),
            None => Err(Error::Usage("this engine's state is not on the host".into())),
        }
    }

    /// The elements of `param` that this rank owns.
    pub(super) fn own_range(&self, param: usize) -> std::ops::Range<usize> {
        self.layout.piece(param, self.world.rank()).range
    }
}

pub(super) fn floats(bytes: &[u8]) -> impl Iterator<Item = f32> {
    bytes.as_chunks().0.iter().map(|&bytes| f32::from_ne_bytes(bytes))
}
