//! One rank's file: safetensors whose last tensor is a checksum for each block of the others.
//!
//! The manifest's seal covers the header and that table, so any range can be verified by reading
//! little more than the range.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use safetensors::tensor::{Metadata, TensorInfo};
use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

use super::disk::{self, NewFile, damaged, unreadable};
use super::manifest::Seal;
use super::{Meter, TensorType};
use crate::error::{Error, Result};

const BLOCK: usize = 1 << 18;
const TABLE: &str = "checksums";

/// The longest header that the safetensors library reads.
const MOST_HEADER: usize = 100_000_000;

/// What a tensor of a rank's file is. It leads the tensor's name.
#[derive(Clone, Copy, Debug)]
pub enum Kind<'a> {
    Weight,
    /// The optimizer's tensor of this name.
    State(&'a str),
    /// A window's summed gradient.
    Grad,
    Buffer,
    Shared,
    PerRank,
    File,
}

impl Kind<'_> {
    pub fn name(self, of: &str) -> String {
        match self {
            Kind::Weight => format!("weight:{of}"),
            Kind::State(key) => format!("optimizer:{key}:{of}"),
            Kind::Grad => format!("grad:{of}"),
            Kind::Buffer => format!("buffer:{of}"),
            Kind::Shared => format!("shared:{of}"),
            Kind::PerRank => format!("rank:{of}"),
            Kind::File => format!("file:{of}"),
        }
    }
}

/// A tensor that is about to be written.
#[derive(Clone, Debug)]
pub struct Entry {
    pub name: String,
    pub dtype: TensorType,
    pub shape: Vec<usize>,
}

impl Entry {
    /// Its bytes. A shape that overflows gives a length that no tensor has.
    pub fn bytes(&self) -> usize {
        self.shape.iter().fold(self.dtype.bitsize(), |bits, &len| bits.saturating_mul(len)) / 8
    }

    /// Sorting by this aligns every tensor in its file, which readers that map the file need.
    pub fn order(&self) -> impl Ord + use<> {
        std::cmp::Reverse(self.dtype.bitsize())
    }

    pub fn check(&self, bytes: &[u8]) -> Result<()> {
        let Self { name, dtype, shape } = self;
        if self.bytes() == bytes.len() {
            return Ok(());
        }
        Err(Error::Usage(format!(
            "{name} has {} bytes, which is not a {dtype} tensor of shape {shape:?}; pass all its \
             elements",
            bytes.len()
        )))
    }
}

/// The start of a safetensors file that holds `entries` in this order.
pub fn header(entries: &[Entry]) -> Result<Vec<u8>> {
    let refuse = |cause: String| Error::Usage(format!("the tensors can't be saved: {cause}"));
    let (mut names, mut end) = (HashSet::from(["__metadata__"]), 0_usize);
    let mut tensors = Vec::new();
    for entry @ Entry { name, dtype, shape } in entries {
        if !names.insert(name) {
            return Err(refuse(format!("the name {name:?} is taken; rename one")));
        }
        let data_offsets = (end, end.saturating_add(entry.bytes()));
        end = data_offsets.1;
        let info = TensorInfo { dtype: *dtype, shape: shape.clone(), data_offsets };
        tensors.push((name.clone(), info));
    }
    // Without this mark, transformers doesn't take the file for PyTorch's.
    let marks = HashMap::from([("format".into(), "pt".into())]);
    let metadata = Metadata::new(Some(marks), tensors).map_err(|e| refuse(e.to_string()))?;
    let mut json = serde_json::to_vec(&metadata).map_err(|e| refuse(e.to_string()))?;
    json.resize(json.len().next_multiple_of(8), b' ');
    if json.len() > MOST_HEADER {
        return Err(refuse("their names exceed 100 MB; save fewer".into()));
    }
    Ok([&(json.len() as u64).to_le_bytes()[..], &json].concat())
}

/// Writes the bytes of a file's entries, in their order.
pub struct ShardWriter {
    file: NewFile,
    meter: Meter,
    block: Xxh3Default,
    /// The bytes that the current block still lacks.
    left: usize,
    table: Vec<u8>,
}

impl ShardWriter {
    pub fn create(path: PathBuf, mut entries: Vec<Entry>, meter: Meter) -> Result<Self> {
        let blocks = entries.iter().map(Entry::bytes).sum::<usize>().div_ceil(BLOCK);
        entries.push(Entry { name: TABLE.into(), dtype: TensorType::U8, shape: vec![blocks, 8] });
        let header = header(&entries)?;
        let mut file = NewFile::create(path)?;
        file.write(&header)?;
        Ok(Self { file, meter, block: Xxh3Default::new(), left: BLOCK, table: Vec::new() })
    }

