//! A save under way, and its commit.
//!
//! Each save has file names of its own, so it never touches the checkpoint that it replaces. A rank
//! renames its file once it is synced, and deletes it if it fails. That is all that rank 0 needs to
//! commit, so a save in the background doesn't communicate.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::disk::{self, PARTIAL};
use super::folder::{self, shard_name};
use super::manifest::{MANIFEST, Manifest};
use super::shard::{ShardReader, ShardWriter};
use super::{SaveOptions, list};
use crate::error::{Error, Result};

/// A file with the latest tag, for tools that were written for DeepSpeed.
const LATEST: &str = "latest";

/// A checkpoint whose files are being written.
#[derive(Clone, Debug)]
pub struct Draft {
    folder: PathBuf,
    pub path: PathBuf,
    pub claim: Claim,
    ranks: usize,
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
        let tag = options.tag.clone().unwrap_or_else(|| format!("global_step{steps}"));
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
        disk::create_folder(&self.path)?;
        let found = list(&self.folder)?;
        // Replacing the latest checkpoint must not send the next load back to an older one.
        let replaces_latest = folder::newest(&found).is_some_and(|found| found.path == self.path);
        let latest = self.claim.latest || replaces_latest;
        Ok(Claim { sequence: folder::next_sequence(&found), latest })
    }

    pub fn tag(&self) -> &Path {
        self.path.strip_prefix(&self.folder).unwrap_or(&self.path)
    }

    pub fn file(&self, rank: usize) -> PathBuf {
        self.path.join(shard_name(rank, self.claim.sequence))
    }

    /// Makes the ranks' finished files a checkpoint, and deletes what that supersedes.
    pub fn commit(&self, mut manifest: Manifest) -> Result<()> {
        let Claim { sequence, latest } = self.claim;
        (manifest.sequence, manifest.latest) = (sequence, latest);
        let seals = (0..self.ranks).map(|rank| Ok(ShardReader::open(self.file(rank), None)?.seal));
        let written = seals.collect::<Result<_>>().and_then(|files| {
            disk::sync_folder(&self.path)?;
            disk::write_file(self.path.join(MANIFEST), &Manifest { files, ..manifest }.encode()?)
        });
        written.inspect_err(|_| self.discard())?;
        // If this fails, either manifest may be the one that lasts, so the files of both stay.
        disk::sync_folder(&self.path)?;
        let pointer = self.folder.join(LATEST);
        if latest
            && !pointer.is_dir()
            && let Err(error) = disk::write_file(pointer, self.tag().as_os_str().as_encoded_bytes())
        {
            tracing::warn!("{} is saved, but {error}", self.path.display());
        }
        let tidied = folder::sweep(&self.path, |other| other != sequence).and_then(|()| {
            self.keep.map_or(Ok(()), |keep| folder::prune(&self.folder, keep, sequence))
        });
        if let Err(error) = tidied {
            tracing::warn!("{} is saved, but older files remain: {error}", self.path.display());
        }
        Ok(())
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

    /// Waits until every rank's file has its final name, or `stop` has a message.
    fn await_files(&self, stop: &Receiver<()>, timeout: Duration) -> Result<()> {
        let (start, mut pause, mut absent) = (Instant::now(), Duration::from_millis(1), None);
        loop {
            let names = disk::names(&self.path).map_err(|e| disk::unreadable(&self.path, e))?;
            let names: HashSet<String> = names.into_iter().collect();
            let name = |rank| shard_name(rank, self.claim.sequence);
            let Some(late) = (0..self.ranks).find(|&rank| !names.contains(&name(rank))) else {
                return Ok(());
            };
            // One listing can miss both names of a file that is being renamed.
            let before = absent;
            absent = (!names.contains(&(name(late) + PARTIAL))).then_some(late);
            let stopped = stop.recv_timeout(pause) != Err(RecvTimeoutError::Timeout);
            if stopped || absent.is_some() && absent == before || start.elapsed() > timeout {
                return Err(Error::Checkpoint(format!(
                    "rank {late} did not finish writing {}; see that rank's log, or raise \
                     zeroshard.timeout_s if it is only slow",
                    self.file(late).display()
                )));
            }
            pause = (2 * pause).min(Duration::from_millis(100));
        }
    }
}

/// A thread that writes one rank's file, and on rank 0 commits. Dropping it waits for it.
pub struct Background {
    pub draft: Draft,
    thread: Option<JoinHandle<Result<()>>>,
    stop: Sender<()>,
}

impl Background {
    /// Writes `parts`. The rank that has the `manifest` then waits for the others, up to `timeout`.
    pub fn start(
        draft: Draft,
        mut writer: ShardWriter,
        parts: Vec<Vec<u8>>,
        manifest: Option<Manifest>,
        timeout: Duration,
    ) -> Result<Self> {
        let ((stop, stopped), own) = (mpsc::channel(), draft.clone());
        let run = move || {
            parts.into_iter().try_for_each(|part| writer.write(&part))?;
            writer.finish()?;
            let Some(manifest) = manifest else { return Ok(()) };
            own.await_files(&stopped, timeout)?;
            own.commit(manifest)
        };
        let thread = std::thread::Builder::new().name("zeroshard-save".into()).spawn(run);
        let thread = thread.map_err(|error| {
            Error::System(format!("could not start a thread: {error}; save without async_save"))
        })?;
        Ok(Self { draft, thread: Some(thread), stop })
    }

    /// Ends the wait for the other ranks, because one of them has failed.
    pub fn stop(&self) {
        self.stop.send(()).ok();
    }

    /// Waits for the thread. Only the first call has its result.
    pub fn join(&mut self) -> Result<()> {
        let panicked = |_| Err(Error::System("the thread that saves panicked; save again".into()));
        self.thread.take().map_or(Ok(()), |thread| thread.join().unwrap_or_else(panicked))
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        if let Err(error) = self.join() {
            tracing::error!("the save of {} failed: {error}", self.draft.path.display());
            self.draft.discard();
        }
    }
}
