//! A save on a thread of its own.
//!
//! A rank renames its file once it is synced, and deletes it if it fails. That is all that rank 0 needs
//! to commit, so the threads don't communicate.

use std::collections::HashSet;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use zeroshard_comm::Patience;

use super::disk::PARTIAL;
use super::folder::shard_name;
use super::{Draft, Manifest, ShardWriter};
use crate::error::{Error, Result};

/// A thread that writes one rank's file, and on rank 0 commits. Dropping it waits for this
/// rank's file, but for no other.
pub struct Background {
    pub draft: Draft,
    thread: Option<JoinHandle<Result<()>>>,
    lost: Sender<Vec<usize>>,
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
        let ((lost, news), own) = (mpsc::channel(), draft.clone());
        let run = move || {
            parts.into_iter().try_for_each(|part| writer.write(&part))?;
            writer.finish()?;
            let Some(manifest) = manifest else { return Ok(()) };
            await_files(&own, &news, timeout)?;
            own.commit(manifest)
        };
        let thread = std::thread::Builder::new().name("zeroshard-save".into()).spawn(run);
        let thread = thread.map_err(|error| {
            Error::System(format!("could not start a thread: {error}; save without async_save"))
        })?;
        Ok(Self { draft, thread: Some(thread), lost })
    }

    /// Ends the wait for the files of `ranks`, which will write no more.
    pub fn give_up_on(&self, ranks: Vec<usize>) {
        self.lost.send(ranks).ok();
    }

    pub fn is_finished(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }

    /// Waits for the thread. Only the first call has its result.
    pub fn join(&mut self) -> Result<()> {
        let panicked = |_| Err(Error::System("the thread that saves panicked; save again".into()));
        let outcome = self.thread.take().map_or(Ok(()), |t| t.join().unwrap_or_else(panicked));
        outcome.map_err(|error| self.draft.explain(error))
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.give_up_on((0..self.draft.ranks).collect());
        if let Err(error) = self.join() {
            tracing::error!("the save of {} failed: {error}", self.draft.path.display());
            self.draft.discard();
        }
    }
}

/// Waits until every rank's file has its final name. `news` has ranks that will write no more.
fn await_files(draft: &Draft, news: &Receiver<Vec<usize>>, timeout: Duration) -> Result<()> {
    let (mut patience, mut pause) = (Patience::default(), Duration::from_millis(1));
    let (mut lost, mut absent) = (HashSet::new(), None);
    let name = |rank| shard_name(rank, draft.claim.sequence);
    loop {
        let names = HashSet::<String>::from_iter(draft.names()?);
        let missing = (0..draft.ranks).filter(|&rank| !names.contains(&name(rank)));
        let Some(late) = missing.min_by_key(|rank| !lost.contains(rank)) else { return Ok(()) };
        // One listing can miss both names of a file that is being renamed.
        let before = absent;
        absent = (lost.contains(&late) || !names.contains(&(name(late) + PARTIAL))).then_some(late);
        if absent.is_some() && absent == before || patience.waited()? > timeout {
            return Err(Error::Checkpoint(format!(
                "rank {late} did not finish writing {}; see that rank's log, or raise \
                 zeroshard.timeout_s if it is only slow",
                draft.file(late).display()
            )));
        }
        lost.extend(news.recv_timeout(pause).into_iter().chain(news.try_iter()).flatten());
        pause = (2 * pause).min(Duration::from_millis(100));
    }
}
