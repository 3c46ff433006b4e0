//! Files that Python moves tensors to and from.

use std::path::PathBuf;
use std::sync::Arc;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use zeroshard::frontend::Extent;
use zeroshard::frontend::comm::DiskFile;

use crate::memory::{Buffer, Pointer};
use crate::raise;

/// A part of a nameless file. It takes no lock, so an executor may use it while the engine waits.
#[pyclass(frozen, module = "zeroshard._core")]
pub struct Disk {
    file: Arc<DiskFile>,
    start: usize,
}

impl From<Extent> for Disk {
    fn from(Extent { file, bytes }: Extent) -> Self {
        Self { file, start: bytes.start }
    }
}

#[pymethods]
impl Disk {
    /// A new file in `folder`, which grows as it is written.
    #[new]
    fn new(folder: PathBuf) -> PyResult<Self> {
        let file = DiskFile::create(&folder, 0, &[]).map_err(|error| raise(error.into()))?;
        Ok(Self { file: Arc::new(file), start: 0 })
    }

    /// At least `size` bytes, from byte `start` on.
    fn read(&self, py: Python<'_>, start: usize, size: usize) -> PyResult<Buffer> {
        let mut words = vec![0u32; size.div_ceil(4)];
        let bytes = &mut bytemuck::cast_slice_mut(&mut words)[..size];
        py.detach(|| self.file.read(self.start + start, bytes))
            .map_err(|error| raise(error.into()))?;
        Ok(words.into())
    }

    fn write(&self, py: Python<'_>, start: usize, values: Pointer) -> PyResult<()> {
        py.detach(|| self.file.write(self.start + start, values.floats().bytes()))
            .map_err(|error| raise(error.into()))
    }
}

/// The tensors of a safetensors folder or file, in JSON.
#[pyfunction]
pub fn stored_tensors(py: Python<'_>, path: PathBuf) -> PyResult<String> {
    let tensors = py.detach(|| zeroshard::pretrained::tensors(&path)).map_err(raise)?;
    serde_json::to_string(&tensors).map_err(|error| PyValueError::new_err(error.to_string()))
}
