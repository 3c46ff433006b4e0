//! Files for offloaded state. They have no name, so they end with the job however it ends.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use crate::error::{Error, Result};

/// The bytes that pass through a file between two sweeps of its pages from the system's cache.
/// The cache then holds about twice this: one window that is filling, and one on its way to disk.
const WINDOW: usize = 16 << 20;

/// A nameless file whose unwritten bytes are zero, and that keeps out of the page cache.
#[derive(Debug)]
pub struct DiskFile {
    pub(crate) file: File,
    folder: PathBuf,
    traffic: AtomicUsize,
    len: Mutex<usize>,
}

impl DiskFile {
    /// Makes an empty file in `folder`.
    pub fn create(folder: &Path) -> Result<Self> {
        let file = std::fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
        let file = file.map_err(|error| failure("create a file", folder, error))?;
        Ok(Self { file, folder: folder.to_owned(), traffic: 0.into(), len: 0.into() })
    }

    /// Adds `len` bytes, takes the disk space for the `reserved` ones of them, and returns where
    /// they are.
    pub fn append(&self, len: usize, reserved: &[Range<usize>]) -> Result<Range<usize>> {
        let mut end = self.len.lock().unwrap_or_else(PoisonError::into_inner);
        let (start, needed) = (*end, reserved.iter().map(Range::len).sum());
        let ranges: Vec<_> = reserved.iter().map(|r| start + r.start..start + r.end).collect();
        self.reserve(start + len, needed, &ranges)
            .map_err(|error| failure(&format!("reserve {needed} bytes"), &self.folder, error))?;
        *end = start + len;
        Ok(start..*end)
    }

    /// Gives the disk space of `bytes` back, where the file system can.
    pub fn discard(&self, bytes: &Range<usize>) {
        os::punch_hole(&self.file, bytes);
    }

    fn reserve(&self, len: usize, needed: usize, ranges: &[Range<usize>]) -> io::Result<()> {
        // An allocation that is bound to fail would fill the disk for everyone first.
        let space = rustix::fs::fstatvfs(&self.file)?;
        let free = space.f_bavail.saturating_mul(space.f_frsize);
        if space.f_blocks > 0 && needed as u64 > free {
            return Err(io::Error::new(ErrorKind::StorageFull, format!("{free} bytes are free")));
        }
        // Passing this limit is a signal, not an error.
        let limit = rustix::process::getrlimit(rustix::process::Resource::Fsize).current;
        if let Some(limit) = limit.filter(|&limit| len as u64 > limit) {
            let cause = format!("`ulimit -f` allows {limit} bytes");
            return Err(io::Error::new(ErrorKind::FileTooLarge, cause));
        }
        self.file.set_len(len as u64)?;
        let mut ranges = ranges.iter().filter(|range| !range.is_empty());
        ranges.try_for_each(|range| os::allocate(&self.file, range))
    }

    /// Another rank's file in the same folder.
    pub(crate) fn sibling(&self, file: File) -> Self {
        Self { file, folder: self.folder.clone(), traffic: 0.into(), len: 0.into() }
    }

    /// Fills `bytes` from byte `start` on.
    pub fn read(&self, start: usize, bytes: &mut [u8]) -> Result<()> {
        (start..).step_by(WINDOW).zip(bytes.chunks_mut(WINDOW)).try_for_each(|(at, part)| {
            let read = self.file.read_exact_at(part, at as u64);
            read.and_then(|()| self.count(part.len()))
                .map_err(|error| failure("read offloaded state", &self.folder, error))
        })
    }

    /// Writes `bytes` from byte `start` on. They go to the disk in the background.
    pub fn write(&self, start: usize, bytes: &[u8]) -> Result<()> {
        (start..).step_by(WINDOW).zip(bytes.chunks(WINDOW)).try_for_each(|(at, part)| {
            let written = self.file.write_all_at(part, at as u64);
            written
                .and_then(|()| self.count(part.len()))
                .map_err(|error| failure("write offloaded state", &self.folder, error))
        })
    }

    fn count(&self, len: usize) -> io::Result<()> {
        let before = self.traffic.fetch_add(len, Relaxed);
        if before % WINDOW + len >= WINDOW { os::sweep(&self.file) } else { Ok(()) }
    }
}

fn failure(action: &str, folder: &Path, error: io::Error) -> Error {
    let remedy = match error.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => {
            "free some space, or set nvme_path to a larger disk"
        }
        ErrorKind::FileTooLarge => "raise the limit on a file's size, or use more ranks",
        _ => "set nvme_path to a writable folder on a working disk",
    };
    let cause = io::Error::new(error.kind(), format!("{error}; {remedy}"));
    Error::Io(format!("{action} in {}", folder.display()), cause)
}

#[cfg(target_os = "linux")]
mod os {
    use std::fs::File;
    use std::io;
    use std::ops::Range;
    use std::os::fd::AsRawFd;

    use rustix::fs::{Advice, FallocateFlags, fadvise, fallocate};
    use rustix::io::{Errno, retry_on_intr};

    pub fn allocate(file: &File, range: &Range<usize>) -> io::Result<()> {
        let (start, len) = (range.start as u64, range.len() as u64);
        match retry_on_intr(|| fallocate(file, FallocateFlags::empty(), start, len)) {
            // On such a file system, the check of the free space is all that can be done.
            Err(Errno::OPNOTSUPP) => Ok(()),
            result => Ok(result?),
        }
    }

    pub fn punch_hole(file: &File, range: &Range<usize>) {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let _ = fallocate(file, flags, range.start as u64, range.len() as u64);
    }

    /// Waits for the writes that the last sweep started, drops all clean pages, and starts writing
    /// the others.
    pub fn sweep(file: &File) -> io::Result<()> {
        let flags = libc::SYNC_FILE_RANGE_WAIT_BEFORE;
        // SAFETY: the descriptor is open, and the call takes no pointer.
        if unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, flags) } != 0 {
            // Sandboxes lack the call. If the disk is at fault, the error is passed on.
            let error = io::Error::last_os_error();
            if !matches!(error.raw_os_error(), Some(libc::ENOSYS | libc::EPERM)) {
                return Err(error);
            }
            file.sync_data()?;
        }
        Ok(fadvise(file, 0, None, Advice::DontNeed)?)
    }
}

#[cfg(not(target_os = "linux"))]
mod os {
    use std::fs::File;
    use std::io;
    use std::ops::Range;

    pub fn allocate(_: &File, _: &Range<usize>) -> io::Result<()> {
        Ok(())
    }

    pub fn punch_hole(_: &File, _: &Range<usize>) {}

    /// Clean pages are the system's to reclaim.
    pub fn sweep(file: &File) -> io::Result<()> {
        file.sync_data()
    }
}
