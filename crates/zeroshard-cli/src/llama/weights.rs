//! A model folder's safetensors files, single or sharded, checked up front and read lazily.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use burn::tensor::{DType, TensorData};
use memmap2::{Mmap, MmapOptions};
use safetensors::Dtype;
use zeroshard::pretrained::{self, Stored};

use super::source::{Lazy, Source};

const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";
const MISMATCH: &str = "use the config.json that came with these weights";

/// The tensors of a folder that the model has not asked for yet.
pub struct Weights {
    folder: String,
    unused: RefCell<BTreeMap<String, Stored>>,
}

impl Weights {
    pub fn open(folder: &Path, tied: bool) -> Result<Self> {
        let mut tensors = pretrained::tensors(folder)?;
        // Old checkpoints store the rotary frequencies, which follow from the config.
        tensors.retain(|name, _| !name.ends_with("rotary_emb.inv_freq"));
        let folder = folder.display().to_string();
        // A tied weight may be stored under either name, or both.
        if tied && let Some(head) = tensors.remove(HEAD) {
            let (bytes, other) = (map(&head)?, tensors.get(EMBEDDING).map(map).transpose()?);
            ensure!(
                other.is_none_or(|embedding| *embedding == *bytes),
                "{folder}: {HEAD} differs from {EMBEDDING}; set tie_word_embeddings to false in config.json"
            );
            tensors.entry(EMBEDDING.to_owned()).or_insert(head);
        }
        Ok(Self { folder, unused: RefCell::new(tensors) })
    }
}

impl Source for Weights {
    /// A tensor left over means that the config describes another model.
    fn check_all_used(&self) -> Result<()> {
        match self.unused.borrow().keys().next() {
            Some(name) => bail!("{}: the model has no place for {name}; {MISMATCH}", self.folder),
            None => Ok(()),
        }
    }

    fn has(&self, name: &str) -> bool {
        self.unused.borrow().contains_key(name)
    }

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
        let bytes = map(&stored)?;
        Ok(Box::new(move || TensorData::from_bytes_vec(bytes.to_vec(), stored.shape, dtype)))
    }
}

/// Maps one tensor. Its pages leave this process when the map is dropped.
fn map(tensor: &Stored) -> Result<Mmap> {
    let mut options = MmapOptions::new();
    options.offset(tensor.bytes.start as u64).len(tensor.bytes.len());
    // SAFETY: nothing here writes to the file, and the manual asks the same of others during start-up.
    let map = File::open(&tensor.path).and_then(|file| unsafe { options.map(&file) });
    map.with_context(|| format!("can't read {}, which the model needs", tensor.path.display()))
}
