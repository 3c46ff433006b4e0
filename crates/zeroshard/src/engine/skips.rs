//! Steps whose gradient is not finite: skipping them, saying why, and giving up.

use super::Engine;
use super::step::Finding;
use crate::error::{Error, Result};
use crate::executor::Fault;
use crate::numerics::Stuck;

impl Engine {
    pub(super) fn accept(&mut self) -> Option<String> {
        self.progress.scaler.applied(self.config.settings().loss_scale);
        self.first_skip = None;
        None
    }

    /// Returns why the step is skipped, or fails if skipping has gone on too long.
    pub(super) fn skip(&mut self, findings: &[Finding]) -> Result<Option<String>> {
        let bad_loss =
            findings.iter().position(|finding| finding.loss.is_some_and(|loss| !loss.is_finite()));
        let faults = findings.iter().filter_map(|finding| finding.fault);
        let gradient = match faults.min_by_key(|&fault| (fault.rank.is_none(), fault)) {
            Some(Fault { param, rank }) => {
                let place = rank.map_or(String::new(), |rank| format!(" on rank {rank}"));
                format!("the gradient of {} is not finite{place}", self.layout.params[param].name)
            }
            None => "the sum of the gradients overflows".into(),
        };
        let reason = match bad_loss {
            Some(rank) => format!("the loss itself is not finite on rank {rank}, and {gradient}"),
            None => gradient,
        };
        let (settings, step) = (self.config.settings(), self.progress.steps);
        let first = self.first_skip.get_or_insert_with(|| format!("step {step}, where {reason}"));
        self.progress.skipped += 1;
        let scaler = &mut self.progress.scaler;
        let Err(stuck) =
            scaler.skipped(settings.loss_scale, bad_loss.is_none(), settings.max_skipped_steps)
        else {
            if self.world.rank() == 0 {
                tracing::warn!(
                    "skipped step {step}: {reason}; the loss scale is now {}",
                    scaler.scale
                );
            }
            return Ok(Some(reason));
        };
        let limit = match stuck {
            Stuck::LowestScale => format!("the loss scale is at its minimum, {}", scaler.scale),
            Stuck::Incurable => {
                format!("zeroshard.max_skipped_steps is {}", settings.max_skipped_steps)
            }
        };
        Err(Error::NonFinite(format!(
            "every step has been skipped since {first}, and {limit}; check the data and the \
             learning rate, or train in a wider format"
        )))
    }
}
