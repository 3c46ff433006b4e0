//! Lists the tensors of a safetensors folder, single or sharded, without reading their values.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::path::{Path, PathBuf};

use safetensors::tensor::Metadata;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// The one weights file of a small model.
pub const SINGLE: &str = "model.safetensors";
/// Lists the weights files of a large one.
pub const INDEX: &str = "model.safetensors.index.json";
/// The weights of an adapter, as peft names them.
pub const ADAPTER: &str = "adapter_model.safetensors";
/// Its settings.
pub const ADAPTER_CONFIG: &str = "adapter_config.json";

/// The format's own limit on a header, which also serves for an index.
const MAX_JSON: u64 = 100_000_000;

/// One tensor in a file.
#[derive(Clone, Debug, Serialize)]
pub struct Stored {
    /// The file.
    pub path: PathBuf,
    /// Where in it the values are.
    pub bytes: Range<usize>,
    /// Their format.
    pub dtype: safetensors::Dtype,
    /// The shape.
    pub shape: Vec<usize>,
}

/// The tensors of the model in a folder, or of one file, by name.
pub fn tensors(path: &Path) -> Result<BTreeMap<String, Stored>> {
    let files = if path.is_file() {
        vec![path.to_owned()]
    } else if path.join(SINGLE).exists() {
        vec![path.join(SINGLE)]
    } else if path.join(INDEX).exists() {
        shard_names(&path.join(INDEX))?.iter().map(|name| path.join(name)).collect()
    } else if path.is_dir() {
        let problem = format!("has no {SINGLE} or {INDEX}; save the model as safetensors");
        return Err(refuse(path, &problem));
    } else {
        return Err(refuse(path, "is neither a folder nor a file; check the path"));
    };
    let mut tensors = BTreeMap::new();
    files.iter().try_for_each(|file| header(file).map(|found| tensors.extend(found)))?;
    Ok(tensors)
}

/// The files that an index lists, all in its own folder.
pub fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let text = crate::text::decode(&read(index, &open(index)?.0, MAX_JSON)?);
    let Index { weight_map } = serde_json::from_str(&text).map_err(|error| {
        refuse(index, &format!("has no weight_map of file names ({error}); download it again"))
    })?;
    let names: BTreeSet<String> = weight_map.into_values().collect();
    match names.iter().find(|name| Path::new(name).file_name() != Some(name.as_ref())) {
        Some(name) => {
            Err(refuse(index, &format!("lists {name:?}; weights must be files in the same folder")))
        }
        None => Ok(names),
    }
}

fn header(path: &Path) -> Result<Vec<(String, Stored)>> {
    let damaged =
        |how: &str| refuse(path, &format!("is truncated or damaged ({how}); download it again"));
    let (file, size) = open(path)?;
    let len = match <[u8; 8]>::try_from(read(path, &file, 8)?) {
        Ok(start) if &start == b"version " => {
            return Err(refuse(path, "is a Git LFS pointer; run `git lfs pull`"));
        }
        Ok(start) if u64::from_le_bytes(start) <= MAX_JSON => u64::from_le_bytes(start),
        _ => return Err(damaged("it has no header")),
    };
    // This also checks that the tensors' ranges match their shapes and leave no gaps.
    let metadata: Metadata = serde_json::from_slice(&read(path, &file, len)?)
        .map_err(|error| damaged(&error.to_string()))?;
    let start = 8 + len as usize;
    if start.checked_add(metadata.data_len()) != Some(size as usize) {
        return Err(damaged("its length differs from its header's"));
    }
    let tensors = metadata.tensors().into_iter().map(|(name, info)| {
        let bytes = start + info.data_offsets.0..start + info.data_offsets.1;
        (
            name,
            Stored { path: path.to_owned(), bytes, dtype: info.dtype, shape: info.shape.clone() },
        )
    });
    Ok(tensors.collect())
}

/// Opens a file and gives its size. Anything else is refused, because a pipe may never open.
fn open(path: &Path) -> Result<(File, u64)> {
    let metadata = path.metadata().map_err(|error| unreadable(path, error))?;
    if !metadata.is_file() {
        return Err(refuse(path, "is not a file; download the model again"));
    }
    Ok((File::open(path).map_err(|error| unreadable(path, error))?, metadata.len()))
}

fn read(path: &Path, file: &File, most: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(most).read_to_end(&mut bytes).map_err(|error| unreadable(path, error))?;
    Ok(bytes)
}

fn unreadable(path: &Path, error: std::io::Error) -> Error {
    Error::Config(format!("can't read {}, which the model needs: {error}", path.display()))
}

fn refuse(path: &Path, problem: &str) -> Error {
    Error::Config(format!("{} {problem}", path.display()))
}
