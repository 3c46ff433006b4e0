//! Changes a document from code: overrides, and the values of a Trainer.

use serde_json::Value;

use super::document::{self, MAX_DEPTH, Node, Section, excerpt};
use super::entries::{Entries, Entry};
use super::keys;
use super::kind::{Kind, same};
use crate::error::{Error, Result};

/// Sets the dotted `key` in the `document` that gave `entries`, in place of every spelling of it.
pub fn set(document: &mut Section, entries: &Entries, key: &str, value: &Value) -> Result<()> {
    let room = MAX_DEPTH.checked_sub(key.split('.').count());
    let node = room.and_then(|room| Node::from_value(value, room));
    let Some(node) = node.filter(|_| !key.split('.').any(str::is_empty)) else {
        return Err(Error::Config(format!(
            "can't set {:?}; give a dotted key such as zero_optimization.stage, nested at most \
             {MAX_DEPTH} deep with its value",
            excerpt(key)
        )));
    };
    let path = keys::respell(key, &entries.types);
    let replaced = match keys::at(&path, &entries.types).map(|key| (key.kind, key.effect)) {
        Some((Kind::Flag, keys::Effect::Switch(target, _))) => target,
        _ => &path,
    };
    for entry in &entries.list {
        // `"zero_optimization": true` must keep its meaning when a key is set inside it.
        let is_switch = entry.written != entry.path
            && path.starts_with(&format!("{}.", keys::respell(&entry.written, &entries.types)));
        if entry.is_within(replaced) || is_switch {
            document::remove(document, &entry.written);
        }
        if is_switch && !entry.is_within(replaced) {
            let value = entry.value.clone().unwrap_or("auto".into());
            document::insert(document, &entry.path, Node::Leaf(value));
        }
    }
    document::insert(document, &path, node);
    Ok(())
}

/// Gives each listed key that is `"auto"` its value, and fails if others contradict theirs.
pub fn fill(document: &mut Section, entries: &Entries, values: &[(&str, Value)]) -> Result<()> {
    let mut conflicts = Vec::new();
    for (key, value) in values.iter().filter(|(_, value)| !value.is_null()) {
        let path = keys::respell(key, &entries.types);
        let auto = || entries.list.iter().find(|entry| entry.path == path);
        let Some(entry) = entries.given(&path).or_else(auto) else { continue };
        match &entry.value {
            Some(given) if !agrees(entry, given, value) => {
                let (name, line) = (excerpt(&entry.written), entry.line_note());
                let [given, value] = [given, value].map(|value| excerpt(&value.to_string()));
                conflicts.push(format!("{name}{line} is {given}, but the Trainer has {value}"));
            }
            _ if entry.has_auto() => set(document, entries, &path, value)?,
            _ => {}
        }
    }
    if conflicts.is_empty() {
        return Ok(());
    }
    let message =
        format!("{}; make them equal, or write \"auto\" in the config", conflicts.join("; "));
    Err(Error::Config(entries.origin.at(None, message)))
}

fn agrees(entry: &Entry, given: &Value, value: &Value) -> bool {
    let kind = entry.key.map_or(Kind::Any, |key| key.kind);
    kind.read(value).is_ok_and(|value| match kind {
        Kind::Betas => (0..2).all(|i| given[i].is_null() || same(&given[i], &value[i])),
        _ => same(given, &value),
    })
}
