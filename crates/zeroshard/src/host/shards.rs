//! One rank's weights, masters, gradients and moments in host memory, and their update.

use std::ops::Range;
use std::sync::Arc;

use zeroshard_comm::{Alias, Memory, Result};
use zeroshard_kernels::{Cpu, Dtype, Floats, FloatsMut, Shard, Squares, Step};

use super::in_bytes;
use crate::executor::{Setup, Slot};
use crate::layout::{ALIGN, Layout};

/// Some bytes of [`Shards`], for a tensor library to view.
pub struct Region {
    /// The memory that they are in.
    pub memory: Alias,
    /// Where in it they are.
    pub bytes: Range<usize>,
}

/// Each kind of buffer is one reservation with room for every bucket. Untouched pages cost nothing,
/// so a frozen bucket has no state until its first gradient, and SGD has no moments.
pub struct Shards {
    layout: Arc<Layout>,
    rank: usize,
    /// Whether kept buckets are stored gathered, for the model to compute on.
    views: bool,
    /// In the compute dtype. For an fp32 bucket they are also the masters.
    weights: Memory,
    /// Each bucket's bytes in `weights`, the same on every rank.
    weight_homes: Vec<Range<usize>>,
    masters: Memory,
    grads: Memory,
    moments: [Memory; 2],
    /// Each bucket's bytes in the fp32 buffers.
    state_homes: Vec<Range<usize>>,
    /// Which buckets are trained, and so have their state.
    active: Vec<bool>,
}

impl Shards {
    /// Reserves the buffers. `weights` allocates the given number of bytes for the weights.
    pub fn new(
        setup: &Setup<'_>,
        views: bool,
        weights: impl FnOnce(usize) -> Result<Memory>,
    ) -> Result<Self> {
        let (layout, rank) = (setup.layout, setup.rank);
        let (weight_homes, weight_bytes) = homes(layout, |index| {
            let bucket = &layout.buckets[index];
            bucket.dtype.size()
                * if views && bucket.kept { bucket.gathered_len } else { bucket.shard_len }
        });
        let (state_homes, state_bytes) = homes(layout, |bucket| 4 * layout.shard_len(bucket, rank));
        let state = || Memory::zeroed(state_bytes);
        Ok(Self {
            layout: Arc::clone(layout),
            rank,
            views,
            weights: weights(weight_bytes)?,
            weight_homes,
            masters: state()?,
            grads: state()?,
            moments: [state()?, state()?],
            state_homes,
            active: layout.buckets.iter().map(|bucket| !bucket.frozen).collect(),
        })
    }

    pub(super) fn weights(&self) -> &[u8] {
        self.weights.bytes()
    }

    pub(super) fn weights_mut(&mut self) -> &mut [u8] {
        self.weights.bytes_mut()
    }

    pub(super) fn is_viewed(&self, bucket: usize) -> bool {
        self.views && self.layout.buckets[bucket].kept
    }

    /// Where `rank`'s piece of `param` is in that rank's weights.
    pub(super) fn weight_bytes(&self, param: usize, rank: usize) -> Range<usize> {
        let (place, piece) = (self.layout.places[param], self.layout.piece(param, rank));
        let at =
            if self.is_viewed(place.bucket) { place.offset + piece.range.start } else { piece.at };
        let size = self.layout.params[param].dtype.size();
        let at = at + self.weight_homes[place.bucket].start / size;
        in_bytes(&(at..at + piece.range.len()), size)
    }

    fn state_bytes(&self, param: usize) -> Range<usize> {
        let piece = self.layout.piece(param, self.rank);
        let at = piece.at + self.state_homes[self.layout.places[param].bucket].start / 4;
        in_bytes(&(at..at + piece.range.len()), 4)
    }

    fn has_master(&self, param: usize) -> bool {
        self.layout.params[param].dtype != Dtype::F32
            && self.active[self.layout.places[param].bucket]
    }

    /// Gives a frozen bucket its state.
    pub fn activate(&mut self, bucket: usize) {
        if std::mem::replace(&mut self.active[bucket], true) {
            return;
        }
        for &param in &self.layout.buckets[bucket].params {
            if self.has_master(param) {
                let (from, to) = (self.weight_bytes(param, self.rank), self.state_bytes(param));
                let weights =
                    Floats::new(self.layout.params[param].dtype, &self.weights.bytes()[from]);
                Cpu::best()
                    .cast(weights, FloatsMut::new(Dtype::F32, &mut self.masters.bytes_mut()[to]));
            }
        }
    }

    /// The memory, bytes and format of this rank's piece of `param`.
    fn locate(&self, param: usize, slot: Slot) -> (&Memory, Range<usize>, Dtype) {
        let memory = match slot {
            Slot::Weight if self.has_master(param) => &self.masters,
            Slot::Weight => {
                return (
                    &self.weights,
                    self.weight_bytes(param, self.rank),
                    self.layout.params[param].dtype,
                );
            }
            Slot::Grad => &self.grads,
            Slot::Moment(index) => &self.moments[index],
        };
        (memory, self.state_bytes(param), Dtype::F32)
    }

