//! Reads any range of a checkpoint's tensors, whichever ranks wrote it.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap, hash_map};
use std::ops::Range;
use std::path::{Path, PathBuf};

use zeroshard_kernels::{Cpu, Dtype, Floats, Format};

use super::disk::{self, damaged};
use super::extras::bytes_in;
use super::folder::shard_name;
use super::imported::{self, Imported, Run};
use super::manifest::{MANIFEST, Seal};
use super::shard::{ShardReader, check_len};
use super::{Cut, Entry, Kind, Manifest, Progress, SavedParam, Tensor, Tensors, tensor_type};
use crate::error::{Error, Result};

/// Well below the usual limit on a process's open files.
const MOST_OPEN: usize = 128;

/// An open checkpoint. Every byte is verified as it is read.
pub struct Checkpoint {
    /// What it holds.
    pub manifest: Manifest,
    pub(crate) files: Files,
}

/// The ranks' files, opened as they are needed.
pub(crate) struct Files {
    path: PathBuf,
    sequence: u64,
    seals: Vec<Seal>,
    open: HashMap<usize, ShardReader>,
    /// What stands for the files of another program's checkpoint.
    imported: Option<HashMap<String, Vec<Run>>>,
}

impl Checkpoint {
    /// Opens the checkpoint `path`, or the newest complete one in it.
    pub fn open(path: &Path) -> Result<Self> {
        let found = super::find(path, None)?.ok_or_else(|| {
            let state =
                if path.exists() { "holds no complete checkpoint" } else { "doesn't exist" };
            Error::Checkpoint(format!(
                "{} {state}; name a folder that has a {MANIFEST}, or the folder above it",
                path.display()
            ))
        })?;
        let checkpoint = Self::at(found)?;
        checkpoint.check_lens(0, 1)?;
        Ok(checkpoint)
    }

    pub(crate) fn at(path: PathBuf) -> Result<Self> {
        let manifest = Manifest::read(&path)?;
        let (sequence, seals) = (manifest.sequence, manifest.files.clone());
        let files = Files { path, sequence, seals, open: HashMap::new(), imported: None };
        Ok(Self { manifest, files })
    }

    /// It, and its buffers.
    pub(crate) fn imported(imported: Imported) -> Result<(Self, Tensors<'static>)> {
        let Imported { path, manifest, buffers, runs } = imported;
        if !manifest.has_possible_counts() {
            return Err(damaged(&path, "has impossible counts or an impossible loss scale"));
        }
        let (seals, open) = Default::default();
        let files = Files { path, sequence: 0, seals, open, imported: Some(runs) };
        Ok((Self { manifest, files }, buffers))
    }

    /// Its folder.
    pub fn path(&self) -> &Path {
        &self.files.path
    }

    /// Checks that `rank`'s share of the files are there, with their lengths.
    pub(crate) fn check_lens(&self, rank: usize, ranks: usize) -> Result<()> {
        let mut seals = self.files.seals.iter().enumerate().skip(rank).step_by(ranks);
        seals
            .try_for_each(|(file, seal)| check_len(&self.files.path_of(file), Some(seal)).map(drop))
    }

    /// Reads every byte, and checks that the files have all that the manifest lists.
    pub fn verify(&mut self, progress: &Progress) -> Result<()> {
        let Self { manifest, files } = self;
        let total = manifest.files.iter().map(|seal| seal.bytes as usize).sum();
        let mut meter = progress.start(format!("verifying {}", files.path.display()), 0, total);
        for rank in 0..manifest.files.len() {
            let file = files.get(rank)?;
            file.visit(0..file.data_len(), |part| meter.add(part.len()))?;
        }
        let with_gradient = manifest.window.as_ref().map(|window| window.names(manifest));
        for param in &manifest.params {
            let grad = with_gradient.iter().filter(|all| all.contains(&*param.name));
            let moments = param.optimizer.iter().flat_map(|state| &state.moments);
            for kind in [Kind::Weight]
                .into_iter()
                .chain(grad.map(|_| Kind::Grad))
                .chain(moments.map(|key| Kind::State(key)))
            {
                param.cuts.iter().try_for_each(|&cut| files.locate(param, kind, cut).map(drop))?;
            }
        }
        Ok(())
    }

