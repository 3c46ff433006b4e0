//! Loading: each rank verifies its share, and once all have, reads it again into the engine.
//!
//! Reading twice is what lets a damaged checkpoint change nothing without a copy of the state.

use std::collections::BTreeSet;
use std::path::Path;

use zeroshard_kernels::{Dtype, Floats, Format};

use super::fit::Fit;
use crate::checkpoint::{
    Checkpoint, Expected, Extras, Files, Imported, Kind, LoadOptions, Loaded, Manifest, Meter,
    ParamState, SavedParam, Tensors, find,
};
use crate::config::LossScale;
use crate::engine::Engine;
use crate::engine::rescue::Gap;
use crate::error::{Error, Result};
use crate::monitor::Progress;
use crate::numerics::Scaler;
use crate::store::{GRAD, MASTER, Store};

const LOAD: &str = "load_checkpoint";

/// One of this rank's pieces to overwrite.
struct Fill<'a> {
    param: usize,
    name: &'static str,
    /// With zeros, if there is nothing to read.
    from: Option<(&'a SavedParam, Kind<'a>)>,
}

impl Engine {
    /// Loads a checkpoint from `folder`, or returns `None` if no tag is given and it has none. Every
    /// rank must call it. The checkpoint's accumulation window takes the place of the engine's.
    ///
    /// It first waits for a save in the background. If that failed, nothing is loaded.
    pub async fn load_checkpoint(
        &mut self,
        folder: &Path,
        options: &LoadOptions,
        expected: &Expected,
    ) -> Result<Option<Loaded>> {
        self.check_same_options(LOAD, options.describe()).await?;
        self.wait_for_checkpoint().await?;
        let found = self
            .together(LOAD)
            .on_rank_0(|| {
                let path = find(folder, options.tag.as_deref())?;
                Ok(path.map(|path| path.strip_prefix(folder).unwrap_or(&path).to_owned()))
            })
            .await?;
        let Some(tag) = found else { return Ok(None) };
        let path = if tag == Path::new("") { folder.to_owned() } else { folder.join(tag) };
        let opened = Checkpoint::at(path.clone()).and_then(|mut checkpoint| {
            checkpoint.check_lens(self.world.rank(), self.world.size())?;
            Ok((checkpoint.buffers()?, checkpoint.carried()?, checkpoint))
        });
        let (buffers, carried, checkpoint) = self.together(LOAD).succeed(opened).await?;
        let mut loaded = self.load_opened(checkpoint, &buffers, options, expected).await?;
        loaded.extras.files = carried;
        Ok(Some(loaded))
    }

    /// The same for another program's checkpoint, which every rank's front end has opened.
    pub async fn import_checkpoint(
        &mut self,
        imported: Imported,
        options: &LoadOptions,
        expected: &Expected,
    ) -> Result<Loaded> {
        self.check_same_options(LOAD, options.describe()).await?;
        let (checkpoint, buffers) =
            self.together(LOAD).succeed(Checkpoint::imported(imported)).await?;
        self.load_opened(checkpoint, &buffers, options, expected).await
    }

