//! A save inside an accumulation window: its summed gradients, and where the window stands.

use super::fit::Fit;
use crate::checkpoint::{LoadOptions, Manifest, SavedWindow};
use crate::engine::Engine;
use crate::error::Result;
use crate::schedule::Share;

impl Engine {
    /// Completes the sums of a window that some rank has begun. Every rank must call it.
    pub(super) async fn settle_window(&self, call: &str) -> Result<Option<SavedWindow>> {
        let own = self.passes(|passes| (passes.window.is_begun(), passes.has_partial_pass()));
        let (begun, partial): (Vec<_>, Vec<_>) =
            self.together(call).share(&own).await?.into_iter().unzip();
        if !begun.contains(&true) {
            return Ok(None);
        }
        if let Some(rank) = partial.iter().position(|&is_partial| is_partial) {
            if self.world.rank() == 0 {
                tracing::warn!(
                    "an exception has cut short a backward on rank {rank}, so the checkpoint has \
                     none of this window's gradients, and a load begins a new window"
                );
            }
            return Ok(None);
        }
        self.exchange_edits().await?;
        let own = self.passes(|p| (p.window.share, p.window.pass, p.window.loss, p.overflowed));
        let all = self.together(call).share(&own).await?;
        let pass = all.iter().map(|rank| rank.1).max().unwrap_or_default();
        let sum = |values: Vec<Option<f64>>| values.into_iter().flatten().reduce(|a, b| a + b);
        Ok(Some(SavedWindow {
            accumulation: self.batch.accumulation,
            micro_steps: pass.micro_step,
            passes: pass.repeat,
            boundary: self.passes(|passes| passes.window.forced_boundary),
            plain: all.iter().any(|rank| rank.0.plain),
            weight: sum(all.iter().map(|rank| rank.0.given).collect()),
            loss: sum(all.iter().map(|rank| rank.2).collect()).filter(|loss| loss.is_finite()),
            overflowed: all.iter().any(|rank| rank.3),
            params: self.passes(|passes| passes.ledger.params()),
        }))
    }

    /// The saved window as it is on this engine's ranks, if they can go on with it. Its parameters
    /// are then this engine's.
    pub(super) fn fit_window(
        &self,
        manifest: &Manifest,
        fit: &Fit<'_>,
        options: &LoadOptions,
    ) -> Option<SavedWindow> {
        let saved = manifest.window.as_ref().filter(|_| options.loads_optimizer())?;
        let (old, new) = (manifest.files.len(), self.world.size());
        // A micro-step that still awaits its `step` has had its batches too.
        let open = usize::from(saved.passes > 0 && saved.boundary.is_none());
        let batches = (saved.micro_steps + open).saturating_mul(old);
        let is_alike = saved.accumulation.checked_mul(old) == Some(self.batch.accumulation * new)
            && batches.is_multiple_of(new)
            && self.scaler_from(manifest).scale == manifest.scaler.scale;
        if !is_alike {
            if self.world.rank() == 0 && !self.updaters.is_empty() {
                tracing::warn!(
                    "the checkpoint is from inside an accumulation window that these ranks, this \
                     accumulation or this precision can't continue, so that window starts again"
                );
            }
            return None;
        }
        let has_gradient = saved.names(manifest);
        let params = fit.params.iter().filter(|(param, saved)| {
            self.groups[*param].is_some() && has_gradient.contains(&*saved.name)
        });
        let params = params.map(|&(param, _)| param).collect();
        Some(SavedWindow { micro_steps: batches / new - open, params, ..saved.clone() })
    }

    /// Once the sums are in place. Rank 0 takes what the ranks will add up.
    pub(super) fn restore_window(&self, saved: &SavedWindow) {
        let own = |sum: f64| if self.world.rank() == 0 { sum } else { 0.0 };
        self.passes(|passes| {
            let window = &mut passes.window;
            (window.pass.micro_step, window.pass.repeat) = (saved.micro_steps, saved.passes);
            window.share =
                Share { plain: saved.plain, given: saved.weight.map(own), joined: false };
            // Passes that the caller has called not the last are safe from `zero_grad`.
            window.has_passes = saved.passes > 0 && saved.boundary != Some(false);
            window.loss = saved.loss.map(own);
            passes.overflowed = saved.overflowed;
            passes.ledger.restore(&saved.params);
        });
    }
}