    pub fn write(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            let part;
            (part, bytes) = bytes.split_at(bytes.len().min(self.left));
            self.block.update(part);
            self.file.write(part)?;
            self.meter.add(part.len());
            self.left -= part.len();
            if self.left == 0 {
                self.end_block();
            }
        }
        Ok(())
    }

    fn end_block(&mut self) {
        self.table.extend(std::mem::take(&mut self.block).digest().to_le_bytes());
        self.left = BLOCK;
    }

    pub fn finish(mut self) -> Result<()> {
        if self.left < BLOCK {
            self.end_block();
        }
        self.file.write(&self.table)?;
        self.file.finish()
    }
}

/// Reads verified ranges of a file's tensors.
pub struct ShardReader {
    pub path: PathBuf,
    pub seal: Seal,
    pub tensors: Metadata,
    file: File,
    /// Where the blocks are in the file.
    data: Range<usize>,
    table: Vec<u8>,
    /// The block that was read last, aligned for floats, and its number.
    block: (Vec<f32>, Option<usize>),
}

impl ShardReader {
    /// Opens a file, which must have the `expected` seal if there is one.
    pub fn open(path: PathBuf, expected: Option<&Seal>) -> Result<Self> {
        let bytes = check_len(&path, expected)?;
        let file = File::open(&path).map_err(|error| unreadable(&path, error))?;
        let read = |range: Range<usize>| {
            let mut bytes = vec![0; range.len()];
            let read = file.read_exact_at(&mut bytes, range.start as u64);
            read.map(|()| bytes).map_err(|error| unreadable(&path, error))
        };
        let broken = || damaged(&path, "is damaged: its header or its checksums have changed");
        let json_len = u64::from_le(bytemuck::pod_read_unaligned(&read(0..8)?));
        if json_len > bytes.saturating_sub(8).min(MOST_HEADER as u64) {
            return Err(broken());
        }
        let (start, len) = (8 + json_len as usize, bytes as usize);
        let end = len.saturating_sub(8 * (len - start).div_ceil(BLOCK + 8)).max(start);
        let (header, table) = (read(0..start)?, read(end..len)?);
        let checksum = format!("{:016x}", xxh3_64(&[&header[..], &table].concat()));
        let seal = Seal { bytes, checksum };
        let fits = |tensors: &Metadata| {
            tensors.info(TABLE).is_some_and(|info| info.data_offsets == (end - start, len - start))
                && tensors.data_len() == len - start
                && table.len() == 8 * (end - start).div_ceil(BLOCK)
        };
        let tensors = expected
            .is_none_or(|expected| *expected == seal)
            .then(|| serde_json::from_slice(&header[8..]).ok().filter(fits));
        let tensors = tensors.flatten().ok_or_else(broken)?;
        Ok(Self { path, seal, tensors, file, data: start..end, table, block: (Vec::new(), None) })
    }

    /// The bytes of all tensors but the table.
    pub fn data_len(&self) -> usize {
        self.data.len()
    }

    /// Verifies a `range` of those bytes, and hands it to `take` in parts.
    pub fn visit(&mut self, range: Range<usize>, mut take: impl FnMut(&[u8])) -> Result<()> {
        let mut at = range.start;
        while at < range.end {
            let part = &self.read_block(at / BLOCK)?[at % BLOCK..];
            let part = &part[..part.len().min(range.end - at)];
            take(part);
            at += part.len();
        }
        Ok(())
    }

    fn read_block(&mut self, index: usize) -> Result<&[u8]> {
        let ((scratch, held), start) = (&mut self.block, self.data.start + index * BLOCK);
        scratch.resize(BLOCK.min(self.data.len()).div_ceil(4), 0.0);
        let block = &mut bytemuck::cast_slice_mut(scratch)[..BLOCK.min(self.data.end - start)];
        if held.take() != Some(index) {
            let read = self.file.read_exact_at(block, start as u64);
            read.map_err(|error| unreadable(&self.path, error))?;
            if xxh3_64(block).to_le_bytes() != self.table[8 * index..][..8] {
                let end = start + block.len();
                let how = format!("is damaged: bytes {start} to {end} don't match their checksum");
                return Err(damaged(&self.path, how));
            }
        }
        *held = Some(index);
        Ok(block)
    }
}

/// The length of a file, which must be that of the `expected` seal if there is one.
pub fn check_len(path: &Path, expected: Option<&Seal>) -> Result<u64> {
    let len = disk::file_len(path)?;
    let Some(Seal { bytes, .. }) = expected.filter(|seal| seal.bytes != len) else {
        return Ok(len);
    };
    let how = if len < *bytes { "truncated" } else { "damaged" };
    Err(damaged(path, format!("is {how}: it has {len} bytes, but was saved with {bytes}")))
}