    /// The model's buffers.
    pub fn buffers(&mut self) -> Result<Tensors<'static>> {
        self.files.tensors(0, Kind::Buffer)
    }

    /// The tensors among the front end's values.
    pub fn shared(&mut self) -> Result<Tensors<'static>> {
        self.files.tensors(0, Kind::Shared)
    }

    /// The whole weight of the manifest's parameter number `param`, as it was saved.
    pub fn weight(&mut self, param: usize) -> Result<Tensor<'static>> {
        let (param, mut bytes) = (&self.manifest.params[param], Vec::new());
        let all = 0..param.numel();
        self.files.visit(param, Kind::Weight, all, |part| bytes.extend_from_slice(part.bytes()))?;
        let dtype = super::tensor_type(param.dtype_of(Kind::Weight));
        let (dtype, shape) =
            param.raw.clone().map_or((dtype, param.shape.clone()), |raw| (raw.dtype, raw.shape));
        Ok(Tensor { dtype, shape, bytes: bytes.into() })
    }

    /// The files that it carries, by name.
    pub fn carried(&mut self) -> Result<BTreeMap<String, Cow<'static, [u8]>>> {
        let files = self.files.tensors(0, Kind::File)?;
        if let Some(name) = files.keys().find(|name| !disk::is_plain_name(name)) {
            let how = format!("is malformed: it carries a file with the path {name:?}");
            return Err(damaged(&self.files.path_of(0), how));
        }
        Ok(files.into_iter().map(|(name, tensor)| (name, tensor.bytes)).collect())
    }
}

impl SavedParam {
    pub(crate) fn format_of(&self, kind: Kind<'_>) -> Format {
        match (kind, &self.optimizer) {
            (Kind::Weight, _) => Format::Floats(self.dtype.unwrap_or_default()),
            (Kind::State(key), Some(state)) => state.precision.of(key),
            _ => Format::Floats(Dtype::F32),
        }
    }

    /// What its elements are read as.
    pub(crate) fn dtype_of(&self, kind: Kind<'_>) -> Dtype {
        if let Format::Floats(dtype) = self.format_of(kind) { dtype } else { Dtype::F32 }
    }

    /// The tensor that holds `len` of its elements.
    pub(crate) fn entry(&self, kind: Kind<'_>, len: usize) -> Entry {
        let (dtype, len) = match self.format_of(kind) {
            Format::Floats(dtype) => (dtype, len),
            codes => (Dtype::Byte, codes.bytes(len)),
        };
        Entry { name: kind.name(&self.name), dtype: tensor_type(dtype), shape: vec![len] }
    }
}

impl Files {
    fn path_of(&self, rank: usize) -> PathBuf {
        self.path.join(shard_name(rank, self.sequence))
    }

    fn get(&mut self, rank: usize) -> Result<&mut ShardReader> {
        if self.open.len() >= MOST_OPEN && !self.open.contains_key(&rank) {
            self.open.clear();
        }
        let path = self.path_of(rank);
        Ok(match self.open.entry(rank) {
            hash_map::Entry::Occupied(open) => open.into_mut(),
            hash_map::Entry::Vacant(vacant) => {
                vacant.insert(ShardReader::open(path, Some(&self.seals[rank]))?)
            }
        })
    }

