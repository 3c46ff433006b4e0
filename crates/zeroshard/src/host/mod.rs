//! The host executor: buffers in host memory or on disk, our kernels, and a host transport.

mod gather;
mod homes;
mod pool;
mod reduce;
mod shards;
mod stream;
mod update;

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use zeroshard_comm::{DiskFile, PeerMemory, Result, Transport};
use zeroshard_kernels::{Floats, Squares};

pub use self::homes::{Extent, Homes};
pub use self::pool::Lease;
use self::pool::Pool;
use self::reduce::Held;
pub use self::shards::{Region, Shards};
pub(crate) use self::stream::STREAM_BYTES;
use crate::executor::{Executor, Fault, Gradient, Link, Reduction, Setup, Slot};
use crate::layout::{Layout, Piece};
use crate::world::lock;

type SharedTransport = Arc<Mutex<Box<dyn Transport>>>;

pub(crate) struct HostLink(SharedTransport);

impl HostLink {
    pub fn new(transport: Box<dyn Transport>) -> Self {
        Self(Arc::new(Mutex::new(transport)))
    }
}

impl Link for HostLink {
    fn name(&self) -> &'static str {
        if self.shares_memory() { "shm" } else { "mpi" }
    }

    fn shares_memory(&self) -> bool {
        lock(&self.0).shares_memory()
    }

    fn set_timeout(&mut self, timeout: Duration) {
        lock(&self.0).set_timeout(timeout);
    }

    fn exchange(&mut self, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        lock(&self.0).exchange(message)
    }

    fn abort(&mut self, message: &str) {
        lock(&self.0).abort(message);
    }

    fn executor(&mut self, setup: &Setup<'_>) -> Result<Box<dyn Executor>> {
        let mut peers = Vec::new();
        let shards = Shards::new(setup, |len| {
            let shared = lock(&self.0).share(len)?;
            peers = shared.peers;
            Ok(shared.own)
        })?;
        let weight_file = setup.homes.weight_file.as_ref();
        let files = weight_file.map(|own| lock(&self.0).share_files(own)).transpose()?;
        Ok(Box::new(Host {
            transport: Arc::clone(&self.0),
            layout: Arc::clone(setup.layout),
            rank: setup.rank,
            shards,
            peers,
            files: files.unwrap_or_default(),
            pool: Pool::new(setup.layout)?,
            held: None,
            fault: None,
        }))
    }
}

struct Host {
    transport: SharedTransport,
    layout: Arc<Layout>,
    rank: usize,
    shards: Shards,
    /// The other ranks' weights, laid out like this rank's. Empty if ranks share no memory.
    peers: Vec<Option<PeerMemory>>,
    /// Every rank's weights on disk. Empty if there are none, or ranks share no memory.
    files: Vec<DiskFile>,
    pool: Pool,
    held: Option<Held>,
    fault: Option<Fault>,
}

impl Executor for Host {
    fn gather(&mut self, bucket: usize, wants: bool) -> Result<Option<Lease>> {
        self.gather_bucket(bucket, None, wants)
    }

    fn gather_fp8(&mut self, bucket: usize, scales: &[f32], wants: bool) -> Result<Option<Lease>> {
        self.gather_bucket(bucket, Some(scales), wants)
    }

    fn amaxes(&mut self, params: &[usize]) -> Result<Vec<f32>> {
        params.iter().map(|&param| self.shards.amax(param)).collect()
    }

    fn hold(&mut self, gradient: Gradient<'_>, factor: f32, fresh: bool) -> Result<()> {
        self.hold_gradient(gradient, factor, fresh)
    }

    fn reduce(&mut self, reduction: &Reduction, own: &[Gradient<'_>]) -> Result<()> {
        self.reduce_bucket(reduction, own)
    }

    fn activate(&mut self, bucket: usize) -> Result<()> {
        self.shards.activate(bucket)
    }

    fn measure(&mut self, params: &[usize]) -> Result<(Squares, Option<Fault>)> {
        Ok((self.shards.grad_squares(params)?, self.fault.take()))
    }

    fn publish(&mut self, buckets: &[usize]) -> Result<()> {
        self.pool.trim();
        self.refresh_views(buckets)
    }

    fn read(&mut self, param: usize, slot: Slot) -> Result<Vec<f32>> {
        self.shards.read(param, slot)
    }

    fn write(&mut self, param: usize, slot: Slot, piece: Floats<'_>) -> Result<()> {
        self.shards.write(param, slot, piece)
    }

    fn shards(&mut self) -> Option<&mut Shards> {
        Some(&mut self.shards)
    }

    fn gathered_bytes(&self) -> [usize; 2] {
        self.pool.bytes()
    }
}

/// The part of a piece that one round carries.
struct Span {
    /// Its elements in the flattened parameter.
    in_param: Range<usize>,
    /// Its elements in the piece.
    in_piece: Range<usize>,
    /// Its elements in the round.
    in_round: Range<usize>,
}

impl Span {
    /// The part of `piece` that lies in `round`, a range of its shard.
    fn of(piece: &Piece, round: &Range<usize>) -> Option<Self> {
        let (start, end) =
            (piece.at.max(round.start), (piece.at + piece.range.len()).min(round.end));
        let from = |origin: usize, base: usize| base + start - origin..base + end - origin;
        (start < end).then(|| Self {
            in_param: from(piece.at, piece.range.start),
            in_piece: from(piece.at, 0),
            in_round: from(round.start, 0),
        })
    }
}

/// Cuts a shard of `len` elements into rounds of at most `most`.
fn rounds(len: usize, most: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(most).map(move |start| start..len.min(start + most))
}

/// A range of elements of `size` bytes, in bytes.
fn in_bytes(range: &Range<usize>, size: usize) -> Range<usize> {
    range.start * size..range.end * size
}
