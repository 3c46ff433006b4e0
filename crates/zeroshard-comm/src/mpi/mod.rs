//! The transport between ranks on several machines: MPI.

mod lifetime;
mod peers;
mod wire;

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use self::lifetime::Started;
use self::peers::Peers;
use crate::error::{Error, Result};
use crate::memory::Memory;
use crate::transport::{Shared, Transport};

/// The most that a round carries for each rank, and for all ranks together. Both are far below
/// MPI's limit of 2^31 - 1 elements in a message.
const OUTBOX: usize = 2 << 20;
const INBOXES: usize = 32 << 20;
/// The least that a round carries for each pair of ranks, whatever those two say.
const LANE: usize = 1 << 10;

/// The ranks that `mpirun` or `srun` started. They stay connected until the process exits.
pub struct Mpi {
    rank: usize,
    peers: Arc<Mutex<Peers>>,
    outbox: Memory,
    /// Takes the outbox's place after a failed round, whose sends may still be reading.
    spare: Option<Memory>,
    /// By rank. This rank's is unused: its own bytes stay in the outbox.
    inboxes: Vec<Memory>,
    /// Where in the outbox the last round's bytes for this rank are.
    own: Range<usize>,
}

impl Mpi {
    /// Initialises MPI, which a process can do once, and waits up to `timeout` for the others to.
    pub fn connect(launched: usize, timeout: Duration) -> Result<Self> {
        let Started { rank, size, wire, keeper } = lifetime::initialize(timeout)?;
        if size != launched {
            return Err(Error::Setup(format!(
                "the launcher started {launched} ranks, but MPI sees {size}; use the mpirun of \
                 the MPI library that this program was built with, or `srun --mpi=pmix`"
            )));
        }
        let buffer = || Memory::zeroed(capacity(size));
        let inboxes = (0..size).map(|_| buffer()).collect::<Result<Vec<_>>>()?;
        let others = inboxes.iter().map(Memory::alias).enumerate().filter(|(to, _)| *to != rank);
        let peers = Arc::new(Mutex::new(Peers::new(wire, others.collect(), timeout)));
        lifetime::leave_at_exit(rank, Arc::clone(&peers), keeper)?;
        Ok(Self { rank, peers, outbox: buffer()?, spare: Some(buffer()?), inboxes, own: 0..0 })
    }

    fn peers(&self) -> MutexGuard<'_, Peers> {
        self.peers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn round(&mut self, part: impl Fn(usize) -> Range<usize>) -> Result<()> {
        // SAFETY: after an error the spare replaces the outbox, and every inbox reads as empty.
        let result = unsafe { self.peers().round(&self.outbox, &self.inboxes, &part) };
        self.own = if result.is_ok() { part(self.rank) } else { 0..0 };
        if let Some(spare) = self.spare.take_if(|_| result.is_err()) {
            self.outbox = spare;
        }
        result
    }
}

fn capacity(size: usize) -> usize {
    (INBOXES / size).min(OUTBOX).max(LANE * size).next_multiple_of(LANE)
}

impl Transport for Mpi {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.inboxes.len()
    }

    fn shares_memory(&self) -> bool {
        false
    }

    fn set_timeout(&mut self, timeout: Duration) {
        self.peers().timeout = timeout;
    }

    fn outbox(&mut self) -> &mut [u8] {
        self.outbox.bytes_mut()
    }

    fn all_gather(&mut self, len: usize) -> Result<()> {
        self.round(|_| 0..len)
    }

    fn all_to_all(&mut self, len: usize) -> Result<()> {
        self.round(|to| to * len..(to + 1) * len)
    }

    fn inbox(&self, source: usize) -> &[u8] {
        match source == self.rank {
            true => &self.outbox.bytes()[self.own.clone()],
            false => &self.inboxes[source].bytes()[..self.own.len()],
        }
    }

    fn share(&mut self, len: usize) -> Result<Shared> {
        Ok(Shared { own: Memory::zeroed(len)?, peers: Vec::new() })
    }

    fn has_failed(&self) -> bool {
        self.peers().has_failed()
    }

    fn abort(&mut self, message: &str) {
        let len = message.len().min(capacity(self.size()));
        let _ = self.peers().abort(&message.as_bytes()[..len]);
    }
}
