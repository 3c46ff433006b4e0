//! The arithmetic around a step: loss scales, FP8 scales, and what updates each group.
//!
//! May import: `config`.

pub mod fp8;
mod norm;
mod scaler;
mod updater;

pub(crate) use self::norm::norm;
pub(crate) use self::scaler::{Scaler, Stuck};
pub use self::updater::Updater;
