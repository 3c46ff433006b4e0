//! What can go wrong between ranks.

use std::time::Duration;

/// A failure of the transport or the launcher.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// These ranks ended while others waited for them.
    #[error("{} exited", name_ranks(.0))]
    Exited(Vec<usize>),
    /// These ranks are alive, but did not arrive in time.
    #[error("{} did not arrive within {} s", name_ranks(.0), .1.as_secs_f64())]
    Late(Vec<usize>, Duration),
    /// The user ended a wait.
    #[error("an interrupt came")]
    Interrupted,
    /// Another rank gave up, with this message.
    #[error("{0}")]
    Aborted(String),
    /// The ranks were started in a way that can't work.
    #[error("{0}")]
    Setup(String),
    /// The operating system refused something.
    #[error("could not {0}: {1}")]
    Io(String, std::io::Error),
}

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// "rank 0", "rank 0 and rank 2", or the first few and a count.
pub fn name_ranks(ranks: &[usize]) -> String {
    const SHOWN: usize = 4;
    let mut names: Vec<String> = ranks.iter().take(SHOWN).map(|r| format!("rank {r}")).collect();
    if ranks.len() > SHOWN {
        names.push(format!("{} more", ranks.len() - SHOWN));
    }
    match names.split_last() {
        Some((last, rest)) if !rest.is_empty() => format!("{} and {last}", rest.join(", ")),
        _ => names.concat(),
    }
}

/// Says what an operating-system call was meant to do.
pub(crate) trait Doing<T> {
    fn doing(self, what: &str) -> Result<T>;
}

impl<T, E: Into<std::io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, what: &str) -> Result<T> {
        self.map_err(|error| Error::Io(what.to_owned(), error.into()))
    }
}
