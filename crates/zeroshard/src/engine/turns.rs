//! A step of only some parameter groups, which leaves the gradients. `schedule/turns.rs` has the rules.

use std::ops::Range;

use super::Engine;
use crate::error::Result;
use crate::schedule::{Edit, Edits, OpenStep, Passes};

/// How a call of `step` relates to the one before.
#[derive(Clone, Copy)]
pub(super) enum Turn {
    /// It ends a micro-step.
    Own,
    /// It belongs to one that only ended a micro-step.
    Idle,
    /// It belongs to this step.
    Follows(OpenStep),
}

impl Engine {
    /// Whether a step of all groups, or `only` of some, would update weights, and whether it would end a
    /// micro-step.
    pub fn coming_step(&self, only: Option<&Range<usize>>) -> (bool, bool) {
        self.passes(|Passes { turns, window, .. }| match only {
            Some(groups) if turns.follows(groups.start) => (turns.open.is_some(), false),
            _ => (window.is_boundary(), true),
        })
    }

    pub(super) fn take_turn(&self, only: Option<&Range<usize>>) -> Result<Turn> {
        let turn = self.passes(|Passes { turns, window, .. }| {
            let Some(groups) = only else {
                turns.begin_backward();
                return Ok(Turn::Own);
            };
            let follows = turns.follows(groups.start);
            let turn =
                if follows { turns.open.map_or(Turn::Idle, Turn::Follows) } else { Turn::Own };
            turns.take(groups.start, window.pass.micro_step).map(|()| turn)
        })?;
        if let Turn::Own = turn {
            self.close_open_step();
        }
        Ok(turn)
    }

    /// Makes the gradients that a step has left the start of the next window.
    pub(super) fn close_open_step(&self) {
        let usual = (self.batch.accumulation * self.world.size()) as f64 * self.loss_scale();
        self.passes(|passes| {
            let Some(OpenStep { divisor, .. }) = passes.turns.open.take() else { return };
            for param in passes.with_gradients() {
                passes.window.share.plain = true;
                if usual != divisor {
                    passes.window.edit(param, Edit::Scale(usual / divisor));
                }
            }
        });
    }

    /// Keeps all gradients after `step`. The others' `edits` are still to do, and `stepped` has what
    /// now makes the sums of the stepped ones into sums of the window, if anything does.
    pub(super) fn leave_gradients(
        &self,
        step: OpenStep,
        edits: Edits,
        stepped: Vec<(usize, Option<f64>)>,
    ) {
        self.passes(|Passes { turns, window, .. }| {
            (turns.open, window.edits) = (Some(step), edits);
            for (param, factor) in stepped.into_iter().filter(|(_, factor)| *factor != Some(1.0)) {
                window.edit(param, factor.map_or(Edit::Clear, Edit::Scale));
            }
        });
    }
}
