//! Non-blocking MPI messages behind a safe type.
//!
//! The `mpi` crate's requests panic if they are dropped unfinished and ignore return codes, and a
//! wait with a deadline needs both, so this module uses the crate's raw bindings.

use std::ffi::{CStr, c_int};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::Range;

use mpi::ffi;
use mpi::raw::AsRaw;
use mpi::topology::{Communicator, SimpleCommunicator};

use crate::error::{Error, Result};
use crate::memory::{Alias, Memory};

/// A private communicator. Its owner's `&mut` keeps MPI calls one at a time.
pub(super) struct Wire(ManuallyDrop<SimpleCommunicator>);

/// A message on its way. Its memory stays mapped until it has finished, or else for good.
pub(super) struct Transfer {
    request: ffi::MPI_Request,
    memory: ManuallyDrop<Alias>,
}

// SAFETY: at `MPI_THREAD_SERIALIZED` any thread may use a handle, one at a time.
unsafe impl Send for Wire {}
// SAFETY: as for `Wire`, through which alone a transfer is used.
unsafe impl Send for Transfer {}

impl Wire {
    /// A copy of the world's communicator, on which errors are returned and not fatal.
    pub fn new(world: &SimpleCommunicator) -> Result<Self> {
        let copy = ManuallyDrop::new(world.duplicate());
        // SAFETY: both handles are valid.
        check(unsafe { ffi::MPI_Comm_set_errhandler(copy.as_raw(), ffi::RSMPI_ERRORS_RETURN) })?;
        Ok(Self(copy))
    }

    /// Starts to send `bytes` of `memory`.
    ///
    /// # Safety
    ///
    /// They must not be written until the transfer has finished.
    pub unsafe fn send(
        &mut self,
        to: usize,
        tag: c_int,
        memory: &Memory,
        bytes: Range<usize>,
    ) -> Result<Transfer> {
        let (bytes, comm) = (&memory.bytes()[bytes], self.0.as_raw());
        let (address, len, to) = (bytes.as_ptr().cast(), int(bytes.len())?, int(to)?);
        // SAFETY: the bytes lie in `memory`, which the transfer keeps mapped.
        Transfer::start(memory.alias(), |request| unsafe {
            ffi::MPI_Isend(address, len, ffi::RSMPI_UINT8_T, to, tag, comm, request)
        })
    }

    /// Starts to receive the next message of `from`, whatever its tag, into `memory`.
    ///
    /// # Safety
    ///
    /// It must not be used until the transfer has finished.
    pub unsafe fn receive(&mut self, from: usize, memory: &Alias) -> Result<Transfer> {
        let comm = self.0.as_raw();
        let (address, len, from) = (memory.address().cast(), int(memory.size())?, int(from)?);
        // SAFETY: the bytes are those of `memory`, which the transfer keeps mapped.
        Transfer::start(memory.clone(), |request| unsafe {
            let (byte, any) = (ffi::RSMPI_UINT8_T, ffi::RSMPI_ANY_TAG);
            ffi::MPI_Irecv(address, len, byte, from, any, comm, request)
        })
    }

    /// Lets MPI work. If the transfer in `slot` has finished, takes it out and returns its tag and
    /// length, which mean something only for a receive.
    pub fn poll(&mut self, slot: &mut Option<Transfer>) -> Result<Option<(c_int, usize)>> {
        let Some(transfer) = slot else { return Ok(None) };
        let (mut finished, mut len) = (0, 0);
        // SAFETY: a status is plain integers, and the request has not finished before.
        let status = unsafe {
            let mut status = std::mem::zeroed();
            check(ffi::MPI_Test(&mut transfer.request, &mut finished, &mut status))?;
            if finished == 0 {
                return Ok(None);
            }
            check(ffi::MPI_Get_count(&status, ffi::RSMPI_UINT8_T, &mut len))?;
            status
        };
        drop(slot.take().map(|transfer| ManuallyDrop::into_inner(transfer.memory)));
        Ok(Some((status.MPI_TAG, len.max(0) as usize)))
    }
}

impl Transfer {
    fn start(memory: Alias, call: impl FnOnce(*mut ffi::MPI_Request) -> c_int) -> Result<Self> {
        let mut request = MaybeUninit::uninit();
        check(call(request.as_mut_ptr()))?;
        // SAFETY: a call that succeeds writes the request.
        let request = unsafe { request.assume_init() };
        Ok(Self { request, memory: ManuallyDrop::new(memory) })
    }
}

fn int(number: usize) -> Result<c_int> {
    number.try_into().map_err(|_| {
        Error::Setup(format!("{number} is more than MPI can count; start fewer ranks"))
    })
}

fn check(code: c_int) -> Result<()> {
    if code == ffi::MPI_SUCCESS as c_int {
        return Ok(());
    }
    let (mut text, mut len) = ([0u8; ffi::MPI_MAX_ERROR_STRING as usize + 1], 0);
    // SAFETY: the buffer has the length that MPI asks for.
    unsafe { ffi::MPI_Error_string(code, text.as_mut_ptr().cast(), &mut len) };
    let text = CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy();
    Err(Error::Io("move bytes over MPI".into(), std::io::Error::other(text)))
}
