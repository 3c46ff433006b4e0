//! Works out the manifest of a save: what is stored, in which format, and who writes what.

use std::collections::{BTreeMap, HashSet};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use zeroshard_kernels::{Dtype, Precision};

use crate::checkpoint::{Cut, Extras, Manifest, SavedOptimizer, SavedParam, SavedWindow};
use crate::config::LossScale;
use crate::engine::{Engine, Progress};
use crate::error::{Error, Result};
use crate::layout::Layout;

/// What one rank has of a parameter's state, under an optimizer without kernels.
#[derive(Clone, Serialize, Deserialize)]
pub(in crate::engine) struct Outline {
    param: usize,
    pieces: Vec<String>,
    tensors: Vec<String>,
    /// As JSON text, since messages between ranks don't describe their own types.
    scalars: Vec<(String, String)>,
}

impl Outline {
    /// It, or unless it is the rank's `own`, a guess at another rank's that has no whole tensors.
    pub fn as_seen_on(&self, own: bool) -> Self {
        Self { tensors: if own { self.tensors.clone() } else { Vec::new() }, ..self.clone() }
    }
}

impl Engine {
    pub(in crate::engine) fn outline(&self, extras: &Extras<'_>) -> Result<Vec<Outline>> {
        let mut outlines = Vec::new();
        for (&param, state) in &extras.states {
            let Some(spec) = self.layout.params.get(param).filter(|_| extras.optimizer.is_some())
            else {
                return Err(Error::Usage(format!(
                    "there is optimizer state for parameter {param}, but no such parameter or no \
                     name for the optimizer; pass the state of this engine's optimizer"
                )));
            };
            let piece = self.layout.piece(param, self.world.rank());
            let lens = [piece.range.len(), piece.padded_len];
            if let Some((key, values)) = state.pieces.iter().find(|(_, v)| !lens.contains(&v.len()))
            {
                return Err(Error::Usage(format!(
                    "the optimizer's {key} of {} has {} elements, but this rank owns {}; state that \
                     is not cut like the weight must be passed whole",
                    spec.name,
                    values.len(),
                    lens[0]
                )));
            }
            outlines.push(Outline {
                param,
                pieces: state.pieces.keys().cloned().collect(),
                tensors: state.tensors.keys().cloned().collect(),
                scalars: state.scalars.iter().map(|(k, v)| (k.clone(), v.to_string())).collect(),
            });
        }
        Ok(outlines)
    }

    /// The manifest, still without files and values. It is the same on every rank.
    pub(in crate::engine) fn manifest(
        &self,
        progress: &Progress,
        extras: &Extras<'_>,
        outlines: &[Vec<Outline>],
        exclude_frozen: bool,
        window: Option<SavedWindow>,
    ) -> Result<Manifest> {
        let (layout, counts) = (&self.layout, &progress.counts);
        let has_masters: Vec<bool> = (layout.buckets.iter())
            .map(|bucket| !bucket.frozen || bucket.params.iter().any(|&param| counts[param] > 0))
            .collect();
        let summed = HashSet::<usize>::from_iter(window.iter().flat_map(|w| w.params.clone()));
        let is_saved =
            |param| !(exclude_frozen && self.is_untouched(param)) || summed.contains(&param);
        let mut outlines_of = BTreeMap::<usize, Vec<_>>::new();
        for (rank, outlines) in outlines.iter().enumerate() {
            outlines.iter().for_each(|o| outlines_of.entry(o.param).or_default().push((rank, o)));
        }
        let mut params = Vec::new();
        for ((index, param), cuts) in layout.params.iter().enumerate().zip(cuts(layout, is_saved)) {
            let dtype =
                if has_masters[layout.places[index].bucket] { Dtype::F32 } else { param.dtype };
            let optimizer =
                match (self.foreign_name(index, &extras.optimizer), outlines_of.get(&index)) {
                    _ if !is_saved(index) => None,
                    (Some(name), Some(outlines)) => {
                        Some(merge(name, &param.name, &cuts, outlines)?)
                    }
                    (Some(name), None) => (counts[index] > 0).then(|| SavedOptimizer {
                        name: name.clone(),
                        ..SavedOptimizer::default()
                    }),
                    (None, _) => (self.updater(index).filter(|_| counts[index] > 0))
                        .and_then(|updater| updater.hyper())
                        .map(|hyper| SavedOptimizer {
                            name: hyper.rule.name().into(),
                            built_in: true,
                            precision: if hyper.rule.moments().is_empty() {
                                Precision::F32
                            } else {
                                layout.moments
                            },
                            moments: hyper.rule.moments().iter().map(|&key| key.into()).collect(),
                            ..SavedOptimizer::default()
                        }),
                };
            params.push(SavedParam {
                name: param.name.clone(),
                shape: param.shape.clone(),
                dtype: is_saved(index).then_some(dtype),
                raw: param.raw.clone(),
                cuts,
                updates: counts[index],
                optimizer,
            });
        }
        let settings = self.settings();
        let manifest = Manifest {
            version: 0,
            window,
            sequence: 0,
            latest: true,
            stage: settings.stage,
            precision: settings.precision,
            steps: progress.steps,
            skipped_steps: progress.skipped,
            schedule_steps: self.schedule_steps_at(progress),
            dynamic_scale: matches!(settings.loss_scale, LossScale::Dynamic { .. }),
            scaler: progress.scaler.clone(),
            params,
            keys: Vec::new(),
            values: BTreeMap::new(),
            files: Vec::new(),
        };
        Ok(Manifest { version: manifest.needed_version(), ..manifest })
    }

