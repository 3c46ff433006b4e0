//! Rescue: a checkpoint of the last finished step, written after the job has failed.
//!
//! Between updates, the masters and moments are that step's. So nothing is copied ahead of a failure
//! but a *mark*: the little that the front end adds to a save. Whatever is about to change the state
//! first withdraws the mark. `write` has what happens after a failure.

mod write;

use std::path::PathBuf;
use std::sync::Mutex;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;
use zeroshard_comm::{Board, Key};

use super::checkpoint::Outline;
use super::{Engine, Progress};
use crate::checkpoint::{Draft, Extras, SaveOptions, prepare_for_rescue};
use crate::error::{Error, Result};
use crate::sync::lock;

/// What an engine keeps for a rescue.
pub(super) struct Rescue {
    folder: PathBuf,
    /// A random number that all ranks have.
    name: u64,
    /// Saves into the folder with a higher number are this run's.
    earlier_saves: u64,
    state: Mutex<State>,
}

struct State {
    mark: Result<Mark, Gap>,
    /// The last step's, which the front end may still add to.
    begun: Option<Mark>,
    /// Where the other ranks see the mark, if they share memory.
    board: Option<Board>,
    /// What came of the rescue of this mark.
    outcome: Option<String>,
}

#[derive(Clone)]
struct Mark {
    progress: Progress,
    extras: Extras<'static>,
}

/// Why a rank has no mark.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Gap {
    NoStep,
    Updating,
    /// It has failed while it was updating.
    Torn,
    Written,
}

impl Gap {
    /// In the order of their stamps. A mark's stamp is above them.
    const ALL: [Self; 4] = [Gap::NoStep, Gap::Updating, Gap::Torn, Gap::Written];

    fn stamp_of(steps: u64) -> u64 {
        steps + Self::ALL.len() as u64
    }

    fn explain(self, rank: usize) -> String {
        match self {
            Gap::NoStep => "no step has finished since the start or the last load".into(),
            Gap::Updating | Gap::Torn => format!("the update was half applied on rank {rank}"),
            Gap::Written => format!(
                "rank {rank} has written to the weights or the optimizer's state since the last step"
            ),
        }
    }
}

/// What one rank tells the rank that commits.
#[derive(Serialize, Deserialize)]
struct Note<'a> {
    keys: Vec<crate::checkpoint::Key>,
    tensors: [crate::checkpoint::Tensors<'a>; 3],
    /// As JSON, since notes don't describe their own types.
    values: String,
    files: Vec<(String, Vec<u8>)>,
    outline: Vec<Outline>,
}

impl Note<'_> {
    fn encode(extras: &Extras<'_>, outline: Vec<Outline>) -> Vec<u8> {
        let note = Note {
            keys: extras.keys.clone(),
            tensors: [&extras.buffers, &extras.shared, &extras.per_rank].map(Clone::clone),
            values: serde_json::to_string(&extras.values).expect("they are JSON already"),
            files: extras
                .files
                .iter()
                .map(|(name, bytes)| (name.clone(), bytes.to_vec()))
                .collect(),
            outline,
        };
        postcard::to_stdvec(&note).expect("a note is plain data")
    }

    fn decode(bytes: &[u8]) -> Result<(Extras<'static>, Vec<Outline>)> {
        let decode = || {
            let Note { keys, tensors: [buffers, shared, per_rank], values, files, outline } =
                postcard::from_bytes(bytes).ok()?;
            let values = serde_json::from_str(&values).ok()?;
            let files = files.into_iter().map(|(name, bytes)| (name, bytes.into())).collect();
            let extras =
                Extras { keys, buffers, shared, per_rank, values, files, ..Extras::default() };
            Some((extras, outline))
        };
        decode().ok_or_else(|| Error::Checkpoint("another rank's note can't be read".into()))
    }
}

