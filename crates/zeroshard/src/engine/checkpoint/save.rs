//! Saving: each rank writes its share to a file of its own, and rank 0 commits.

use std::ops::Range;
use std::path::{Path, PathBuf};

use zeroshard_kernels::{Dtype, Floats};

use crate::checkpoint::{
    Background, Cut, Draft, Entry, Extras, Kind, Manifest, SaveOptions, ShardWriter, Tensor,
    TensorType, cast, tensor_type,
};
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::executor::Slot;

const SAVE: &str = "save_checkpoint";
const WAIT: &str = "wait_for_checkpoint";

/// Where the bytes of one tensor of this rank's file come from.
enum Origin<'a> {
    /// A range of this rank's piece of a parameter, to be stored in this format.
    Executor(usize, Slot, Range<usize>, Dtype),
    Caller(&'a [u8]),
}

impl Engine {
    /// Saves the training state and `extras` to a sub-folder of `folder`, and returns its path.
    /// Every rank must call it, between two accumulation windows.
    ///
    /// It first waits for a save in the background. If that failed, nothing new is saved.
    pub fn save_checkpoint(
        &mut self,
        folder: &Path,
        options: &SaveOptions,
        extras: &Extras<'_>,
    ) -> Result<PathBuf> {
        self.check_same_options(SAVE, options.describe())?;
        self.wait_for_checkpoint()?;
        let outlines = self.pool(SAVE, self.check_no_gradients().and(self.outline(extras)))?;
        let prepared =
            self.manifest(extras, &outlines, options.exclude_frozen).and_then(|manifest| {
                let draft = Draft::new(folder, self.steps(), self.world.size(), options)?;
                Ok((self.contents(&manifest, extras)?, manifest, draft))
            });
        let (contents, manifest, mut draft) = self.all_succeed(SAVE, prepared)?;
        draft.claim = self.on_rank_0(SAVE, || draft.begin())?;

        let (rank, path) = (self.world.rank(), folder.join(draft.tag()));
        let (entries, origins): (Vec<_>, Vec<_>) = contents.into_iter().unzip();
        let total = entries.iter().map(Entry::bytes).sum();
        let meter = options.progress.start(format!("saving {}", path.display()), rank, total);
        let meter = if options.async_save { meter.in_background() } else { meter };
        let writer = ShardWriter::create(draft.file(rank), entries, meter);
        if options.async_save {
            let copied = writer.and_then(|writer| Ok((writer, self.copy(&origins)?)));
            let (writer, parts) = self.or_discard(&draft, copied)?;
            let (manifest, timeout) = ((rank == 0).then_some(manifest), self.settings().timeout);
            let started = Background::start(draft.clone(), writer, parts, manifest, timeout);
            self.checkpoints.saving = Some(self.or_discard(&draft, started)?);
        } else {
            let written = writer.and_then(|mut writer| {
                self.each_part(&origins, |bytes| writer.write(bytes))?;
                writer.finish()
            });
            self.or_discard(&draft, written)?;
            self.on_rank_0(SAVE, || draft.commit(manifest))?;
        }
        Ok(path)
    }

    /// Waits until the save in the background, if there is one, is complete or has failed. Every
    /// rank must call it.
    pub fn wait_for_checkpoint(&mut self) -> Result<()> {
        let Some(mut saving) = self.checkpoints.saving.take() else { return Ok(()) };
        // Rank 0's thread waits for the others' files, so it is joined once their fate is known.
        let written = self.pool(WAIT, if self.world.rank() == 0 { Ok(()) } else { saving.join() });
        if written.is_err() {
            saving.stop();
        }
        let committed =
            self.on_rank_0(WAIT, || saving.join().inspect_err(|_| saving.draft.discard()));
        written.and(committed).map_err(|error| match error {
            Error::Checkpoint(cause) => Error::Checkpoint(format!(
                "the background save of {} failed: {cause}",
                saving.draft.path.display()
            )),
            other => other,
        })
    }

    /// Returns `own` if it is a success on every rank, and otherwise deletes what was written.
    fn or_discard<T>(&self, draft: &Draft, own: Result<T>) -> Result<T> {
        let outcome = self.all_succeed(SAVE, own);
        if outcome.is_err() && self.world.rank() == 0 {
            draft.discard();
        }
        outcome
    }

    fn check_no_gradients(&self) -> Result<()> {
        if !self.is_mid_window() {
            return Ok(());
        }
        Err(Error::Usage(format!(
            "a checkpoint holds no gradients, but those of step {} have begun to accumulate, so \
             nothing was saved; save right after the step that ends an accumulation window",
            self.steps() + 1
        )))
    }

