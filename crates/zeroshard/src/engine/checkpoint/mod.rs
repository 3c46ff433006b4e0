//! The engine's side of checkpoints: what the ranks do together to save, load and export.
//!
//! After each thing that can fail on one rank alone, the ranks trade outcomes. So all return the
//! same error, and stay in step.

mod describe;
mod fit;
mod load;
mod model;
mod save;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Engine;
use crate::checkpoint::Background;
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
    /// Trades outcomes. Returns every rank's value, or the lowest rank's error.
    fn pool<T: Serialize + DeserializeOwned>(&self, call: &str, own: Result<T>) -> Result<Vec<T>> {
        let own = own.map_err(|error| (matches!(error, Error::Usage(_)), error.to_string()));
        let all = self.channel().together(Some(self.id), call, &own)?;
        let alike = all.iter().all(|other| other.as_ref().err() == own.as_ref().err());
        let outcome = |(rank, outcome): (usize, Result<T, (bool, String)>)| {
            outcome.map_err(|(is_usage, cause)| {
                let message = if alike { cause } else { format!("on rank {rank}, {cause}") };
                if is_usage { Error::Usage(message) } else { Error::Checkpoint(message) }
            })
        };
        all.into_iter().enumerate().map(outcome).collect()
    }

    /// Returns `own` if it is a success on every rank.
    fn all_succeed<T>(&self, call: &str, own: Result<T>) -> Result<T> {
        self.pool(call, own.as_ref().map(drop).map_err(Error::clone))?;
        own
    }

    /// Runs `action` on rank 0, and gives its outcome to every rank.
    fn on_rank_0<T: Serialize + DeserializeOwned + Default>(
        &self,
        call: &str,
        action: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let own = if self.world.rank() == 0 { action() } else { Ok(T::default()) };
        Ok(self.pool(call, own)?.swap_remove(0))
    }

    fn check_same_options(&self, call: &str, options: String) -> Result<()> {
        let all = self.pool(call, Ok(options))?;
        let Some(other) = all.iter().position(|options| *options != all[0]) else { return Ok(()) };
        Err(Error::Usage(format!(
            "rank 0 called {call} with {}, but rank {other} with {}; pass the same on every rank",
            all[0], all[other]
        )))
    }

    /// Waits for this rank's part of a save in the background, without the other ranks. It is for
    /// the end of a process, when they may be gone.
    pub fn finish_saving(&mut self) -> Result<()> {
        self.checkpoints.saving.take().map_or(Ok(()), |mut saving| saving.join())
    }

    /// Whether this rank has begun an accumulation window.
    fn is_mid_window(&self) -> bool {
        self.window.pass != Default::default() || self.window.share != Default::default()
    }

    /// The updates that the schedule has counted.
    pub fn schedule_steps(&self) -> u64 {
        (self.steps() - self.skipped_steps()).saturating_add_signed(self.checkpoints.schedule_lead)
    }
}
