//! Says how far a long save, load or export has come.

use std::fmt;
use std::io::IsTerminal;
use std::sync::Arc;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// A task that ends sooner shows no bar.
const BAR_AFTER: Duration = Duration::from_millis(300);
const LOG_EVERY: Duration = Duration::from_secs(10);

/// Where progress goes. By default rank 0 shows a bar on a terminal, and elsewhere sends a `tracing`
/// event every ten seconds.
#[derive(Clone, Default)]
pub struct Progress(Option<Arc<dyn Fn(u64, u64) + Send + Sync>>);

impl Progress {
    /// Calls `watch` with this rank's bytes done and bytes in all. It must not call the engine.
    pub fn new(watch: impl Fn(u64, u64) + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(watch)))
    }

    /// Starts a `task` of `total` bytes.
    pub fn start(&self, task: String, rank: usize, total: usize) -> Meter {
        let display = match &self.0 {
            Some(watch) => Display::Watch(Arc::clone(watch)),
            None if rank > 0 => Display::Nothing,
            None if std::io::stderr().is_terminal() => Display::Bar(None),
            None => Display::Log,
        };
        Meter { display, task, done: 0, total: total as u64, since: Instant::now() }
    }
}

impl fmt::Debug for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Progress")
    }
}

enum Display {
    Nothing,
    Watch(Arc<dyn Fn(u64, u64) + Send + Sync>),
    Bar(Option<ProgressBar>),
    Log,
}

/// One task under way. Its bar is gone once it is dropped.
pub struct Meter {
    display: Display,
    task: String,
    done: u64,
    total: u64,
    /// The start, or the last event.
    since: Instant,
}

impl Meter {
    /// Draws no bar, which would run into the output of the training that goes on.
    pub(crate) fn in_background(mut self) -> Self {
        if let Display::Bar(_) = self.display {
            self.display = Display::Log;
        }
        self
    }

    /// So many more bytes are done.
    pub fn add(&mut self, bytes: usize) {
        self.done = self.total.min(self.done + bytes as u64);
        match &mut self.display {
            Display::Watch(watch) => watch(self.done, self.total),
            Display::Bar(bar) if self.since.elapsed() >= BAR_AFTER => {
                bar.get_or_insert_with(|| new_bar(&self.task, self.done, self.total))
                    .set_position(self.done);
            }
            Display::Log if self.since.elapsed() >= LOG_EVERY => {
                self.since = Instant::now();
                let percent = 100.0 * self.done as f64 / self.total as f64;
                tracing::info!("{}: {percent:.0}%", self.task);
            }
            _ => {}
        }
    }
}

fn new_bar(task: &str, done: u64, total: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{wide_msg} {bar:30} {percent:>3}%  {eta:>3} left");
    let bar = ProgressBar::new(total).with_style(style.expect("the template is valid"));
    let bar = bar.with_message(task.to_owned()).with_finish(ProgressFinish::AndClear);
    bar.set_position(done);
    bar.reset_eta();
    bar
}
