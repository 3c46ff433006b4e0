//! The engine's side of checkpoints: what the ranks do together to save, load and export.
//!
//! After each thing that can fail on one rank alone, the ranks trade outcomes. So all return the
//! same error, and stay in step.

mod describe;
pub(super) mod fit;
mod load;
mod model;
mod save;
#[cfg(test)]
mod tests;
mod unsharded;
mod window;

use std::time::Duration;

use zeroshard_comm::Patience;

pub(super) use self::describe::Outline;
pub(super) use self::save::Origin;
use super::{Engine, Progress};
use crate::checkpoint::{Background, Draft};
use crate::error::{Error, Result};

/// What an engine keeps for checkpoints.
#[derive(Default)]
pub(super) struct Checkpoints {
    /// The save whose outcome the ranks have yet to hear. All ranks have one, or none has.
    saving: Option<Background>,
    /// How far the schedule is ahead of the updates applied, after a load that left it alone.
    pub schedule_lead: i64,
}

impl Engine {
    async fn check_same_options(&self, call: &str, options: String) -> Result<()> {
        match self.together(call).first_difference(vec![options]).await? {
            None => Ok(()),
            Some((other, [first, theirs])) => Err(Error::Usage(format!(
                "rank 0 called {call} with {first}, but rank {other} with {theirs}; pass the same on \
                 every rank"
            ))),
        }
    }

    /// Waits for this rank's part of a save in the background, without the other ranks. It is for
    /// the end of a process, when they may be gone.
    pub async fn finish_saving(&mut self) -> Result<()> {
        let Some(mut saving) = self.checkpoints.saving.take() else { return Ok(()) };
        let (mut patience, mut pause) = (Patience::default(), Duration::from_millis(1));
        while !saving.is_finished() {
            std::thread::sleep(pause);
            pause = (2 * pause).min(Duration::from_millis(200));
            // A garbage collector may drop an engine in the middle of another's call.
            let gone = match (patience.waited(), self.world.try_driver()) {
                (Ok(_), Some(mut driver)) => driver.gone().await.unwrap_or_default(),
                (Ok(_), None) => Vec::new(),
                (Err(_), _) => (0..self.world.size()).collect(),
            };
            saving.give_up_on(gone);
        }
        saving.join().inspect_err(|_| saving.draft.discard())
    }

    pub(super) fn draft_in_background(&self) -> Option<Draft> {
        self.checkpoints.saving.as_ref().map(|saving| saving.draft.clone())
    }

    /// The updates that the schedule has counted.
    pub fn schedule_steps(&self) -> u64 {
        self.schedule_steps_at(&self.progress)
    }

    fn schedule_steps_at(&self, progress: &Progress) -> u64 {
        (progress.steps - progress.skipped).saturating_add_signed(self.checkpoints.schedule_lead)
    }
}