    async fn load_opened(
        &mut self,
        checkpoint: Checkpoint,
        buffers: &Tensors<'static>,
        options: &LoadOptions,
        expected: &Expected,
    ) -> Result<Loaded> {
        let path = checkpoint.path().to_owned();
        let Checkpoint { manifest, mut files } = checkpoint;
        if self
            .together(LOAD)
            .share(&manifest.files)
            .await?
            .iter()
            .any(|seen| *seen != manifest.files)
        {
            return Err(Error::Checkpoint(format!(
                "the ranks see different checkpoints at {}; give every rank the same folder, on a \
                 shared file system",
                path.display()
            )));
        }
        let fit = self
            .together(LOAD)
            .succeed(self.fit(&path, &manifest, buffers, options, expected))
            .await?;

        let window = self.fit_window(&manifest, &fit, options);
        let summed = window.as_ref().map_or(&[][..], |window| &window.params);
        let mut fills = self.fills(&fit, options);
        let sums = fit.params.iter().filter(|(param, _)| summed.binary_search(param).is_ok());
        fills.extend(sums.map(|&(param, saved)| Fill {
            param,
            name: GRAD,
            from: Some((saved, Kind::Grad)),
        }));
        let total = 2 * fills.iter().map(|fill| self.bytes_of(fill)).sum::<usize>();
        let task = format!("loading {}", path.display());
        let mut meter = Progress::default().start(task, self.world.rank(), total);
        let verified = (self.verify(&mut files, &fills, &mut meter))
            .and_then(|()| self.read_extras(&mut files, &manifest, &fit, options, expected))
            .and_then(|extras| Ok((extras, self.read_as_bytes(&mut files, &fit)?)));
        let (extras, pieces) = self.together(LOAD).succeed(verified).await?;

        self.rearm(LOAD).await?;
        self.withdraw(Gap::NoStep);
        self.drop_window().await?;
        let filled = match self.restore_counts(&fit, summed, options, expected) {
            Ok(()) => self.fill(&mut files, &fills, &mut meter).await,
            failed => failed,
        };
        for (param, bytes) in pieces {
            self.write_piece(param, MASTER, Floats::new(Dtype::Byte, &bytes)).await?;
        }
        let filled = self.together(LOAD).succeed(filled).await;
        self.publish(LOAD, &Vec::from_iter(0..self.layout.params.len())).await?;
        filled.map_err(|cause| {
            Error::Checkpoint(format!(
                "the engine is partly overwritten and must load again: {cause}"
            ))
        })?;
        self.warn_of_rounding(&fills);
        self.restore_progress(&manifest, options);
        window.iter().for_each(|window| self.restore_window(window));
        self.restore_fp8(&extras.shared);

        let Fit { buffers, missing, unexpected, .. } = fit;
        let Manifest { keys, values, files: seals, .. } = manifest;
        let extras = Extras { keys, buffers, values, ..extras };
        Ok(Loaded { path, ranks: seals.len(), extras, missing, unexpected })
    }

