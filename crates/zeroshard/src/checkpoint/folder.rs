//! A folder of checkpoints: the names in it, which one is newest, and deleting old ones.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use super::disk::{self, PARTIAL};
use super::imported::refuse_strangers;
use super::manifest::{MANIFEST, MOST_COUNT, Manifest};
use crate::error::{Error, Result};

/// A file with the latest tag, for tools that were written for DeepSpeed.
pub(super) const LATEST: &str = "latest";
/// A checkpoint's tag is by default this and its step.
pub(super) const STEP_TAG: &str = "global_step";
/// The kinds of stray files.
pub(super) const TENSORS: &str = "safetensors";
pub(super) const NOTE: &str = "note";

/// A sub-folder that a save has written to.
#[derive(Debug)]
pub struct Found {
    /// The sub-folder.
    pub path: PathBuf,
    /// Its manifest, or why that can't be read. `None` if no save into it has finished.
    pub manifest: Option<Result<Manifest>>,
    /// The highest sequence number in its file names.
    last_begun: Option<u64>,
}

impl Found {
    /// Its place among the saves. If nothing tells, it may be the newest.
    fn sequence(&self) -> u64 {
        match &self.manifest {
            Some(Ok(manifest)) => manifest.sequence,
            _ => self.last_begun.unwrap_or(u64::MAX),
        }
    }

    /// Whether a load with no tag must consider it. Passing over a damaged one would quietly lose
    /// work.
    fn is_candidate(&self) -> bool {
        self.manifest.as_ref().is_some_and(|read| read.as_ref().map_or(true, |read| read.latest))
    }
}

pub(super) fn shard_name(rank: usize, sequence: u64) -> String {
    format!("rank{rank}.save{sequence}.safetensors")
}

/// What will become `name` once the save `sequence` commits.
pub(super) fn pending_name(name: &str, sequence: u64) -> String {
    format!("{name}.save{sequence}{PARTIAL}")
}

/// A file that one rank has left for a rescue. No save has taken it over yet.
pub(super) fn stray_name(rank: usize, rescue: u64, kind: &str) -> String {
    format!("rank{rank}.rescue{rescue}.{kind}")
}

/// The save that a file belongs to, if it has one of our names. A stray one is before all saves.
pub(super) fn sequence_of(name: &str) -> Option<u64> {
    let whole = name.strip_suffix(PARTIAL).unwrap_or(name);
    let number = |text: &str| text.parse::<u64>().ok();
    let Some((owner, rest)) = whole.split_once(".save") else {
        let (rank, rest) = whole.strip_prefix("rank")?.split_once(".rescue")?;
        let (rescue, kind) = rest.split_once('.')?;
        return number(rank)
            .and(number(rescue))
            .filter(|_| [TENSORS, NOTE].contains(&kind))
            .and(Some(0));
    };
    let sequence = number(rest.split('.').next()?).filter(|&sequence| sequence < MOST_COUNT)?;
    let is_ours = match owner.strip_prefix("rank") {
        Some(rank) => whole == shard_name(rank.parse().ok()?, sequence),
        None => [MANIFEST, LATEST].iter().any(|of| name == pending_name(of, sequence)),
    };
    is_ours.then_some(sequence)
}

pub(super) fn tagged(folder: &Path, tag: &str) -> Result<PathBuf> {
    if disk::is_plain_name(tag) {
        return Ok(folder.join(tag));
    }
    Err(Error::Usage(format!(
        "the tag {tag:?} is not the name of a sub-folder; use one without slashes, such as \"best\""
    )))
}

/// The checkpoints and unfinished saves in `folder`, oldest first.
pub fn list(folder: &Path) -> Result<Vec<Found>> {
    let mut tags = match disk::names(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        names => names.map_err(|error| disk::unreadable(folder, error))?,
    };
    tags.sort();
    let mut found = Vec::new();
    for path in tags.iter().map(|tag| folder.join(tag)).filter(|path| path.is_dir()) {
        let names = match disk::names(&path) {
            Ok(names) => names,
            Err(error)
                if matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::NotFound) =>
            {
                if !path.ends_with("lost+found") {
                    tracing::warn!("{} was not searched for a checkpoint: {error}", path.display());
                }
                continue;
            }
            Err(error) => return Err(disk::unreadable(&path, error)),
        };
        let manifest = names.iter().any(|name| name == MANIFEST).then(|| Manifest::read(&path));
        let last_begun = names.iter().filter_map(|name| sequence_of(name)).max();
        if manifest.is_some() || last_begun.is_some() {
            found.push(Found { path, manifest, last_begun });
        }
    }
    found.sort_by_key(Found::sequence);
    Ok(found)
}

