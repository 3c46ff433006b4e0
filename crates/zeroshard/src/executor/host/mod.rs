//! The host executor's collectives, over shared memory or MPI.

mod gather;
mod pool;
mod reduce;
mod trade;

use std::ops::Range;
use std::sync::Arc;

use zeroshard_comm::Result;

pub use self::pool::Lease;
use self::pool::Pool;
use self::reduce::Held;
use super::{Fault, SharedTransport};
use crate::layout::Piece;
use crate::store::Store;
use crate::sync::lock;

pub(super) struct Host {
    transport: SharedTransport,
    shares_memory: bool,
    pub pool: Pool,
    held: Option<Held>,
    /// The first gradient that a reduce found not to be finite.
    pub fault: Option<Fault>,
}

impl Host {
    /// Puts `store`, which is still unwritten, where the other ranks can read it.
    pub fn new(transport: &SharedTransport, store: &mut Store) -> Result<Self> {
        let pool = Pool::new(&store.layout)?;
        store.share(&mut **lock(transport))?;
        let (shares_memory, transport) = (lock(transport).shares_memory(), Arc::clone(transport));
        Ok(Self { transport, shares_memory, pool, held: None, fault: None })
    }
}

/// The part of a piece that one chunk carries.
struct Span {
    /// Its elements in the flattened parameter.
    in_param: Range<usize>,
    /// Its elements in the piece.
    in_piece: Range<usize>,
    /// Its elements in the chunk.
    in_chunk: Range<usize>,
}

impl Span {
    /// The part of `piece` that lies in `chunk`, a range of its shard.
    fn of(piece: &Piece, chunk: &Range<usize>) -> Option<Self> {
        let (start, end) =
            (piece.at.max(chunk.start), (piece.at + piece.range.len()).min(chunk.end));
        let from = |origin: usize, base: usize| base + start - origin..base + end - origin;
        (start < end).then(|| Self {
            in_param: from(piece.at, piece.range.start),
            in_piece: from(piece.at, 0),
            in_chunk: from(chunk.start, 0),
        })
    }
}

/// A range of elements of `size` bytes, in bytes.
fn in_bytes(range: &Range<usize>, size: usize) -> Range<usize> {
    range.start * size..range.end * size
}
