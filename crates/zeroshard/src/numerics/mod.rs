//! The arithmetic around a step: loss scales, FP8 scales, Muon, and what updates each group.
//!
//! May import: `config`, `layout`.

pub mod fp8;
pub mod muon;
mod norm;
mod scaler;
mod updater;

pub(crate) use self::norm::norm;
pub(crate) use self::scaler::{Scaler, Stuck};
pub use self::updater::Updater;
