//! Reads a DeepSpeed config: bytes to a document, the document against the table of keys, and
//! the keys to [`Settings`].
//!
//! May import: nothing.

mod batch;
mod document;
mod edit;
mod entries;
mod hjson;
mod keys;
mod kind;
pub mod lr_schedule;
mod optimizer;
mod read;
#[cfg(test)]
mod reference;
mod resolve;
mod scheduler;
pub mod settings;
mod strangers;
mod trainer;

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::str::FromStr;

use serde_json::Value;

pub use self::settings::*;
pub use self::trainer::TrainerArguments;

use self::document::{MAX_BYTES, Origin, Section};
use self::entries::Entries;
use crate::error::{Error, Result};
use crate::text;

/// A checked DeepSpeed config. The default is the empty one, `{}`.
///
/// It reads JSON and Hjson. A setting is honoured, refused by name, or reported as having no
/// effect; `docs/config.md` lists them all.
///
/// ```
/// use zeroshard::Config;
///
/// let config: Config = r#"{
///     "train_micro_batch_size_per_gpu": 8,
///     "optimizer": {"type": "AdamW", "params": {"lr": 3e-4}},  // comments are fine
/// }"#
/// .parse()?;
/// let config = config.with("zero_optimization.stage", 3)?;
/// assert!(config.with("zero_optimization.stage", 4).is_err());
/// # Ok::<(), zeroshard::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Config {
    document: Section,
    entries: Entries,
    settings: Settings,
    warnings: Vec<String>,
    no_effect: Vec<String>,
    autos: Vec<(String, String)>,
}

impl Config {
    /// Reads a config file in UTF-8, UTF-16 or Windows-1252.
    ///
    /// # Errors
    ///
    /// [`Error::Config`], with the file, line and key, if the file can't be read, is over 1 MiB,
    /// is malformed or another kind of file, or asks for something unsupported.
    pub fn from_file(path: impl AsRef<Path>) -> Result<Config> {
        let path = path.as_ref();
        let origin = Origin::File(path.display().to_string());
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
            .map_err(|error| {
            let problem = format!("can't read the config: {error}; check the path");
            Error::Config(origin.at(None, problem))
        })?;
        check_size(bytes.len(), &origin)?;
        let config = Config::parse(&text::decode_file(&bytes, path), &origin)?;
        match config.warnings.first() {
            Some(first) if read::knows_none(&config.document) => Err(Error::Config(format!(
                "{first}. This file has no key of a DeepSpeed config; check that it is the \
                     right one"
            ))),
            _ => Ok(config),
        }
    }

    /// A copy with the dotted `key` set to `value`, in place of any older spelling of that key.
    ///
    /// The key may name a whole section. A null value restores the default.
    ///
    /// # Errors
    ///
    /// [`Error::Config`] if the result is not a valid config.
    pub fn with(&self, key: &str, value: impl Into<Value>) -> Result<Config> {
        let mut document = self.document.clone();
        edit::set(&mut document, &self.entries, key, &value.into())?;
        Config::new(document, &self.entries.origin)
    }

    /// A copy in which each listed key that is `"auto"` has the listed value. Absent keys stay
    /// absent, and one error lists all keys that have another value.
    #[doc(hidden)]
    pub fn fill(&self, values: &[(&str, Value)]) -> Result<Config> {
        let mut document = self.document.clone();
        edit::fill(&mut document, &self.entries, values)?;
        Config::new(document, &self.entries.origin)
    }

    /// What the config means.
    #[doc(hidden)]
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The document as written, with the changes of `with` and `fill`.
    #[doc(hidden)]
    pub fn value(&self) -> Value {
        document::to_value(&self.document)
    }

    /// Whether the dotted `key`, or a key in that section, has a value other than `"auto"`, under
    /// any spelling.
    #[doc(hidden)]
    pub fn is_set(&self, key: &str) -> bool {
        let path = keys::respell(key, &self.entries.types);
        let mut set = self.entries.list.iter().filter(|entry| !entry.has_auto());
        set.any(|entry| entry.is_within(&path) || entry.written == key)
    }

    /// One line for each unknown key, with its place and the nearest known key.
    #[doc(hidden)]
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// The accepted keys that have no effect here, or none at this stage.
    #[doc(hidden)]
    pub fn no_effect(&self) -> &[String] {
        &self.no_effect
    }

    /// Each key that is `"auto"` and has an effect, with the default that it took.
    #[doc(hidden)]
    pub fn autos(&self) -> &[(String, String)] {
        &self.autos
    }

    /// The batch sizes in effect on `ranks` ranks.
    #[doc(hidden)]
    pub fn batch(&self, ranks: usize) -> Result<Batch> {
        if ranks == 0 {
            return Err(Error::Usage("can't split a batch over 0 ranks; use 1 or more".into()));
        }
        batch::solve(self.settings.batch, ranks)
            .map_err(|problem| self.entries.error(batch::TOTAL, problem))
    }

    fn parse(text: &str, origin: &Origin) -> Result<Config> {
        let stranger = |problem| Error::Config(origin.at(None, problem));
        let document = hjson::parse(text, origin)
            .map_err(|error| strangers::recognise_text(text).map_or(error, stranger))?;
        match strangers::recognise(&Vec::from_iter(document.iter().map(|member| &*member.name))) {
            Some(problem) => Err(stranger(problem)),
            None => Config::new(document, origin),
        }
    }

    fn new(document: Section, origin: &Origin) -> Result<Config> {
        let (entries, warnings) = read::read(&document, origin)?;
        let settings = resolve::settings(&entries)?;
        let no_effect = entries.no_effect(settings.stage);
        let autos = entries.autos(settings.stage, |path| resolve::chosen(&entries, path));
        Ok(Config { document, entries, settings, warnings, no_effect, autos })
    }
}

impl Default for Config {
    fn default() -> Self {
        Config::new(Section::new(), &Origin::Inline).expect("the empty config is valid")
    }
}

impl FromStr for Config {
    type Err = Error;

    /// Reads JSON or Hjson text.
    fn from_str(text: &str) -> Result<Config> {
        check_size(text.len(), &Origin::Inline)?;
        let text = text::unix_lines(text.into());
        let origin = if text.trim_end().contains('\n') { Origin::Text } else { Origin::Inline };
        Config::parse(&text, &origin)
    }
}

fn check_size(bytes: usize, origin: &Origin) -> Result<()> {
    if bytes > MAX_BYTES {
        let problem = "larger than 1 MiB, the limit for a config; check that it is the right file";
        return Err(Error::Config(origin.at(None, problem)));
    }
    Ok(())
}
