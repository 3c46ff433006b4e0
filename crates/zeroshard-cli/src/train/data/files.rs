//! Reads a file or a folder, and tells a text from rows.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use walkdir::{DirEntry, WalkDir};
use zeroshard::text::{decode, decode_file};

use super::{json, row};
use crate::train::curve::CURVE;
use crate::train::metrics::{EVALUATIONS, METRICS};
use crate::train::saves::MODEL;

/// The most text that is read, in bytes on disk over all files.
const MAX_BYTES: u64 = 256 << 20;
/// A file counts as text or binary by this much of its start.
const SNIFFED_BYTES: u64 = 8 << 10;

/// Files and their text.
type Texts = Vec<(PathBuf, String)>;

#[derive(Debug, PartialEq)]
pub enum Input {
    Text(String),
    Rows(Texts),
}

/// A file, or a folder's files in order of their paths. If most of their bytes are rows, only those count.
///
/// A folder leaves out the run's other data, `held_out`, and what a run writes to `out`.
pub fn read(path: &Path, out: Option<&Path>, held_out: Option<&Path>) -> Result<Input> {
    let name = path.display();
    ensure!(
        path.try_exists().unwrap_or(true),
        "{name} does not exist; give a file or a folder of them"
    );
    let (mut budget, is_folder) = (MAX_BYTES, path.is_dir());
    let files = if is_folder {
        read_folder(path, out, held_out, &mut budget)?
    } else {
        let text = read_file(path, &mut budget)?;
        vec![(
            path.into(),
            text.with_context(|| {
                format!("{name} is binary; give plain text, JSON or JSONL, best in UTF-8")
            })?,
        )]
    };
    ensure!(
        files.iter().any(|(_, text)| !text.trim().is_empty()),
        "{name} is empty; give some text"
    );
    let is_named = |path: &Path| {
        let is = |kind: &str| path.extension().is_some_and(|own| own.eq_ignore_ascii_case(kind));
        is("jsonl") || is("ndjson") || is("json") && !is_folder
    };
    let has_rows = |text: &str| {
        json::values(text).next().is_some_and(|(_, own)| own.is_ok_and(|own| row::is_row(&own)))
    };
    let (with, without): (Vec<_>, Vec<_>) = files.iter().partition(|(_, text)| has_rows(text));
    let bytes =
        |files: &[&(PathBuf, String)]| files.iter().map(|(_, text)| text.len()).sum::<usize>();
    if bytes(&with) <= bytes(&without) && !files.iter().all(|(path, _)| is_named(path)) {
        if let Some((path, _)) = with.first() {
            tracing::warn!(
                "{name} is mostly text, so {} is too; to train on its rows, give it alone",
                path.display()
            );
        }
        let join = |mut all: String, (_, text): (PathBuf, String)| {
            all.extend((!all.is_empty() && !all.ends_with('\n')).then_some('\n'));
            all + &text
        };
        return Ok(Input::Text(files.into_iter().fold(String::new(), join)));
    }
    let (rows, texts): (Texts, Texts) =
        files.into_iter().partition(|(path, text)| is_named(path) || has_rows(text));
    if let [(first, _), ..] = &texts[..] {
        let (count, first) = (texts.len(), first.display());
        tracing::warn!("{name} has rows, so {count} other file(s) are left out, such as {first}");
    }
    Ok(Input::Rows(rows))
}

