//! A rank's named, typed state on the host: in memory, or on disk.
//!
//! May import: `config`, `layout`, `numerics`.

mod buffer;
mod peers;
mod state;
mod stream;
mod update;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use zeroshard_comm::{Memory, Result};
use zeroshard_kernels::{CODE_BLOCK, Cpu, Dtype, Floats, Format, MOMENTS};

pub use self::buffer::Region;
pub(crate) use self::buffer::Source;
use self::buffer::{Buffer, Extent};
pub(crate) use self::state::State;
pub use self::state::{GRAD, MASTER, WEIGHT};
pub(crate) use self::stream::STREAM_BYTES;
use self::stream::{CHUNK, Stream};
use crate::config::{Offload, Settings};
use crate::layout::Layout;
use crate::numerics::Updater;

/// How a store's weights are used from outside.
#[derive(Clone, Copy)]
pub(crate) struct Access {
    /// Whether the model computes on the kept buckets, which are then stored gathered.
    pub views: bool,
    /// Whether other ranks read them.
    pub shared: bool,
    /// Whether they may also read the masters and moments, to rescue them.
    pub rescued: bool,
    /// Whether the model is on an accelerator, so that a forked process has no use for any state.
    pub on_accelerator: bool,
}

/// The state of one engine on one rank.
pub(crate) struct Store {
    pub layout: Arc<Layout>,
    pub rank: usize,
    access: Access,
    /// With `nvme`, the folder of the sharded weights, and that of all other state.
    folders: [Option<PathBuf>; 2],
    buffers: BTreeMap<&'static str, Buffer>,
    stream: Stream,
    /// Which buckets are trained, and so have their masters.
    active: Vec<bool>,
}

impl Store {
    /// Makes the buffers, and takes the disk space, for the state that the parameters start with.
    /// Other state gets its buffer when it is first written.
    pub fn new(
        layout: &Arc<Layout>,
        rank: usize,
        settings: &Settings,
        updaters: &[Option<&Updater>],
        access: Access,
    ) -> Result<Self> {
        let folders = [&settings.offload_param, &settings.offload_optimizer].map(|to| match to {
            Offload::Nvme { path } => Some(path.clone()),
            _ => None,
        });
        let active = layout.buckets.iter().map(|bucket| !bucket.frozen).collect();
        let (buffers, stream) = (BTreeMap::new(), Stream::new()?);
        let mut store =
            Self { layout: Arc::clone(layout), rank, access, folders, buffers, stream, active };
        let mut used = BTreeMap::<_, Vec<bool>>::new();
        for ((param, place), &updater) in layout.params.iter().zip(&layout.places).zip(updaters) {
            for State { name, .. } in State::all(param, updater, layout.moments) {
                let unused = || vec![false; layout.buckets.len()];
                used.entry(name).or_insert_with(unused)[place.bucket] = true;
            }
        }
        store.add(WEIGHT, |_| true)?;
        used.into_iter().try_for_each(|(name, used)| store.add(name, |bucket| used[bucket]))?;
        // Ranks can share a buffer only together, so not when one of them first needs it.
        let mut later = MOMENTS.into_iter().chain([MASTER]).filter(|_| access.rescued);
        later.try_for_each(|name| store.add(name, |_| false))?;
        Ok(store)
    }

    /// Makes the buffer `name` unless it exists, with disk space for the buckets that are `used`.
    fn add(&mut self, name: &'static str, used: impl Fn(usize) -> bool) -> Result<()> {
        if self.buffers.contains_key(name) {
            return Ok(());
        }
        let (layout, is_weight) = (&self.layout, name == WEIGHT);
        let buckets = || 0..layout.buckets.len();
        let folder = &self.folders[usize::from(!is_weight)];
        let on_disk =
            |bucket: usize| folder.is_some() && !(is_weight && layout.buckets[bucket].kept);
        let bytes = |bucket: usize, len: usize| match self
            .format(layout.buckets[bucket].params[0], name)
        {
            codes @ Format::Codes { .. } => codes.bytes(CODE_BLOCK * layout.buckets[bucket].blocks),
            floats => floats.bytes(len),
        };
        let is_shared = self.access.shared && is_weight || self.access.rescued;
        // What is shared is laid out alike on every rank, so that each can find the others'.
        let len = |bucket: usize| match is_weight {
            true if self.is_viewed(bucket) => layout.buckets[bucket].gathered_len,
            true => layout.buckets[bucket].shard_len,
            false if is_shared => layout.buckets[bucket].shard_len,
            false => layout.shard_len(bucket, self.rank),
        };
        let sizes: Vec<_> = buckets().map(|bucket| bytes(bucket, len(bucket))).collect();
        let idle = |bucket| if is_weight { on_disk(bucket) } else { !used(bucket) };
        let (places, total) = Buffer::place(&sizes, idle);
        let reserved = buckets().filter(|&bucket| on_disk(bucket) && used(bucket)).map(|bucket| {
            let start = places[bucket].start;
            start..start + bytes(bucket, layout.shard_len(bucket, self.rank))
        });
        let (reserved, pooled) = (Vec::from_iter(reserved), !is_shared);
        let extent = folder.as_ref().map(|folder| Extent::new(folder, total, &reserved, pooled));
        let (extent, buckets) =
            (extent.transpose()?, places.into_iter().zip(buckets().map(on_disk)));
        let (memory, peers, files) = (Memory::zeroed(total)?, Vec::new(), Vec::new());
        let buffer = Buffer { extent, buckets: buckets.collect(), memory, peers, files };
        if self.access.on_accelerator {
            buffer.memory.hide_from_forks();
        }
        self.buffers.insert(name, buffer);
        Ok(())
    }

