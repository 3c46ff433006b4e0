//! Page-aligned, zeroed memory, private or shared between ranks.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use memmap2::{MmapOptions, MmapRaw, UncheckedAdvice};

use crate::error::{Doing, Result};

/// Memory that this rank may write. A page costs nothing until it is touched.
#[derive(Debug)]
pub struct Memory(Alias);

impl Memory {
    /// Private memory, in huge pages where the system offers them.
    pub fn zeroed(len: usize) -> Result<Self> {
        let map = MmapOptions::new().len(len).no_reserve_swap().map_anon();
        let map = map.doing(&format!("reserve {len} bytes of memory"))?;
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Ok(Self(Alias(Arc::new(map.into()))))
    }

    /// Makes forked processes, such as a loader's workers, find zeros here. Linux would copy pinned
    /// pages at every fork. Leaving them unmapped could let a child unmap what it has put there since.
    pub fn hide_from_forks(&self) {
        #[cfg(target_os = "linux")]
        // SAFETY: the range is this mapping, and the advice changes nothing in this process.
        let _ = unsafe {
            let advice = rustix::mm::Advice::LinuxWipeOnFork;
            rustix::mm::madvise(self.0.address().cast(), self.0.size(), advice)
        };
    }

    /// The part of a shared file that this rank alone writes.
    pub(crate) fn in_file(file: &File, range: Range<usize>) -> Result<Self> {
        let map = options(range).map_raw(file).doing("map shared memory")?;
        Ok(Self(Alias(Arc::new(map))))
    }

    /// The contents.
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the mapping lives as long as `self`. Other ranks only read it, and whoever writes
        // through an alias keeps clear of the owner's calls.
        unsafe { std::slice::from_raw_parts(self.0.address(), self.0.size()) }
    }

    /// The contents, to write.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `bytes`; `Memory` is not `Clone`, so `&mut self` excludes other slices.
        unsafe { std::slice::from_raw_parts_mut(self.0.address(), self.0.size()) }
    }

    /// The address, for a tensor library that views this memory.
    pub fn alias(&self) -> Alias {
        self.0.clone()
    }
}

/// The address of a [`Memory`], which stays mapped as long as any alias lives.
#[derive(Clone, Debug)]
pub struct Alias(Arc<MmapRaw>);

impl Alias {
    /// The first byte.
    pub fn address(&self) -> *mut u8 {
        self.0.as_mut_ptr()
    }

    /// The number of bytes.
    pub fn size(&self) -> usize {
        self.0.len()
    }

    /// Returns the pages of private memory from `start` on to the system. They then read as zeros.
    ///
    /// # Safety
    ///
    /// Nothing may be using those bytes, and `start` must be a multiple of the page size.
    pub unsafe fn discard_from(&self, start: usize) {
        let (advice, len) = (UncheckedAdvice::DontNeed, self.size().saturating_sub(start));
        if len > 0 {
            // SAFETY: the caller's promise.
            let _ = unsafe { self.0.unchecked_advise_range(advice, start, len) };
        }
    }
}

/// Another rank's shared [`Memory`], mapped read-only. Its owner may be writing to it, so no safe
/// function reads it.
#[derive(Debug)]
pub struct PeerMemory(MmapRaw);

impl PeerMemory {
    pub(crate) fn in_file(file: &File, range: Range<usize>) -> Result<Self> {
        options(range).map_raw_read_only(file).doing("map shared memory").map(Self)
    }

    /// Fills `target` from byte `start` on.
    ///
    /// # Safety
    ///
    /// A collective must separate the call from the owner's writes to those bytes.
    pub unsafe fn read(&self, start: usize, target: &mut [u8]) {
        let source = self.address(&(start..start + target.len()));
        // SAFETY: the range is mapped, and read-only, so `target` is not in it. The caller promises
        // that nothing writes to it.
        unsafe { std::ptr::copy_nonoverlapping(source, target.as_mut_ptr(), target.len()) }
    }

    /// The bytes in `range`, in place.
    ///
    /// # Safety
    ///
    /// The owner must not write to them while the result lives.
    pub(crate) unsafe fn bytes(&self, range: &Range<usize>) -> &[u8] {
        // SAFETY: the range is mapped as long as `self` lives, and the caller promises the rest.
        unsafe { std::slice::from_raw_parts(self.address(range), range.len()) }
    }

    pub(crate) fn address(&self, range: &Range<usize>) -> *const u8 {
        assert!(range.start <= range.end && range.end <= self.0.len(), "{range:?} is not mapped");
        self.0.as_ptr().wrapping_add(range.start)
    }
}

fn options(range: Range<usize>) -> MmapOptions {
    let mut options = MmapOptions::new();
    options.offset(range.start as u64).len(range.len());
    options
}
