//! The accumulation window: where a rank is between two steps, and what its gradients weigh.

use serde::{Deserialize, Serialize};

use super::queries::{Edit, Edits};
use crate::error::{Error, Result};

/// One backward pass of a window. Gradients are summed in this order, and then by rank.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Pass {
    /// The micro-steps before it.
    pub micro_step: usize,
    /// The passes before it in its micro-step.
    pub repeat: usize,
}

/// What a backward pass weighs in its step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Weight {
    /// One micro-batch of `accumulation x ranks`.
    Plain,
    /// The caller has already divided its loss by the accumulation.
    Divided,
    /// So much, of the sum of all weights in the step.
    Given(f64),
}

/// What one rank has put into a window.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Share {
    /// Whether it made a pass without a given weight.
    pub plain: bool,
    /// The sum of its given weights, if it gave any.
    pub given: Option<f64>,
    /// Whether it has run out of batches.
    pub joined: bool,
}

impl Share {
    /// Whether the rank has no part in the step.
    pub fn is_idle(&self) -> bool {
        self.joined && !self.plain && self.given.is_none()
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Window {
    pub accumulation: usize,
    /// The caller's own word on whether this micro-step is the last.
    pub forced_boundary: Option<bool>,
    pub pass: Pass,
    pub share: Share,
    /// Whether this micro-step has made gradients.
    pub has_passes: bool,
    /// Whether an exception has cut a backward pass short, which left some of its gradients.
    pub is_cut: bool,
    /// The weighted sum of the losses that the front end has seen.
    pub loss: Option<f64>,
    pub edits: Edits,
}

impl Window {
    pub fn new(accumulation: usize) -> Self {
        Self { accumulation, ..Self::default() }
    }

    /// Whether this rank has begun the window.
    pub fn is_begun(&self) -> bool {
        self.pass.micro_step > 0 || self.share != Share::default()
    }

    pub fn is_boundary(&self) -> bool {
        self.forced_boundary.unwrap_or(self.pass.micro_step + 1 >= self.accumulation)
    }

    /// The factor of the gradients of a pass.
    pub(super) fn factor(&self, weight: Weight) -> Result<f32> {
        if let Weight::Given(weight) = weight
            && !(weight >= 0.0 && (weight as f32).is_finite())
        {
            return Err(Error::Usage(format!(
                "the weight of a backward pass must be finite and not negative, but it is {weight}"
            )));
        }
        Ok(self.factor_of(weight))
    }

    /// A pass adds to the window.
    pub(super) fn count(&mut self, weight: Weight) {
        self.has_passes = true;
        match weight {
            Weight::Given(weight) => {
                *self.share.given.get_or_insert(0.0) += f64::from(weight as f32)
            }
            Weight::Plain | Weight::Divided => self.share.plain = true,
        }
    }

    fn factor_of(&self, weight: Weight) -> f32 {
        match weight {
            Weight::Plain => 1.0,
            Weight::Divided => self.accumulation as f32,
            Weight::Given(weight) => weight as f32,
        }
    }

    /// A pass of no weight adds nothing, even if its loss is NaN.
    pub fn add_loss(&mut self, loss: f64, weight: Weight) {
        let factor = f64::from(self.factor_of(weight));
        if factor != 0.0 {
            *self.loss.get_or_insert(0.0) += factor * loss;
        }
    }

    pub fn edit(&mut self, param: usize, edit: Edit) {
        self.edits.entry(param).and_modify(|before| *before = before.then(edit)).or_insert(edit);
    }

    pub fn next_micro_step(&mut self) {
        self.pass = Pass { micro_step: self.pass.micro_step + 1, repeat: 0 };
        self.has_passes = false;
    }

    /// Starts the next window, and returns this one.
    pub fn reset(&mut self) -> Self {
        let next = Self { forced_boundary: self.forced_boundary, ..Self::new(self.accumulation) };
        std::mem::replace(self, next)
    }

    /// What the summed gradients of all ranks are divided by.
    pub fn divisor(&self, shares: &[Share]) -> Result<f64> {
        let plain = shares.iter().position(|share| share.plain);
        match (plain, shares.iter().position(|share| share.given.is_some())) {
            (_, None) => {
                let ranks = shares.iter().filter(|share| !share.is_idle()).count();
                Ok((self.accumulation * ranks) as f64)
            }
            (None, Some(_)) => Ok(shares.iter().filter_map(|share| share.given).sum()),
            (Some(plain), Some(given)) => Err(Error::Usage(format!(
                "in one step, rank {given} gave backward a weight and rank {plain} gave none, so \
                 the step was dropped; give a weight to every backward of a step, or to none"
            ))),
        }
    }
}
