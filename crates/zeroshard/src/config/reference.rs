//! Checks the table of keys, and that `docs/config.md` shows it.
//!
//! `UPDATE_DOCS=1 cargo test -p zeroshard --lib reference` rewrites the page's generated parts.

use std::collections::BTreeMap;

use super::keys::{self, Effect, Key, OPTIMIZERS, SCHEDULES};
use super::kind::Kind;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/config.md");

fn is_section(key: &Key) -> bool {
    matches!(key.kind, Kind::Section | Kind::OpenSection)
}

/// `name`, then the key's other names and the types that take it.
fn label(key: &Key, name: &str) -> String {
    let mut label = format!("`{name}`");
    if !key.old.is_empty() {
        label += &format!(" (also `{}`)", key.old.join("`, `"));
    }
    if ![&[], OPTIMIZERS, SCHEDULES].contains(&key.only) {
        label += &format!(" for {}", key.only.join(", "));
    }
    label
}

/// The keys with an effect that lie in the table for `prefix`. That for "" has all that no other has.
fn used(prefix: &str) -> String {
    let tables = ["zero_optimization.", "zeroshard.", "optimizer.", "scheduler.", ""];
    let rows = keys::all()
        .filter(|key| key.effect == Effect::Used && !is_section(key))
        .filter(|key| tables.into_iter().find(|own| key.path.starts_with(own)) == Some(prefix))
        .map(|key| {
            let name = label(key, key.path.trim_start_matches(prefix));
            let stage =
                if key.stage > 0 { format!(" From stage {}.", key.stage) } else { "".into() };
            format!("| {name} | {} | {} | {}{stage} |\n", key.kind.describe(), key.default, key.doc)
        });
    format!("| Key | Value | Default | Meaning |\n|---|---|---|---|\n{}", String::from_iter(rows))
}

fn switches() -> String {
    let rows = keys::all().filter_map(|key| {
        let Effect::Switch(target, [off, on]) = key.effect else { return None };
        Some(format!("| {} | `{target}` | {on} | {off} |\n", label(key, key.path)))
    });
    format!("| Flag | Sets | If true | If false |\n|---|---|---|---|\n{}", String::from_iter(rows))
}

fn ignored() -> String {
    let mut sections = BTreeMap::<_, Vec<_>>::new();
    for key in keys::all().filter(|key| key.effect == Effect::Ignored) {
        sections.entry(key.parent()).or_default().push(label(key, key.names().next().unwrap()));
    }
    let rows = sections.iter().map(|(&section, names)| match section {
        "" => format!("| top level | {} |\n", names.join(", ")),
        _ => format!("| `{section}` | {} |\n", names.join(", ")),
    });
    format!("| Section | Keys |\n|---|---|\n{}", String::from_iter(rows))
}

fn refused() -> String {
    let rows = keys::all().filter(|key| key.effect == Effect::Refused).map(|key| {
        let when = match (key.kind, key.default) {
            (Kind::OptIn, _) => "enabled".into(),
            (Kind::OptOut, _) => "given, unless empty or disabled".into(),
            (Kind::Whole(..), off) => format!("above {off}"),
            (Kind::Flag, off) => (off == "false").to_string(),
            (_, "") => "given".into(),
            (_, off) => format!("not {off}"),
        };
        format!("| {} | {when} | {} |\n", label(key, key.path), key.doc)
    });
    format!("| Key | Refused when | What to do |\n|---|---|---|\n{}", String::from_iter(rows))
}

#[test]
fn the_page_shows_the_table() {
    let parts = [
        ("general", used("")),
        ("zero", used("zero_optimization.")),
        ("zeroshard", used("zeroshard.")),
        ("switches", switches()),
        ("optimizer", used("optimizer.")),
        ("scheduler", used("scheduler.")),
        ("ignored", ignored()),
        ("refused", refused()),
    ];
    let page = crate::text::decode(&std::fs::read(PAGE).unwrap());
    let mut wanted = page.clone();
    for (name, table) in parts {
        let marker = format!("<!-- generated: {name} -->\n");
        let start = wanted.find(&marker).expect(&marker) + marker.len();
        let end = start + wanted[start..].find("<!-- end -->").unwrap();
        wanted.replace_range(start..end, &format!("\n{table}\n"));
    }
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(PAGE, wanted).unwrap();
    } else {
        assert!(page == wanted, "docs/config.md is stale; run this test with UPDATE_DOCS=1");
    }
}

#[test]
fn every_row_can_be_reached() {
    for key in keys::all() {
        let parent = key.parent();
        assert!(parent.is_empty() || keys::at(parent, &[]).is_some_and(is_section), "{key:?}");
        for name in key.names() {
            assert!(std::ptr::eq(keys::find(parent, name, key.only).unwrap(), key), "{key:?}");
        }
        if let Effect::Switch(target, values) = key.effect {
            let kind = keys::at(target, &[]).unwrap().kind;
            assert!(values.iter().all(|&value| kind.read(&value.into()).is_ok()), "{key:?}");
        }
    }
}

#[test]
fn a_default_that_is_not_words_is_valid() {
    for key in
        keys::all().filter(|key| serde_json::from_str::<serde_json::Value>(key.default).is_ok())
    {
        assert!(key.default_value().is_some(), "{key:?}");
    }
}