    /// The tensors of this rank's file, in order. Weights are together, for loads that want no more.
    fn contents<'a>(
        &self,
        manifest: &Manifest,
        extras: &'a Extras<'_>,
    ) -> Result<Vec<(Entry, Origin<'a>)>> {
        let rank = self.world.rank();
        let whole = |name, Tensor { dtype, shape, bytes }: &'a Tensor<'_>| {
            (Entry { name, dtype: *dtype, shape: shape.clone() }, Origin::Caller(bytes))
        };
        let (mut contents, mut states) = (Vec::new(), Vec::new());
        for (index, param) in manifest.params.iter().enumerate() {
            let given = extras.states.get(&index);
            for (key, tensor) in given.iter().flat_map(|given| &given.tensors) {
                if param.optimizer.as_ref().and_then(|state| state.tensors.get(key)) == Some(&rank)
                {
                    states.push(whole(Kind::State(key).name(&param.name), tensor));
                }
            }
            let Some(Cut(_, start, end)) = param.cuts.iter().find(|cut| cut.0 == rank) else {
                continue;
            };
            let first = self.layout.piece(index, rank).range.start;
            let range = start - first..end - first;
            let entry = |kind: Kind<'_>| Entry {
                name: kind.name(&param.name),
                dtype: tensor_type(param.dtype_of(kind)),
                shape: vec![range.len()],
            };
            let held = |slot, dtype| Origin::Executor(index, slot, range.clone(), dtype);
            contents.push((entry(Kind::Weight), held(Slot::Weight, param.dtype_of(Kind::Weight))));
            for (moment, key) in param.optimizer.iter().flat_map(|s| &s.moments).enumerate() {
                let origin = match given.and_then(|given| given.pieces.get(key)) {
                    Some(piece) => Origin::Caller(bytemuck::cast_slice(&piece[range.clone()])),
                    None => held(Slot::Moment(moment), Dtype::F32),
                };
                states.push((entry(Kind::State(key)), origin));
            }
        }
        let mut kinds = vec![(Kind::PerRank, &extras.per_rank)];
        if rank == 0 {
            kinds.extend([(Kind::Buffer, &extras.buffers), (Kind::Shared, &extras.shared)]);
            contents.extend(extras.files.iter().map(|(name, bytes)| {
                let (name, shape) = (Kind::File.name(name), vec![bytes.len()]);
                (Entry { name, dtype: TensorType::U8, shape }, Origin::Caller(bytes))
            }));
        }
        for (kind, tensors) in kinds {
            contents.extend(tensors.iter().map(|(name, tensor)| whole(kind.name(name), tensor)));
        }
        contents.extend(states);
        contents.sort_by_key(|(entry, _)| entry.order());
        for (entry, origin) in &contents {
            if let Origin::Caller(bytes) = origin {
                entry.check(bytes)?;
            }
        }
        Ok(contents)
    }

    /// Hands the bytes of each tensor to `take`, holding one at a time.
    fn each_part(
        &self,
        origins: &[Origin<'_>],
        mut take: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut room = Vec::new();
        origins.iter().try_for_each(|origin| match origin {
            Origin::Caller(bytes) => take(bytes),
            Origin::Executor(param, slot, range, dtype) => {
                self.with_piece(*param, *slot, |piece| {
                    take(cast(piece.slice(range.clone()), *dtype, &mut room).bytes())
                })
            }
        })
    }

    /// Shows `look` this rank's piece of `param`, in place if it is in host memory.
    fn with_piece(
        &self,
        param: usize,
        slot: Slot,
        look: impl FnOnce(Floats<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut channel = self.channel();
        let executor = &mut channel.member(self.id).executor;
        match executor.shards().and_then(|shards| shards.view(param, slot)) {
            Some(piece) => look(piece),
            None => look(executor.read(param, slot)?.as_slice().into()),
        }
    }

    fn copy(&self, origins: &[Origin<'_>]) -> Result<Vec<Vec<u8>>> {
        let mut parts = Vec::new();
        self.each_part(origins, |bytes| {
            let mut part = Vec::new();
            part.try_reserve_exact(bytes.len()).map_err(|_| {
                Error::System("there is no memory for a copy to save; turn async_save off".into())
            })?;
            part.extend_from_slice(bytes);
            parts.push(part);
            Ok(())
        })?;
        Ok(parts)
    }
}
