//! Reads the JSON files of a model folder, with errors that name the file and the key.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

const MAX_BYTES: u64 = 128 << 20;

/// A JSON object in which `null` counts as absent.
#[derive(Debug, Default, Deserialize)]
pub struct Object(Map<String, Value>);

impl Object {
    /// The value at `key`. `kind` says in words what a `T` is.
    pub fn get<T: DeserializeOwned>(&self, key: &str, kind: &str) -> Result<Option<T>> {
        let Some(value) = self.0.get(key) else { return Ok(None) };
        Option::deserialize(value)
            .map_err(|_| anyhow!("{key} must be {kind}, not {:.60}", value.to_string()))
    }

    /// Whether `key` is there, even as `null`.
    pub fn has(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    /// The number at `key`, which must be above 0.
    pub fn positive(&self, key: &str) -> Result<Option<f64>> {
        let number = self.get(key, "a number")?;
        ensure!(number.is_none_or(|number| number > 0.0), "{key} must be above 0");
        Ok(number)
    }
}

/// A JSON file's text, in whatever encoding it was saved.
pub fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .with_context(|| format!("can't read {}, which the model needs", path.display()))?;
    let (name, limit) = (path.display(), MAX_BYTES >> 20);
    ensure!(
        bytes.len() as u64 <= MAX_BYTES,
        "{name} is over {limit} MiB; use the model's own file"
    );
    Ok(zeroshard::text::decode_file(&bytes, path))
}

/// The object in a JSON file.
pub fn read(path: &Path) -> Result<Object> {
    serde_json::from_str(&read_text(path)?).map_err(|error| {
        anyhow!("{} is not a JSON object ({error}); fix it or download it again", path.display())
    })
}
