//! A ZeRO training engine that knows no tensor library.

mod error;

pub use error::{Error, Result};
