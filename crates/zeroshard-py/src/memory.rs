//! Memory that crosses the border, in both directions. It stays valid as long as its object lives.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;

use pyo3::exceptions::PyValueError;
use pyo3::ffi;
use pyo3::prelude::*;
use zeroshard::frontend::comm::DiskFile;
use zeroshard::frontend::{Dtype, Floats, Lease, Region};

use crate::raise;

/// Rust's memory.
#[pyclass(frozen, module = "zeroshard._core")]
pub struct Buffer {
    #[pyo3(get)]
    address: usize,
    #[pyo3(get)]
    size: usize,
    _owner: Box<dyn Send + Sync>,
}

impl Buffer {
    fn new(address: *mut u8, size: usize, owner: impl Send + Sync + 'static) -> Self {
        Self { address: address as usize, size, _owner: Box::new(owner) }
    }
}

impl From<Lease> for Buffer {
    fn from(lease: Lease) -> Self {
        Self::new(lease.address(), lease.as_ref().len(), lease)
    }
}

impl<T: bytemuck::Pod + Send + Sync> From<Vec<T>> for Buffer {
    fn from(mut values: Vec<T>) -> Self {
        Self::new(values.as_mut_ptr().cast(), size_of_val(&values[..]), values)
    }
}

/// A copy that comes from a capsule, and goes to Python as a [`Buffer`].
pub struct Bytes(pub Vec<u8>);

impl FromPyObject<'_, '_> for Bytes {
    type Error = PyErr;

    fn extract(capsule: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        Ok(Self(HostTensor::extract(capsule)?.as_ref().to_vec()))
    }
}

impl<'py> IntoPyObject<'py> for Bytes {
    type Target = Buffer;
    type Output = Bound<'py, Buffer>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        Bound::new(py, Buffer::from(self.0))
    }
}

/// Some state on the host.
#[derive(IntoPyObject)]
pub enum Stored {
    InMemory(Buffer),
    OnDisk(Disk),
}

impl From<Region> for Stored {
    fn from(region: Region) -> Self {
        match region {
            Region::Memory(memory, bytes) => Self::InMemory(Buffer::new(
                memory.address().wrapping_add(bytes.start),
                bytes.len(),
                memory,
            )),
            Region::Disk(file, bytes) => Self::OnDisk(Disk(file, bytes)),
        }
    }
}

/// A part of a file. It takes no lock, so an executor may use it while the engine waits.
#[pyclass(frozen, module = "zeroshard._core")]
pub struct Disk(Arc<DiskFile>, Range<usize>);

#[pymethods]
impl Disk {
    /// At least `size` bytes, from byte `start` on.
    fn read(&self, py: Python<'_>, start: usize, size: usize) -> PyResult<Buffer> {
        let mut words = vec![0u32; size.div_ceil(4)];
        let bytes = &mut bytemuck::cast_slice_mut(&mut words)[..size];
        py.detach(|| self.0.read(self.1.start + start, bytes))
            .map_err(|error| raise(error.into()))?;
        Ok(words.into())
    }

    fn write(&self, py: Python<'_>, start: usize, values: HostTensor) -> PyResult<()> {
        py.detach(|| self.0.write(self.1.start + start, values.as_ref()))
            .map_err(|error| raise(error.into()))
    }
}

/// A contiguous CPU tensor, taken over from a DLPack capsule.
pub struct HostTensor {
    address: usize,
    size: usize,
    dtype: Option<Dtype>,
    /// A capsule that nothing else can reach. Python frees the tensor with it.
    _owner: Py<PyAny>,
}

/// The start of what a capsule named `dltensor` points to.
#[repr(C)]
struct DlTensor {
    data: *mut c_void,
    device: [i32; 2],
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

impl FromPyObject<'_, '_> for HostTensor {
    type Error = PyErr;

    fn extract(capsule: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        const CPU: i32 = 1;
        let (py, capsule, name) = (capsule.py(), capsule.as_ptr(), c"dltensor".as_ptr());
        // SAFETY: the GIL is held, and the first call fails for anything but a capsule of that name.
        // By DLPack's rules it then points to a live `DlTensor`, whose `shape`, and `strides` unless
        // it is null, have `ndim` elements. Renaming the capsule takes the tensor over.
        unsafe {
            let pointer = ffi::PyCapsule_GetPointer(capsule, name);
            let tensor = pointer.cast::<DlTensor>().as_ref().ok_or_else(|| PyErr::fetch(py))?;
            let size = usize::from(tensor.bits / 8);
            let address = tensor.data as usize + tensor.byte_offset as usize;
            let is_flat = tensor.ndim == 1
                && (tensor.strides.as_ref().is_none_or(|&s| s == 1) || *tensor.shape < 2);
            if !is_flat
                || tensor.device[0] != CPU
                || tensor.lanes != 1
                || !address.is_multiple_of(size)
                || (tensor.data.is_null() && *tensor.shape != 0)
            {
                return Err(PyValueError::new_err("Rust reads only flat, aligned CPU storage"));
            }
            let dtype = match (tensor.code, tensor.bits) {
                (2, 32) => Some(Dtype::F32),
                (2, 16) => Some(Dtype::F16),
                (1, 8) => Some(Dtype::Byte),
                (4, 16) => Some(Dtype::Bf16),
                _ => None,
            };
            let owner = ffi::PyCapsule_New(pointer, name, ffi::PyCapsule_GetDestructor(capsule));
            let _owner = Bound::from_owned_ptr_or_err(py, owner)?.unbind();
            ffi::PyCapsule_SetName(capsule, c"used_dltensor".as_ptr());
            Ok(Self { address, size: size * *tensor.shape as usize, dtype, _owner })
        }
    }
}

impl AsRef<[u8]> for HostTensor {
    fn as_ref(&self) -> &[u8] {
        if self.size == 0 {
            return &[];
        }
        // SAFETY: only `extract` makes one, from the tensor's own address and size, and `_owner`
        // keeps the tensor alive.
        unsafe { std::slice::from_raw_parts(self.address as *const u8, self.size) }
    }
}

impl HostTensor {
    pub fn floats(&self) -> zeroshard::Result<Floats<'_>> {
        let refusal = || zeroshard::Error::Usage("only fp32, bf16 and fp16 can train".into());
        Ok(Floats::new(self.dtype.ok_or_else(refusal)?, self.as_ref()))
    }
}
