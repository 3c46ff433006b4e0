//! What turns a parameter group's gradients into new weights.

use serde::{Deserialize, Serialize};
use zeroshard_kernels::{Hyper, Rule};

use crate::config::lr_schedule::Rate;

/// The optimizer of one parameter group, with its settings for the coming step.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Updater {
    /// One of our kernels, on the shards.
    Kernel(Hyper),
    /// The front end's own code, on this rank's pieces of the masters. It keeps its own state.
    Foreign {
        /// Its name, for messages.
        name: String,
        /// Its learning rate, if it has one.
        lr: Option<f64>,
        /// The other settings that the script has changed since the last step, in its own words.
        changes: String,
    },
}

impl Updater {
    /// The hyperparameters of its kernel, if it has one.
    pub fn hyper(&self) -> Option<Hyper> {
        match self {
            Updater::Kernel(hyper) => Some(*hyper),
            Updater::Foreign { .. } => None,
        }
    }

    /// Its learning rate, if it has one.
    pub fn lr(&self) -> Option<f64> {
        match self {
            Updater::Kernel(hyper) => Some(hyper.lr),
            Updater::Foreign { lr, .. } => *lr,
        }
    }

    /// The names of the state that the engine keeps for it, beside masters and gradients.
    pub fn moments(&self) -> &'static [&'static str] {
        self.hyper().map_or(&[], |hyper| hyper.rule.moments())
    }

    /// Takes the rate, and any betas, that a schedule gives it.
    pub(crate) fn follow(&mut self, schedule: impl FnOnce(f64) -> Rate) {
        let Updater::Kernel(hyper) = self else { return };
        let rate = schedule(hyper.lr);
        hyper.lr = rate.lr;
        if let (
            Some(new),
            Rule::Adam { betas, .. } | Rule::Lion { betas } | Rule::Lamb { betas, .. },
        ) = (rate.betas, &mut hyper.rule)
        {
            *betas = new;
        }
    }
}
