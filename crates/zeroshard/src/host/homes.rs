//! Where each byte of one rank's shards is: in which buffer, at which offset, and if in a file.

use std::ops::Range;
use std::sync::Arc;

use zeroshard_comm::{DiskFile, Result};
use zeroshard_kernels::Dtype;

use super::in_bytes;
use crate::config::{Offload, Settings};
use crate::layout::{ALIGN, Layout};

/// One kind of buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Lane {
    /// In the compute dtype. For an fp32 bucket they are also the masters.
    Weights,
    Masters,
    Grads,
    FirstMoments,
    SecondMoments,
}

impl Lane {
    pub const ALL: [Lane; 5] =
        [Lane::Weights, Lane::Masters, Lane::Grads, Lane::FirstMoments, Lane::SecondMoments];
    pub const MOMENTS: [Lane; 2] = [Lane::FirstMoments, Lane::SecondMoments];
}

/// Some bytes of a file, for the engine or a tensor library to read and write.
#[derive(Clone, Debug)]
pub struct Extent {
    /// The file.
    pub file: Arc<DiskFile>,
    /// Where in it they are.
    pub bytes: Range<usize>,
}

/// Each lane has room for every bucket. Untouched pages and blocks cost nothing, so a frozen bucket
/// has no state until its first gradient, and SGD has no moments.
#[derive(Clone)]
pub struct Homes {
    pub(super) layout: Arc<Layout>,
    pub(super) rank: usize,
    /// Whether kept buckets are stored gathered, for the model to compute on.
    views: bool,
    /// Each bucket's bytes in the weights, the same on every rank, and in the fp32 lanes.
    buckets: [Vec<Range<usize>>; 2],
    /// The size of the weights, and of each fp32 lane.
    sizes: [usize; 2],
    /// With `nvme`, the weights of the buckets that aren't kept.
    pub(super) weight_file: Option<Arc<DiskFile>>,
    /// With `nvme`, the fp32 lanes, one after the other.
    state_file: Option<Arc<DiskFile>>,
}

impl Homes {
    /// Makes the files that `settings` ask for, with the space for all that is trained from the
    /// start. `moments[param]` is the number of moments of such a parameter.
    pub(crate) fn new(
        layout: &Arc<Layout>,
        rank: usize,
        views: bool,
        settings: &Settings,
        moments: &[Option<usize>],
    ) -> Result<Self> {
        let folder = |offload: &Offload| match offload {
            Offload::Nvme { path } => Some(path.clone()),
            _ => None,
        };
        let buckets = &layout.buckets;
        let weight_folder = folder(&settings.offload_param);
        let stored = |bucket: usize| weight_folder.is_some() && !buckets[bucket].kept;
        let (weights, weight_size) = place(buckets.len(), stored, |index| {
            let bucket = &buckets[index];
            bucket.dtype.size()
                * if views && bucket.kept { bucket.gathered_len } else { bucket.shard_len }
        });
        let frozen = |bucket: usize| buckets[bucket].frozen;
        let (state, state_size) =
            place(buckets.len(), frozen, |bucket| 4 * layout.shard_len(bucket, rank));
        let mut homes = Self {
            layout: Arc::clone(layout),
            rank,
            views,
            buckets: [weights, state],
            sizes: [weight_size, state_size],
            weight_file: None,
            state_file: None,
        };

        if let Some(folder) = &weight_folder {
            let used = (0..buckets.len()).filter(|&bucket| stored(bucket)).map(|bucket| {
                let start = homes.bucket(bucket, Lane::Weights).start;
                start..start + layout.shard_len(bucket, rank) * buckets[bucket].dtype.size()
            });
            let file = DiskFile::create(folder, weight_size, &used.collect::<Vec<_>>())?;
            homes.weight_file = Some(Arc::new(file));
        }
        if let Some(folder) = folder(&settings.offload_optimizer) {
            let mut used = Vec::new();
            for (index, bucket) in buckets.iter().enumerate() {
                let most = bucket.params.iter().filter_map(|&param| moments[param]).max();
                let Some(most) = most else { continue };
                let first = if bucket.dtype == Dtype::F32 { Lane::Grads } else { Lane::Masters };
                let lanes = &Lane::ALL[first as usize..=Lane::Grads as usize + most];
                used.extend(
                    lanes.iter().map(|&lane| homes.in_file(lane, homes.bucket(index, lane))),
                );
            }
            used.sort_by_key(|range| range.start);
            homes.state_file = Some(Arc::new(DiskFile::create(&folder, 4 * state_size, &used)?));
        }
        Ok(homes)
    }

