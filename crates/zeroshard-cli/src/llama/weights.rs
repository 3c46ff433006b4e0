//! A model folder's safetensors files, single or sharded, checked up front and read lazily.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use burn::tensor::{DType, TensorData};
use memmap2::Mmap;
use safetensors::{Dtype, SafeTensors};

use super::json;
use super::source::{Lazy, Source};

/// The one weights file of a small model.
pub const SINGLE: &str = "model.safetensors";
/// Lists the weights files of a large one.
pub const INDEX: &str = "model.safetensors.index.json";

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";
const MISMATCH: &str = "use the config.json that came with these weights";

/// The tensors of a folder that the model has not asked for yet.
pub struct Weights {
    folder: String,
    unused: RefCell<BTreeMap<String, Stored>>,
}

struct Stored {
    file: Arc<Mmap>,
    range: Range<usize>,
    dtype: Dtype,
    shape: Vec<usize>,
}

impl Stored {
    fn bytes(&self) -> &[u8] {
        &self.file[self.range.clone()]
    }
}

impl Weights {
    pub fn open(folder: &Path, tied: bool) -> Result<Self> {
        let names = match (folder.join(SINGLE).exists(), folder.join(INDEX).exists()) {
            (true, _) => BTreeSet::from([SINGLE.to_owned()]),
            (false, true) => shard_names(&folder.join(INDEX))?,
            (false, false) => {
                bail!(
                    "{} has no {SINGLE} or {INDEX}; save the model as safetensors",
                    folder.display()
                )
            }
        };
        let mut tensors = BTreeMap::new();
        for name in names {
            tensors.extend(read_header(&folder.join(name))?);
        }
        // Old checkpoints store the rotary frequencies, which follow from the config.
        tensors.retain(|name, _| !name.ends_with("rotary_emb.inv_freq"));
        let folder = folder.display().to_string();
        // A tied weight may be stored under either name, or both.
        if tied && let Some(head) = tensors.remove(HEAD) {
            ensure!(
                tensors.get(EMBEDDING).is_none_or(|embedding| embedding.bytes() == head.bytes()),
                "{folder}: {HEAD} differs from {EMBEDDING}; set tie_word_embeddings to false in config.json"
            );
            tensors.entry(EMBEDDING.to_owned()).or_insert(head);
        }
        Ok(Self { folder, unused: RefCell::new(tensors) })
    }

    /// A tensor left over means that the config describes another model.
    pub fn check_all_used(self) -> Result<()> {
        match self.unused.into_inner().into_keys().next() {
            Some(name) => bail!("{}: the model has no place for {name}; {MISMATCH}", self.folder),
            None => Ok(()),
        }
    }
}

impl Source for Weights {
    fn find(&self, name: &str, shape: &[usize]) -> Result<Lazy> {
        let (folder, stored) = (&self.folder, self.unused.borrow_mut().remove(name));
        let stored =
            stored.with_context(|| format!("{folder}: the weights lack {name}; {MISMATCH}"))?;
        let found = &stored.shape;
        ensure!(found == shape, "{folder}: {name} has shape {found:?}, not {shape:?}; {MISMATCH}");
        let dtype = match stored.dtype {
            Dtype::F32 => DType::F32,
            Dtype::BF16 => DType::BF16,
            Dtype::F16 => DType::F16,
            other => bail!("{folder}: {name} is {other}; use weights in F32, BF16 or F16"),
        };
        Ok(Box::new(move || {
            TensorData::from_bytes_vec(stored.bytes().to_vec(), stored.shape, dtype)
        }))
    }
}

/// The files that an index lists, all in its own folder.
pub fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    let map =
        json::read(index)?.get::<BTreeMap<String, String>>("weight_map", "a map to file names");
    let map = map.and_then(|map| map.context("weight_map is missing; download the file again"));
    let names: BTreeSet<String> =
        map.with_context(|| index.display().to_string())?.into_values().collect();
    if let Some(name) = names.iter().find(|name| Path::new(name).file_name() != Some(name.as_ref()))
    {
        bail!("{} lists {name:?}; weights must be files in the same folder", index.display());
    }
    Ok(names)
}

fn read_header(path: &Path) -> Result<Vec<(String, Stored)>> {
    // SAFETY: nothing here writes to the file, and the manual asks the same of others during start-up.
    let file = File::open(path).and_then(|file| unsafe { Mmap::map(&file) });
    let file = Arc::new(
        file.with_context(|| format!("can't read {}, which the model needs", path.display()))?,
    );
    let name = path.display();
    ensure!(
        !file.starts_with(b"version https://git-lfs"),
        "{name} is a Git LFS pointer; run `git lfs pull`"
    );
    // This also checks that the tensors' ranges match their shapes and cover the file exactly.
    let (header, metadata) = SafeTensors::read_metadata(&file)
        .map_err(|error| anyhow!("{name} is truncated or damaged ({error}); download it again"))?;
    let start = size_of::<u64>() + header;
    let tensors = metadata.tensors().into_iter().map(|(name, info)| {
        let range = start + info.data_offsets.0..start + info.data_offsets.1;
        (name, Stored { file: file.clone(), range, dtype: info.dtype, shape: info.shape.clone() })
    });
    Ok(tensors.collect())
}
