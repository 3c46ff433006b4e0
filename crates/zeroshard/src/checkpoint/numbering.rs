//! Numbers the saves into a folder, at a cost that hardly grows with the checkpoints in it.

use std::collections::{BTreeMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::SystemTime;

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
    /// What the folder looked like after its last save.
    look: Option<Look>,
}

static SEEN: Mutex<BTreeMap<PathBuf, Seen>> = Mutex::new(BTreeMap::new());

/// A folder's count of links, which on most disks counts its sub-folders, and its last change.
type Look = (u64, SystemTime);

fn look(folder: &Path) -> Option<Look> {
    let metadata = folder.metadata().ok().filter(|metadata| metadata.nlink() > FEW as u64)?;
    Some((metadata.nlink(), metadata.modified().ok()?))
}

/// A save has ended. If `folder` has no sub-folder that is new to us, the next need not list it.
pub(super) fn note_end(folder: &Path) {
    if let Some(seen) = lock(&SEEN).get_mut(folder) {
        seen.look = look(folder).filter(|now| Some(now.0) == seen.look.map(|then| then.0));
    }
}

/// Makes the sub-folder `own`, and returns a number above those of all saves in `folder`.
///
/// Of the sub-folders that it has seen before, it looks again only into `own` and the one that `latest`
/// names. Another process changes no other in a way that a load with no tag would notice.
pub(super) fn next(folder: &Path, own: &Path) -> Result<u64> {
    let (seen, before, is_new) = (lock(&SEEN).remove(folder), look(folder), !own.exists());
    let is_as_left = before.is_some() && seen.as_ref().is_some_and(|seen| seen.look == before);
    disk::create_folder(own)?;
    let after = before.map(|(links, changed)| (links + u64::from(is_new), changed));
    let tags = match is_as_left {
        true => Vec::new(),
        false => disk::names(folder).map_err(|error| disk::unreadable(folder, error))?,
    };
    let is_large = is_as_left || tags.len() > FEW;
    let mut seen = Seen { look: after, ..seen.filter(|_| is_large).unwrap_or_default() };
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
