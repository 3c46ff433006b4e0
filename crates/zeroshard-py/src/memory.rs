//! Memory that crosses the border, in both directions.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use zeroshard::frontend::{Dtype, Floats, Lease, Region};

/// Rust's memory, which stays valid as long as this object lives.
#[pyclass(frozen, module = "zeroshard._core")]
pub struct Buffer {
    #[pyo3(get)]
    address: usize,
    #[pyo3(get)]
    size: usize,
    _owner: Box<dyn Send + Sync>,
}

impl From<Lease> for Buffer {
    fn from(lease: Lease) -> Self {
        Self {
            address: lease.address() as usize,
            size: lease.as_ref().len(),
            _owner: Box::new(lease),
        }
    }
}

impl From<Region> for Buffer {
    fn from(Region { memory, bytes }: Region) -> Self {
        Self {
            address: memory.address() as usize + bytes.start,
            size: bytes.len(),
            _owner: Box::new(memory),
        }
    }
}

impl<T: bytemuck::Pod + Send + Sync> From<Vec<T>> for Buffer {
    fn from(mut values: Vec<T>) -> Self {
        Self {
            address: values.as_mut_ptr() as usize,
            size: size_of_val(&values[..]),
            _owner: Box::new(values),
        }
    }
}

/// A contiguous CPU tensor's address, bytes and dtype. Python keeps the tensor alive and unchanged
/// until the task that it is passed to has ended.
#[derive(Clone, Copy, FromPyObject, IntoPyObject)]
pub struct Pointer(usize, usize, Format);

impl Pointer {
    pub fn to(floats: Floats<'_>) -> Self {
        Self(floats.bytes().as_ptr() as usize, floats.bytes().len(), Format(floats.dtype()))
    }

    pub fn floats(&self) -> Floats<'_> {
        let Self(address, size, Format(dtype)) = *self;
        if size == 0 {
            return Floats::new(dtype, &[]);
        }
        // SAFETY: the type's contract; `_tensors.pointer` is the only code that makes one.
        Floats::new(dtype, unsafe { std::slice::from_raw_parts(address as *const u8, size) })
    }
}

/// A dtype by its name in the config.
#[derive(Clone, Copy)]
pub struct Format(pub Dtype);

impl FromPyObject<'_, '_> for Format {
    type Error = PyErr;

    fn extract(name: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let name: &str = &name.extract::<String>()?;
        let known = [Dtype::F32, Dtype::Bf16, Dtype::F16]
            .into_iter()
            .find(|dtype| dtype.to_string() == name);
        known.map(Self).ok_or_else(|| PyValueError::new_err(format!("unknown dtype {name}")))
    }
}

impl<'py> IntoPyObject<'py> for Format {
    type Target = pyo3::types::PyString;
    type Output = Bound<'py, Self::Target>;
    type Error = std::convert::Infallible;

    fn into_pyobject(self, py: Python<'py>) -> Result<Self::Output, Self::Error> {
        self.0.to_string().into_pyobject(py)
    }
}
