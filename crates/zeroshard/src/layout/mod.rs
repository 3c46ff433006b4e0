//! Which rank owns which elements. A pure function of the model, the settings and the mesh.
//!
//! May import: `config`.

mod mesh;
mod model;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::ops::Range;

use serde::Serialize;
use zeroshard_kernels::{CODE_BLOCK, Dtype, Precision};

pub use self::mesh::{Fabric, Mesh};
use self::model::find_units;
pub use self::model::{Param, Raw};
use crate::config::{LayoutKind, Settings};

/// Gathered parameters start on this many bytes, as a tensor library's own do. Matrix products
/// round differently on other addresses.
pub const ALIGN: usize = 64;

/// On accelerators a shard has a multiple of this many elements, which is 16 bytes even in FP8.
const SHARD_ALIGN: usize = 16;

/// Parameters of one unit and dtype that travel in one collective.
#[derive(Clone, Debug, PartialEq)]
pub struct Bucket {
    /// The format of its weights.
    pub dtype: Dtype,
    /// Its parameters, in the model's order.
    pub params: Vec<usize>,
    /// How it is sharded, or `None` if every rank owns all of it.
    pub cut: Option<LayoutKind>,
    /// Whether its weights stay whole between uses.
    pub kept: bool,
    /// Whether its parameters start out untrained.
    pub frozen: bool,
    /// The [`Gather`] that it is part of.
    pub gather: usize,
    /// The one that has it as one byte an element, if it has sharded weights of FP8 layers.
    pub fp8_gather: Option<usize>,
    /// The elements of its gathered buffer, alignment included.
    pub gathered_len: usize,
    /// The elements of its longest shard, padding included.
    pub shard_len: usize,
    /// The blocks of 8-bit codes that its longest shard needs.
    pub blocks: usize,
}

/// Buckets of one unit that are gathered and released together. Most units have just one.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Gather {
    /// The unit.
    pub unit: usize,
    /// The buckets.
    pub buckets: Vec<usize>,
    /// Whether their owners cast them to FP8 for it.
    pub fp8: bool,
    /// The elements of the gathered buffers.
    pub elements: usize,
    /// Their bytes.
    pub bytes: usize,
}

/// Where one parameter is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Place {
    /// Its unit.
    pub unit: usize,
    /// Its bucket.
    pub bucket: usize,
    /// Its first element in the bucket's gathered buffer.
    pub offset: usize,
    /// Its first element in the buffer that `flat` cuts, and otherwise in a shard that holds it.
    start: usize,
    /// The rank that holds it in the `whole` layout.
    owner: usize,
    /// Its first block of codes in that rank's shard.
    block: usize,
}

/// The elements of one parameter that one rank owns.
#[derive(Clone, Debug, PartialEq)]
pub struct Piece {
    /// Their positions in the flattened parameter.
    pub range: Range<usize>,
    /// The position of the first in the rank's shard of the bucket.
    pub at: usize,
    /// Their number, with the zeros that the `tensor` layout adds.
    pub padded_len: usize,
}

/// Maps every element of a model to the ranks that own it.
#[derive(Clone, Debug, PartialEq)]
pub struct Layout {
    /// The ranks.
    pub mesh: Mesh,
    /// How moments are kept. Blocks of codes are never cut, so that no layout changes a bit.
    pub moments: Precision,
    /// The model's parameters.
    pub params: Vec<Param>,
    /// Each parameter's place.
    pub places: Vec<Place>,
    /// All buckets, in order of their first parameter.
    pub buckets: Vec<Bucket>,
    /// All gathers, in order of their first bucket.
    pub gathers: Vec<Gather>,
}

