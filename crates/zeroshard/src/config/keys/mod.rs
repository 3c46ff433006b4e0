//! The table of keys. It drives reading, suggestions for unknown keys and `docs/config.md`.
//!
//! To give an ignored key an effect, change its row from `ignored` to `key`, with a default and a
//! line of documentation, and read it in `resolve`.

mod general;
mod ignored;
mod params;
mod refused;

use serde_json::Value;

use super::document::join;
use super::kind::{Kind, LARGE};

pub use params::{OPTIMIZERS, SCHEDULES};

const COUNT: Kind = Kind::Whole(0, LARGE);
const POSITIVE: Kind = Kind::Whole(1, LARGE);

/// One row of the table.
#[derive(Debug)]
pub struct Key {
    pub path: &'static str,
    /// Other names that it has in the same section.
    pub old: &'static [&'static str],
    pub kind: Kind,
    /// A value of its kind, or else words on what its absence means.
    pub default: &'static str,
    pub effect: Effect,
    /// What it does; for a refused key, what to do instead.
    pub doc: &'static str,
    /// The optimizers or schedules that take it; empty if it doesn't depend on them.
    pub only: &'static [&'static str],
    /// The lowest stage at which it has an effect.
    pub stage: u8,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Effect {
    Used,
    /// It tunes DeepSpeed's speed or logging, or asks for what always holds here.
    Ignored,
    /// It asks for something that we lack, unless it has its default (or a count below that).
    Refused,
    /// Given as a flag, it stands for one of two values (off, on) of the key at this path.
    Switch(&'static str, [&'static str; 2]),
}

const fn key(path: &'static str, kind: Kind, default: &'static str, doc: &'static str) -> Key {
    Key { path, old: &[], kind, default, effect: Effect::Used, doc, only: &[], stage: 0 }
}

const fn section(path: &'static str) -> Key {
    key(path, Kind::Section, "", "")
}

const fn ignored(path: &'static str, kind: Kind) -> Key {
    Key { effect: Effect::Ignored, ..key(path, kind, "", "") }
}

const fn refused(path: &'static str, kind: Kind, off: &'static str, remedy: &'static str) -> Key {
    Key { effect: Effect::Refused, ..key(path, kind, off, remedy) }
}

impl Key {
    const fn old(self, old: &'static [&'static str]) -> Key {
        Key { old, ..self }
    }

    const fn only(self, only: &'static [&'static str]) -> Key {
        Key { only, ..self }
    }

    const fn needs_stage(self, stage: u8) -> Key {
        Key { stage, ..self }
    }

    const fn switch(self, target: &'static str, values: [&'static str; 2]) -> Key {
        Key { effect: Effect::Switch(target, values), ..self }
    }

    /// The path of its section, empty at the top.
    pub fn parent(&self) -> &'static str {
        split(self.path).0
    }

    /// Its name, then its other names.
    pub fn names(&self) -> impl Iterator<Item = &'static str> {
        std::iter::once(split(self.path).1).chain(self.old.iter().copied())
    }

    /// Whether it exists for a config with these built-in optimizer and schedule.
    pub fn applies(&self, types: &[&str]) -> bool {
        self.only.is_empty() || self.only.iter().any(|name| types.contains(name))
    }

    pub fn default_value(&self) -> Option<Value> {
        let value = serde_json::from_str(self.default).unwrap_or_else(|_| self.default.into());
        self.kind.read(&value).ok()
    }
}

fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('.').unwrap_or(("", path))
}

pub fn all() -> impl Iterator<Item = &'static Key> {
    [general::KEYS, params::KEYS, ignored::KEYS, refused::KEYS].into_iter().flatten()
}

/// The first row for `name`, under any spelling, in the section at `parent`.
pub fn find(parent: &str, name: &str, types: &[&str]) -> Option<&'static Key> {
    all().find(|key| key.applies(types) && key.parent() == parent && key.names().any(|n| n == name))
}

/// The row at a path in its current spelling.
pub fn at(path: &str, types: &[&str]) -> Option<&'static Key> {
    all().find(|key| key.path == path && key.applies(types))
}

/// A dotted path in its current spelling.
pub fn respell(path: &str, types: &[&str]) -> String {
    path.split('.').fold(String::new(), |parent, name| match find(&parent, name, types) {
        Some(key) => key.path.into(),
        None => join(&parent, name),
    })
}

/// The known key most like `name`. Keys of the section at `parent` have a head start.
pub fn nearest(parent: &str, name: &str, types: &[&str]) -> String {
    let name = name.to_lowercase();
    let spellings = all().filter(|key| key.applies(types)).flat_map(|key| {
        let (name, head_start) = (&name, if key.parent() == parent { 0.25 } else { 0.0 });
        key.names().map(move |known| {
            (strsim::normalized_damerau_levenshtein(name, known) + head_start, key.parent(), known)
        })
    });
    let best = spellings.max_by(|a, b| a.0.total_cmp(&b.0));
    best.map(|(_, parent, name)| join(parent, name)).unwrap_or_default()
}
