//! The names and formats of what a rank keeps for a parameter.

use zeroshard_kernels::Dtype;

use crate::layout::Param;
use crate::numerics::Updater;

/// The weights in the format that the model computes with.
pub const WEIGHT: &str = "weight";
/// The weights in fp32. Where a parameter has no such copy, this name leads to [`WEIGHT`].
pub const MASTER: &str = "master";
/// The summed gradient, still scaled and undivided.
pub const GRAD: &str = "grad";

/// One kind of state of a parameter. It has one value for each element, and is sharded like them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct State {
    pub name: &'static str,
    pub dtype: Dtype,
}

impl State {
    pub fn of(param: &Param, name: &'static str) -> Self {
        Self { name, dtype: if name == WEIGHT { param.dtype } else { Dtype::F32 } }
    }

    /// All the state of `param`. It has only its weights, unless an `updater` trains it.
    pub fn all(param: &Param, updater: Option<&Updater>) -> Vec<Self> {
        let mut names = vec![WEIGHT];
        if let Some(updater) = updater {
            names.extend((param.dtype != Dtype::F32).then_some(MASTER));
            names.extend([GRAD].iter().chain(updater.moments()));
        }
        names.into_iter().map(|name| Self::of(param, name)).collect()
    }
}
