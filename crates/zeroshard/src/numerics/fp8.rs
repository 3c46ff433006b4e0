//! FP8 scaling: which factor each tensor is cast with, and how it follows the values seen.

use std::collections::{BTreeMap, VecDeque};

use zeroshard_kernels::{Cpu, Floats, Fp8};

use crate::config::Fp8Settings;

/// A tensor of a linear layer that is cast.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operand {
    /// The input.
    Input,
    /// The weight.
    Weight,
    /// The output's gradient.
    Grad,
}

/// The operands in the order of their numbers.
pub const OPERANDS: [Operand; 3] = [Operand::Input, Operand::Weight, Operand::Grad];

/// One tensor's scale, and what it comes from.
#[derive(Clone, Debug, PartialEq)]
struct Track {
    scale: f32,
    /// The amaxes of earlier micro-steps, the newest last. All are finite and above zero.
    past: VecDeque<f32>,
    /// The largest magnitude that this rank has seen in this micro-step.
    seen: f32,
}

#[derive(Clone, Debug, PartialEq)]
struct Layer {
    tracks: [Track; 3],
    /// The amax of the whole weight, kept up to date where no rank has all of it.
    weight_amax: f32,
}

/// The scales of a model's FP8 layers, each known by the index of its weight.
///
/// They change only in [`advance`](Self::advance), between micro-steps. So a layer that is called
/// twice or recomputed casts alike each time, and adds nothing to the history.
#[derive(Clone, Debug, PartialEq)]
pub struct Scales {
    settings: Fp8Settings,
    layers: BTreeMap<usize, Layer>,
}

/// The larger magnitude. By their bits, so that NaN is the largest.
fn larger(a: f32, b: f32) -> f32 {
    f32::from_bits(a.abs().to_bits().max(b.abs().to_bits()))
}

fn is_usable(amax: f32) -> bool {
    amax > 0.0 && amax.is_finite()
}

/// The scale that takes `amax` to the top of `format`, or 1 if there is none.
fn scale_for(amax: f32, format: Fp8, margin: u32) -> f32 {
    let scale = (format.max() / amax / 2f32.powi(margin as i32)).clamp(f32::MIN_POSITIVE, f32::MAX);
    if is_usable(amax) { scale } else { 1.0 }
}

/// Casts `values` with `scale`, or else with one from their own amax. Returns the scale and the amax.
pub fn cast(values: Floats<'_>, format: Fp8, scale: Option<f32>, out: &mut [u8]) -> (f32, f32) {
    let scale = scale.unwrap_or_else(|| scale_for(Cpu::best().amax(values), format, 0));
    (scale, Cpu::best().quantize(values, scale, format, out))
}

impl Scales {
    /// Scales of 1, with no history.
    pub fn new(settings: Fp8Settings, weights: impl IntoIterator<Item = usize>) -> Self {
        let track = Track { scale: 1.0, past: VecDeque::new(), seen: 0.0 };
        let layer = Layer { tracks: [0; 3].map(|_| track.clone()), weight_amax: 0.0 };
        Self { settings, layers: weights.into_iter().map(|param| (param, layer.clone())).collect() }
    }

    /// The layers' weights, in order.
    pub fn params(&self) -> Vec<usize> {
        self.layers.keys().copied().collect()
    }

    /// The format that `operand` is cast to.
    pub fn format(&self, operand: Operand) -> Fp8 {
        if self.settings.hybrid && operand == Operand::Grad { Fp8::E5M2 } else { Fp8::E4M3 }
    }

    /// The scale as of the last micro-step.
    pub fn scale(&self, param: usize, operand: Operand) -> f32 {
        self.layers[&param].tracks[operand as usize].scale
    }

    /// The scale to [`cast`] with, or `None` if it comes from the tensor itself.
    pub fn fixed_scale(&self, param: usize, operand: Operand) -> Option<f32> {
        self.settings.delayed.then(|| self.scale(param, operand))
    }

    /// The scale and the amax of a sharded weight, as casting the whole of it would give them.
    pub fn sharded_weight(&self, param: usize) -> (f32, f32) {
        let amax = self.layers[&param].weight_amax;
        let fixed = self.fixed_scale(param, Operand::Weight);
        (fixed.unwrap_or_else(|| scale_for(amax, Fp8::E4M3, 0)), amax)
    }

    /// Records the amax of each rank's piece of a sharded weight.
    pub(crate) fn set_weight_amax(&mut self, param: usize, pieces: impl Iterator<Item = f32>) {
        self.layers.entry(param).and_modify(|layer| layer.weight_amax = pieces.fold(0.0, larger));
    }

    /// Records an amax that training has seen.
    pub fn observe(&mut self, param: usize, operand: Operand, amax: f32) {
        self.layers.entry(param).and_modify(|layer| {
            let track = &mut layer.tracks[operand as usize];
            track.seen = larger(track.seen, amax);
        });
    }

