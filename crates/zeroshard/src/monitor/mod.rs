//! What rank 0 says: progress, and after a step log lines and curves for TensorBoard or CSV files.
//!
//! The curves have DeepSpeed's names and its axis of samples, so that existing dashboards go on.
//!
//! May import: `config`.

mod clock;
mod csv;
mod progress;
mod tensorboard;

use std::io;
use std::path::{Path, PathBuf};

use self::clock::Totals;
pub use self::clock::{Activity, Clock};
use self::csv::CsvFiles;
pub use self::progress::{Meter, Progress};
use self::tensorboard::EventFile;
use crate::config::{LossScale, MonitorSettings, Settings};

/// What one optimizer step did. It is the same on every rank.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct StepReport {
    /// The step's number, from 1. Skipped steps count.
    pub step: u64,
    /// The mean loss over ranks and micro-batches, weighted as the gradient is. `None` if no loss
    /// passed through the engine.
    pub loss: Option<f64>,
    /// The learning rate of the first parameter group.
    pub lr: f64,
    /// The norm of the whole averaged gradient, before clipping. Infinite if the step was skipped.
    pub grad_norm: f64,
    /// The loss scale that made the gradient.
    pub loss_scale: f64,
    /// Why the weights were left as they were, if they were.
    pub skipped: Option<String>,
}

/// Somewhere to write curves.
trait Sink: Send + Sync {
    /// Adds a point at `x` to each of the named curves.
    fn write(&mut self, x: u64, points: &[(String, f64)]) -> io::Result<()>;
}

pub(crate) struct Monitor {
    settings: MonitorSettings,
    shows_scale: bool,
    samples_per_step: u64,
    sinks: Vec<(PathBuf, Box<dyn Sink>)>,
    clock: Clock,
    /// The clock after the last step.
    last: Totals,
    /// The clock at the last line, and the steps since.
    printed: (Totals, u32),
}

impl Monitor {
    /// Opens the files, so that a bad folder is an error before training starts.
    pub fn new(all: &Settings, samples_per_step: usize, clock: Clock) -> Result<Self, String> {
        let settings = all.monitor.clone();
        let sinks = [
            open("tensorboard", &settings.tensorboard, EventFile::create)?,
            open("csv_monitor", &settings.csv, CsvFiles::create)?,
        ];
        let now = clock.totals();
        Ok(Self {
            settings,
            shows_scale: all.loss_scale != LossScale::Static(1.0),
            samples_per_step: samples_per_step as u64,
            sinks: sinks.into_iter().flatten().collect(),
            clock,
            last: now,
            printed: (now, 0),
        })
    }

    pub fn record(&mut self, report: &StepReport) {
        let now = self.clock.totals();
        self.write_curves(report, milliseconds(&self.last, &now, 1));
        self.last = now;
        self.printed.1 += 1;

        let MonitorSettings { print_every, breakdown, .. } = self.settings;
        if !print_every.map_or(breakdown, |every| report.step.is_multiple_of(every)) {
            return;
        }
        let StepReport { step, loss, lr, grad_norm, loss_scale, .. } = report;
        let loss = loss.map(|loss| format!("loss {loss:.4}, ")).unwrap_or_default();
        let scale = if self.shows_scale { format!(", loss scale {loss_scale}") } else { "".into() };
        tracing::info!("step {step}: {loss}rate {lr:.3e}, gradient norm {grad_norm:.4}{scale}");
        let (before, steps) = std::mem::replace(&mut self.printed, (now, 0));
        if breakdown {
            let times = milliseconds(&before, &now, steps);
            let total: f64 = times.iter().map(|(_, ms)| ms).sum();
            let parts = times.map(|(name, ms)| format!("{name} {ms:.1}")).join(", ");
            tracing::info!("step {step}: {total:.1} ms a step: {parts}");
        }
    }

    fn write_curves(&mut self, report: &StepReport, times: Times) {
        if self.sinks.is_empty() {
            return;
        }
        let values = [
            ("train_loss", report.loss),
            ("lr", Some(report.lr)),
            ("grad_norm", report.skipped.is_none().then_some(report.grad_norm)),
            ("loss_scale", self.shows_scale.then_some(report.loss_scale)),
        ];
        let values = values.into_iter().filter_map(|(name, value)| Some((name.into(), value?)));
        let times = times.map(|(name, ms)| (format!("elapsed_time_ms_{name}"), ms));
        let points = values.chain(times.into_iter().filter(|_| self.settings.breakdown));
        let points: Vec<_> = points.map(|(name, y)| (format!("Train/Samples/{name}"), y)).collect();
        let x = report.step.saturating_mul(self.samples_per_step);
        // A curve is not worth the run.
        self.sinks.retain_mut(|(folder, sink)| {
            let warn = |error: &io::Error| {
                let folder = folder.display();
                tracing::warn!("can't write to {folder}: {error}; training goes on without it");
            };
            sink.write(x, &points).inspect_err(warn).is_ok()
        });
    }
}

type Times = [(&'static str, f64); Activity::ALL.len()];

/// What each activity took in the mean of `steps` steps.
fn milliseconds(from: &Totals, to: &Totals, steps: u32) -> Times {
    Activity::ALL.map(|activity| {
        let spent = to[activity as usize] - from[activity as usize];
        (activity.name(), 1e3 * spent.as_secs_f64() / f64::from(steps))
    })
}

type Opened = Option<(PathBuf, Box<dyn Sink>)>;

fn open<S: Sink + 'static>(
    section: &str,
    folder: &Option<PathBuf>,
    create: fn(&Path) -> io::Result<S>,
) -> Result<Opened, String> {
    let Some(folder) = folder else { return Ok(None) };
    match std::fs::create_dir_all(folder).and_then(|()| create(folder)) {
        Ok(sink) => Ok(Some((folder.clone(), Box::new(sink)))),
        Err(error) => Err(format!(
            "{section} can't write to {}: {error}; change {section}.output_path, or turn it off",
            folder.display()
        )),
    }
}
