//! One rank's weights, masters, gradients and moments, in host memory or on disk.

use std::ops::Range;

use zeroshard_comm::{Alias, Memory, Result};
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

    fn extent(&self, param: usize, lane: Lane, bytes: &Range<usize>) -> Option<Extent> {
        self.homes.extent(self.homes.layout.places[param].bucket, lane, bytes.clone())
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
        let bytes = self.homes.piece(param, lane, self.homes.rank);
        self.extent(param, lane, &bytes).is_none().then(|| {
            Floats::new(self.homes.dtype(param, lane), &self.memories[lane as usize].bytes()[bytes])
        })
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

    /// Copies some `elements` of this rank's piece of `param` as they are stored.
    pub(super) fn copy_out(
        &self,
        param: usize,
        lane: Lane,
        elements: &Range<usize>,
        target: &mut [u8],
    ) -> Result<()> {
        let bytes = self.homes.part(param, lane, elements);
        match self.extent(param, lane, &bytes) {
            Some(Extent { file, bytes }) => file.read(bytes.start, target)?,
            None => target.copy_from_slice(&self.memories[lane as usize].bytes()[bytes]),
        }
        Ok(())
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
        let Some(Extent { file, bytes }) = self.extent(param, lane, &bytes) else {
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
    pub fn read(&mut self, param: usize, slot: Slot) -> Result<Vec<f32>> {
        let (lane, mut values) = (self.lane(param, slot), vec![0.0; self.len(param)]);
        let dtype = self.homes.dtype(param, lane);
        let bytes = self.homes.piece(param, lane, self.homes.rank);
        let Some(Extent { file, bytes }) = self.extent(param, lane, &bytes) else {
            let stored = Floats::new(dtype, &self.memories[lane as usize].bytes()[bytes]);
            Cpu::best().cast(stored, values.as_mut_slice().into());
            return Ok(values);
        };
        for (start, part) in bytes.step_by(CHUNK * dtype.size()).zip(values.chunks_mut(CHUNK)) {
            let room = &mut self.stream.scratch()[..part.len() * dtype.size()];
            file.read(start, room)?;
            Cpu::best().cast(Floats::new(dtype, room), part.into());
        }
        Ok(values)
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