impl Engine {
    /// Gets ready to rescue, if the config asks for that. Every rank must call it.
    pub(super) async fn arm(&mut self, call: &str) -> Result<()> {
        let folder = self.settings().rescue.clone().filter(|_| !self.updaters.is_empty());
        let Some(folder) = folder else { return Ok(()) };
        let folder = Draft::new(&folder, 0, 1, &SaveOptions::new())?.folder;
        let prepare = || {
            let name = xxh3_64(Key::random()?.name().as_bytes());
            Ok((name, prepare_for_rescue(&folder)?))
        };
        let (name, earlier_saves) = self.together(call).on_rank_0(prepare).await?;
        let mut driver = self.driver();
        let transport = driver.transport.as_ref().filter(|_| self.world.facts.shares_memory);
        let board = transport.map(|transport| Board::new(&mut **lock(transport))).transpose();
        let state = State {
            mark: Err(Gap::NoStep),
            begun: None,
            board: driver.guard(board)?,
            outcome: None,
        };
        drop(driver);
        self.rescue = Some(Rescue { folder, name, earlier_saves, state: state.into() });
        Ok(())
    }

    /// After a load, no save so far is of the steps to come. Every rank must call it.
    pub(super) async fn rearm(&mut self, call: &str) -> Result<()> {
        let Some(rescue) = &self.rescue else { return Ok(()) };
        let saves = self.together(call).on_rank_0(|| prepare_for_rescue(&rescue.folder)).await?;
        self.rescue.iter_mut().for_each(|rescue| rescue.earlier_saves = saves);
        Ok(())
    }

    /// Whether the front end must [mark](Self::mark) each step.
    pub fn has_rescue(&self) -> bool {
        self.rescue.is_some()
    }

    /// Notes that a step has finished, with the `extras` that a save would take now. Of those that a
    /// save takes from rank 0, the other ranks need give none.
    pub fn begin_mark(&self, mut extras: Extras<'static>) -> Result<()> {
        let Some(rescue) = &self.rescue else { return Ok(()) };
        let mut driver = self.driver();
        let newest = driver.rescuers.entry(rescue.folder.clone()).or_default();
        *newest = self.id.max(*newest);
        if *newest > self.id {
            return Err(Error::Config(format!(
                "two engines are training with zeroshard.rescue {}, so one would replace the \
                 other's checkpoint; give each its own folder",
                rescue.folder.display()
            )));
        }
        extras.shared.extend(self.fp8_tensors());
        lock(&rescue.state).begun = Some(Mark { progress: self.progress.clone(), extras });
        Ok(())
    }

    /// Makes that step the one to rescue, with `more` values and shared tensors. A second call replaces them.
    pub fn mark(&self, more: Extras<'static>) -> Result<()> {
        let Some(rescue) = &self.rescue else { return Ok(()) };
        let mut state = lock(&rescue.state);
        let Some(Mark { progress, mut extras }) = state.begun.clone() else { return Ok(()) };
        extras.values.extend(more.values);
        extras.shared.extend(more.shared);
        if let Some(board) = state.board.as_mut().filter(|_| self.world.size() > 1) {
            let note = Note::encode(&extras, Vec::new());
            if note.len() > Board::CAPACITY {
                return Err(Error::Config(
                    "zeroshard.rescue copies the model's buffers at each step, and they exceed \
                     1 GiB; make constant ones non-persistent, or turn it off"
                        .into(),
                ));
            }
            board.set_stamp(Gap::Updating as u64);
            board.write(&note);
            board.set_stamp(Gap::stamp_of(progress.steps));
        }
        (state.mark, state.outcome) = (Ok(Mark { progress, extras }), None);
        Ok(())
    }

    /// The state is about to change, so it is no longer that of the last finished step.
    pub(super) fn withdraw(&self, gap: Gap) {
        let Some(rescue) = &self.rescue else { return };
        let mut state = lock(&rescue.state);
        if state.begun.take().is_some() || gap != Gap::Written {
            state.mark = Err(gap);
            state.board.iter_mut().for_each(|board| board.set_stamp(gap as u64));
        }
    }

    /// The front end has seen a write to the masters that didn't go through the engine.
    pub fn note_write(&self) {
        self.withdraw(Gap::Written);
    }
}
