//! The engine's errors as exceptions.

use pyo3::PyTypeInfo;
use pyo3::exceptions::{PyOSError, PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyType};
use zeroshard::Error;

pyo3::create_exception!(
    zeroshard._core,
    RanksError,
    PyRuntimeError,
    "The ranks can't go on together."
);

type Class = PyOnceLock<Py<PyType>>;

/// A bad argument is a `ValueError`, and the system's refusal an `OSError`. Those that arise in a call
/// of the engine are `RuntimeError`s too.
pub fn raise(error: Error) -> PyErr {
    Python::attach(|py| {
        let class = match &error {
            Error::Config(_) => Ok(PyValueError::type_object(py)),
            Error::Ranks(_) => Ok(RanksError::type_object(py)),
            Error::System(_) => Ok(PyOSError::type_object(py)),
            Error::Usage(_) => usage_error(py),
            // So ends the text of an `io::Error` that has a code.
            Error::Checkpoint(message) if message.contains("(os error ") => disk_error(py),
            _ => Ok(PyRuntimeError::type_object(py)),
        };
        class.map_or_else(|failure| failure, |class| PyErr::from_type(class, error.to_string()))
    })
}

pub fn usage_error(py: Python<'_>) -> PyResult<Bound<'_, PyType>> {
    static CLASS: Class = Class::new();
    also_runtime_error::<PyValueError>(py, &CLASS, "UsageError")
}

pub fn disk_error(py: Python<'_>) -> PyResult<Bound<'_, PyType>> {
    static CLASS: Class = Class::new();
    also_runtime_error::<PyOSError>(py, &CLASS, "DiskError")
}

fn also_runtime_error<'py, Base: PyTypeInfo>(
    py: Python<'py>,
    class: &Class,
    name: &str,
) -> PyResult<Bound<'py, PyType>> {
    let make = || {
        let (bases, fields) =
            ((Base::type_object(py), PyRuntimeError::type_object(py)), PyDict::new(py));
        fields.set_item("__module__", "zeroshard._core")?;
        PyResult::Ok(PyType::type_object(py).call1((name, bases, fields))?.cast_into()?.unbind())
    };
    Ok(class.get_or_try_init(py, make)?.bind(py).clone())
}
