//! The Python binding. It moves pointers and errors, and decides nothing.
//!
//! Rust never calls into Python: that would deadlock or re-enter from autograd's threads and the
//! garbage collector. Every method releases the GIL before it locks or waits.

mod checkpoint;
mod config;
mod disk;
mod engine;
mod fp8;
mod log;
mod memory;
mod plan;
mod relay;
mod task;
mod world;

use pyo3::exceptions::{PyOSError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use zeroshard::Error;
use zeroshard::frontend::{self, Fit, Outline};

pyo3::create_exception!(
    zeroshard._core,
    RanksError,
    PyRuntimeError,
    "The ranks can't go on together."
);

fn raise(error: Error) -> PyErr {
    match error {
        Error::Config(message) => PyValueError::new_err(message),
        Error::Ranks(message) => RanksError::new_err(message),
        Error::System(message) => PyOSError::new_err(message),
        other => PyRuntimeError::new_err(other.to_string()),
    }
}

fn from_json<T: serde::de::DeserializeOwned>(text: &str) -> PyResult<T> {
    serde_json::from_str(text).map_err(|error| PyValueError::new_err(format!("{error} in {text}")))
}

/// Sets how many threads the kernels use. Only the first call counts.
#[pyfunction]
fn set_threads(threads: usize) {
    let _ = rayon::ThreadPoolBuilder::new().num_threads(threads).build_global();
}

/// The names that only the model has, those that only the state dict has, and any problem.
#[pyfunction]
fn fit(
    own: Vec<Outline>,
    given: Vec<Outline>,
    strict: bool,
) -> (Vec<String>, Vec<String>, Option<String>) {
    let Fit { missing, unexpected, problem } = frontend::fit(&own, &given, strict);
    (missing, unexpected, problem)
}

/// Runs the `zeroshard` command, and returns its exit code.
#[pyfunction]
fn main(py: Python<'_>, args: Vec<std::ffi::OsString>) -> u8 {
    py.detach(|| zeroshard_cli::run(args))
}

#[pymodule]
mod _core {
    #[pymodule_export]
    const ALIGN: usize = zeroshard::frontend::ALIGN;
    #[pymodule_export]
    use super::disk::{Disk, stored_tensors};
    #[pymodule_export]
    use super::{
        RanksError, config::Config, engine::Engine, log::Meter, log::take_logs, memory::Buffer,
        set_threads,
    };
    #[pymodule_export]
    use super::{
        checkpoint::Checkpoints, fit, fp8::Fp8Scales, fp8::fp8_cast, fp8::fp8_widen, main,
        task::Task, world::World,
    };
}