    /// The file that has one `cut` of a parameter, and where in it the cut starts.
    fn locate(
        &mut self,
        param: &SavedParam,
        kind: Kind<'_>,
        Cut(rank, start, end): Cut,
    ) -> Result<(&mut ShardReader, usize)> {
        let (file, Entry { name, dtype, shape }) =
            (self.get(rank)?, param.entry(kind, end - start));
        let info = file.tensors.info(&name);
        let is_aligned = |at: usize| at.is_multiple_of(dtype.bitsize() / 8);
        match info.filter(|info| {
            info.dtype == dtype && info.shape == shape && is_aligned(info.data_offsets.0)
        }) {
            Some(info) => {
                let start = info.data_offsets.0;
                Ok((file, start))
            }
            None => Err(lacks(file, &name)),
        }
    }

    /// Verifies the elements in `range` of a weight or moment, and hands them to `take` in parts.
    pub fn visit(
        &mut self,
        param: &SavedParam,
        kind: Kind<'_>,
        range: Range<usize>,
        mut take: impl FnMut(Floats<'_>),
    ) -> Result<()> {
        let dtype = param.dtype_of(kind);
        if let Some(runs) = &self.imported {
            let (name, bytes) =
                (kind.name(&param.name), range.start * dtype.size()..range.end * dtype.size());
            return imported::visit((&self.path, runs), &name, bytes, |part| {
                take(Floats::new(dtype, part))
            });
        }
        for (cut, part) in param.overlaps(range) {
            let (file, start) = self.locate(param, kind, cut)?;
            let format = param.format_of(kind);
            let whole = format.block_start(part.start)..part.end;
            let bytes = start + format.bytes(whole.start)..start + format.bytes(whole.end);
            if let Format::Floats(_) = format {
                file.visit(bytes, |part| take(Floats::new(dtype, part)))?;
                continue;
            }
            let (mut codes, mut values) = (Vec::new(), vec![0.0; whole.len()]);
            file.visit(bytes, |part| codes.extend_from_slice(part))?;
            Cpu::best().decode(format, &codes, &mut values);
            take(values[part.start - whole.start..].into());
        }
        Ok(())
    }

    /// The elements in `range` of a weight or moment, read into `scratch`.
    pub fn read<'a>(
        &mut self,
        param: &SavedParam,
        kind: Kind<'_>,
        range: Range<usize>,
        scratch: &'a mut Vec<f32>,
    ) -> Result<Floats<'a>> {
        let dtype = param.dtype_of(kind);
        let (bytes, mut at) = (bytes_in(scratch, range.len() * dtype.size()), 0);
        self.visit(param, kind, range, |part| {
            let part = part.bytes();
            bytes[at..][..part.len()].copy_from_slice(part);
            at += part.len();
        })?;
        Ok(Floats::new(dtype, bytes))
    }

    /// The whole tensor `name` of `rank`'s file.
    pub fn tensor(&mut self, rank: usize, name: &str) -> Result<Tensor<'static>> {
        let file = self.get(rank)?;
        let info = file.tensors.info(name).cloned().ok_or_else(|| lacks(file, name))?;
        let (start, end) = info.data_offsets;
        let mut bytes = Vec::with_capacity(end - start);
        file.visit(start..end, |part| bytes.extend_from_slice(part))?;
        Ok(Tensor { dtype: info.dtype, shape: info.shape, bytes: bytes.into() })
    }

    /// All tensors of one `kind` in `rank`'s file.
    pub fn tensors(&mut self, rank: usize, kind: Kind<'_>) -> Result<Tensors<'static>> {
        if self.imported.is_some() {
            return Ok(Tensors::new());
        }
        let (names, prefix) = (self.get(rank)?.tensors.offset_keys(), kind.name(""));
        let names = names.iter().filter_map(|full| Some((full.strip_prefix(&prefix)?, full)));
        names.map(|(name, full)| Ok((name.to_owned(), self.tensor(rank, full)?))).collect()
    }
}

fn lacks(file: &ShardReader, name: &str) -> Error {
    damaged(&file.path, format!("is malformed: it lacks {name:?} as the manifest describes it"))
}
