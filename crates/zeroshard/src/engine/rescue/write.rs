//! Writes a rescue, with no word to the other ranks.
//!
//! Where they share all their state, the first rank to come writes every rank's file, a dead one's too.
//! Elsewhere each writes its own.

use std::path::PathBuf;
use std::time::Duration;

use zeroshard_comm::{Board, Patience, Sign, name_ranks};
use zeroshard_kernels::{Dtype, Format};

use super::{Gap, Mark, Note, Rescue};
use crate::checkpoint::{
    Draft, Extras, Manifest, Meter, Progress, SaveOptions, ShardWriter, Strays, newest_save,
};
use crate::engine::Engine;
use crate::engine::checkpoint::{Origin, Outline};
use crate::error::{Error, Result};
use crate::store::{MASTER, WEIGHT};
use crate::sync::lock;

const PAUSE: Duration = Duration::from_millis(5);
/// How long a rank may take from the end of the update to its mark.
const MARK_WITHIN: Duration = Duration::from_secs(20);

impl Engine {
    /// Saves the last finished step if it can, and says what came of it. `None` if there is no rescue.
    ///
    /// `late` adds to the mark what the front end has kept by itself: buffers on a device, and the
    /// state of its own optimizer.
    pub async fn rescue(&mut self, late: Extras<'static>) -> Option<String> {
        let rescue = self.rescue.as_ref()?;
        if self.driver().rescuers.get(&rescue.folder).is_some_and(|&newest| newest > self.id) {
            return None;
        }
        if let Some(outcome) = &lock(&rescue.state).outcome {
            return Some(outcome.clone());
        }
        let _busy = Sign::busy();
        let mark = lock(&rescue.state).mark.clone();
        if matches!(mark, Err(Gap::Updating)) {
            self.withdraw(Gap::Torn);
        }
        if let Err(error) = self.await_commit().await {
            tracing::warn!("the save in the background failed: {error}");
        }
        let rescue = self.rescue.as_ref()?;
        let written = match mark {
            Err(gap) => Err(Error::Checkpoint(gap.explain(self.world.rank()))),
            Ok(mut mark) => {
                mark.extras.buffers.extend(late.buffers);
                (mark.extras.optimizer, mark.extras.states) = (late.optimizer, late.states);
                self.write_rescue(rescue, &mark).await
            }
        };
        let outcome = written.unwrap_or_else(|cause| {
            let folder = rescue.folder.display();
            format!("nothing was rescued, and any previous checkpoint in {folder} stays: {cause}")
        });
        lock(&rescue.state).outcome = Some(outcome.clone());
        Some(outcome)
    }

    /// Waits for the script's save in the background, which a rescue of the same step would replace.
    async fn await_commit(&mut self) -> Result<()> {
        let (draft, mut patience) = (self.draft_in_background(), Patience::default());
        self.finish_saving().await?;
        while draft.as_ref().is_some_and(Draft::is_open)
            && !self.driver().gone().await?.contains(&0)
            && patience.waited()? < MARK_WITHIN
        {
            std::thread::sleep(10 * PAUSE);
        }
        Ok(())
    }

    async fn write_rescue(&self, rescue: &Rescue, mark: &Mark) -> Result<String> {
        let steps = mark.progress.steps;
        let is_shared = self.world.facts.shares_memory && mark.extras.optimizer.is_none();
        let _turn = is_shared.then(|| take_turn(rescue, self.settings().timeout)).transpose()?;
        // The script's own save of this step has its client state too.
        let is_this_step =
            |saved: &Manifest| saved.sequence > rescue.earlier_saves && saved.steps == steps;
        let mut draft = Draft::new(&rescue.folder, steps, self.world.size(), &SaveOptions::new())?;
        if Manifest::read(&draft.path).is_ok_and(|saved| is_this_step(&saved)) {
            draft.path.as_mut_os_string().push("-rescued");
        }
        let path = match newest_save(&rescue.folder)?.filter(|(_, saved)| is_this_step(saved)) {
            Some((path, _)) => Some(path),
            None if is_shared => Some(self.write_all(rescue, mark, draft)?),
            None => self.write_own(rescue, mark, &draft).await?,
        };
        Ok(match path {
            Some(path) => format!("step {steps} was rescued to {}", path.display()),
            None => format!(
                "this rank's part of step {steps} was rescued to {}, which makes a checkpoint \
                 once every rank's is there",
                rescue.folder.display()
            ),
        })
    }

    fn write_all(&self, rescue: &Rescue, mark: &Mark, mut draft: Draft) -> Result<PathBuf> {
        let state = lock(&rescue.state);
        let board = state.board.as_ref().expect("ranks that share memory have a board");
        self.check_stamps(board, mark)?;
        let extras = (0..self.world.size()).map(|rank| match board.read(rank) {
            Some(note) => Ok(Note::decode(&note)?.0),
            None => Ok(mark.extras.clone()),
        });
        let extras: Vec<_> = extras.collect::<Result<_>>()?;
        let manifest = self.manifest(&mark.progress, &extras[0], &[], false, None)?;
        let manifest = self.with_values(manifest, &extras[0])?;
        draft.claim = draft.begin()?;
        let mut ranks = extras.iter().enumerate();
        let written = ranks
            .try_for_each(|(rank, extras)| self.write_for(rank, &manifest, extras, &draft))
            .and_then(|()| self.check_stamps(board, mark));
        written.inspect_err(|_| draft.discard())?;
        draft.commit(manifest).map(|()| draft.path)
    }

