//! Saving: each rank writes its share to a file of its own, and rank 0 commits.

use std::ops::Range;
use std::path::{Path, PathBuf};

use zeroshard_kernels::{Cpu, Format};

use crate::checkpoint::{
    Background, Cut, Draft, Entry, Extras, Kind, Manifest, SaveOptions, ShardWriter, Tensor,
    TensorType, cast,
};
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::store::{GRAD, MASTER};

const SAVE: &str = "save_checkpoint";
const WAIT: &str = "wait_for_checkpoint";

/// Where the bytes of one tensor of a rank's file come from.
pub(in crate::engine) enum Origin<'a> {
    /// A range of its piece of a parameter, to be stored in this format.
    Executor(usize, &'static str, Range<usize>, Format),
    Caller(&'a [u8]),
}

impl Engine {
    /// Saves the training state and `extras` to a sub-folder of `folder`, and returns its path.
    /// Every rank must call it.
    ///
    /// It first waits for a save in the background. If that failed, nothing new is saved.
    pub async fn save_checkpoint(
        &mut self,
        folder: &Path,
        options: &SaveOptions,
        extras: &Extras<'_>,
    ) -> Result<PathBuf> {
        self.check_same_options(SAVE, options.describe()).await?;
        self.wait_for_checkpoint().await?;
        self.check_replicas(SAVE).await?;
        self.merge_writes().await?;
        let window = self.settle_window(SAVE).await?;
        let outlines = self.together(SAVE).all(self.outline(extras)).await?;
        let prepared = (|| {
            let manifest =
                self.manifest(&self.progress, extras, &outlines, options.exclude_frozen, window)?;
            let manifest =
                if self.world.rank() == 0 { self.with_values(manifest, extras)? } else { manifest };
            let draft = Draft::new(folder, self.steps(), self.world.size(), options)?;
            Ok((self.contents(self.world.rank(), &manifest, extras)?, manifest, draft))
        })();
        let (contents, manifest, mut draft) = self.together(SAVE).succeed(prepared).await?;
        draft.claim = self.together(SAVE).on_rank_0(|| draft.begin()).await?;

        let (rank, path) = (self.world.rank(), folder.join(draft.tag()));
        let (entries, origins): (Vec<_>, Vec<_>) = contents.into_iter().unzip();
        let total = entries.iter().map(Entry::bytes).sum();
        let meter = options.progress.start(format!("saving {}", path.display()), rank, total);
        let meter = if options.async_save { meter.in_background() } else { meter };
        let writer = ShardWriter::create(draft.file(rank), entries, meter);
        let mut writer = self.or_discard(&draft, writer).await?;
        if options.async_save {
            let parts = self.or_discard(&draft, self.copy(&origins).await).await?;
            let (manifest, timeout) = ((rank == 0).then_some(manifest), self.settings().timeout);
            let started = Background::start(draft.clone(), writer, parts, manifest, timeout);
            self.checkpoints.saving = Some(self.or_discard(&draft, started).await?);
        } else {
            let written = self.each_part(&origins, |bytes| writer.write(bytes)).await;
            self.or_discard(&draft, written.and_then(|()| writer.finish())).await?;
            self.together(SAVE).on_rank_0(|| draft.commit(manifest)).await?;
        }
        Ok(path)
    }

    /// Waits until the save in the background, if there is one, is complete or has failed. Every
    /// rank must call it.
    pub async fn wait_for_checkpoint(&mut self) -> Result<()> {
        let leads = self.world.rank() == 0;
        let Some(saving) = &mut self.checkpoints.saving else { return Ok(()) };
        // Rank 0's thread waits for the others' files, so it is joined once their fate is known.
        let own = if leads { Ok(()) } else { saving.join() };
        let written = self.together(WAIT).all(own).await;
        let Some(mut saving) = self.checkpoints.saving.take() else { return Ok(()) };
        if written.is_err() {
            saving.give_up_on((0..self.world.size()).collect());
        }
        let committed = self
            .together(WAIT)
            .on_rank_0(|| saving.join().inspect_err(|_| saving.draft.discard()))
            .await;
        written.and(committed).map_err(|error| match error {
            Error::Checkpoint(cause) => Error::Checkpoint(format!(
                "the background save of {} failed: {cause}",
                saving.draft.path.display()
            )),
            other => other,
        })
    }

    /// Returns `own` if it is a success on every rank, and otherwise deletes what was written.
    async fn or_discard<T>(&self, draft: &Draft, own: Result<T>) -> Result<T> {
        let outcome = self.together(SAVE).succeed(own.map_err(|error| draft.explain(error))).await;
        if outcome.is_err() && self.world.rank() == 0 {
            draft.discard();
        }
        outcome
    }

    /// The tensors of `rank`'s file, in order. Weights are together, for loads that want no more.
    pub(in crate::engine) fn contents<'a>(
        &self,
        rank: usize,
        manifest: &Manifest,
        extras: &'a Extras<'_>,
    ) -> Result<Vec<(Entry, Origin<'a>)>> {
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
            let entry = |kind: Kind<'_>| param.entry(kind, range.len());
            let held =
                |name, kind| Origin::Executor(index, name, range.clone(), param.format_of(kind));
            contents.push((entry(Kind::Weight), held(MASTER, Kind::Weight)));
            if manifest.window.iter().any(|window| window.params.binary_search(&index).is_ok()) {
                states.push((entry(Kind::Grad), held(GRAD, Kind::Grad)));
            }
            let moments = self.updater(index).map_or(&[][..], |updater| updater.moments());
            for (moment, key) in param.optimizer.iter().flat_map(|s| &s.moments).enumerate() {
                let origin = match given.and_then(|given| given.pieces.get(key)) {
                    Some(piece) => Origin::Caller(bytemuck::cast_slice(&piece[range.clone()])),
                    None => held(moments[moment], Kind::State(key)),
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
    pub(in crate::engine) async fn each_part(
        &self,
        origins: &[Origin<'_>],
        mut take: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let mut scratch = Vec::new();
        for origin in origins {
            match origin {
                Origin::Caller(bytes) => take(bytes)?,
                &Origin::Executor(param, name, ref range, format) => {
                    let mut driver = self.driver();
                    let (executor, copy) = (driver.executor(self.id), &mut Vec::new());
                    // Sums may still be on their way, which only a read waits for.
                    let store = executor.store.as_ref().filter(|_| name != GRAD);
                    let piece = match store.and_then(|store| store.view(param, name)) {
                        Some(piece) => piece,
                        None => {
                            *copy = executor.read(param, name).await?;
                            copy[..].into()
                        }
                    };
                    let piece = piece.slice(range.clone());
                    if let Format::Floats(dtype) = format {
                        take(cast(piece, dtype, &mut scratch).bytes())?;
                    } else {
                        let mut codes = vec![0; format.bytes(range.len())];
                        Cpu::best().encode(format, piece, &mut codes);
                        take(&codes)?;
                    }
                }
            }
        }
        Ok(())
    }

    async fn copy(&self, origins: &[Origin<'_>]) -> Result<Vec<Vec<u8>>> {
        let mut parts = Vec::new();
        let copy = |bytes: &[u8]| {
            let mut part = Vec::new();
            part.try_reserve_exact(bytes.len()).map_err(|_| {
                Error::Checkpoint(
                    "there is no memory for a copy to save; turn async_save off".into(),
                )
            })?;
            part.extend_from_slice(bytes);
            parts.push(part);
            Ok(())
        };
        self.each_part(origins, copy).await?;
        Ok(parts)
    }
}
