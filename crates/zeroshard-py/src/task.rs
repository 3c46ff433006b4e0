//! Runs the engine's `async` calls on Python's own thread, with no runtime.
//!
//! A task runs until it is done or needs Python. Either way Python gets a reply with the requests so
//! far, and a task that isn't done is resumed with the answer to the last of them.
//!
//! A signal's handler can raise as soon as any method returns, and what that returned is then lost.
//! So a task does nothing until Python holds it, and itself remembers how far it has come.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};
use std::thread::{ThreadId, current};

use async_lock::MutexGuardArc;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use zeroshard::frontend::{Answer, lock};
use zeroshard::{Result, World};

use crate::memory::HostTensor;
use crate::request::Request;
use crate::{interrupts, log, raise};

/// The requests, each with its engine; whether the task is done; and if so, its result or error.
type Reply = (Vec<(Option<usize>, Request)>, bool, Py<PyAny>, Option<PyErr>);

/// A result that becomes a Python object once the GIL is held.
type Value = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;
type Call = Pin<Box<dyn Future<Output = Result<Value>> + Send>>;

/// Lets one call at a time into a world. Clones share it.
#[derive(Clone)]
pub struct Gate {
    pub world: World,
    lock: Arc<async_lock::Mutex<()>>,
    holder: Arc<Mutex<Option<ThreadId>>>,
}

pub struct Permit(Gate, #[expect(dead_code)] MutexGuardArc<()>);

impl Drop for Permit {
    fn drop(&mut self) {
        *lock(&self.0.holder) = None;
    }
}

impl Gate {
    pub fn new(world: World) -> Self {
        Self { world, lock: Arc::default(), holder: Arc::default() }
    }

    pub fn try_enter(&self) -> Option<Permit> {
        self.lock.try_lock_arc().map(|guard| self.permit(guard))
    }

    /// Waits for another thread's call. It must not be called with the GIL.
    pub fn enter(&self) -> PyResult<Permit> {
        if *lock(&self.holder) == Some(current().id()) {
            return Err(PyRuntimeError::new_err(
                "the engine is in the middle of another call; don't call it from a signal handler",
            ));
        }
        Ok(self.permit(self.lock.lock_arc_blocking()))
    }

    fn permit(&self, guard: MutexGuardArc<()>) -> Permit {
        *lock(&self.holder) = Some(current().id());
        Permit(self.clone(), guard)
    }

    pub fn task<T>(&self, call: impl Future<Output = Result<T>> + Send + 'static) -> Task
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        let call = Box::pin(async {
            let value = call.await?;
            Ok(Box::new(|py: Python<'_>| value.into_py_any(py)) as Value)
        });
        Task(Mutex::new(Stage::New(call, self.clone())))
    }
}

/// One call of the engine.
#[pyclass(frozen, module = "zeroshard._core")]
pub struct Task(Mutex<Stage>);

#[derive(Default)]
enum Stage {
    New(Call, Gate),
    Waiting(Call, Permit),
    /// Rust's part is over, but other ranks may count on the last requests.
    Owing,
    #[default]
    Done,
}

#[pymethods]
impl Task {
    fn resume(&self, py: Python<'_>, answer: Option<HostTensor>) -> PyResult<Reply> {
        let (requests, outcome) = interrupts::detach(py, || {
            let stage = std::mem::take(&mut *lock(&self.0));
            let (mut call, permit) = match stage {
                Stage::New(call, gate) => (call, gate.enter()?),
                Stage::Waiting(call, permit) => (call, permit),
                _ => return Err(PyRuntimeError::new_err("the task has ended")),
            };
            let world = &permit.0.world;
            world.mailbox().answer(answer.map(|tensor| Box::new(tensor) as Answer));
            let progress = call.as_mut().poll(&mut Context::from_waker(Waker::noop()));
            let requests = world.mailbox().take();
            let (stage, outcome) = match progress {
                Poll::Pending => (Stage::Waiting(call, permit), None),
                Poll::Ready(outcome) if world.is_over_torch() && !requests.is_empty() => {
                    (Stage::Owing, Some(outcome))
                }
                Poll::Ready(outcome) => (Stage::Done, Some(outcome)),
            };
            *lock(&self.0) = stage;
            Ok((requests, outcome))
        })??;
        let requests =
            requests.into_iter().map(|(engine, request)| Ok((engine, Request::new(py, request)?)));
        let logs = log::take().into_iter();
        let logs = logs.map(|(level, message)| Ok((None, Request::Log { level, message })));
        let requests = logs.chain(requests).collect::<PyResult<_>>()?;
        Ok(match outcome {
            None => (requests, false, py.None(), None),
            Some(Ok(value)) => (requests, true, value(py)?, None),
            Some(Err(error)) => (requests, true, py.None(), Some(raise(error))),
        })
    }

    /// Gives the call up. Returns whether that may leave this rank out of step with the others.
    fn cancel(&self) -> bool {
        let stage = std::mem::take(&mut *lock(&self.0));
        matches!(stage, Stage::Waiting(..) | Stage::Owing)
    }
}
