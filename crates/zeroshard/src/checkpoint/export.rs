//! Writes a model as one plain safetensors file, in the layout that transformers opens.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};

use serde_json::Value;
use zeroshard_kernels::{Dtype, Floats};

use super::disk::{self, NewFile};
use super::extras::float_type;
use super::pretrained::{ADAPTER, ADAPTER_CONFIG};
use super::shard::header;
use super::{Checkpoint, Entry, Extras, Key, Kind, Meter, Progress, Tensor, cast, tensor_type};
use crate::error::{Error, Result};
use crate::layout::Raw;

const WEIGHTS: &str = "model.safetensors";

/// With peft's config among the carried `files`, the weights are an adapter's.
fn weights_name<T>(files: &BTreeMap<String, T>) -> &'static str {
    if files.contains_key(ADAPTER_CONFIG) { ADAPTER } else { WEIGHTS }
}

/// The elements that are converted at a time.
const CHUNK: usize = 1 << 20;

/// Writes the model in `checkpoint` to `folder` in `dtype`, with the files that it carries, and
/// returns the path of the weights. It holds the buffers and a few megabytes of weights at a time.
///
/// Frozen parameters that the save left out are absent.
pub fn export(
    checkpoint: &mut Checkpoint,
    folder: &Path,
    dtype: Dtype,
    progress: &Progress,
) -> Result<PathBuf> {
    let (buffers, carried) = (checkpoint.buffers()?, checkpoint.carried()?);
    let Checkpoint { manifest, files } = checkpoint;
    let extras =
        Extras { keys: manifest.keys.clone(), buffers, files: carried, ..Extras::default() };
    let params =
        manifest.params.iter().map(|p| (&*p.name, p.dtype.map(|_| (&*p.shape, p.raw.as_ref()))));
    let (mut file, sources) = ModelFile::create(folder, dtype, params, &extras, progress)?;
    let mut scratch = Vec::new();
    for source in sources {
        match source {
            Source::Buffer(buffer, is_cast) => file.write_buffer(buffer, is_cast)?,
            Source::Param(param) => {
                let param = &manifest.params[param];
                for start in (0..param.numel()).step_by(CHUNK) {
                    let range = start..param.numel().min(start + CHUNK);
                    file.write(&param.name, files.read(param, Kind::Weight, range, &mut scratch)?)?;
                }
            }
        }
    }
    file.finish(&extras.files)
}

/// Where one entry of a state dict comes from.
#[derive(Clone, Copy)]
pub(crate) enum Source<'a> {
    Param(usize),
    /// With whether an export casts it.
    Buffer(&'a Tensor<'a>, bool),
}

impl Extras<'_> {
    /// The state dict of a model with these `params`: its keys, and where each comes from.
    pub(crate) fn state_dict(&self, params: &[&str]) -> Result<Vec<(Key, Source<'_>)>> {
        if let Some(name) = self.files.keys().find(|n| !disk::is_plain_name(n) || *n == WEIGHTS) {
            return Err(Error::Usage(format!(
                "{name:?} can't be the name of a carried file; use a plain name other than {WEIGHTS}"
            )));
        }
        let params = params.iter().enumerate().map(|(index, name)| (*name, Source::Param(index)));
        let buffers =
            self.buffers.iter().map(|(name, buffer)| (&**name, Source::Buffer(buffer, false)));
        let all = params.chain(buffers);
        if self.keys.is_empty() {
            let key = |name: &str| Key { name: name.into(), target: name.into() };
            return Ok(all.map(|(name, source)| (key(name), source)).collect());
        }
        let sources: HashMap<_, _> = all.collect();
        let entry = |key: &Key| match sources.get(&*key.target) {
            Some(source) => Ok((key.clone(), *source)),
            None => Err(Error::Usage(format!(
                "the state dict's entry {:?} stands for {:?}, which is neither a parameter nor a \
                 buffer; list only those",
                key.name, key.target
            ))),
        };
        self.keys.iter().map(entry).collect()
    }
}

/// The weights of an export, on their way to disk.
pub(crate) struct ModelFile {
    file: NewFile,
    folder: PathBuf,
    dtype: Dtype,
    /// The parameters of bytes.
    raw: HashSet<String>,
    meter: Meter,
    scratch: Vec<f32>,
}

