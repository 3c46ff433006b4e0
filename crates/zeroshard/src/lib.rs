//! A ZeRO training engine that knows no tensor library.

#[doc(hidden)]
pub mod config;
mod error;
#[doc(hidden)]
pub mod lr_schedule;
#[doc(hidden)]
pub mod text;

pub use config::Config;
pub use error::{Error, Result};