    fn warn_of_rounding(&self, fills: &[Fill<'_>]) {
        let moments = fills.iter().filter(|fill| ![MASTER, GRAD].contains(&fill.name));
        let saved =
            moments.filter_map(|fill| Some(fill.from?.0.optimizer.as_ref()?.precision)).max();
        if let Some(saved) =
            saved.filter(|&saved| saved > self.layout.moments && self.world.rank() == 0)
        {
            tracing::warn!(
                "the checkpoint's moments are {saved}, but zeroshard.optimizer_state is {}, so they \
                 have lost precision",
                self.layout.moments
            );
        }
    }

    fn fills<'a>(&self, fit: &Fit<'a>, options: &LoadOptions) -> Vec<Fill<'a>> {
        let weight =
            |&(param, saved)| Fill { param, name: MASTER, from: Some((saved, Kind::Weight)) };
        let mut fills: Vec<_> = fit.params.iter().map(weight).collect();
        for &(param, saved) in fit.params.iter().filter(|_| options.loads_optimizer()) {
            for name in self.updater(param).iter().flat_map(|updater| updater.moments()) {
                let from = saved.optimizer.as_ref().map(|_| (saved, Kind::State(name)));
                // Moments that were never updated are zero already, and may have no memory yet.
                if from.is_some() || self.progress.counts[param] > 0 {
                    fills.push(Fill { param, name, from });
                }
            }
        }
        fills
    }

    fn bytes_of(&self, fill: &Fill<'_>) -> usize {
        let size = fill.from.map_or(0, |(saved, kind)| saved.dtype_of(kind).size());
        size * self.own_range(fill.param).len()
    }

    fn verify(&self, files: &mut Files, fills: &[Fill<'_>], meter: &mut Meter) -> Result<()> {
        for fill in fills {
            if let Some((saved, kind)) = fill.from {
                files.visit(saved, kind, self.own_range(fill.param), |part| {
                    meter.add(part.bytes().len())
                })?;
            }
        }
        Ok(())
    }

    async fn fill(&self, files: &mut Files, fills: &[Fill<'_>], meter: &mut Meter) -> Result<()> {
        let mut scratch = Vec::new();
        for fill @ &Fill { param, name, from } in fills {
            let (range, mut driver) = (self.own_range(param), self.driver());
            let executor = driver.executor(self.id);
            let is_floats =
                |store: &&mut Store| matches!(store.format(param, name), Format::Floats(_));
            match (from, executor.store.as_mut().filter(is_floats)) {
                // Host memory takes each block while it is still in the cache.
                (Some((saved, kind)), Some(store)) => {
                    let (mut at, mut written) = (0, Ok(()));
                    files.visit(saved, kind, range, |part| {
                        if written.is_ok() {
                            written = store.write(param, name, at, part);
                        }
                        at += part.numel();
                    })?;
                    written?;
                }
                (Some((saved, kind)), None) => {
                    executor
                        .write(param, name, files.read(saved, kind, range, &mut scratch)?)
                        .await?;
                }
                (None, _) => executor.write(param, name, vec![0.0; range.len()][..].into()).await?,
            }
            meter.add(self.bytes_of(fill));
        }
        Ok(())
    }

    /// The front end's tensors, and the state of an optimizer without kernels.
    fn read_extras(
        &self,
        files: &mut Files,
        manifest: &Manifest,
        fit: &Fit<'_>,
        options: &LoadOptions,
        expected: &Expected,
    ) -> Result<Extras<'static>> {
        let mut extras = Extras { shared: files.tensors(0, Kind::Shared)?, ..Extras::default() };
        if manifest.files.len() == self.world.size() && !options.module_only {
            extras.per_rank = files.tensors(self.world.rank(), Kind::PerRank)?;
        }
        extras.optimizer = expected.optimizer.clone().filter(|_| options.loads_optimizer());
        for &(param, saved) in fit.params.iter().filter(|_| extras.optimizer.is_some()) {
            let piece = self.layout.piece(param, self.world.rank());
            let owns = piece.padded_len > 0 || saved.numel() == 0;
            let trained =
                self.groups[param].and(self.foreign_name(param, &expected.optimizer)).is_some();
            let Some(optimizer) = saved.optimizer.as_ref().filter(|_| owns && trained) else {
                continue;
            };
            let mut state = ParamState { scalars: optimizer.scalars.clone(), ..Default::default() };
            for key in &optimizer.moments {
                let mut values = Vec::new();
                files.read(saved, Kind::State(key), piece.range.clone(), &mut values)?;
                state.pieces.insert(key.clone(), values.into());
            }
            for (key, &rank) in &optimizer.tensors {
                let tensor = files.tensor(rank, &Kind::State(key).name(&saved.name))?;
                state.tensors.insert(key.clone(), tensor);
            }
            extras.states.extend((state != ParamState::default()).then_some((param, state)));
        }
        Ok(extras)
    }

    /// Sets the parameters' update counts, and gives a master to those that were unfrozen.
    fn restore_counts(
        &mut self,
        fit: &Fit<'_>,
        summed: &[usize],
        options: &LoadOptions,
        expected: &Expected,
    ) -> Result<()> {
        let has_optimizer = expected.optimizer.is_some() || !self.updaters.is_empty();
        let mut buckets = BTreeSet::new();
        self.unloaded.clear();
        for &(param, saved) in &fit.params {
            if !has_optimizer || self.groups[param].is_none() {
                let is_left_out = options.loads_optimizer() && saved.optimizer.is_some();
                self.unloaded.extend(is_left_out.then_some(param));
                continue;
            }
            if options.loads_optimizer() {
                self.progress.counts[param] = saved.updates;
            }
            if saved.updates > 0
                || saved.optimizer.is_some()
                || summed.binary_search(&param).is_ok()
            {
                buckets.insert(self.layout.places[param].bucket);
            }
        }
        let mut driver = self.driver();
        let executor = driver.executor(self.id);
        Ok(buckets.into_iter().try_for_each(|bucket| executor.activate(bucket))?)
    }

    fn restore_progress(&mut self, manifest: &Manifest, options: &LoadOptions) {
        if options.module_only {
            return;
        }
        let schedule =
            if options.schedule { manifest.schedule_steps } else { self.schedule_steps() };
        (self.progress.steps, self.progress.skipped) = (manifest.steps, manifest.skipped_steps);
        self.checkpoints.schedule_lead =
            schedule as i64 - (manifest.steps - manifest.skipped_steps) as i64;
        self.first_skip = None;
        self.skipping.clear();
        if options.optimizer {
            self.progress.scaler = self.scaler_from(manifest);
        }
    }

    pub(super) fn scaler_from(&self, manifest: &Manifest) -> Scaler {
        let policy = self.settings().loss_scale;
        // A fixed scale is the config's to set, and says nothing about a dynamic one.
        match policy {
            LossScale::Dynamic { .. } if manifest.dynamic_scale => manifest.scaler.clone(),
            LossScale::Static(scale) if scale == manifest.scaler.scale => manifest.scaler.clone(),
            _ => Scaler::new(policy),
        }
    }
}
