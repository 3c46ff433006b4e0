//! One kind of state of all buckets, in memory or in a file.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

use zeroshard_comm::{Alias, DiskFile, Memory, PeerMemory, Result};
use zeroshard_kernels::{Dtype, Floats};

use super::chunks;
use super::stream::CHUNK;
use crate::layout::ALIGN;
use crate::sync::lock;

/// Where some bytes of state are, for a tensor library to view or to read and write.
#[derive(Clone, Debug)]
pub enum Region {
    /// In this memory.
    Memory(Alias, Range<usize>),
    /// In this file.
    Disk(Arc<DiskFile>, Range<usize>),
}

/// Some stored elements to read, of this rank or of another.
pub(crate) enum Source<'a> {
    Memory(&'a [u8]),
    Peer(&'a PeerMemory, Range<usize>),
    Disk(&'a DiskFile, Range<usize>),
}

impl Source<'_> {
    /// Fills `target` from the source's byte `at` on.
    pub fn read(&self, at: usize, target: &mut [u8]) -> Result<()> {
        match self {
            Source::Memory(bytes) => target.copy_from_slice(&bytes[at..at + target.len()]),
            // SAFETY: owners write shards only in calls of all ranks, which a round fences on both sides.
            Source::Peer(memory, bytes) => unsafe { memory.read(bytes.start + at, target) },
            Source::Disk(file, bytes) => file.read(bytes.start + at, target)?,
        }
        Ok(())
    }

    /// Shows `look` the elements, in parts if they must be copied, each with its place among them.
    pub fn in_parts(self, dtype: Dtype, mut look: impl FnMut(usize, Floats<'_>)) -> Result<()> {
        let len = match &self {
            Source::Memory(bytes) => {
                look(0, Floats::new(dtype, bytes));
                return Ok(());
            }
            Source::Peer(_, bytes) | Source::Disk(_, bytes) => bytes.len() / dtype.size(),
        };
        let mut scratch = vec![0f32; len.min(CHUNK)];
        for part in chunks(len, CHUNK) {
            let copy = &mut bytemuck::cast_slice_mut(&mut scratch)[..part.len() * dtype.size()];
            self.read(part.start * dtype.size(), copy)?;
            look(part.start, Floats::new(dtype, copy));
        }
        Ok(())
    }
}

/// A buffer's bytes in a file.
pub(super) struct Extent {
    pub file: Arc<DiskFile>,
    pub bytes: Range<usize>,
    /// The process whose other buffers are in the file too, so that closing it won't free this one's
    /// space. A forked child shares the file, and must neither add to it nor free any of it.
    pool: Option<u32>,
}

impl Extent {
    /// Unless other ranks are to read it, all that a process offloads to a folder is in one file.
    /// `zero.Init` makes a store for each parameter, and a file for each would be too many.
    pub fn new(folder: &Path, len: usize, used: &[Range<usize>], pooled: bool) -> Result<Self> {
        static FILES: Mutex<BTreeMap<(u32, PathBuf), Weak<DiskFile>>> = Mutex::new(BTreeMap::new());
        let (mut files, pool) = (lock(&FILES), pooled.then(std::process::id));
        let key = pool.map(|process| (process, folder.to_owned()));
        let file = match key.as_ref().and_then(|key| files.get(key)?.upgrade()) {
            Some(file) => file,
            None => Arc::new(DiskFile::create(folder)?),
        };
        files.extend(key.map(|key| (key, Arc::downgrade(&file))));
        Ok(Self { bytes: file.append(len, used)?, file, pool })
    }
}

impl Drop for Extent {
    fn drop(&mut self) {
        if self.pool == Some(std::process::id()) {
            self.file.discard(&self.bytes);
        }
    }
}

/// It has space for every bucket. Untouched pages and blocks cost nothing, so a frozen bucket has no
/// state until its first gradient.
pub(super) struct Buffer {
    pub memory: Memory,
    pub extent: Option<Extent>,
    /// The other ranks' memory and every rank's file, by rank. They are empty unless it is shared.
    pub peers: Vec<Option<PeerMemory>>,
    pub files: Vec<DiskFile>,
    /// Each bucket's bytes, and whether they are in the extent.
    pub buckets: Vec<(Range<usize>, bool)>,
}

impl Buffer {
    /// Gives each bucket its `sizes` of aligned bytes, and returns them with their total. The `idle`
    /// ones come last, so that huge pages don't drag them in.
    pub fn place(sizes: &[usize], idle: impl Fn(usize) -> bool) -> (Vec<Range<usize>>, usize) {
        let mut order: Vec<usize> = (0..sizes.len()).collect();
        order.sort_by_key(|&bucket| idle(bucket));
        let (mut places, mut end) = (vec![0..0; sizes.len()], 0);
        for bucket in order {
            places[bucket] = end..end + sizes[bucket];
            end = places[bucket].end.next_multiple_of(ALIGN);
        }
        (places, end.max(ALIGN))
    }

    /// Where some `bytes` of `bucket` are in a file, if they are not in memory.
    pub fn on_disk(
        &self,
        bucket: usize,
        bytes: &Range<usize>,
    ) -> Option<(&Arc<DiskFile>, Range<usize>)> {
        let extent = self.extent.as_ref().filter(|_| self.buckets[bucket].1)?;
        Some((&extent.file, extent.bytes.start + bytes.start..extent.bytes.start + bytes.end))
    }

    pub fn region(&self, bucket: usize, bytes: Range<usize>) -> Region {
        match self.on_disk(bucket, &bytes) {
            Some((file, bytes)) => Region::Disk(Arc::clone(file), bytes),
            None => Region::Memory(self.memory.alias(), bytes),
        }
    }
}
