//! A call into the engine that may need Python's help before it can finish.
//!
//! Over torch.distributed the engine's code runs on a thread of its own. It stops at each thing that
//! only PyTorch can do, and the calling thread does that and resumes it. The engine's logic is then
//! written once, in straight lines, and Rust still never calls Python.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use zeroshard::frontend::{comm, lock};

use crate::raise;

/// A value that becomes a Python object once the GIL is held.
type Value = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;
type Answer = comm::Result<Vec<Vec<u8>>>;

fn value<T: for<'py> IntoPyObject<'py> + Send + 'static>(value: T) -> Value {
    Box::new(move |py| value.into_py_any(py))
}

enum Event {
    /// Python is to call this method of an engine's executor, or of the link, with these arguments.
    Command(Option<usize>, &'static str, Value),
    Done(zeroshard::Result<Value>),
}

/// The engine's side: it asks, and waits for the answer.
#[derive(Clone)]
pub struct Asker {
    events: Sender<Event>,
    answers: Arc<Mutex<Receiver<Answer>>>,
}

impl Asker {
    pub fn ask<A>(&self, engine: Option<usize>, method: &'static str, args: A) -> Answer
    where
        A: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        let _ = self.events.send(Event::Command(engine, method, value(args)));
        let gone = || comm::Error::Setup("Python has shut down".into());
        lock(&self.answers).recv().unwrap_or_else(|_| Err(gone()))
    }
}

/// Python's side.
pub struct Worker {
    jobs: Sender<Box<dyn FnOnce() -> zeroshard::Result<Value> + Send>>,
    events: Mutex<Receiver<Event>>,
    answers: Sender<Answer>,
    busy: AtomicBool,
}

impl Worker {
    /// Starts the thread, which ends when the worker is dropped.
    pub fn start() -> std::io::Result<(Arc<Self>, Asker)> {
        let ((jobs, queue), (post, events), (answers, inbox)) = (channel(), channel(), channel());
        let worker =
            Self { jobs, events: Mutex::new(events), answers, busy: AtomicBool::new(false) };
        let asker = Asker { events: post.clone(), answers: Arc::new(Mutex::new(inbox)) };
        std::thread::Builder::new().name("zeroshard".into()).spawn(move || {
            for job in queue {
                let panicked = |_| {
                    Err(zeroshard::Error::System("the engine panicked; please report it".into()))
                };
                let _ = post.send(Event::Done(
                    catch_unwind(AssertUnwindSafe(job)).unwrap_or_else(panicked),
                ));
            }
        })?;
        Ok((Arc::new(worker), asker))
    }
}

/// A call in progress. Python calls `poll` until it has a result, answering each command.
#[pyclass(frozen, module = "zeroshard._core")]
pub struct Task(Progress);

enum Progress {
    Done(Mutex<Option<zeroshard::Result<Value>>>),
    Running(Arc<Worker>),
}

impl Task {
    /// Runs `job` on the worker, or at once if there is none.
    pub fn start<T>(
        py: Python<'_>,
        worker: Option<&Arc<Worker>>,
        job: impl FnOnce() -> zeroshard::Result<T> + Send + 'static,
    ) -> PyResult<Self>
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        let job = move || job().map(value);
        let Some(worker) = worker else {
            return Ok(Self(Progress::Done(Mutex::new(Some(py.detach(job))))));
        };
        worker.check_idle()?;
        worker.busy.store(true, SeqCst);
        let _ = worker.jobs.send(Box::new(job));
        Ok(Self(Progress::Running(Arc::clone(worker))))
    }

    fn send(&self, answer: Answer) {
        if let Progress::Running(worker) = &self.0 {
            let _ = worker.answers.send(answer);
        }
    }
}

impl Worker {
    /// Fails where waiting for the engine's lock would never end.
    pub fn check_idle(&self) -> PyResult<()> {
        match self.busy.load(SeqCst) {
            false => Ok(()),
            true => Err(PyRuntimeError::new_err(
                "the engine is in the middle of another call; use it from one thread at a time",
            )),
        }
    }
}

#[pymethods]
impl Task {
    /// Returns `(engine, method, args)` for a command, or `(None, None, result)` at the end.
    fn poll(&self, py: Python<'_>) -> PyResult<(Option<usize>, Option<&'static str>, Py<PyAny>)> {
        let event = match &self.0 {
            Progress::Done(result) => lock(result).take().map(Event::Done),
            Progress::Running(worker) => {
                let event = py.detach(|| lock(&worker.events).recv().ok());
                worker.busy.store(matches!(event, Some(Event::Command(..))), SeqCst);
                event
            }
        };
        match event.ok_or_else(|| PyRuntimeError::new_err("the task has ended"))? {
            Event::Command(engine, method, args) => Ok((engine, Some(method), args(py)?)),
            Event::Done(result) => Ok((None, None, result.map_err(raise)?(py)?)),
        }
    }

    fn answer(&self, parts: Option<Vec<PyBackedBytes>>) {
        self.send(Ok(parts.iter().flatten().map(|part| part.to_vec()).collect()));
    }

    /// Answers that the command failed: `ranks` exited or were late, another rank aborted with
    /// `message`, or this rank failed with it.
    fn fail(&self, cause: &str, ranks: Vec<usize>, message: String, seconds: f64) {
        self.send(Err(match cause {
            "exited" => comm::Error::Exited(ranks),
            "late" => comm::Error::Late(ranks, Duration::from_secs_f64(seconds)),
            "aborted" => comm::Error::Aborted(message),
            _ => comm::Error::Setup(message),
        }));
    }
}
