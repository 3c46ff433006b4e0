//! The Python binding. It moves tensors, requests and errors, and decides nothing.
//!
//! Rust never calls into Python: that would deadlock or re-enter from autograd's threads and the
//! garbage collector. Every method releases the GIL before it locks or waits. The one exception is in
//! `interrupts.rs`.

mod checkpoint;
mod config;
mod engine;
mod errors;
mod fp8;
mod interrupts;
mod layout;
mod log;
mod memory;
mod request;
mod saved;
mod task;
mod world;

use std::path::PathBuf;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use zeroshard::frontend::{self, Fit, Outline};

use self::errors::{RanksError, raise};

/// Plain data, which Python has as dicts, lists, strings and numbers.
struct Plain<T>(T);

impl<T: serde::de::DeserializeOwned> FromPyObject<'_, '_> for Plain<T> {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        pythonize::depythonize(&value)
            .map(Self)
            .map_err(|error| PyValueError::new_err(error.to_string()))
    }
}

impl<'py, T: serde::Serialize> IntoPyObject<'py> for Plain<T> {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        Ok(pythonize::pythonize(py, &self.0)?)
    }
}

/// The tensors of a safetensors folder or file.
#[pyfunction]
fn stored_tensors(py: Python<'_>, path: PathBuf) -> PyResult<Plain<impl serde::Serialize + use<>>> {
    py.detach(|| zeroshard::pretrained::tensors(&path)).map(Plain).map_err(raise)
}

/// Sets how many threads the kernels use. Only the first call counts.
#[pyfunction]
fn set_threads(threads: usize) {
    let _ = rayon::ThreadPoolBuilder::new().num_threads(threads).build_global();
}

/// A hash of the bytes of `values`.
#[pyfunction]
fn checksum(py: Python<'_>, values: memory::HostTensor) -> i64 {
    py.detach(|| frontend::xxh3_64(values.as_ref()) as i64)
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

/// Whether the config's Muon takes this parameter, and not its Adam.
#[pyfunction]
fn is_for_muon(name: &str, dimensions: usize) -> bool {
    frontend::muon::is_for_muon(name, dimensions)
}

/// Runs the `zeroshard` command, and returns its exit code.
#[pyfunction]
fn main(py: Python<'_>, args: Vec<std::ffi::OsString>) -> u8 {
    py.detach(|| zeroshard_cli::run(args))
}

#[pymodule]
mod _core {
    use pyo3::prelude::*;

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        module.add("UsageError", super::errors::usage_error(module.py())?)?;
        module.add("DiskError", super::errors::disk_error(module.py())?)
    }

    #[pymodule_export]
    const ALIGN: usize = zeroshard::frontend::ALIGN;
    #[pymodule_export]
    use super::{RanksError, checkpoint::Checkpoints, config::Config, engine::Engine, log::Meter};
    #[pymodule_export]
    use super::{
        checksum, fit,
        fp8::{Fp8Scales, fp8_cast, fp8_widen},
        interrupts::{
            exit_on_unheard_sigterm, in_long_waits, keeping_native_sigint, sigterm_is_heard,
        },
        is_for_muon, main, set_threads, stored_tensors,
    };
    #[pymodule_export]
    use super::{
        memory::{Buffer, Disk},
        request::Request,
        saved::Saved,
        task::Task,
        world::{Cause, Patience, World, which_ended},
    };
}
