//! The bytes of training state that one rank holds.

use zeroshard_kernels::Dtype;

use crate::layout::Layout;

/// The bytes of training state that one rank holds between uses. Activations are not counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct MemoryReport {
    /// Weights in the format that the model computes with.
    pub weights: usize,
    /// The fp32 copies of 16-bit weights.
    pub masters: usize,
    /// Summed gradients, in fp32.
    pub gradients: usize,
    /// The optimizer's moments.
    pub moments: usize,
    /// What one process would hold of all four kinds, with nothing sharded.
    pub unsharded: usize,
    /// Not held but moved: the sharded weights that this rank has gathered since the start.
    pub bytes_gathered: usize,
}

impl MemoryReport {
    /// The sum of the four kinds on this rank.
    pub fn total(&self) -> usize {
        self.weights + self.masters + self.gradients + self.moments
    }

    /// `moments[param]` is the number of moments of a trained parameter, and `None` for another.
    /// Without `views`, the model has its own copy of kept weights beside the engine's shard.
    pub(crate) fn new(
        layout: &Layout,
        rank: usize,
        views: bool,
        moments: &[Option<usize>],
    ) -> Self {
        let (mut own, mut whole) = (Self::default(), Self::default());
        for (index, param) in layout.params.iter().enumerate() {
            let (piece, numel) = (layout.piece(index, rank).padded_len, param.numel());
            let weights = match (layout.bucket_of(index).kept, views) {
                (true, true) => numel,
                (true, false) => numel + piece,
                (false, _) => piece,
            };
            own.add(param.dtype, weights, piece, moments[index]);
            whole.add(param.dtype, numel, numel, moments[index]);
        }
        Self { unsharded: whole.total(), ..own }
    }

    fn add(&mut self, dtype: Dtype, weights: usize, state: usize, moments: Option<usize>) {
        self.weights += weights * dtype.size();
        if let Some(moments) = moments {
            self.masters += if dtype == Dtype::F32 { 0 } else { 4 * state };
            self.gradients += 4 * state;
            self.moments += 4 * state * moments;
        }
    }
}