impl Layout {
    /// Lays `params` out over `mesh`.
    pub fn new(params: Vec<Param>, settings: &Settings, mesh: Mesh, fabric: Fabric) -> Self {
        let units = find_units(&params, fabric);
        let (places, buckets, gathers) = Default::default();
        let (moments, grain) = (settings.optimizer_state, settings.optimizer_state.grain());
        let mut layout = Self { mesh, moments, params, places, buckets, gathers };
        let most = match settings.layout {
            LayoutKind::Tensor if settings.pack => settings.bucket_size,
            LayoutKind::Tensor => 0,
            LayoutKind::Flat | LayoutKind::Whole => usize::MAX,
        };
        let mut persistent_left = settings.model_persistence_threshold;
        let (mut open, mut gathers) = (HashMap::new(), HashMap::new());
        for (index, (param, unit)) in layout.params.iter().zip(units).enumerate() {
            let numel = param.numel();
            let small = numel <= settings.param_persistence_threshold.min(persistent_left);
            persistent_left -= if small { numel } else { 0 };
            let persistent = settings.stage == 3 && (small || param.persistent);
            let kept = settings.stage < 3 || persistent;
            let fp8 = param.fp8 && !kept;
            let kind = if param.whole { LayoutKind::Whole } else { settings.layout };
            let cut = (settings.stage > 0 && !persistent).then_some(kind);
            let key =
                (unit, param.dtype, param.frozen, persistent, fp8, cut == Some(LayoutKind::Whole));
            let fits = |&bucket: &usize| layout.buckets[bucket].gathered_len + numel <= most;
            let bucket = open.get(&key).copied().filter(fits).unwrap_or(layout.buckets.len());
            if bucket == layout.buckets.len() {
                open.insert(key, bucket);
                let mut join = |in_fp8: bool| {
                    let next = gathers.len();
                    let number = *gathers.entry((unit, kept, fp8, in_fp8)).or_insert(next);
                    if number == next {
                        layout.gathers.push(Gather { unit, fp8: in_fp8, ..Gather::default() });
                    }
                    layout.gathers[number].buckets.push(bucket);
                    number
                };
                layout.buckets.push(Bucket {
                    dtype: param.dtype,
                    params: Vec::new(),
                    cut,
                    kept,
                    gather: join(false),
                    fp8_gather: fp8.then(|| join(true)),
                    frozen: param.frozen,
                    gathered_len: 0,
                    shard_len: 0,
                    blocks: 0,
                });
            }
            let Bucket { gathered_len, params, .. } = &mut layout.buckets[bucket];
            let offset = gathered_len.next_multiple_of(grain.max(ALIGN / param.dtype.size()));
            *gathered_len = offset + numel;
            params.push(index);
            layout.places.push(Place { unit, bucket, offset, start: offset, owner: 0, block: 0 });
        }
        layout.assign_owners();
        (0..layout.buckets.len()).for_each(|bucket| layout.fill_shards(bucket, fabric));
        for gather in &mut layout.gathers {
            for bucket in gather.buckets.iter().map(|&bucket| &layout.buckets[bucket]) {
                gather.elements += bucket.gathered_len;
                gather.bytes +=
                    bucket.gathered_len * if gather.fp8 { 1 } else { bucket.dtype.size() };
            }
        }
        layout
    }

    /// Gives each parameter of the `whole` layout to the rank with the least so far. Frozen ones are
    /// dealt separately, so that they don't unbalance the optimizer state.
    fn assign_owners(&mut self) {
        let empty: BinaryHeap<_> = (0..self.mesh.shard).map(|rank| Reverse((0, rank))).collect();
        let mut loads = [empty.clone(), empty];
        for (param, place) in self.params.iter().zip(&mut self.places) {
            if self.buckets[place.bucket].cut == Some(LayoutKind::Whole)
                && let Some(mut least) = loads[usize::from(param.frozen)].peek_mut()
            {
                let Reverse((load, rank)) = &mut *least;
                place.owner = *rank;
                *load += param.numel();
            }
        }
    }

    fn fill_shards(&mut self, bucket: usize, fabric: Fabric) {
        let (bucket, grain) = (&mut self.buckets[bucket], self.moments.grain());
        let Some(cut) = bucket.cut else {
            (bucket.shard_len, bucket.blocks) =
                (bucket.gathered_len, bucket.gathered_len.div_ceil(CODE_BLOCK));
            return;
        };
        let (mut ends, aligns) =
            (HashMap::<usize, [usize; 2]>::new(), fabric == Fabric::Accelerators);
        for &param in &bucket.params {
            let (numel, place) = (self.params[param].numel(), &mut self.places[param]);
            let [end, blocks] = ends.entry(place.owner).or_default();
            // The joined shards are then the gathered buffer, with nothing to copy out.
            *end =
                if (aligns || grain > 1) && cut == LayoutKind::Flat { place.offset } else { *end };
            (place.start, place.block) = (*end, *blocks);
            *end += match cut {
                LayoutKind::Tensor => numel.div_ceil(self.mesh.shard).next_multiple_of(grain),
                _ => numel,
            };
            *blocks += numel.div_ceil(CODE_BLOCK);
        }
        let [longest, blocks] =
            [0, 1].map(|of| ends.values().map(|end| end[of]).max().unwrap_or(0));
        if cut == LayoutKind::Whole {
            (bucket.shard_len, bucket.blocks) = (longest, blocks);
            return;
        }
        let len = if cut == LayoutKind::Flat { longest.div_ceil(self.mesh.shard) } else { longest };
        bucket.shard_len = len.next_multiple_of(grain.max(if aligns { SHARD_ALIGN } else { 1 }));
        bucket.blocks = bucket.shard_len.div_ceil(CODE_BLOCK);
    }