impl ModelFile {
    /// Starts the file, and returns what to write to it, in order. `params` are names, and shapes
    /// with what a parameter of bytes is; one with no shape is left out.
    ///
    /// A tied weight is written under each name. transformers ties them again, and a plain module's
    /// strict load needs them all.
    pub fn create<'a, 'p>(
        folder: &Path,
        dtype: Dtype,
        params: impl Iterator<Item = (&'p str, Option<(&'p [usize], Option<&'p Raw>)>)>,
        extras: &'a Extras<'_>,
        progress: &Progress,
    ) -> Result<(Self, Vec<Source<'a>>)> {
        let (names, shapes): (Vec<_>, Vec<_>) = params.unzip();
        let (floats, mut entries) = (tensor_type(dtype), Vec::new());
        let raw = names
            .iter()
            .zip(&shapes)
            .filter(|(_, shape)| shape.is_some_and(|(_, raw)| raw.is_some()));
        let raw = HashSet::<String>::from_iter(raw.map(|(name, _)| name.to_string()));
        for (Key { name, .. }, source) in extras.state_dict(&names)? {
            let (entry, source) = match source {
                Source::Param(param) => match shapes[param] {
                    None => continue,
                    Some((_, Some(Raw { dtype, shape }))) => {
                        (Entry { name, dtype: *dtype, shape: shape.clone() }, source)
                    }
                    Some((shape, None)) => {
                        (Entry { name, dtype: floats, shape: shape.to_vec() }, source)
                    }
                },
                Source::Buffer(buffer, _) => {
                    // A quantized weight's scales go by its name, and must keep their bits.
                    let is_scale =
                        name.rsplit_once('.').is_some_and(|(owner, _)| raw.contains(owner));
                    let entry = Entry { name, dtype: buffer.dtype, shape: buffer.shape.clone() };
                    entry.check(&buffer.bytes)?;
                    let is_cast = float_type(buffer.dtype).is_some() && !is_scale;
                    (
                        Entry { dtype: if is_cast { floats } else { buffer.dtype }, ..entry },
                        Source::Buffer(buffer, is_cast),
                    )
                }
            };
            entries.push((entry, source));
        }
        entries.sort_by_key(|(entry, _)| entry.order());
        let (entries, sources): (Vec<_>, _) = entries.into_iter().unzip();
        let header = header(&entries)?;
        disk::check_local(folder)?;
        disk::create_folder(folder)?;
        let mut file = NewFile::create(folder.join(weights_name(&extras.files)))?;
        file.write(&header)?;
        let total = entries.iter().map(Entry::bytes).sum();
        let meter = progress.start(format!("writing {}", folder.display()), 0, total);
        Ok((
            Self { file, folder: folder.to_owned(), dtype, raw, meter, scratch: Vec::new() },
            sources,
        ))
    }

    /// Appends the next elements of the parameter `name`.
    pub fn write(&mut self, name: &str, values: Floats<'_>) -> Result<()> {
        let dtype = if self.raw.contains(name) { Dtype::Byte } else { self.dtype };
        for start in (0..values.numel()).step_by(CHUNK) {
            let chunk = values.slice(start..values.numel().min(start + CHUNK));
            if dtype == Dtype::F16 {
                check_fp16(name, cast(chunk, Dtype::F32, &mut self.scratch))?;
            }
            let bytes = cast(chunk, dtype, &mut self.scratch).bytes();
            self.file.write(bytes)?;
            self.meter.add(bytes.len());
        }
        Ok(())
    }

    pub fn write_buffer(&mut self, buffer: &Tensor<'_>, is_cast: bool) -> Result<()> {
        let converted = buffer.to_floats(self.dtype).filter(|_| is_cast);
        let bytes = &converted.as_ref().unwrap_or(buffer).bytes;
        self.meter.add(bytes.len());
        self.file.write(bytes)
    }

    /// Writes the carried `files`, and then gives the weights their name.
    pub fn finish(self, files: &BTreeMap<String, Cow<'_, [u8]>>) -> Result<PathBuf> {
        for (name, bytes) in files {
            let config = (name == "config.json").then(|| with_dtype(bytes, self.dtype)).flatten();
            disk::write_file(self.folder.join(name), config.as_deref().unwrap_or(bytes))?;
        }
        self.file.finish()?;
        disk::sync_folder(&self.folder)?;
        Ok(self.folder.join(weights_name(files)))
    }
}

fn check_fp16(name: &str, values: Floats<'_>) -> Result<()> {
    let values: &[f32] = bytemuck::cast_slice(values.bytes());
    match values.iter().find(|value| (65520.0..f32::INFINITY).contains(&value.abs())) {
        None => Ok(()),
        Some(value) => Err(Error::Usage(format!(
            "{name} has the value {value}, which is infinite in fp16; choose bf16 or fp32"
        ))),
    }
}

/// A transformers config that names `dtype`, since `from_pretrained` casts to what it names.
fn with_dtype(config: &[u8], dtype: Dtype) -> Option<Vec<u8>> {
    let mut config: serde_json::Map<String, Value> = serde_json::from_slice(config).ok()?;
    config.get("model_type")?;
    let name = match dtype {
        Dtype::F32 => "float32",
        Dtype::Bf16 => "bfloat16",
        Dtype::F16 => "float16",
        Dtype::Byte => return None,
    };
    config.insert("dtype".into(), name.into());
    config.entry("torch_dtype").and_modify(|old| *old = name.into());
    serde_json::to_vec_pretty(&config).ok()
}
