//! Memory for gathered weights. The same pages serve unit after unit, so they fault only once.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use zeroshard_comm::{Alias, Memory, Result};

use crate::layout::{ALIGN, Layout};
use crate::sync::lock;

const HUGE_PAGE: usize = 2 << 20;

/// A first-fit allocator over reserved address space. Only the low addresses are ever touched.
pub(crate) struct Pool {
    arena: Alias,
    book: Arc<Mutex<Book>>,
}

#[derive(Default)]
struct Book {
    /// The start and end of each lease.
    leases: BTreeMap<usize, usize>,
    /// The highest end since the last trim.
    reach: usize,
    bytes: usize,
    peak: usize,
}

impl Pool {
    pub fn new(layout: &Layout) -> Result<Self> {
        let buckets = layout.buckets.iter();
        let model: usize =
            buckets.map(|bucket| bucket.gathered_len * bucket.dtype.size() + ALIGN).sum();
        Ok(Self { arena: Memory::zeroed(2 * model + HUGE_PAGE)?.alias(), book: Arc::default() })
    }

    pub fn lease(&self, len: usize) -> Result<Lease> {
        let taken = len.max(1).next_multiple_of(ALIGN);
        let mut book = lock(&self.book);
        let mut start = 0;
        for (&next, &end) in &book.leases {
            if start + taken <= next {
                break;
            }
            start = end;
        }
        if start + taken > self.arena.size() {
            // The user is keeping several copies of the model alive.
            return Ok(Lease { memory: Memory::zeroed(taken)?.alias(), range: 0..len, book: None });
        }
        book.leases.insert(start, start + taken);
        book.reach = book.reach.max(start + taken);
        book.bytes += len;
        book.peak = book.peak.max(book.bytes);
        let book = Some(Arc::clone(&self.book));
        Ok(Lease { memory: self.arena.clone(), range: start..start + len, book })
    }

    /// Returns to the system the pages that no lease has reached since the last trim.
    pub fn trim(&self) {
        let mut book = lock(&self.book);
        // SAFETY: every live lease ends at or below `reach`, and the lock keeps new ones out.
        unsafe { self.arena.discard_from(book.reach.next_multiple_of(HUGE_PAGE)) };
        book.reach = book.leases.last_key_value().map_or(0, |(_, &end)| end);
    }

    /// The bytes leased now, and at their peak.
    pub fn bytes(&self) -> [usize; 2] {
        let book = lock(&self.book);
        [book.bytes, book.peak]
    }
}

/// A gathered bucket. Its memory goes back to the pool when it is dropped.
pub struct Lease {
    memory: Alias,
    range: Range<usize>,
    book: Option<Arc<Mutex<Book>>>,
}

impl Lease {
    /// The first byte, for a tensor library that may also write there.
    pub fn address(&self) -> *mut u8 {
        self.memory.address().wrapping_add(self.range.start)
    }

    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the range lies in `memory`, and no other lease overlaps it.
        unsafe { std::slice::from_raw_parts_mut(self.address(), self.range.len()) }
    }
}

impl AsRef<[u8]> for Lease {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: as for `bytes_mut`.
        unsafe { std::slice::from_raw_parts(self.address(), self.range.len()) }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(book) = &self.book {
            let mut book = lock(book);
            book.leases.remove(&self.range.start);
            book.bytes -= self.range.len();
        }
    }
}
