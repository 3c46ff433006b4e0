//! Passes state on disk through a few fixed buffers. While one is updated, the next is read and the
//! last is written, each on a thread of its own.

use std::ops::Range;
use std::sync::mpsc::channel;

use zeroshard_comm::{Error, Memory, Result};

use super::homes::{Extent, Lane};

/// The most elements of a parameter that a buffer holds.
pub(super) const CHUNK: usize = 1 << 18;
const DEPTH: usize = 3;
const LANE: usize = 4 * CHUNK;
const BUFFER: usize = Lane::ALL.len() * LANE;
/// The memory that all buffers take.
pub(crate) const STREAM_BYTES: usize = DEPTH * BUFFER;

/// Some elements of one parameter, and those of their lanes that are on disk.
pub(super) struct Chunk {
    /// The parameter's position in the caller's list.
    pub item: usize,
    pub elements: Range<usize>,
    pub reads: Vec<(Lane, Extent)>,
    pub writes: Vec<(Lane, Extent)>,
}

/// A buffer's room for each lane.
pub(super) type Rooms<'a> = [&'a mut [u8]; Lane::ALL.len()];

pub(super) struct Stream(Memory);

impl Stream {
    pub fn new() -> Result<Self> {
        Memory::zeroed(STREAM_BYTES).map(Self)
    }

    /// One lane of one buffer, for a transfer that overlaps with nothing.
    pub fn scratch(&mut self) -> &mut [u8] {
        &mut self.0.bytes_mut()[..LANE]
    }

    /// Reads each chunk, shows it to `work` in order, and writes it. Chunks must not overlap.
    pub fn run(
        &mut self,
        chunks: impl Iterator<Item = Chunk> + Send,
        mut work: impl FnMut(&Chunk, &mut Rooms<'_>),
    ) -> Result<()> {
        let (recycle, free) = channel::<Rooms<'_>>();
        for buffer in self.0.bytes_mut().chunks_mut(BUFFER) {
            let mut lanes = buffer.chunks_mut(LANE);
            let _ = recycle.send(std::array::from_fn(|_| lanes.next().unwrap_or_default()));
        }
        let ((hand_over, filled), (finish, finished)) = (channel(), channel());
        // A thread that fails drops its ends of the channels, which stops the other two.
        let read = move || {
            for (chunk, rooms) in chunks.zip(free) {
                for (lane, Extent { file, bytes }) in &chunk.reads {
                    file.read(bytes.start, &mut rooms[*lane as usize][..bytes.len()])?;
                }
                let _ = hand_over.send((chunk, rooms));
            }
            Ok(())
        };
        let write = move || {
            for (chunk, rooms) in finished {
                let (chunk, rooms): (Chunk, Rooms<'_>) = (chunk, rooms);
                for (lane, Extent { file, bytes }) in &chunk.writes {
                    file.write(bytes.start, &rooms[*lane as usize][..bytes.len()])?;
                }
                let _ = recycle.send(rooms);
            }
            Ok(())
        };
        std::thread::scope(|scope| {
            let refused = |error| Error::Io("start a thread for the disk".into(), error);
            let writer = std::thread::Builder::new().spawn_scoped(scope, write).map_err(refused)?;
            let reader = std::thread::Builder::new().spawn_scoped(scope, read).map_err(refused)?;
            for (chunk, mut rooms) in filled {
                work(&chunk, &mut rooms);
                let _ = finish.send((chunk, rooms));
            }
            drop(finish);
            [reader, writer].into_iter().try_for_each(|thread| {
                thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })
        })
    }
}
