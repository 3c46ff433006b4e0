//! The clock of every wait: it leaves out time in which the process was suspended, and obeys Ctrl-C.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use crate::error::{Error, Result};

/// A wait looks up far more often than this, so a longer gap means that it wasn't running.
const LONGEST_GAP: Duration = Duration::from_millis(500);
/// A shorter wait ends by itself, and leaves the ranks in step for a script that handles Ctrl-C.
const INTERRUPTIBLE_AFTER: Duration = Duration::from_secs(1);
const ASK_EVERY: Duration = Duration::from_millis(50);

static IS_INTERRUPTED: OnceLock<fn() -> bool> = OnceLock::new();

/// Makes long waits ask `is_interrupted`. It is for a front end in which Ctrl-C only sets a flag.
pub fn interrupt_with(is_interrupted: fn() -> bool) {
    let _ = IS_INTERRUPTED.set(is_interrupted);
}

/// How long one wait has lasted.
pub struct Patience {
    last: Instant,
    waited: Duration,
    next_question: Duration,
}

impl Default for Patience {
    fn default() -> Self {
        Self { last: Instant::now(), waited: Duration::ZERO, next_question: INTERRUPTIBLE_AFTER }
    }
}

impl Patience {
    /// The time so far, or an error if the user has interrupted the wait. Call it often.
    pub fn waited(&mut self) -> Result<Duration> {
        let before = std::mem::replace(&mut self.last, Instant::now());
        self.waited += (self.last - before).min(LONGEST_GAP);
        if self.waited >= self.next_question {
            self.next_question = self.waited + ASK_EVERY;
            if IS_INTERRUPTED.get().is_some_and(|is_interrupted| is_interrupted()) {
                return Err(Error::Interrupted);
            }
        }
        Ok(self.waited)
    }
}
