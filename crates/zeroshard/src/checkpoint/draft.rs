//! A save under way, and its commit.
//!
//! Each save has file names of its own, so it never touches the checkpoint that it replaces. It claims
//! its number by creating its manifest-to-be. Before it commits, it deletes those of earlier saves to
//! its tag, which then can't commit. So two jobs can't damage each other's checkpoint, and need no
//! lock, which network file systems often lack.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::disk::{self, NewFile};
use super::folder::{self, LATEST, STEP_TAG, pending_name, sequence_of, shard_name};
use super::manifest::{MANIFEST, Manifest};
use super::shard::ShardReader;
use super::{SaveOptions, list, numbering};
use crate::error::{Error, Result};

/// A checkpoint whose files are being written.
#[derive(Clone, Debug)]
pub struct Draft {
    pub folder: PathBuf,
    pub path: PathBuf,
    pub claim: Claim,
    pub(super) ranks: usize,
    keep: Option<usize>,
}

/// What rank 0 decides about a save by looking at its folder.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Claim {
    pub sequence: u64,
    pub latest: bool,
}

impl Draft {
    /// A save that touches nothing yet.
    pub fn new(folder: &Path, steps: u64, ranks: usize, options: &SaveOptions) -> Result<Self> {
        if options.keep == Some(0) {
            return Err(Error::Usage(
                "keeping 0 checkpoints would delete the new one; keep at least 1".into(),
            ));
        }
        // The working directory may change while the save is in the background.
        disk::check_local(folder)?;
        let folder = std::path::absolute(folder).map_err(|error| {
            Error::Usage(format!("can't save into {folder:?}: {error}; name a folder"))
        })?;
        let tag = options.tag.clone().unwrap_or_else(|| format!("{STEP_TAG}{steps}"));
        let claim = Claim { sequence: 0, latest: options.save_latest };
        Ok(Self { path: folder::tagged(&folder, &tag)?, folder, claim, ranks, keep: options.keep })
    }

    /// Makes the sub-folder and numbers the save. Only rank 0 does.
    pub fn begin(&self) -> Result<Claim> {
        if self.folder.join(MANIFEST).exists() {
            return Err(Error::Usage(format!(
                "{} is itself a checkpoint; save into the folder above it",
                self.folder.display()
            )));
        }
        if self.tag() == Path::new(LATEST) && self.path.is_file() {
            disk::remove_file(&self.path)?;
        }
        // Replacing the latest checkpoint must not send the next load back to an older one.
        let latest = self.claim.latest
            || self.path.join(MANIFEST).exists()
                && folder::newest(&list(&self.folder)?)
                    .is_some_and(|found| found.path == self.path);
        let sequence = numbering::next(&self.folder, &self.path)?;
        let own = pending_name(MANIFEST, sequence);
        let claimed = disk::create_if_absent(&self.path.join(&own));
        if !claimed.inspect_err(|_| disk::remove_if_empty(&self.path))? {
            return Err(self.overtaken());
        }
        if self.names()?.iter().any(|name| *name != own && sequence_of(name) >= Some(sequence)) {
            disk::remove_file(&self.path.join(own))?;
            return Err(self.overtaken());
        }
        Ok(Claim { sequence, latest })
    }

    pub(super) fn names(&self) -> Result<Vec<String>> {
        disk::names(&self.path).map_err(|error| disk::unreadable(&self.path, error))
    }

    /// Whether the save has begun, and can still commit.
    pub fn is_open(&self) -> bool {
        self.path.join(pending_name(MANIFEST, self.claim.sequence)).exists()
    }

    fn overtaken(&self) -> Error {
        Error::Checkpoint(format!(
            "another job is saving {} too, so this save was dropped; give each job its own folder",
            self.path.display()
        ))
    }

    /// `error`, unless its cause is that a later save has deleted this one's files.
    pub fn explain(&self, error: Error) -> Error {
        let is_later = |name: &String| sequence_of(name) > Some(self.claim.sequence);
        let is_overtaken = self.names().is_ok_and(|names| names.iter().any(is_later));
        if is_overtaken && matches!(error, Error::Checkpoint(_)) { self.overtaken() } else { error }
    }

    pub fn tag(&self) -> &Path {
        self.path.strip_prefix(&self.folder).unwrap_or(&self.path)
    }

    pub fn file(&self, rank: usize) -> PathBuf {
        self.path.join(shard_name(rank, self.claim.sequence))
    }

    /// Makes the ranks' finished files a checkpoint, and deletes what that supersedes.
    pub fn commit(&self, mut manifest: Manifest) -> Result<()> {
        let (Claim { sequence, latest }, steps) = (self.claim, manifest.steps);
        (manifest.sequence, manifest.latest) = (sequence, latest);
        let seals = (0..self.ranks).map(|rank| Ok(ShardReader::open(self.file(rank), None)?.seal));
        let written = seals.collect::<Result<_>>().and_then(|files| {
            disk::sync_folder(&self.path)?;
            let pointer = self.write_pointer()?;
            let own = self.path.join(pending_name(MANIFEST, sequence));
            let file = NewFile::open(own, self.path.join(MANIFEST))?;
            let file = file.close(&Manifest { files, ..manifest }.encode()?)?;
            let is_earlier =
                |name: &String| sequence_of(name).is_some_and(|other| other < sequence);
            let mut claims = self
                .names()?
                .into_iter()
                .filter(is_earlier)
                .filter(|name| name.starts_with(MANIFEST));
            claims.try_for_each(|name| disk::remove_file(&self.path.join(name)))?;
            file.name().map(|()| pointer)
        });
        let pointer =
            written.map_err(|error| self.explain(error)).inspect_err(|_| self.discard())?;
        // If this fails, either manifest may be the one that lasts, so the files of both stay.
        disk::sync_folder(&self.path)?;
        pointer.map(disk::Unnamed::name).transpose().map_err(|error| self.explain(error))?;
        let tidied = folder::sweep(&self.path, |other| other < sequence).and_then(|()| {
            let Some(keep) = self.keep else { return Ok(()) };
            folder::prune(&self.folder, keep, sequence)?;
            folder::remove_empty_steps(&self.folder, steps)
        });
        numbering::note_end(&self.folder);
        if let Err(error) = tidied {
            tracing::warn!("{} is saved, but older files remain: {error}", self.path.display());
        }
        Ok(())
    }

    /// The coming file `latest`, if this save changes it.
    fn write_pointer(&self) -> Result<Option<disk::Unnamed>> {
        let pointer = self.folder.join(LATEST);
        if !self.claim.latest || pointer.is_dir() {
            return Ok(None);
        }
        // A link may lead to another disk.
        let home = if self.path.is_symlink() { &self.folder } else { &self.path };
        let file =
            NewFile::create_as(home.join(pending_name(LATEST, self.claim.sequence)), pointer)?;
        file.close(self.tag().as_os_str().as_encoded_bytes()).map(Some)
    }

    /// Deletes what was written, as far as possible.
    pub fn discard(&self) {
        // A rename over a network can take effect and still report a failure.
        let sequence = self.claim.sequence;
        if matches!(self.path.join(MANIFEST).try_exists(), Ok(false))
            || Manifest::read(&self.path).is_ok_and(|manifest| manifest.sequence != sequence)
        {
            folder::sweep(&self.path, |other| other == sequence).ok();
        }
    }
}
