//! Keeps the engine's `tracing` events until a reply takes them to `logging`, and shows the
//! progress of Python's own tasks.

use std::sync::Mutex;

use pyo3::prelude::*;
use tracing::field::Field;
use tracing::{Event, Level, Metadata, Subscriber, span};
use zeroshard::checkpoint::{self, Progress};
use zeroshard::frontend::lock;

static QUEUE: Mutex<Vec<(u8, String)>> = Mutex::new(Vec::new());

/// Starts collecting. Later calls do nothing.
pub fn install() {
    let _ = tracing::subscriber::set_global_default(Collector);
}

/// The events since the last call, each with its level in `logging`.
pub fn take() -> Vec<(u8, String)> {
    std::mem::take(&mut lock(&QUEUE))
}

/// The progress of one task.
#[pyclass(frozen, module = "zeroshard._core")]
pub struct Meter(Mutex<checkpoint::Meter>);

#[pymethods]
impl Meter {
    #[new]
    fn new(task: String, rank: usize, total: usize) -> Self {
        Self(Mutex::new(Progress::default().start(task, rank, total)))
    }

    fn add(&self, bytes: usize) {
        lock(&self.0).add(bytes);
    }
}

struct Collector;

impl Subscriber for Collector {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= Level::INFO
    }

    fn event(&self, event: &Event<'_>) {
        let level = match *event.metadata().level() {
            Level::ERROR => 40,
            Level::WARN => 30,
            _ => 20,
        };
        event.record(&mut |field: &Field, value: &dyn std::fmt::Debug| {
            if field.name() == "message" {
                lock(&QUEUE).push((level, format!("{value:?}")));
            }
        });
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}
