//! Several optimizers that are stepped one by one. Each goes by its first parameter group.
//!
//! The first to step after a backward ends the micro-step. Others that follow with no backward in
//! between take part in that same step. Gradients stay until the script clears them, as in PyTorch.

use std::collections::BTreeSet;

use crate::error::{Error, Result};

#[derive(Clone, Debug, Default)]
pub(crate) struct Turns {
    /// Those that have stepped since the last backward, and in this window's first micro-step.
    stepped: BTreeSet<usize>,
    first: BTreeSet<usize>,
    /// The step that has left its gradients, until a backward adds to them.
    pub open: Option<OpenStep>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct OpenStep {
    /// What makes gradients of the sums.
    pub divisor: f64,
    /// Whether it has been counted as skipped.
    pub is_skipped: bool,
}

impl Turns {
    /// Whether a step of `optimizer` would belong to the last one.
    pub fn follows(&self, optimizer: usize) -> bool {
        !self.stepped.is_empty() && !self.stepped.contains(&optimizer)
    }

    pub fn begin_backward(&mut self) {
        self.stepped.clear();
    }

    /// `optimizer` steps, when so many micro-steps of the window have ended.
    pub fn take(&mut self, optimizer: usize, micro_steps: usize) -> Result<()> {
        let follows = self.follows(optimizer);
        if !follows {
            self.stepped.clear();
            self.first.retain(|_| micro_steps > 0);
        }
        if micro_steps == usize::from(follows) && !(follows && self.open.is_some()) {
            self.first.insert(optimizer);
        } else if micro_steps > 0 && !self.first.contains(&optimizer) {
            return Err(Error::Usage(
                "optimizers are taking turns inside one accumulation window, so some would never \
                 update; set gradient_accumulation_steps to 1, and accumulate in the loop"
                    .into(),
            ));
        }
        self.stepped.insert(optimizer);
        Ok(())
    }
}
