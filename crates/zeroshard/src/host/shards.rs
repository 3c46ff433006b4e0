//! One rank's weights, masters, gradients and moments, in host memory or on disk.

use std::ops::Range;

use zeroshard_comm::{Alias, DiskFile, Memory, Result};
use zeroshard_kernels::{Cpu, Dtype, Floats, FloatsMut};

use super::homes::{Extent, Homes, Lane};
use super::rounds;
use super::stream::{CHUNK, Stream};
use crate::executor::{Setup, Slot};

/// Some bytes of [`Shards`], for a tensor library to view.
pub struct Region {
    /// The memory that they are in.
    pub memory: Alias,
    /// Where in it they are.
    pub bytes: Range<usize>,
}

/// Some stored elements, of this rank or of another.
pub(super) enum Source<'a> {
    Memory(&'a [u8]),
    Disk(&'a DiskFile, Range<usize>),
}

impl Source<'_> {
    pub fn copy_to(self, target: &mut [u8]) -> Result<()> {
        match self {
            Source::Memory(bytes) => target.copy_from_slice(bytes),
            Source::Disk(file, bytes) => file.read(bytes.start, target)?,
        }
        Ok(())
    }

    /// Shows `look` the elements, in parts if they are on disk, each with its place among them.
    pub fn in_parts(self, dtype: Dtype, mut look: impl FnMut(usize, Floats<'_>)) -> Result<()> {
        match self {
            Source::Memory(bytes) => look(0, Floats::new(dtype, bytes)),
            Source::Disk(file, bytes) => {
                let len = bytes.len() / dtype.size();
                let mut room = vec![0f32; len.min(CHUNK)];
                for part in rounds(len, CHUNK) {
                    let room =
                        &mut bytemuck::cast_slice_mut(&mut room)[..part.len() * dtype.size()];
                    file.read(bytes.start + part.start * dtype.size(), room)?;
                    look(part.start, Floats::new(dtype, room));
                }
            }
        }
        Ok(())
    }
}

/// The buffers of one engine on one rank.
pub struct Shards {
    pub(super) homes: Homes,
    /// By lane. The room of what is on disk is never touched.
    pub(super) memories: [Memory; Lane::ALL.len()],
    pub(super) stream: Stream,
    /// Which buckets are trained, and so have their state.
    active: Vec<bool>,
}

impl Shards {
    /// Reserves the buffers. `weights` allocates the given number of bytes for the weights.
    pub fn new(setup: &Setup<'_>, weights: impl FnOnce(usize) -> Result<Memory>) -> Result<Self> {
        let homes = setup.homes.clone();
        let state = || Memory::zeroed(homes.size(Lane::Masters));
        Ok(Self {
            memories: [weights(homes.size(Lane::Weights))?, state()?, state()?, state()?, state()?],
            homes,
            stream: Stream::new()?,
            active: setup.layout.buckets.iter().map(|bucket| !bucket.frozen).collect(),
        })
    }

    /// The weights that are in memory.
    pub(super) fn weights_mut(&mut self) -> &mut [u8] {
        self.memories[Lane::Weights as usize].bytes_mut()
    }

    fn has_master(&self, param: usize) -> bool {
        let layout = &self.homes.layout;
        layout.params[param].dtype != Dtype::F32 && self.active[layout.places[param].bucket]
    }

    fn lane(&self, param: usize, slot: Slot) -> Lane {
        match slot {
            Slot::Weight if self.has_master(param) => Lane::Masters,
            Slot::Weight => Lane::Weights,
            Slot::Grad => Lane::Grads,
            Slot::Moment(index) => Lane::MOMENTS[index],
        }
    }

    /// The elements of this rank's piece of `param`.
    pub(super) fn len(&self, param: usize) -> usize {
        self.homes.layout.piece(param, self.homes.rank).range.len()
    }

    /// Gives a frozen bucket its state.
    pub fn activate(&mut self, bucket: usize) -> Result<()> {
        if self.active[bucket] || self.homes.layout.buckets[bucket].dtype == Dtype::F32 {
            self.active[bucket] = true;
            return Ok(());
        }
        for param in self.homes.layout.buckets[bucket].params.clone() {
            let weights = self.read(param, Slot::Weight)?;
            self.store(param, Lane::Masters, 0, weights.as_slice().into())?;
        }
        self.active[bucket] = true;
        Ok(())
    }

    /// This rank's piece of `param` as it is stored, if that is in memory.
    pub fn view(&self, param: usize, slot: Slot) -> Option<Floats<'_>> {
        let lane = self.lane(param, slot);
        match self.source(param, lane, &(0..self.len(param))) {
            Source::Memory(bytes) => Some(Floats::new(self.homes.dtype(param, lane), bytes)),
            Source::Disk(..) => None,
        }
    }

    /// Where this rank's piece of `param` is. It must be in memory.
    pub fn region(&self, param: usize, slot: Slot) -> Region {
        let lane = self.lane(param, slot);
        let bytes = self.homes.piece(param, lane, self.homes.rank);
        Region { memory: self.memories[lane as usize].alias(), bytes }
    }

    /// Where `bucket`'s weights in the compute dtype are, and where its summed gradients are, unless
    /// they have [extents](Self::bucket_extents).
    pub fn bucket_regions(&self, bucket: usize) -> [Region; 2] {
        [Lane::Weights, Lane::Grads].map(|lane| Region {
            memory: self.memories[lane as usize].alias(),
            bytes: self.homes.bucket(bucket, lane),
        })
    }

    /// Where `bucket`'s weights and its summed gradients are, if they are on disk.
    pub fn bucket_extents(&self, bucket: usize) -> [Option<Extent>; 2] {
        [Lane::Weights, Lane::Grads]
            .map(|lane| self.homes.extent(bucket, lane, self.homes.bucket(bucket, lane)))
    }

    /// Some `elements` of this rank's piece of `param`, to read.
    pub(super) fn source(&self, param: usize, lane: Lane, elements: &Range<usize>) -> Source<'_> {
        let bytes = self.homes.part(param, lane, elements);
        match self.homes.file(self.homes.layout.places[param].bucket, lane) {
            Some(file) => Source::Disk(file, self.homes.in_file(lane, bytes)),
            None => Source::Memory(&self.memories[lane as usize].bytes()[bytes]),
        }
    }

    /// Lets `change` write some `elements` of this rank's piece of `param`. On disk they come in
    /// parts, each with its place among them, and if they are `fresh` without their old values.
    pub(super) fn modify(
        &mut self,
        (param, lane): (usize, Lane),
        elements: &Range<usize>,
        fresh: bool,
        mut change: impl FnMut(Range<usize>, &mut [u8]),
    ) -> Result<()> {
        let bytes = self.homes.part(param, lane, elements);
        let bucket = self.homes.layout.places[param].bucket;
        let Some(Extent { file, bytes }) = self.homes.extent(bucket, lane, bytes.clone()) else {
            change(0..elements.len(), &mut self.memories[lane as usize].bytes_mut()[bytes]);
            return Ok(());
        };
        let size = self.homes.dtype(param, lane).size();
        rounds(elements.len(), CHUNK).try_for_each(|part| {
            let start = bytes.start + part.start * size;
            let room = &mut self.stream.scratch()[..part.len() * size];
            if !fresh {
                file.read(start, room)?;
            }
            change(part, room);
            file.write(start, room)
        })
    }

    /// This rank's piece of `param`, in fp32.
    pub fn read(&self, param: usize, slot: Slot) -> Result<Vec<f32>> {
        let (lane, mut values) = (self.lane(param, slot), vec![0.0; self.len(param)]);
        let source = self.source(param, lane, &(0..values.len()));
        source.in_parts(self.homes.dtype(param, lane), |at, part| {
            Cpu::best().cast(part, (&mut values[at..at + part.numel()]).into());
        })?;
        Ok(values)
    }

    /// The largest magnitude in this rank's piece of `param`, in the compute dtype.
    pub fn amax(&self, param: usize) -> Result<f32> {
        let (source, mut bits) = (self.source(param, Lane::Weights, &(0..self.len(param))), 0);
        // Magnitudes are in the order of their bits, with NaN above all.
        source.in_parts(self.homes.layout.params[param].dtype, |_, part| {
            bits = Cpu::best().amax(part).to_bits().max(bits);
        })?;
        Ok(f32::from_bits(bits))
    }

    /// Overwrites this rank's piece of `param`.
    pub fn write(&mut self, param: usize, slot: Slot, piece: Floats<'_>) -> Result<()> {
        assert_eq!(piece.numel(), self.len(param));
        self.write_at(param, slot, 0, piece)
    }

    /// Overwrites a part of this rank's piece of `param`, from the piece's element `at` on.
    pub(crate) fn write_at(
        &mut self,
        param: usize,
        slot: Slot,
        at: usize,
        values: Floats<'_>,
    ) -> Result<()> {
        let lane = self.lane(param, slot);
        if lane == Lane::Masters {
            self.store(param, Lane::Weights, at, values)?;
        }
        self.store(param, lane, at, values)
    }

    fn store(&mut self, param: usize, lane: Lane, at: usize, values: Floats<'_>) -> Result<()> {
        let (dtype, end) =
            (self.homes.dtype(param, lane), self.len(param).min(at + values.numel()));
        self.modify((param, lane), &(at..end), true, |part, room| {
            Cpu::best().cast(values.slice(part), FloatsMut::new(dtype, room));
        })
    }
}
