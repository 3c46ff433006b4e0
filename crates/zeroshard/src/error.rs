//! The one error type of the engine and its front ends.

/// What went wrong. The message names the cause and the remedy.
#[derive(Clone, Debug, PartialEq, thiserror::Error, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum Error {
    /// The config is malformed, contradicts itself or asks for something unsupported.
    #[error("{0}")]
    Config(String),
    /// A call or its arguments can't be honoured. The engine is unchanged.
    #[error("{0}")]
    Usage(String),
    /// The ranks can't go on together: one died or timed out, or their calls don't match.
    #[error("{0}")]
    Ranks(String),
    /// Gradients stay infinite or NaN, and a lower loss scale can't cure that.
    #[error("{0}")]
    NonFinite(String),
    /// A checkpoint can't be written or read, or doesn't fit the model. The ranks can go on.
    #[error("{0}")]
    Checkpoint(String),
    /// The operating system refused memory, a file or a process.
    #[error("{0}")]
    System(String),
}

impl Error {
    /// The same error, as the ranks that didn't have it report it.
    pub(crate) fn on_rank(mut self, rank: usize) -> Self {
        use Error::*;
        let (Config(text) | Usage(text) | Ranks(text) | NonFinite(text) | Checkpoint(text)
        | System(text)) = &mut self;
        if !text.starts_with(&format!("rank {rank} ")) {
            *text = format!("on rank {rank}, {text}");
        }
        self
    }
}

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

#[doc(hidden)]
impl From<zeroshard_comm::Error> for Error {
    fn from(error: zeroshard_comm::Error) -> Self {
        use zeroshard_comm::Error::{Aborted, Exited, Interrupted, Io, Late, Setup};
        match error {
            Exited(_) | Late(..) | Aborted(_) | Interrupted => Error::Ranks(error.to_string()),
            Setup(message) => Error::Usage(message),
            Io(..) => Error::System(error.to_string()),
        }
    }
}
