//! What a script may ask about gradients and moments, and do to gradients.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::window::Share;

/// A question about the training state. One rank may ask it by itself, and all ranks answer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Query {
    /// The norms of this order, of the rank's piece of every gradient.
    Norms(f32),
    /// The rank's piece of this parameter's gradient.
    Whole(usize),
    /// Its piece of this parameter's moment with that number.
    Moment(usize, usize),
    /// What the front end's own optimizer has of this parameter under that name, or an outline.
    Foreign(usize, Option<String>),
}

/// Where a rank is in the window when it answers.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Standing {
    pub share: Share,
    /// Whether the sums lack gradients that the rank holds back, or that its share already counts.
    pub partial: bool,
    /// Whether it has freed the sums that the last step used.
    pub freed: bool,
}

/// One rank's part in a [`Query`].
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Answering {
    pub query: Query,
    /// Whether this rank asked it.
    pub asked: bool,
    pub standing: Standing,
}

/// A change to a gradient that needs none of its elements.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Edit {
    /// Multiply it.
    Scale(f64),
    /// Make it zeros, even if it is not finite.
    Zero,
    /// Drop it, so that its parameter skips the step.
    Clear,
}

/// The edits that a rank has made and the ranks have not yet applied, by parameter.
pub(crate) type Edits = BTreeMap<usize, Edit>;

impl Edit {
    /// What becomes of one element.
    pub(crate) fn apply(self, value: f64) -> f64 {
        if let Edit::Scale(factor) = self { factor * value } else { 0.0 }
    }

    pub(super) fn then(self, next: Edit) -> Edit {
        match (self, next) {
            (Edit::Scale(first), Edit::Scale(second)) => Edit::Scale(first * second),
            (Edit::Clear, _) | (Edit::Zero, Edit::Scale(_)) => self,
            _ => next,
        }
    }
}

/// Clipping a gradient that has overflowed scales it by NaN, on every rank alike.
impl PartialEq for Edit {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Edit::Scale(a), Edit::Scale(b)) => a == b || (a.is_nan() && b.is_nan()),
            _ => std::mem::discriminant(self) == std::mem::discriminant(other),
        }
    }
}
