//! The transport between ranks on one machine: anonymous shared memory.
//!
//! Nothing has a name in a file system, so a killed job leaves nothing behind and the size of
//! `/dev/shm` doesn't matter.

mod barrier;
pub(crate) mod os;
mod rendezvous;

use std::ops::Range;
use std::time::Duration;

use self::barrier::Barrier;
use self::rendezvous::Star;
use crate::disk::DiskFile;
use crate::error::{Error, Result};
use crate::job::{Job, check_size};
use crate::memory::{Memory, PeerMemory};
use crate::presence::Process;
use crate::transport::{Shared, Transport};

/// The least that a round carries for each rank. It is small enough to stay in the cache between
/// the sender's write and the receiver's read.
const OUTBOX: usize = 512 << 10;
/// The least that a round carries for each pair of ranks.
const LANE: usize = 32 << 10;
/// A multiple of every system's page size.
const PAGE: usize = 64 << 10;

/// The ranks of one job on one machine.
pub struct Shm {
    job: Job,
    star: Star,
    barrier: Barrier,
    /// Two outboxes for each rank, used in turn. A rank refills one only after the next round's
    /// barrier, which no rank reaches while it still reads.
    boxes: Shared,
    /// Which of the two is filled next.
    next_box: usize,
    /// Where in a rank's boxes the last round's bytes for this rank are.
    received: Range<usize>,
}

impl Shm {
    /// Meets the job's other ranks, waiting up to `timeout` for them to start.
    pub fn connect(job: Job, timeout: Duration) -> Result<Self> {
        Self::connect_watching(job, timeout, Vec::new())
    }

    /// The same, unless one of the ranks' `processes` ends first.
    pub fn connect_watching(job: Job, timeout: Duration, processes: Vec<Process>) -> Result<Self> {
        check_size(job.size)?;
        if job.rank >= job.size {
            return Err(Error::Setup(format!(
                "rank {} does not exist in a job of {} ranks; check RANK and WORLD_SIZE",
                job.rank, job.size
            )));
        }
        let mut star = Star::connect(job, timeout, &processes)?;
        let file = star.share_file(barrier::file_size(job.size))?;
        let barrier = Barrier::new(file, job, timeout, processes)?;
        let boxes = share(&mut star, job, 2 * OUTBOX.max(LANE * job.size))?;
        Ok(Self { job, star, barrier, boxes, next_box: 0, received: 0..0 })
    }

    fn capacity(&self) -> usize {
        self.boxes.own.bytes().len() / 2
    }

    fn round(&mut self, offset: usize, len: usize) -> Result<()> {
        // After a failed wait, nothing says that the others have stopped writing.
        self.received = 0..0;
        assert!(offset.saturating_add(len) <= self.capacity(), "a round must fit the outbox");
        self.barrier.wait()?;
        let start = self.next_box * self.capacity() + offset;
        self.received = start..start + len;
        self.next_box ^= 1;
        Ok(())
    }
}

fn share(star: &mut Star, job: Job, len: usize) -> Result<Shared> {
    if job.size == 1 {
        return Ok(Shared { own: Memory::zeroed(len)?, peers: vec![None] });
    }
    let stride = len.max(1).next_multiple_of(PAGE);
    let file = star.share_file(stride * job.size)?;
    let part = |rank: usize| rank * stride..rank * stride + len;
    let peer =
        |rank| (rank != job.rank).then(|| PeerMemory::in_file(&file, part(rank))).transpose();
    let peers = (0..job.size).map(peer).collect::<Result<_>>()?;
    Ok(Shared { own: Memory::in_file(&file, part(job.rank))?, peers })
}

impl Transport for Shm {
    fn rank(&self) -> usize {
        self.job.rank
    }

    fn size(&self) -> usize {
        self.job.size
    }

    fn shares_memory(&self) -> bool {
        true
    }

    fn set_timeout(&mut self, timeout: Duration) {
        self.barrier.timeout = timeout;
    }

    fn outbox(&mut self) -> &mut [u8] {
        let capacity = self.capacity();
        &mut self.boxes.own.bytes_mut()[self.next_box * capacity..][..capacity]
    }

    fn all_gather(&mut self, len: usize) -> Result<()> {
        self.round(0, len)
    }

    fn all_to_all(&mut self, len: usize) -> Result<()> {
        self.round(self.job.rank * len, len)
    }

    fn inbox(&self, source: usize) -> &[u8] {
        match &self.boxes.peers[source] {
            // SAFETY: the peer refills this box only after the next barrier, and this rank needs
            // `&mut self` to arrive there.
            Some(peer) => unsafe { peer.bytes(&self.received) },
            None => &self.boxes.own.bytes()[self.received.clone()],
        }
    }

    fn share(&mut self, len: usize) -> Result<Shared> {
        // The barrier names a missing rank; a blocked socket could not.
        self.barrier()?;
        share(&mut self.star, self.job, len)
    }

    fn share_files(&mut self, own: &DiskFile) -> Result<Vec<DiskFile>> {
        self.barrier()?;
        let files = self.star.trade_files(&own.file, self.job.size)?;
        Ok(files.into_iter().map(|file| own.sibling(file)).collect())
    }

    fn has_failed(&self) -> bool {
        self.barrier.check_abort().is_err()
    }

    fn gone(&self) -> Vec<usize> {
        self.barrier.gone()
    }

    fn abort(&mut self, message: &str) {
        self.barrier.abort(message);
    }
}
