//! A checkpoint's model and values, for a process that has no engine.

use std::path::PathBuf;
use std::sync::Mutex;

use pyo3::prelude::*;
use zeroshard::checkpoint::{self, Checkpoint};
use zeroshard::frontend::lock;

use crate::checkpoint::{Tensor, Tensors, Values, tensor_out, tensors_out};
use crate::{Plain, raise};

#[pyclass(frozen, module = "zeroshard._core")]
pub struct Saved(Mutex<Checkpoint>);

#[pymethods]
impl Saved {
    #[new]
    fn new(py: Python<'_>, folder: PathBuf, tag: Option<String>) -> PyResult<Self> {
        let open =
            || Checkpoint::open(&checkpoint::find(&folder, tag.as_deref())?.unwrap_or(folder));
        py.detach(open).map(|checkpoint| Self(checkpoint.into())).map_err(raise)
    }

    /// The manifest's `stage`, `params` and `keys` are of use.
    fn manifest(&self, py: Python<'_>) -> Plain<checkpoint::Manifest> {
        py.detach(|| Plain(lock(&self.0).manifest.clone()))
    }

    fn weight(&self, py: Python<'_>, param: usize) -> PyResult<Tensor> {
        py.detach(|| lock(&self.0).weight(param)).map(tensor_out).map_err(raise)
    }

    fn buffers(&self, py: Python<'_>) -> PyResult<Tensors> {
        py.detach(|| lock(&self.0).buffers()).map(tensors_out).map_err(raise)
    }

    /// The front end's values, and the tensors in them.
    fn values(&self, py: Python<'_>) -> PyResult<(Values, Tensors)> {
        let read = || {
            let mut checkpoint = lock(&self.0);
            Ok((Plain(checkpoint.manifest.values.clone()), tensors_out(checkpoint.shared()?)))
        };
        py.detach(read).map_err(raise)
    }
}
