//! The known keys of a document, with checked values, looked up by their current spelling.

use serde_json::{Map, Value};

use super::document::{Origin, excerpt};
use super::keys::{self, Effect, Key};
use super::kind::Kind;
use crate::error::Error;

/// One key of a document.
#[derive(Clone, Debug)]
pub struct Entry {
    /// The dotted path in its current spelling.
    pub path: String,
    /// The dotted path as the document spells it.
    pub written: String,
    pub line: Option<usize>,
    /// `None` for an argument of a class that only PyTorch has.
    pub key: Option<&'static Key>,
    /// `None` for `"auto"`.
    pub value: Option<Value>,
}

impl Entry {
    pub fn new(
        path: &str,
        written: &str,
        line: Option<usize>,
        key: Option<&'static Key>,
        value: Option<Value>,
    ) -> Self {
        Self { path: path.into(), written: written.into(), line, key, value }
    }

    /// Whether it is the key at `path`, or inside the section at `path`.
    pub fn is_within(&self, path: &str) -> bool {
        self.path.strip_prefix(path).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
    }

    /// Whether it is `"auto"`, or a pair of betas with an `"auto"` in it.
    pub fn has_auto(&self) -> bool {
        match (&self.value, self.key) {
            (Some(Value::Array(betas)), Some(Key { kind: Kind::Betas, .. })) => {
                betas.contains(&Value::Null)
            }
            (value, _) => value.is_none(),
        }
    }

    /// Its line, to follow its name in a message.
    pub fn line_note(&self) -> String {
        self.line.filter(|&line| line > 1).map(|line| format!(" (line {line})")).unwrap_or_default()
    }
}

#[derive(Clone, Debug)]
pub struct Entries {
    pub origin: Origin,
    /// The built-in optimizer and schedule that the document names.
    pub types: Vec<&'static str>,
    pub list: Vec<Entry>,
}

impl Entries {
    pub fn new(origin: Origin, types: Vec<&'static str>) -> Self {
        Self { origin, types, list: Vec::new() }
    }

    /// The entry that gives `path` a value other than `"auto"`.
    pub fn given(&self, path: &str) -> Option<&Entry> {
        self.list.iter().find(|entry| entry.path == path && entry.value.is_some())
    }

    /// The value at `path`, or else the table's default.
    pub fn value(&self, path: &str) -> Option<Value> {
        self.given(path).and_then(|entry| entry.value.clone()).or_else(|| self.default(path))
    }

    pub fn default(&self, path: &str) -> Option<Value> {
        debug_assert!(keys::all().any(|key| key.path == path), "{path} is not in the table");
        keys::at(path, &self.types)?.default_value()
    }

    pub fn flag(&self, path: &str) -> bool {
        self.value(path) == Some(true.into())
    }

    /// The number at `path`, or 0 if it has neither value nor default.
    pub fn number(&self, path: &str) -> f64 {
        self.value(path).and_then(|value| value.as_f64()).unwrap_or_default()
    }

    pub fn whole(&self, path: &str) -> Option<u64> {
        self.value(path)?.as_u64()
    }

    pub fn text(&self, path: &str) -> Option<String> {
        self.value(path)?.as_str().map(str::to_owned)
    }

    /// The `type` of the optimizer or scheduler, unless its section is absent or empty.
    pub fn type_of(&self, section: &str) -> Result<Option<String>, Error> {
        let name = self.text(&format!("{section}.type"));
        if name.is_none()
            && self.list.iter().any(|entry| entry.is_within(section) && entry.path != section)
        {
            let problem =
                format!("{section}.type is missing; name the {section}, or remove the section");
            return Err(self.error(section, problem));
        }
        Ok(name)
    }

    /// The arguments in `section` for a class that only PyTorch has, without those left `"auto"`.
    pub fn torch_params(&self, section: &str) -> Map<String, Value> {
        let param = |entry: &Entry| {
            let name = entry.path.strip_prefix(section)?.strip_prefix(".params.")?;
            Some((name.to_owned(), entry.value.clone()?))
        };
        self.list.iter().filter(|entry| entry.key.is_none()).filter_map(param).collect()
    }

    /// An error that points at the line of the key or section at `path`.
    pub fn error(&self, path: &str, message: impl AsRef<str>) -> Error {
        let entry =
            self.given(path).or_else(|| self.list.iter().find(|entry| entry.is_within(path)));
        Error::Config(self.origin.at(entry.and_then(|entry| entry.line), message))
    }

    /// The keys that have no effect at `stage`.
    pub fn no_effect(&self, stage: u8) -> Vec<String> {
        let idle = self.list.iter().filter(|entry| is_idle(entry, stage));
        idle.map(|entry| entry.written.clone()).collect()
    }

    /// The keys left `"auto"` that have an effect, each with its default. `chosen` gives the
    /// defaults that depend on other keys.
    pub fn autos(
        &self,
        stage: u8,
        chosen: impl Fn(&str) -> Option<String>,
    ) -> Vec<(String, String)> {
        let default = |entry: &Entry| match entry.key {
            None => Some("PyTorch's default".into()),
            // Another spelling of the key has a value.
            Some(_) if entry.value.is_none() && self.given(&entry.path).is_some() => None,
            Some(Key { default: "", .. }) => Some("not set".into()),
            Some(key) => chosen(key.path).or(Some(key.default.into())),
        };
        (self.list.iter().filter(|entry| entry.has_auto() && !is_idle(entry, stage)))
            .filter_map(|entry| Some((excerpt(&entry.written), default(entry)?)))
            .collect()
    }
}

fn is_idle(entry: &Entry, stage: u8) -> bool {
    entry.key.is_some_and(|key| key.effect == Effect::Ignored || stage < key.stage)
}
