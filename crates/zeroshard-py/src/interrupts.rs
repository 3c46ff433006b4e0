//! Lets Ctrl-C end a long wait in Rust, and SIGTERM a process that is stuck outside Python.
//!
//! A signal only sets a flag in Python, so the wait must have Python run its handlers. That is safe:
//! no thread waits for one of our locks while it holds the GIL, and the gate refuses a handler's call.

use std::cell::{Cell, RefCell};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use signal_hook::consts::SIGTERM;
use signal_hook::iterator::Signals;
use zeroshard::frontend::comm::interrupt_with;

thread_local! {
    /// Whether this thread is in [`detach`]. Rust's own threads must never ask for the GIL.
    static IS_DETACHED: Cell<bool> = const { Cell::new(false) };
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

/// Runs `work` without the GIL. If a signal's handler raises meanwhile, its waits fail, and so does this.
pub fn detach<T: Send>(py: Python<'_>, work: impl FnOnce() -> T + Send) -> PyResult<T> {
    interrupt_with(is_interrupted);
    let was_detached = IS_DETACHED.replace(true);
    let value = py.detach(work);
    IS_DETACHED.set(was_detached);
    RAISED.take().map_or(Ok(value), Err)
}

fn is_interrupted() -> bool {
    if IS_DETACHED.get() && RAISED.with_borrow(Option::is_none) {
        RAISED.set(Python::try_attach(|py| run_handlers(py).err()).flatten());
    }
    RAISED.with_borrow(Option::is_some)
}

fn run_handlers(py: Python<'_>) -> PyResult<()> {
    py.check_signals()?;
    IN_LONG_WAITS.get().map_or(Ok(()), |handler| handler.call0(py).map(drop))
}

static IN_LONG_WAITS: OnceLock<Py<PyAny>> = OnceLock::new();

/// Has long waits call `handler` too, for a signal that Python is holding back.
#[pyfunction]
pub fn in_long_waits(handler: Py<PyAny>) {
    let _ = IN_LONG_WAITS.set(handler);
}

/// Calls a function that sets Python's handler of SIGINT. That also removes a handler which native
/// code has put in front of Python's, so this puts it back.
#[pyfunction]
pub fn keeping_native_sigint(
    function: &Bound<'_, PyAny>,
    args: &Bound<'_, PyTuple>,
) -> PyResult<()> {
    let mut native = MaybeUninit::uninit();
    // SAFETY: there is room for the action, and the call can't fail for this signal.
    unsafe { libc::sigaction(libc::SIGINT, ptr::null(), native.as_mut_ptr()) };
    let outcome = function.call1(args);
    // SAFETY: it is the action that the system has just given.
    unsafe { libc::sigaction(libc::SIGINT, native.as_ptr(), ptr::null_mut()) };
    outcome.map(drop)
}

static IS_HEARD: AtomicBool = AtomicBool::new(false);

/// Python's handler of SIGTERM has run.
#[pyfunction]
pub fn sigterm_is_heard() {
    IS_HEARD.store(true, SeqCst);
}

/// Ends the process if that handler, which must be in place, has not run so many seconds after the signal.
#[pyfunction]
pub fn exit_on_unheard_sigterm(seconds: f64) -> PyResult<()> {
    let mut signals = Signals::new([SIGTERM])?;
    let watch = move || {
        signals.forever().next();
        std::thread::sleep(Duration::from_secs_f64(seconds));
        if !IS_HEARD.load(SeqCst) {
            let _ = signal_hook::low_level::emulate_default_handler(SIGTERM);
        }
    };
    Ok(std::thread::Builder::new().name("zeroshard-sigterm".into()).spawn(watch).map(drop)?)
}