    /// Where `rank`'s piece of `param` starts among the blocks of 8-bit codes of its shard.
    pub fn first_block(&self, param: usize, rank: usize) -> usize {
        match self.bucket_of(param).cut {
            Some(LayoutKind::Whole) => self.places[param].block,
            _ => self.piece(param, rank).at / CODE_BLOCK,
        }
    }

    /// The bucket that `param` is in.
    pub fn bucket_of(&self, param: usize) -> &Bucket {
        &self.buckets[self.places[param].bucket]
    }

    /// The elements of `param` that `rank` owns, which may be none.
    pub fn piece(&self, param: usize, rank: usize) -> Piece {
        let (numel, place, bucket) =
            (self.params[param].numel(), self.places[param], self.bucket_of(param));
        let rank = self.mesh.shard_index(rank);
        let unpadded = |range: Range<usize>, at| Piece { padded_len: range.len(), range, at };
        match bucket.cut {
            None => unpadded(0..numel, place.start),
            Some(LayoutKind::Whole) if rank == place.owner => unpadded(0..numel, place.start),
            Some(LayoutKind::Whole) => unpadded(0..0, 0),
            Some(LayoutKind::Tensor) => {
                let len = numel.div_ceil(self.mesh.shard).next_multiple_of(self.moments.grain());
                let cut = |rank: usize| (rank * len).min(numel);
                Piece { range: cut(rank)..cut(rank + 1), at: place.start, padded_len: len }
            }
            Some(LayoutKind::Flat) => {
                let len = bucket.shard_len;
                let cut = |rank: usize| (rank * len).saturating_sub(place.start).min(numel);
                unpadded(cut(rank)..cut(rank + 1), place.start.saturating_sub(rank * len).min(len))
            }
        }
    }

    /// The elements of `rank`'s shard of `bucket`, padding included.
    pub fn shard_len(&self, bucket: usize, rank: usize) -> usize {
        let bucket = &self.buckets[bucket];
        match bucket.cut {
            Some(LayoutKind::Whole) => {
                bucket.params.iter().map(|&p| self.piece(p, rank).padded_len).sum()
            }
            _ => bucket.shard_len,
        }
    }

    /// Where `param` starts when its bucket's shards are joined in rank order. In the `tensor`
    /// layout, that is only its first piece.
    pub fn joined_offset(&self, param: usize) -> usize {
        let place = self.places[param];
        let before = self
            .bucket_of(param)
            .params
            .iter()
            .filter(|&&other| self.places[other].owner < place.owner);
        place.start + before.map(|&other| self.params[other].numel()).sum::<usize>()
    }

    /// Whether groups of ranks each sum their own gradients, and trade those sums only for a step.
    pub fn is_hybrid(&self) -> bool {
        self.mesh.replicate > 1 && self.buckets.iter().any(|bucket| bucket.cut.is_some())
    }

    /// Whether `rank`'s piece of `param` counts in a sum over the model. Copies count once.
    pub fn counts(&self, param: usize, rank: usize) -> bool {
        rank < if self.bucket_of(param).cut.is_some() { self.mesh.shard } else { 1 }
    }

    /// The rank that owns the most, trained parameters first.
    pub fn fullest_rank(&self) -> usize {
        let mut loads = HashMap::<usize, [usize; 2]>::new();
        for (param, place) in self.params.iter().zip(&self.places) {
            if self.buckets[place.bucket].cut == Some(LayoutKind::Whole) {
                loads.entry(place.owner).or_default()[usize::from(param.frozen)] += param.numel();
            }
        }
        loads.into_iter().max_by_key(|&(rank, load)| (load, rank)).map_or(0, |(rank, _)| rank)
    }

    /// The number of units.
    pub fn units(&self) -> usize {
        self.places.iter().map(|place| place.unit + 1).max().unwrap_or(0)
    }
}

#[cfg(test)]
mod tests;