fn read_folder(
    folder: &Path,
    out: Option<&Path>,
    held_out: Option<&Path>,
    budget: &mut u64,
) -> Result<Texts> {
    let [out, held_out] = [out, held_out].map(|path| path?.canonicalize().ok());
    let is_output = |entry: &DirEntry| {
        let name = entry.file_name().to_string_lossy();
        ([METRICS, EVALUATIONS, CURVE, MODEL, "latest"].contains(&&*name)
            || name.starts_with("global_step"))
            && out.is_some()
            && entry.path().parent().and_then(|parent| parent.canonicalize().ok()) == out
    };
    let is_wanted = |entry: &DirEntry| {
        let hidden = entry.depth() > 0 && entry.file_name().as_encoded_bytes().starts_with(b".");
        let is_held_out = held_out.is_some() && entry.path().canonicalize().ok() == held_out;
        !(hidden || is_output(entry) || entry.depth() > 0 && is_held_out)
    };
    let mut texts = Texts::new();
    for entry in WalkDir::new(folder).sort_by_file_name().into_iter().filter_entry(is_wanted) {
        let entry = entry.map_err(|error| anyhow!("can't list {}: {error}", folder.display()))?;
        // This follows links to files. Links to folders are not followed, so there are no cycles.
        if entry.path().is_file()
            && let Some(part) = read_file(entry.path(), budget)?
        {
            texts.push((entry.into_path(), part));
        }
    }
    ensure!(
        !texts.is_empty(),
        "{} has no text files; hidden and binary files don't count",
        folder.display()
    );
    Ok(texts)
}

/// `None` for a binary file. It reads once from start to end, so a pipe will do.
fn read_file(path: &Path, budget: &mut u64) -> Result<Option<String>> {
    let unreadable = || format!("can't read {}", path.display());
    let file = File::open(path).with_context(unreadable)?;
    let mut bytes = Vec::new();
    (&file).take(SNIFFED_BYTES).read_to_end(&mut bytes).with_context(unreadable)?;
    if is_binary(&decode(&bytes)) {
        return Ok(None);
    }
    file.take(*budget + 1).read_to_end(&mut bytes).with_context(unreadable)?;
    *budget = budget.checked_sub(bytes.len() as u64).with_context(|| {
        format!(
            "{} takes the text over the limit of {} MiB; train on a part",
            path.display(),
            MAX_BYTES >> 20
        )
    })?;
    let text = decode_file(&bytes, path);
    ensure!(
        !is_binary(&text),
        "{} starts as text, but is binary or UTF-16 with no byte-order mark; save it as UTF-8",
        path.display()
    );
    Ok(Some(text))
}

/// Judges decoded bytes, since UTF-16 is text although it is full of zero bytes. Random
/// bytes are over a tenth control characters, and text has a stray one at most.
fn is_binary(text: &str) -> bool {
    let controls =
        text.bytes().filter(|byte| *byte < b' ' && !b"\t\n\x0c\x1b".contains(byte)).count();
    controls > text.len().div_ceil(50) || text.starts_with("%PDF-")
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_folder_gives_its_visible_text_files_in_order() {
        let folder = tempfile::tempdir().unwrap();
        for (name, bytes) in [
            ("c.md", &b"last"[..]),
            ("a.txt", b"first\r\n"),
            ("b/deep", b"\xff\xfem\0i\0d\0"),
            ("b/image.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\x10"),
            (".hidden", b"no"),
            (".git/config", b"no"),
            ("run/metrics.jsonl", b"no"),
        ] {
            let path = folder.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, bytes).unwrap();
        }
        std::os::unix::fs::symlink("..", folder.path().join("b/loop")).unwrap();
        std::os::unix::fs::symlink("gone", folder.path().join("dangling")).unwrap();
        let out = folder.path().join("run");
        assert_eq!(
            read(folder.path(), Some(&out), None).unwrap(),
            Input::Text("first\nmid\nlast".into())
        );
    }

    #[test]
    fn a_stray_control_character_is_still_text() {
        assert!(!is_binary(format!("a\0{}", "plain text ".repeat(20)).as_str()));
        assert!(is_binary(&decode(&Vec::from_iter(0..=255))) && is_binary(&decode(&[0; 100])));
    }

    #[test]
    fn the_limit_counts_all_files() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("a"), "12345").unwrap();
        fs::write(folder.path().join("b"), "12345").unwrap();
        assert!(read_folder(folder.path(), None, None, &mut 10).is_ok());
        let error = read_folder(folder.path(), None, None, &mut 9).unwrap_err();
        assert!(error.to_string().contains("limit of 256 MiB"));
    }
}
