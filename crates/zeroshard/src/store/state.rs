//! The names and formats of what a rank keeps for a parameter.

use zeroshard_kernels::{Dtype, Format, Precision};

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
    pub format: Format,
}

impl State {
    pub fn of(param: &Param, name: &'static str, moments: Precision) -> Self {
        let format = match name {
            WEIGHT => Format::Floats(param.dtype),
            MASTER | GRAD => Format::Floats(Dtype::F32),
            _ => moments.of(name),
        };
        Self { name, format }
    }

    /// All the state of `param`. It has only its weights, unless an `updater` trains it.
    pub fn all(param: &Param, updater: Option<&Updater>, moments: Precision) -> Vec<Self> {
        let mut names = vec![WEIGHT];
        if let Some(updater) = updater {
            names.extend((param.dtype != Dtype::F32).then_some(MASTER));
            names.extend([GRAD].iter().chain(updater.moments()));
        }
        names.into_iter().map(|name| Self::of(param, name, moments)).collect()
    }
}
