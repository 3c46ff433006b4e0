//! Says how far a long save, load or export has come.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

const LOG_EVERY: Duration = Duration::from_secs(10);

/// Where progress goes. By default it is a `tracing` event every ten seconds.
#[derive(Clone, Default)]
pub struct Progress(Option<Arc<dyn Fn(u64, u64) + Send + Sync>>);

impl Progress {
    /// Calls `watch` with this rank's bytes done and bytes in all. It must not call the engine.
    pub fn new(watch: impl Fn(u64, u64) + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(watch)))
    }

    /// Starts a `task` of `total` bytes. Only rank 0 logs.
    pub(crate) fn start(&self, task: String, rank: usize, total: usize) -> Meter {
        let task = (rank == 0).then_some(task);
        Meter { watch: self.clone(), task, done: 0, total: total as u64, logged: Instant::now() }
    }
}

impl fmt::Debug for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Progress")
    }
}

/// One task under way.
pub(crate) struct Meter {
    watch: Progress,
    task: Option<String>,
    done: u64,
    total: u64,
    logged: Instant,
}

impl Meter {
    pub fn add(&mut self, bytes: usize) {
        self.done = self.total.min(self.done + bytes as u64);
        match (&self.watch.0, &self.task) {
            (Some(watch), _) => watch(self.done, self.total),
            (None, Some(task)) if self.logged.elapsed() >= LOG_EVERY => {
                self.logged = Instant::now();
                tracing::info!("{task}: {:.0}%", 100.0 * self.done as f64 / self.total as f64);
            }
            (None, _) => {}
        }
    }
}