    /// Whether the model computes on this store's copy of `bucket`.
    pub fn is_viewed(&self, bucket: usize) -> bool {
        self.access.views && self.layout.buckets[bucket].kept
    }

    /// Gives a frozen bucket its masters.
    pub fn activate(&mut self, bucket: usize) -> Result<()> {
        if !self.active[bucket] && self.layout.buckets[bucket].dtype != Dtype::F32 {
            for param in self.layout.buckets[bucket].params.clone() {
                let weights = self.read(param, WEIGHT)?;
                self.cast_into(param, MASTER, 0, weights.as_slice().into())?;
            }
        }
        self.active[bucket] = true;
        Ok(())
    }

    /// The buffer that `name` leads to for `param`.
    fn resolve(&self, param: usize, name: &'static str) -> &'static str {
        let is_16_bit = self.layout.params[param].dtype != Dtype::F32;
        let has_master = is_16_bit && self.active[self.layout.places[param].bucket];
        if name == MASTER && !has_master { WEIGHT } else { name }
    }

    pub fn format(&self, param: usize, name: &'static str) -> Format {
        State::of(&self.layout.params[param], name, self.layout.moments).format
    }

    /// The elements of this rank's piece of `param`.
    fn len(&self, param: usize) -> usize {
        self.layout.piece(param, self.rank).range.len()
    }

    /// Where some `elements` of `rank`'s piece of `param` are in that rank's buffer. For another
    /// rank, that holds only if the buffer is shared.
    pub fn bytes(
        &self,
        param: usize,
        name: &'static str,
        rank: usize,
        elements: &Range<usize>,
    ) -> Range<usize> {
        let (place, piece) = (self.layout.places[param], self.layout.piece(param, rank));
        let gathered = name == WEIGHT && self.is_viewed(place.bucket);
        let format = self.format(param, name);
        let at = match format {
            Format::Codes { .. } => CODE_BLOCK * self.layout.first_block(param, rank),
            _ if gathered => place.offset + piece.range.start,
            _ => piece.at,
        };
        let (start, span) = (
            self.buffers[name].buckets[place.bucket].0.start,
            format.span(&(at + elements.start..at + elements.end)),
        );
        // An empty piece may start past the end of its shard.
        if elements.is_empty() { start..start } else { start + span.start..start + span.end }
    }

    /// Where this rank's shard of `bucket` is in the buffer `name`.
    pub fn region(&mut self, bucket: usize, name: &'static str) -> Result<Region> {
        let name = self.resolve(self.layout.buckets[bucket].params[0], name);
        self.add(name, |_| false)?;
        let buffer = &self.buffers[name];
        Ok(buffer.region(bucket, buffer.buckets[bucket].0.clone()))
    }

    /// Some `elements` of this rank's piece of `param`, to read. The buffer must exist.
    pub fn source(&self, param: usize, name: &'static str, elements: &Range<usize>) -> Source<'_> {
        self.source_of(self.rank, (param, name), elements)
    }

    /// Lets `change` write some `elements` of this rank's piece of `param`. On disk they come in
    /// parts, each with its place among them, and if they are `fresh` without their old values.
    pub fn modify(
        &mut self,
        (param, name): (usize, &'static str),
        elements: &Range<usize>,
        fresh: bool,
        mut change: impl FnMut(Range<usize>, &mut [u8]),
    ) -> Result<()> {
        self.add(name, |_| false)?;
        let (bytes, format) =
            (self.bytes(param, name, self.rank, elements), self.format(param, name));
        let buffer = self.buffers.get_mut(name).expect("it was just added");
        let Some((file, bytes)) = buffer.on_disk(self.layout.places[param].bucket, &bytes) else {
            change(0..elements.len(), &mut buffer.memory.bytes_mut()[bytes]);
            return Ok(());
        };
        chunks(elements.len(), CHUNK).try_for_each(|part| {
            let start = bytes.start + format.bytes(part.start);
            let copy = &mut self.stream.scratch()[..format.bytes(part.len())];
            if !fresh {
                file.read(start, copy)?;
            }
            change(part, copy);
            file.write(start, copy)
        })
    }

    /// This rank's piece of `param` as it is stored, if that is as floats in memory.
    pub fn view(&self, param: usize, name: &'static str) -> Option<Floats<'_>> {
        let name = *self.buffers.get_key_value(self.resolve(param, name))?.0;
        match (self.source(param, name, &(0..self.len(param))), self.format(param, name)) {
            (Source::Memory(bytes), Format::Floats(dtype)) => Some(Floats::new(dtype, bytes)),
            _ => None,
        }
    }

    /// This rank's piece of `param`, in fp32. State that was never written is zero.
    pub fn read(&self, param: usize, name: &'static str) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.len(param)];
        self.read_into((param, name), 0, &mut values).map(|()| values)
    }

    /// The same for some `values` of the piece, from its element `first` on.
    pub fn read_into(
        &self,
        (param, name): (usize, &'static str),
        first: usize,
        values: &mut [f32],
    ) -> Result<()> {
        let name = self.resolve(param, name);
        if !self.buffers.contains_key(name) {
            values.fill(0.0);
            return Ok(());
        }
        let format = self.format(param, name);
        let elements = format.block_start(first)..first + values.len();
        let source = self.source(param, name, &elements);
        if let Format::Floats(dtype) = format {
            return source.in_parts(dtype, |at, part| {
                Cpu::best().cast(part, (&mut values[at..at + part.numel()]).into());
            });
        }
        let (mut codes, mut all) =
            (vec![0; format.bytes(elements.len())], vec![0.0; elements.len()]);
        source.read(0, &mut codes)?;
        Cpu::best().decode(format, &codes, &mut all);
        values.copy_from_slice(&all[first - elements.start..]);
        Ok(())
    }

    /// The whole of a weight that the model [views](Self::is_viewed), in fp32.
    pub fn replica(&self, param: usize) -> Vec<f32> {
        let (spec, place) = (&self.layout.params[param], self.layout.places[param]);
        let (buffer, size) = (&self.buffers[WEIGHT], spec.dtype.size());
        let start = buffer.buckets[place.bucket].0.start + place.offset * size;
        let mut values = vec![0.0; spec.numel()];
        let bytes = &buffer.memory.bytes()[start..][..values.len() * size];
        Cpu::best().cast(Floats::new(spec.dtype, bytes), values.as_mut_slice().into());
        values
    }

    /// The largest magnitude in this rank's piece of `param`, in the compute dtype.
    pub fn amax(&self, param: usize) -> Result<f32> {
        let (source, mut bits) = (self.source(param, WEIGHT, &(0..self.len(param))), 0);
        // Magnitudes are in the order of their bits, with NaN above all.
        source.in_parts(self.layout.params[param].dtype, |_, part| {
            bits = Cpu::best().amax(part).to_bits().max(bits);
        })?;
        Ok(f32::from_bits(bits))
    }

    /// Overwrites this rank's piece of `param` from its element `at` on, which for codes must start a
    /// block. Weights follow a master.
    pub fn write(
        &mut self,
        param: usize,
        name: &'static str,
        at: usize,
        values: Floats<'_>,
    ) -> Result<()> {
        let name = self.resolve(param, name);
        if name == MASTER {
            self.cast_into(param, WEIGHT, at, values)?;
        }
        self.cast_into(param, name, at, values)
    }

    fn cast_into(
        &mut self,
        param: usize,
        name: &'static str,
        at: usize,
        values: Floats<'_>,
    ) -> Result<()> {
        let (format, end) = (self.format(param, name), self.len(param).min(at + values.numel()));
        self.modify((param, name), &(at..end), true, |part, target| {
            Cpu::best().encode(format, values.slice(part), target);
        })
    }
}

/// Cuts `len` elements into chunks of at most `most`.
pub(crate) fn chunks(len: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(most).map(move |start| start..len.min(start + most))
}