    /// What this rank has seen in this micro-step, for all layers and both directions.
    pub fn seen(&self) -> Vec<f32> {
        self.layers.values().flat_map(|layer| &layer.tracks).map(|track| track.seen).collect()
    }

    /// Ends a micro-step, given what every rank has [`seen`](Self::seen).
    ///
    /// An amax that is zero or not finite leaves both the scale and the history as they are.
    pub fn advance(&mut self, ranks: &[Vec<f32>]) {
        let Fp8Settings { delayed, margin, history_len, most_recent, reduce_amax, .. } =
            self.settings;
        let formats = OPERANDS.map(|operand| self.format(operand));
        let tracks = self.layers.values_mut().flat_map(|layer| &mut layer.tracks);
        for (index, track) in tracks.enumerate() {
            // Owners cast their pieces of a weight for each other, so its scale must be one.
            let others =
                if reduce_amax || OPERANDS[index % 3] == Operand::Weight { ranks } else { &[] };
            let now =
                others.iter().map(|seen| seen[index]).fold(std::mem::take(&mut track.seen), larger);
            if !is_usable(now) {
                continue;
            }
            track.past.push_back(now);
            track.past.drain(..track.past.len().saturating_sub(history_len));
            let amax = if most_recent || !delayed {
                now
            } else {
                track.past.iter().copied().fold(0.0, larger)
            };
            track.scale = scale_for(amax, formats[index % 3], if delayed { margin } else { 0 });
        }
    }

    /// The history as TransformerEngine shows it: the newest amax is last, and the first row, where
    /// the next one would go, is zero.
    pub fn history(&self, param: usize, operand: Operand) -> Vec<f32> {
        let (past, len) =
            (&self.layers[&param].tracks[operand as usize].past, self.settings.history_len);
        let shown = past.len().min((len - 1).max(1));
        std::iter::repeat_n(0.0, len - shown)
            .chain(past.range(past.len() - shown..).copied())
            .collect()
    }

    /// What a checkpoint keeps of one operand: the scale, then the past amaxes from the oldest on.
    pub(crate) fn save(&self, param: usize, operand: Operand) -> Vec<f32> {
        let track = &self.layers[&param].tracks[operand as usize];
        [track.scale].into_iter().chain(track.past.iter().copied()).collect()
    }

    /// Undoes [`save`](Self::save). With nothing saved, the operand starts afresh.
    pub(crate) fn load(&mut self, param: usize, operand: Operand, saved: &[f32]) {
        let scale = saved.first().copied().filter(|&scale| is_usable(scale)).unwrap_or(1.0);
        let past = saved.iter().skip(1).copied().filter(|&amax| is_usable(amax)).collect();
        let track = Track { scale, past, seen: 0.0 };
        self.layers.entry(param).and_modify(|layer| layer.tracks[operand as usize] = track);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The input's scale after each of `amaxes`, and its history at the end.
    fn follow(keys: &str, amaxes: &[f32]) -> (Vec<f32>, Vec<f32>) {
        let config: crate::config::Config =
            format!("zeroshard: {{fp8: {{{keys}}}}}").parse().unwrap();
        let mut scales = Scales::new(config.settings().fp8, [7]);
        let step = |&amax: &f32| {
            scales.observe(7, Operand::Input, 0.0);
            scales.advance(&[vec![0.0; 3], vec![amax, 0.0, 0.0]]);
            scales.scale(7, Operand::Input)
        };
        (amaxes.iter().map(step).collect(), scales.history(7, Operand::Input))
    }

    #[test]
    fn the_scale_follows_the_largest_amax_until_it_leaves_the_window() {
        let (scales, history) = follow("amax_history_len: 3", &[8.0, 1.0, 2.0, 1.0, 4.0]);
        assert_eq!((scales, history), (vec![56.0, 56.0, 56.0, 224.0, 112.0], vec![0.0, 1.0, 4.0]));
    }

    #[test]
    fn most_recent_and_margin() {
        let keys = "amax_history_len: 1, amax_compute_algo: most_recent, margin: 2";
        assert_eq!(follow(keys, &[8.0, 1.0]), (vec![14.0, 112.0], vec![1.0]));
    }

    #[test]
    fn an_amax_that_is_zero_or_not_finite_changes_nothing() {
        let (scales, history) =
            follow("amax_history_len: 3", &[0.0, 2.0, f32::INFINITY, f32::NAN, 0.0, 4.0]);
        assert_eq!(
            (scales, history),
            (vec![1.0, 224.0, 224.0, 224.0, 224.0, 112.0], vec![0.0, 2.0, 4.0])
        );
    }

    #[test]
    fn a_scale_stays_finite() {
        assert_eq!(follow("", &[1e-44]).0, [f32::MAX]);
    }
}
