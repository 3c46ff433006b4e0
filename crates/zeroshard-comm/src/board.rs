//! A note for each rank in shared memory, which the others can read even after its writer has died.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use crate::error::Result;
use crate::transport::{Shared, Transport};

/// The stamp, and the note's length.
const HEADER: usize = 16;

/// Each rank's note, and a stamp that starts as zero.
///
/// A writer changes its stamp before it changes the note, or any other memory that the stamp vouches
/// for. So what a reader has read is whole if the stamp is the same before and after.
pub struct Board(Shared);

impl Board {
    /// The most bytes in a note. Only those that are written take memory.
    pub const CAPACITY: usize = 1 << 30;

    /// Every rank must call it, and they must share memory.
    pub fn new(transport: &mut dyn Transport) -> Result<Self> {
        transport.share(HEADER + Self::CAPACITY).map(Self)
    }

    /// Sets this rank's stamp.
    pub fn set_stamp(&mut self, stamp: u64) {
        // SAFETY: the mapping is page-aligned, and its first word is only used as an atomic.
        unsafe { AtomicU64::from_ptr(self.0.own.alias().address().cast()) }.store(stamp, SeqCst);
        fence(SeqCst);
    }

    /// Replaces this rank's note.
    pub fn write(&mut self, note: &[u8]) {
        let (len, rest) = self.0.own.bytes_mut()[8..].split_at_mut(8);
        len.copy_from_slice(&(note.len() as u64).to_ne_bytes());
        rest[..note.len()].copy_from_slice(note);
    }

    /// Another rank's stamp.
    pub fn stamp(&self, rank: usize) -> Option<u64> {
        let address = self.0.peers[rank].as_ref()?.address(&(0..8));
        fence(SeqCst);
        // SAFETY: as for `set_stamp`. A relaxed load may read memory that is mapped read-only.
        let stamp = unsafe { &*address.cast::<AtomicU64>() }.load(Relaxed);
        fence(SeqCst);
        Some(stamp)
    }

    /// Another rank's note.
    pub fn read(&self, rank: usize) -> Option<Vec<u8>> {
        let (peer, mut len) = (self.0.peers[rank].as_ref()?, [0; 8]);
        // SAFETY: these are plain bytes, which the caller drops if the stamp has changed.
        unsafe {
            peer.read(8, &mut len);
            let mut note = vec![0; (u64::from_ne_bytes(len) as usize).min(Self::CAPACITY)];
            peer.read(HEADER, &mut note);
            Some(note)
        }
    }
}