pub(super) fn newest(found: &[Found]) -> Option<&Found> {
    found.iter().rfind(|found| found.is_candidate())
}

/// The checkpoint `tag` in `folder`. With no tag it is `folder` itself if that is a checkpoint, and
/// otherwise the newest complete one in it, if there is any.
pub fn find(folder: &Path, tag: Option<&str>) -> Result<Option<PathBuf>> {
    disk::check_local(folder)?;
    let is_checkpoint = |path: &Path| path.join(MANIFEST).symlink_metadata().is_ok();
    let Some(tag) = tag else {
        if is_checkpoint(folder) {
            return Ok(Some(folder.to_owned()));
        }
        let found = list(folder)?;
        let newest = newest(&found);
        let after = newest.map_or(0, Found::sequence);
        for unfinished in found.iter().filter(|f| f.manifest.is_none() && f.sequence() > after) {
            tracing::warn!("{} is an unfinished save, and is ignored", unfinished.path.display());
        }
        if newest.is_none() {
            refuse_strangers(folder)?;
        }
        return Ok(newest.map(|found| found.path.clone()));
    };
    let path = tagged(folder, tag)?;
    if is_checkpoint(&path) {
        return Ok(Some(path));
    }
    refuse_strangers(&path)?;
    let remedy = match newest(&list(folder)?) {
        Some(newest) => format!("the newest complete one is {}", newest.path.display()),
        None => "check the folder and the tag".into(),
    };
    Err(Error::Checkpoint(format!(
        "{} is not a complete checkpoint, as it has no {MANIFEST}; {remedy}",
        path.display()
    )))
}

/// Deletes our files in `path` whose save is `doomed`, and then `path` if it is empty.
pub(super) fn sweep(path: &Path, doomed: impl Fn(u64) -> bool) -> Result<()> {
    let mut names = disk::names(path).map_err(|error| disk::unreadable(path, error))?;
    // A save that has lost its manifest-to-be can no longer commit, so its files may go.
    names.sort_by_key(|name| !name.starts_with(MANIFEST));
    for name in names {
        if sequence_of(&name).is_some_and(&doomed) || name.strip_suffix(PARTIAL) == Some(MANIFEST) {
            disk::remove_file(&path.join(name))?;
        }
    }
    disk::remove_if_empty(path);
    Ok(())
}

/// Deletes the empty sub-folders of steps before `steps`. A kill leaves one when it comes just before
/// a save's first file, or just after a deletion's last. Those with other names may be the user's.
pub(super) fn remove_empty_steps(folder: &Path, steps: u64) -> Result<()> {
    let step = |tag: &str| tag.strip_prefix(STEP_TAG)?.parse::<u64>().ok();
    let tags = disk::names(folder).map_err(|error| disk::unreadable(folder, error))?;
    for tag in tags.iter().filter(|tag| step(tag).is_some_and(|step| step < steps)) {
        disk::remove_if_empty(&folder.join(tag));
    }
    Ok(())
}

/// Deletes unfinished saves from before `sequence`, and all but the `keep` newest checkpoints. It
/// spares the one that a load would pick, links, and whatever it can't read.
pub(super) fn prune(folder: &Path, keep: usize, sequence: u64) -> Result<()> {
    let found = list(folder)?;
    let latest = newest(&found).map(|found| &found.path);
    let mut newer = 0;
    for found in found.iter().rev().filter(|found| !found.path.is_symlink()) {
        match &found.manifest {
            Some(Ok(_)) if newer < keep || Some(&found.path) == latest => newer += 1,
            Some(Ok(_)) => {
                // The manifest goes first, so that a kill leaves no checkpoint that lacks files.
                disk::remove_file(&found.path.join(MANIFEST))?;
                disk::sync_folder(&found.path)?;
                sweep(&found.path, |old| old < sequence)?;
            }
            Some(Err(_)) => {}
            None => sweep(&found.path, |old| old < sequence)?,
        }
    }
    Ok(())
}