    pub(super) fn size(&self, lane: Lane) -> usize {
        self.sizes[usize::from(lane != Lane::Weights)]
    }

    pub(super) fn has_files(&self) -> bool {
        self.weight_file.is_some() || self.state_file.is_some()
    }

    pub(super) fn is_viewed(&self, bucket: usize) -> bool {
        self.views && self.layout.buckets[bucket].kept
    }

    /// The format of `param`'s elements in `lane`.
    pub(super) fn dtype(&self, param: usize, lane: Lane) -> Dtype {
        if lane == Lane::Weights { self.layout.params[param].dtype } else { Dtype::F32 }
    }

    /// Where this rank's shard of `bucket` is in `lane`.
    pub(super) fn bucket(&self, bucket: usize, lane: Lane) -> Range<usize> {
        self.buckets[usize::from(lane != Lane::Weights)][bucket].clone()
    }

    /// Where `rank`'s piece of `param` is in that rank's `lane`. For another rank, only its weights.
    pub(super) fn piece(&self, param: usize, lane: Lane, rank: usize) -> Range<usize> {
        let (place, piece) = (self.layout.places[param], self.layout.piece(param, rank));
        let gathered = lane == Lane::Weights && self.is_viewed(place.bucket);
        let at = if gathered { place.offset + piece.range.start } else { piece.at };
        let size = self.dtype(param, lane).size();
        let at = at + self.bucket(place.bucket, lane).start / size;
        in_bytes(&(at..at + piece.range.len()), size)
    }

    /// Where the `elements` of this rank's piece of `param` are in `lane`.
    pub(super) fn part(&self, param: usize, lane: Lane, elements: &Range<usize>) -> Range<usize> {
        let start = self.piece(param, lane, self.rank).start;
        let bytes = in_bytes(elements, self.dtype(param, lane).size());
        start + bytes.start..start + bytes.end
    }

    /// The place on disk of some `bytes` of `bucket` in `lane`, if they are not in memory.
    pub(super) fn extent(&self, bucket: usize, lane: Lane, bytes: Range<usize>) -> Option<Extent> {
        Some(Extent {
            file: Arc::clone(self.file(bucket, lane)?),
            bytes: self.in_file(lane, bytes),
        })
    }

    /// The file that has `bucket`'s part of `lane`, if that is not in memory.
    pub(super) fn file(&self, bucket: usize, lane: Lane) -> Option<&Arc<DiskFile>> {
        match lane {
            Lane::Weights if self.layout.buckets[bucket].kept => None,
            Lane::Weights => self.weight_file.as_ref(),
            _ => self.state_file.as_ref(),
        }
    }

    /// Where some `bytes` of `lane` are in its file.
    pub(super) fn in_file(&self, lane: Lane, bytes: Range<usize>) -> Range<usize> {
        let start = (lane as usize).saturating_sub(1) * self.size(lane);
        start + bytes.start..start + bytes.end
    }
}

/// Gives each bucket `size(bucket)` aligned bytes, and returns them with their total. The `idle` ones
/// come last, so that huge pages don't drag in their room.
fn place(
    buckets: usize,
    idle: impl Fn(usize) -> bool,
    size: impl Fn(usize) -> usize,
) -> (Vec<Range<usize>>, usize) {
    let mut order: Vec<usize> = (0..buckets).collect();
    order.sort_by_key(|&bucket| idle(bucket));
    let (mut homes, mut end) = (vec![0..0; buckets], 0);
    for bucket in order {
        homes[bucket] = end..end + size(bucket);
        end = homes[bucket].end.next_multiple_of(ALIGN);
    }
    (homes, end.max(ALIGN))
}
