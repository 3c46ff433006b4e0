//! Numbers the saves into a folder, at a cost that hardly grows with the checkpoints in it.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use super::disk;
use super::folder::{LATEST, sequence_of};
use super::manifest::{MANIFEST, MOST_COUNT, Manifest};
use crate::error::Result;
use crate::sync::lock;

/// A folder with no more entries than this is searched whole each time.
const FEW: usize = 32;

/// What this process has found in a large folder.
#[derive(Default)]
struct Seen {
    tags: HashSet<String>,
    highest: u64,
}

/// A number above those of all saves in `folder`, for one into its sub-folder `own`.
///
/// Of the sub-folders that it has seen before, it looks again only into `own` and the one that `latest`
/// names. Another process changes no other in a way that a load with no tag would notice.
pub(super) fn next(folder: &Path, own: &Path) -> Result<u64> {
    static SEEN: Mutex<BTreeMap<PathBuf, Seen>> = Mutex::new(BTreeMap::new());
    let tags = disk::names(folder).map_err(|error| disk::unreadable(folder, error))?;
    let is_large = tags.len() > FEW;
    let mut seen = lock(&SEEN).remove(folder).filter(|_| is_large).unwrap_or_default();
    let pointer = Some(folder.join(LATEST)).filter(|pointer| is_large && pointer.is_file());
    let latest = pointer.and_then(|pointer| std::fs::read_to_string(pointer).ok());
    let new = Vec::from_iter(tags.into_iter().filter(|tag| !seen.tags.contains(tag)));
    let paths = new.iter().chain(&latest).map(|tag| folder.join(tag)).chain([own.to_owned()]);
    seen.highest = paths.filter_map(|path| highest_in(&path)).fold(seen.highest, u64::max) + 1;
    let sequence = seen.highest;
    seen.tags.extend(new);
    lock(&SEEN).extend(is_large.then(|| (folder.to_owned(), seen)));
    Ok(sequence)
}

/// The manifest is read only if the files that would tell its number are missing.
fn highest_in(path: &Path) -> Option<u64> {
    let names = disk::names(path).ok()?;
    names.iter().filter_map(|name| sequence_of(name)).max().or_else(|| {
        names.iter().find(|name| *name == MANIFEST)?;
        Some(Manifest::read(path).ok()?.sequence).filter(|&sequence| sequence < MOST_COUNT)
    })
}
