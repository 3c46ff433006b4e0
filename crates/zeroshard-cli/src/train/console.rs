//! What a run prints: results on stdout; progress and warnings on stderr.

use std::io::{IsTerminal, Write};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;
use zeroshard::checkpoint;

use super::metrics::Metrics;

/// Without a terminal, a line is printed this many times in a run, and at least this often.
const PLAIN_LINES: u64 = 10;
const PLAIN_INTERVAL: Duration = Duration::from_secs(30);

/// The process's one bar, hidden until training starts. Warnings are printed around it.
static BAR: LazyLock<ProgressBar> = LazyLock::new(ProgressBar::hidden);

/// Shows a save in the training bar.
pub fn saving() -> checkpoint::Progress {
    checkpoint::Progress::new(|done, total| {
        BAR.set_prefix(if done < total {
            format!("saving {}%  ", 100 * done / total)
        } else {
            String::new()
        });
    })
}

/// Prints a result while the bar may be showing.
pub fn say_above(text: &str) {
    BAR.suspend(|| crate::say(text));
}

/// Prints what zeroshard's crates log.
pub fn show_logs() {
    let printer = tracing_subscriber::fmt().event_format(Plain).with_writer(|| AboveBar).finish();
    let _ = printer.with(Targets::new().with_target("zeroshard", Level::INFO)).try_init();
}

struct Plain;

impl<S, N> FormatEvent<S, N> for Plain
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> std::fmt::Result {
        if *event.metadata().level() <= Level::WARN {
            write!(line, "warning: ")?;
        }
        context.format_fields(line.by_ref(), event)?;
        writeln!(line)
    }
}

struct AboveBar;

impl Write for AboveBar {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        let _ = BAR.suspend(|| std::io::stderr().write_all(bytes));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// A bar on a terminal, and occasional lines elsewhere.
pub struct Progress {
    steps: u64,
    last_line: Instant,
}

impl Progress {
    pub fn new(done: u64, steps: u64) -> Self {
        if std::io::stderr().is_terminal() {
            let style = ProgressStyle::with_template(
                "step {pos}/{len} {wide_bar} {prefix}{msg}  {eta:>3} left",
            );
            BAR.set_style(style.expect("the template is valid"));
            BAR.set_length(steps);
            BAR.set_draw_target(ProgressDrawTarget::stderr());
            BAR.reset();
            BAR.set_position(done);
            BAR.reset_eta();
        }
        Self { steps, last_line: Instant::now() }
    }

    pub fn show(&mut self, metrics: &Metrics) {
        let Metrics { step, loss, tokens_per_s, .. } = *metrics;
        let message = format!("loss {loss:.3}  {tokens_per_s:>5.0} tokens/s");
        let is_due =
            step == 1 || step == self.steps || step % self.steps.div_ceil(PLAIN_LINES) == 0;
        if !BAR.is_hidden() {
            BAR.set_message(message);
            BAR.set_position(step);
        } else if is_due || self.last_line.elapsed() >= PLAIN_INTERVAL {
            let _ = writeln!(std::io::stderr(), "step {step}/{}  {message}", self.steps);
            self.last_line = Instant::now();
        }
    }
}

impl Drop for Progress {
    /// Leaves the bar as it stands, with the cursor below it.
    fn drop(&mut self) {
        if !BAR.is_hidden() {
            BAR.abandon();
            BAR.set_draw_target(ProgressDrawTarget::hidden());
            let _ = writeln!(std::io::stderr());
        }
    }
}
