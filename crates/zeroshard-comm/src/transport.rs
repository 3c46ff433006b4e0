//! The few collectives that every host transport offers, and the ones built from them.

use std::time::Duration;

use crate::disk::DiskFile;
use crate::error::Result;
use crate::exchange::Exchange;
use crate::memory::{Memory, PeerMemory};

/// Memory that each rank writes its own part of and that all can read.
#[derive(Debug)]
pub struct Shared {
    /// This rank's part.
    pub own: Memory,
    /// Every rank's part, by rank; `None` for this rank. Empty if ranks share no memory.
    pub peers: Vec<Option<PeerMemory>>,
}

/// Moves bytes between ranks, a bounded amount at a time.
///
/// A round is: fill the [outbox](Self::outbox), call one collective, read the
/// [inboxes](Self::inbox). All ranks must make the same collective calls with the same sizes.
pub trait Transport: Send {
    /// This rank, from 0.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn size(&self) -> usize;

    /// Whether ranks can read each other's [`Shared`] memory.
    fn shares_memory(&self) -> bool;

    /// Sets how long a collective waits for the other ranks.
    fn set_timeout(&mut self, timeout: Duration);

    /// What this rank sends in the next round. Its length is the same on every rank.
    fn outbox(&mut self) -> &mut [u8];

    /// Sends the first `len` bytes of the outbox to every rank.
    fn all_gather(&mut self, len: usize) -> Result<()>;

    /// Sends the `r`-th `len` bytes of the outbox to rank `r`.
    fn all_to_all(&mut self, len: usize) -> Result<()>;

    /// What `source` sent to this rank in the last round.
    fn inbox(&self, source: usize) -> &[u8];

    /// Allocates `len` zeroed bytes for each rank.
    fn share(&mut self, len: usize) -> Result<Shared>;

    /// Gives every rank's file to every rank, to read. Empty if ranks share no memory.
    fn share_files(&mut self, _own: &DiskFile) -> Result<Vec<DiskFile>> {
        Ok(Vec::new())
    }

    /// Tells the other ranks, as far as possible, that this one gives up and why.
    fn abort(&mut self, message: &str);

    /// Whether this rank has heard that one gave up.
    fn has_failed(&self) -> bool;

    /// The ranks that are known to have ended.
    fn gone(&self) -> Vec<usize> {
        Vec::new()
    }

    /// Waits for every rank.
    fn barrier(&mut self) -> Result<()> {
        self.all_gather(0)
    }

    /// Gives every rank's message to every rank. Messages may differ in length.
    fn exchange(&mut self, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        let mut exchange = Exchange::new(message, self.size(), self.outbox().len());
        while let Some(part) = exchange.next_part() {
            self.outbox()[..part.len()].copy_from_slice(&part);
            self.all_gather(part.len())?;
            (0..self.size()).for_each(|source| exchange.receive(source, self.inbox(source)));
        }
        Ok(exchange.messages)
    }
}