    /// Adds what it takes from rank 0's `extras`.
    pub(in crate::engine) fn with_values(
        &self,
        mut manifest: Manifest,
        extras: &Extras<'_>,
    ) -> Result<Manifest> {
        let names: Vec<&str> = self.layout.params.iter().map(|param| &*param.name).collect();
        manifest.keys = extras.state_dict(&names)?.into_iter().map(|(key, _)| key).collect();
        manifest.values = extras.values.clone();
        // What can't be stored is refused now, not after the files are written.
        manifest.encode()?;
        Ok(manifest)
    }
}

/// Who writes which elements of each parameter. The first group's owners write their pieces. What every rank owns is
/// laid end to end and cut evenly, with frozen parameters apart because they have no moments.
fn cuts(layout: &Layout, is_saved: impl Fn(usize) -> bool) -> Vec<Vec<Cut>> {
    let numel = |param: usize| if is_saved(param) { layout.params[param].numel() } else { 0 };
    let is_copied = |param: &usize| layout.bucket_of(*param).cut.is_none();
    let row = |param: usize| usize::from(layout.params[param].frozen);
    let params = 0..layout.params.len();
    let (mut totals, mut before) = ([0_usize; 2], [0; 2]);
    params.clone().filter(is_copied).for_each(|param| totals[row(param)] += numel(param));
    let cuts_of = |param: usize| {
        let (share, start) = (totals[row(param)].div_ceil(layout.mesh.size()), before[row(param)]);
        let border = |rank: usize| {
            (rank * share)
                .saturating_sub(start)
                .next_multiple_of(layout.moments.grain())
                .min(numel(param))
        };
        let cut = |rank: usize| {
            let range = match is_copied(&param) || !is_saved(param) {
                true => border(rank)..border(rank + 1),
                false if layout.counts(param, rank) => layout.piece(param, rank).range,
                false => 0..0,
            };
            (!range.is_empty()).then_some(Cut(rank, range.start, range.end))
        };
        let cuts = (0..layout.mesh.size()).filter_map(cut).collect();
        before[row(param)] += if is_copied(&param) { numel(param) } else { 0 };
        cuts
    };
    params.map(cuts_of).collect()
}

/// One parameter's state, from the ranks' outlines of it.
fn merge(
    optimizer: &str,
    param: &str,
    cuts: &[Cut],
    outlines: &[(usize, &Outline)],
) -> Result<SavedOptimizer> {
    let pieces = |&Cut(rank, ..): &Cut| {
        let own = outlines.binary_search_by_key(&rank, |(rank, _)| *rank);
        own.map_or(&[][..], |own| &outlines[own].1.pieces)
    };
    let moments = cuts.first().map_or(&outlines[0].1.pieces[..], pieces);
    if let Some(other) = cuts.iter().find(|cut| pieces(cut) != moments) {
        return Err(Error::Usage(format!(
            "for {param}, the optimizer has {moments:?} on rank {}, but {:?} on rank {}; step it \
             alike on every rank",
            cuts[0].0,
            pieces(other),
            other.0
        )));
    }
    let mut saved =
        SavedOptimizer { name: optimizer.into(), moments: moments.to_vec(), ..Default::default() };
    for (rank, outline) in outlines.iter().rev() {
        saved.tensors.extend(outline.tensors.iter().map(|key| (key.clone(), *rank)));
        for (key, text) in &outline.scalars {
            let value: Value = serde_json::from_str(text).map_err(|cause| {
                Error::Usage(format!("the {key} of {param} can't be stored ({cause}); simplify it"))
            })?;
            saved.scalars.insert(key.clone(), value);
        }
    }
    Ok(saved)
}
