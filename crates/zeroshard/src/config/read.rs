//! Checks a document against the table of keys, and sorts its keys by what becomes of them.

use serde_json::Value;

use super::document::{self, Member, Node, Origin, Section, excerpt, join};
use super::entries::{Entries, Entry};
use super::keys::{self, Effect, Key};
use super::kind::{Kind, is_auto, same};
use super::{optimizer, scheduler};
use crate::error::{Error, Result};

/// The most problems that one error lists.
const MAX_PROBLEMS: usize = 5;
/// The most unknown keys that are named. Each costs a search for the nearest key.
const MAX_WARNINGS: usize = 100;

/// Gives the known keys of `document`, and a warning for each unknown one.
pub fn read(document: &Section, origin: &Origin) -> Result<(Entries, Vec<String>)> {
    let name = |path| Some(document::find(document, path)?.node.to_value().as_str()?.to_owned());
    let types = [
        name("optimizer.type").and_then(|name| optimizer::built_in(&name)),
        name("scheduler.type").and_then(|name| scheduler::built_in(&name)),
    ];
    let entries = Entries::new(origin.clone(), types.into_iter().flatten().collect());
    let mut reader = Reader { entries, problems: Vec::new(), warnings: Vec::new(), unknown: 0 };
    reader.section(document, None, "");

    let Reader { entries, problems, mut warnings, unknown } = reader;
    if !problems.is_empty() {
        let mut message = problems[..problems.len().min(MAX_PROBLEMS)].join(". ");
        if problems.len() > MAX_PROBLEMS {
            message += &format!(". And {} more", problems.len() - MAX_PROBLEMS);
        }
        return Err(Error::Config(message));
    }
    if unknown > MAX_WARNINGS {
        let more = unknown - MAX_WARNINGS;
        warnings.push(origin.at(None, format!("{more} more unknown keys are ignored")));
    }
    Ok((entries, warnings))
}

/// Whether no key at the top of `document` is one of a config's.
pub fn knows_none(document: &Section) -> bool {
    document.iter().all(|member| keys::find("", &member.name, &[]).is_none())
}

struct Reader {
    entries: Entries,
    problems: Vec<String>,
    warnings: Vec<String>,
    unknown: usize,
}

impl Reader {
    /// Reads the section whose row is `parent` and which the document spells `written`.
    fn section(&mut self, section: &Section, parent: Option<&Key>, written: &str) {
        let path = parent.map_or("", |key| key.path);
        let open = parent.is_some_and(|key| matches!(key.kind, Kind::OpenSection));
        for member in section {
            let written = join(written, &member.name);
            let outcome = match keys::find(path, &member.name, &self.entries.types) {
                Some(key) => self.known(key, member, &written),
                None if open || is_comment(&member.name) => Ok(()),
                None if self.goes_to_torch(path) => self.torch_param(member, &written),
                None => {
                    self.warn(path, member, &written);
                    Ok(())
                }
            };
            if let Err(problem) = outcome {
                let problem = format!("{} {problem}", excerpt(&written));
                let origin = &self.entries.origin;
                self.problems.push(match member.line {
                    _ if self.problems.is_empty() => origin.at(member.line, problem),
                    Some(line) if !matches!(origin, Origin::Inline) => {
                        format!("Line {line}: {problem}")
                    }
                    _ => problem,
                });
            }
        }
    }

    fn known(&mut self, key: &'static Key, member: &Member, written: &str) -> Result<(), String> {
        if let (Kind::Section | Kind::OpenSection, Node::Section(inner)) = (key.kind, &member.node)
        {
            self.section(inner, Some(key), written);
            return Ok(());
        }
        let mut value = member.node.to_value();
        if value.is_null() {
            return Ok(());
        }
        let mut key = key;
        if let Effect::Switch(target, values) = key.effect {
            if !is_auto(&value) {
                value = values[usize::from(Kind::Flag.read(&value)? == true)].into();
            }
            key = keys::at(target, &[]).unwrap_or(key);
        }
        let value = if is_auto(&value) { None } else { Some(key.kind.read(&value)?) };
        if let (Effect::Refused, Some(value)) = (key.effect, &value) {
            refuse_unless_off(key, value)?;
        }
        let entry = Entry::new(key.path, written, member.line, Some(key), value);
        if let Some(other) = self.entries.given(key.path)
            && let (Some(a), Some(b)) = (&other.value, &entry.value)
            && !same(a, b)
        {
            let (first, line) = (&other.written, other.line_note());
            return Err(format!("and {first}{line} are one setting with two values; keep one"));
        }
        self.entries.list.push(entry);
        Ok(())
    }

    /// Whether the section at `path` holds the arguments of a class that only PyTorch has.
    fn goes_to_torch(&self, path: &str) -> bool {
        let built_in = |names: &[&str]| self.entries.types.iter().any(|name| names.contains(name));
        match path {
            "optimizer.params" => !built_in(keys::OPTIMIZERS),
            "scheduler.params" => !built_in(keys::SCHEDULES),
            _ => false,
        }
    }

    fn torch_param(&mut self, member: &Member, written: &str) -> Result<(), String> {
        let value = member.node.to_value();
        let value = if is_auto(&value) { None } else { Some(Kind::Any.read(&value)?) };
        self.entries.list.push(Entry::new(written, written, member.line, None, value));
        Ok(())
    }

    fn warn(&mut self, parent: &str, member: &Member, written: &str) {
        self.unknown += 1;
        if self.unknown > MAX_WARNINGS {
            return;
        }
        let types = &self.entries.types;
        let hint = if keys::at(&keys::respell(&excerpt(written), types), types).is_some() {
            "write each part of a dotted name as its own section".into()
        } else {
            let nearest = keys::nearest(parent, &excerpt(&member.name), types);
            format!("the nearest known key is {nearest}")
        };
        let warning = format!("unknown key {} is ignored; {hint}", excerpt(written));
        self.warnings.push(self.entries.origin.at(member.line, warning));
    }
}

fn refuse_unless_off(key: &Key, value: &Value) -> Result<(), String> {
    let off = key.default_value().is_some_and(|off| match key.kind {
        Kind::Whole(..) => value.as_u64() <= off.as_u64(),
        _ => same(value, &off),
    });
    match key.kind {
        _ if off => Ok(()),
        Kind::OptIn | Kind::OptOut => Err(format!("is not supported; {}", key.doc)),
        _ => Err(format!("= {value} is not supported; {}", key.doc)),
    }
}

/// Whether a key is one of those that stand in for comments in strict JSON.
fn is_comment(name: &str) -> bool {
    name.starts_with(['#', '/']) || name.trim_start_matches('_').starts_with("comment")
}