    /// This rank's piece of `param`, as it is stored.
    pub fn view(&self, param: usize, slot: Slot) -> Floats<'_> {
        let (memory, bytes, dtype) = self.locate(param, slot);
        Floats::new(dtype, &memory.bytes()[bytes])
    }

    /// Where this rank's piece of `param` is.
    pub fn region(&self, param: usize, slot: Slot) -> Region {
        let (memory, bytes, _) = self.locate(param, slot);
        Region { memory: memory.alias(), bytes }
    }

    /// Where `bucket`'s weights in the compute dtype are, and where its summed gradients are.
    pub fn bucket_regions(&self, bucket: usize) -> [Region; 2] {
        [
            Region { memory: self.weights.alias(), bytes: self.weight_homes[bucket].clone() },
            Region { memory: self.grads.alias(), bytes: self.state_homes[bucket].clone() },
        ]
    }

    /// This rank's piece of `param`, in fp32.
    pub fn read(&self, param: usize, slot: Slot) -> Vec<f32> {
        let piece = self.view(param, slot);
        let mut values = vec![0.0; piece.numel()];
        Cpu::best().cast(piece, values.as_mut_slice().into());
        values
    }

    /// Overwrites this rank's piece of `param`.
    pub fn write(&mut self, param: usize, slot: Slot, piece: Floats<'_>) {
        assert_eq!(piece.numel(), self.layout.piece(param, self.rank).range.len());
        self.write_at(param, slot, 0, piece);
    }

    /// Overwrites a part of this rank's piece of `param`, from the piece's element `at` on.
    pub(crate) fn write_at(&mut self, param: usize, slot: Slot, at: usize, piece: Floats<'_>) {
        let dtype = self.layout.params[param].dtype;
        let part = |bytes: Range<usize>, size: usize| {
            bytes.start + at * size..bytes.end.min(bytes.start + (at + piece.numel()) * size)
        };
        let weights = part(self.weight_bytes(param, self.rank), dtype.size());
        let state = part(self.state_bytes(param), 4);
        let memory = match slot {
            Slot::Weight => {
                Cpu::best()
                    .cast(piece, FloatsMut::new(dtype, &mut self.weights.bytes_mut()[weights]));
                if !self.has_master(param) {
                    return;
                }
                &mut self.masters
            }
            Slot::Grad => &mut self.grads,
            Slot::Moment(index) => &mut self.moments[index],
        };
        Cpu::best().cast(piece, FloatsMut::new(Dtype::F32, &mut memory.bytes_mut()[state]));
    }

    pub(super) fn grad_mut(&mut self, param: usize) -> &mut [f32] {
        let bytes = self.state_bytes(param);
        floats(&mut self.grads, bytes)
    }

    /// The largest magnitude in this rank's piece of `param`, in the compute dtype.
    pub fn amax(&self, param: usize) -> f32 {
        let piece = &self.weights.bytes()[self.weight_bytes(param, self.rank)];
        Cpu::best().amax(Floats::new(self.layout.params[param].dtype, piece))
    }

    /// The squares of this rank's summed gradients of `params`.
    pub fn grad_squares(&mut self, params: &[usize]) -> Squares {
        params.iter().map(|&param| Cpu::best().squares(self.grad_mut(param))).sum()
    }

    fn shard(&mut self, param: usize) -> Shard<'_> {
        let (weights, state) = (self.weight_bytes(param, self.rank), self.state_bytes(param));
        let (master, narrow) = match self.layout.params[param].dtype {
            Dtype::F32 => (floats(&mut self.weights, weights), None),
            dtype => (
                floats(&mut self.masters, state.clone()),
                Some(FloatsMut::new(dtype, &mut self.weights.bytes_mut()[weights])),
            ),
        };
        let moments = self.moments.each_mut().map(|moment| floats(moment, state.clone()));
        Shard { master, grad: floats(&mut self.grads, state), moments, narrow }
    }

    pub(crate) fn lamb_moments(&mut self, param: usize, step: &Step) -> [Squares; 2] {
        Cpu::best().lamb_moments(step, self.shard(param))
    }

    /// Casts masters that another optimizer has updated.
    pub(crate) fn narrow(&mut self, param: usize) {
        if let Shard { master, narrow: Some(narrow), .. } = self.shard(param) {
            Cpu::best().cast((&*master).into(), narrow);
        }
    }

    pub(crate) fn update(&mut self, param: usize, step: &Step) {
        Cpu::best().update(step, self.shard(param));
    }
}

fn floats(memory: &mut Memory, bytes: Range<usize>) -> &mut [f32] {
    bytemuck::cast_slice_mut(&mut memory.bytes_mut()[bytes])
}

/// Gives each bucket `size(bucket)` aligned bytes, and returns them with their total. Trained
/// buckets come first, so that huge pages don't drag in the room of frozen ones.
fn homes(layout: &Layout, size: impl Fn(usize) -> usize) -> (Vec<Range<usize>>, usize) {
    let mut order: Vec<usize> = (0..layout.buckets.len()).collect();
    order.sort_by_key(|&bucket| layout.buckets[bucket].frozen);
    let (mut homes, mut end) = (vec![0..0; order.len()], 0);
    for bucket in order {
        homes[bucket] = end..end + size(bucket);
        end = homes[bucket].end.next_multiple_of(ALIGN);
    }
    (homes, end.max(ALIGN))
}