    /// Fails unless all ranks have this mark. It waits for those that are just finishing the step.
    fn check_stamps(&self, board: &Board, mark: &Mark) -> Result<()> {
        let (wanted, mut patience) = (Gap::stamp_of(mark.progress.steps), Patience::default());
        loop {
            // In this order: a rank may mark, and then end.
            let gone = self.driver().transport.as_ref().map(|transport| lock(transport).gone());
            let mut stamps = (0..self.world.size()).filter_map(|r| Some((r, board.stamp(r)?)));
            let Some((rank, stamp)) = stamps.find(|&(_, stamp)| stamp != wanted) else {
                return Ok(());
            };
            let gap = Gap::ALL.get(stamp as usize).copied().unwrap_or(Gap::Updating);
            let is_gone = gone.is_some_and(|gone| gone.contains(&rank));
            if gap != Gap::Updating || is_gone || patience.waited()? > MARK_WITHIN {
                return Err(Error::Checkpoint(gap.explain(rank)));
            }
            std::thread::sleep(PAUSE);
        }
    }

    /// Writes `rank`'s file from its shared state.
    fn write_for(
        &self,
        rank: usize,
        manifest: &Manifest,
        extras: &Extras<'_>,
        draft: &Draft,
    ) -> Result<()> {
        let (entries, origins): (Vec<_>, Vec<_>) =
            self.contents(rank, manifest, extras)?.into_iter().unzip();
        let mut writer = ShardWriter::create(draft.file(rank), entries, meter(rank))?;
        let mut driver = self.driver();
        let store = driver.executor(self.id).store.as_ref().expect("the host executor has one");
        for origin in origins {
            let (param, name, range, format) = match origin {
                Origin::Caller(bytes) => {
                    writer.write(bytes)?;
                    continue;
                }
                Origin::Executor(param, name, range, format) => (param, name, range, format),
            };
            let is_weight =
                name == MASTER && format == Format::Floats(self.layout.params[param].dtype);
            let source = store.source_for_rescue(
                rank,
                (param, if is_weight { WEIGHT } else { name }),
                &range,
            );
            let mut written = Ok(());
            source.in_parts(Dtype::Byte, |_, part| {
                written = written.clone().and_then(|()| writer.write(part.bytes()));
            })?;
            written?;
        }
        writer.finish()
    }

    /// Returns the checkpoint's path if this rank was the last, and has committed it.
    async fn write_own(
        &self,
        rescue: &Rescue,
        mark: &Mark,
        draft: &Draft,
    ) -> Result<Option<PathBuf>> {
        let (Mark { progress, extras }, strays) = (mark, Strays(draft, rescue.name));
        let (rank, mut lost) = (self.world.rank(), self.driver().gone().await?);
        lost.retain(|&other| !strays.has(other));
        self.check_same_step(rescue, progress.steps)?;
        if !lost.is_empty() {
            let why = "and only a built-in optimizer's state in shared memory outlives its rank";
            return Err(Error::Checkpoint(format!(
                "{} left no part of it, {why}",
                name_ranks(&lost)
            )));
        }
        let outline = self.outline(extras)?;
        // This rank's file has all its whole tensors, since it can't know whose the manifest will name.
        let like_own = |other| outline.iter().map(|own| own.as_seen_on(other == rank)).collect();
        let outlines: Vec<Vec<Outline>> = (0..self.world.size()).map(like_own).collect();
        let manifest = self.manifest(progress, extras, &outlines, false, None)?;
        let (entries, origins): (Vec<_>, Vec<_>) =
            self.contents(rank, &manifest, extras)?.into_iter().unzip();
        let path = strays.leave(rank, &Note::encode(extras, outline))?;
        // Again: of two ranks that come here at once, one must see the other.
        self.check_same_step(rescue, progress.steps)?;
        let mut writer = ShardWriter::create(path, entries, meter(rank))?;
        self.each_part(&origins, |bytes| writer.write(bytes)).await?;
        writer.finish()?;

        let Some(notes) = strays.take_notes() else { return Ok(None) };
        let notes = notes.iter().map(|note| Note::decode(note));
        let (all, outlines): (Vec<_>, Vec<_>) = notes.collect::<Result<_>>()?;
        let manifest = self.manifest(progress, extras, &outlines, false, None)?;
        let (manifest, mut begun) = (self.with_values(manifest, &all[0])?, draft.clone());
        begun.claim = begun.begin()?;
        strays.hand_to(&begun).inspect_err(|_| begun.discard())?;
        begun.commit(manifest).map(|()| Some(begun.path))
    }

    /// A step's last round may end on some ranks and fail on others, which then leave the step before.
    fn check_same_step(&self, rescue: &Rescue, steps: u64) -> Result<()> {
        for other in [steps.wrapping_sub(1), steps + 1] {
            let draft = Draft::new(&rescue.folder, other, self.world.size(), &SaveOptions::new())?;
            if let Some(rank) = Strays(&draft, rescue.name).begun_by() {
                return Err(Error::Checkpoint(format!(
                    "the update was half applied: rank {rank} stopped after step {other}, and rank \
                     {} after step {steps}",
                    self.world.rank()
                )));
            }
        }
        Ok(())
    }
}

/// Waits while another rank is writing. If that one dies, this one takes over.
fn take_turn(rescue: &Rescue, timeout: Duration) -> Result<Sign> {
    let (name, mut patience) = (format!("zeroshard-rescue-{:x}", rescue.name), Patience::default());
    loop {
        match Sign::show(&name) {
            Some(sign) => return Ok(sign),
            None if patience.waited()? > timeout => {
                return Err(Error::Checkpoint("another rank is still writing the rescue".into()));
            }
            None => std::thread::sleep(PAUSE),
        }
    }
}

fn meter(rank: usize) -> Meter {
    Progress::new(|_, _| ()).start("rescuing".into(), rank, 0)
}
