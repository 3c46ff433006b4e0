//! The files of a rescue whose ranks can neither talk nor read each other's memory.
//!
//! Each rank leaves a note and its tensors. The one that finds all of them there makes a save of them.

use std::path::{Path, PathBuf};

use super::folder::{self, NOTE, TENSORS, stray_name};
use super::{Draft, Manifest, disk, list};
use crate::error::Result;

/// Makes the folder, and clears it of what incomplete rescues have left. Returns the number of the
/// newest save in it, or 0.
pub fn prepare_for_rescue(folder: &Path) -> Result<u64> {
    disk::create_folder(folder)?;
    for found in list(folder)? {
        if disk::names(&found.path)
            .is_ok_and(|all| all.iter().any(|n| folder::sequence_of(n) == Some(0)))
        {
            folder::sweep(&found.path, |sequence| sequence == 0)?;
        }
    }
    Ok(newest_save(folder)?.map_or(0, |(_, manifest)| manifest.sequence))
}

/// The checkpoint that a load with no tag would pick, unless there is none or it is unreadable.
pub fn newest_save(folder: &Path) -> Result<Option<(PathBuf, Manifest)>> {
    let found = list(folder)?;
    let newest = folder::newest(&found);
    Ok(newest.and_then(|found| Some((found.path.clone(), found.manifest.clone()?.ok()?))))
}

/// The files of the rescue with this number, in the sub-folder of a save that has not begun.
pub struct Strays<'a>(pub &'a Draft, pub u64);

impl Strays<'_> {
    fn path(&self, rank: usize, kind: &str) -> PathBuf {
        self.0.path.join(stray_name(rank, self.1, kind))
    }

    /// Whether `rank` has left all its files.
    pub fn has(&self, rank: usize) -> bool {
        self.path(rank, TENSORS).exists()
    }

    /// The lowest rank that has left its note.
    pub fn begun_by(&self) -> Option<usize> {
        (0..self.0.ranks).find(|&rank| self.path(rank, NOTE).exists())
    }

    /// Leaves a rank's note, and returns where its tensors go.
    pub fn leave(&self, rank: usize, note: &[u8]) -> Result<PathBuf> {
        disk::create_folder(&self.0.path)?;
        disk::write_file(self.path(rank, NOTE), note)?;
        Ok(self.path(rank, TENSORS))
    }

    /// Every rank's note, for the one caller that is to commit.
    pub fn take_notes(&self) -> Option<Vec<Vec<u8>>> {
        let ranks = 0..self.0.ranks;
        ranks.clone().all(|rank| self.has(rank)).then_some(())?;
        let notes = ranks.map(|rank| std::fs::read(self.path(rank, NOTE)).ok());
        notes.collect::<Option<_>>().filter(|_| disk::take_file(&self.path(0, NOTE)))
    }

    /// Makes the files those of the `begun` save.
    pub fn hand_to(&self, begun: &Draft) -> Result<()> {
        (0..self.0.ranks)
            .try_for_each(|rank| disk::rename(&self.path(rank, TENSORS), &begun.file(rank)))
    }
}
