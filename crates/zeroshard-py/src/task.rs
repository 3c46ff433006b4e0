//! Runs the engine's `async` calls on Python's own thread, with no runtime.
//!
//! A call runs until it is done or needs Python. Either way Python gets a reply with the requests so
//! far, and a call that isn't done is resumed with the answer to the last of them.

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

/// The requests, each with its engine; the task if it goes on; and if not, its result or error.
pub type Reply = (Vec<(Option<usize>, Request)>, Option<Task>, Py<PyAny>, Option<PyErr>);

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

    pub fn start<T>(
        &self,
        py: Python<'_>,
        call: impl Future<Output = Result<T>> + Send + 'static,
    ) -> PyResult<Reply>
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        let call = Box::pin(async {
            let value = call.await?;
            Ok(Box::new(|py: Python<'_>| value.into_py_any(py)) as Value)
        });
        advance(py, call, || self.enter())
    }
}

fn advance(
    py: Python<'_>,
    mut call: Call,
    enter: impl FnOnce() -> PyResult<Permit> + Send,
) -> PyResult<Reply> {
    let (requests, task, outcome) = interrupts::detach(py, move || {
        let permit = enter()?;
        let progress = call.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        let requests = permit.0.world.mailbox().take();
        PyResult::Ok(match progress {
            Poll::Pending => (requests, Some(Task(Mutex::new(Some((call, permit))))), None),
            Poll::Ready(outcome) => (requests, None, Some(outcome)),
        })
    })??;
    let requests =
        requests.into_iter().map(|(engine, request)| Ok((engine, Request::new(py, request)?)));
    let logs =
        log::take().into_iter().map(|(level, message)| Ok((None, Request::Log { level, message })));
    let requests = logs.chain(requests).collect::<PyResult<_>>()?;
    Ok(match outcome {
        None => (requests, task, py.None(), None),
        Some(Ok(value)) => (requests, None, value(py)?, None),
        Some(Err(error)) => (requests, None, py.None(), Some(raise(error))),
    })
}

/// A call that waits for Python.
#[pyclass(frozen, module = "zeroshard._core")]
pub struct Task(Mutex<Option<(Call, Permit)>>);

#[pymethods]
impl Task {
    fn resume(&self, py: Python<'_>, answer: Option<HostTensor>) -> PyResult<Reply> {
        let waiting = lock(&self.0).take();
        let (call, permit) =
            waiting.ok_or_else(|| PyRuntimeError::new_err("the task has ended"))?;
        permit.0.world.mailbox().answer(answer.map(|tensor| Box::new(tensor) as Answer));
        advance(py, call, || Ok(permit))
    }

    /// Gives the call up, if it is still waiting.
    fn cancel(&self) {
        let waiting = lock(&self.0).take();
        drop(waiting);
    }
}
