//! Passes state on disk through a few fixed buffers. While one is updated, the next is read and the
//! last is written, each on a thread of its own.

use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::channel;

use zeroshard_comm::{DiskFile, Error, Memory, Result};

/// The most elements of a parameter that a buffer holds.
pub(super) const CHUNK: usize = 1 << 18;
/// The most operands that a kernel has.
pub(super) const OPERANDS: usize = 5;
const DEPTH: usize = 3;
const OPERAND_BYTES: usize = 4 * CHUNK;
/// The memory that all buffers take.
pub(crate) const STREAM_BYTES: usize = DEPTH * OPERANDS * OPERAND_BYTES;

/// Some elements of one parameter, in each operand of a kernel.
pub(super) struct Chunk {
    /// The parameter's position in the caller's list.
    pub item: usize,
    /// The place of the first element in the parameter.
    pub start: usize,
    pub transfers: [Option<Transfer>; OPERANDS],
}

/// Where one operand's `bytes` are: in `file`, or else in the memory of the buffer `name`.
pub(super) struct Transfer {
    pub name: &'static str,
    pub file: Option<Arc<DiskFile>>,
    pub bytes: Range<usize>,
    pub reads: bool,
    pub writes: bool,
}

/// One buffer, with a part for each operand.
pub(super) type Scratch<'a> = [&'a mut [u8]; OPERANDS];

pub(super) struct Stream(Memory);

impl Stream {
    pub fn new() -> Result<Self> {
        Memory::zeroed(STREAM_BYTES).map(Self)
    }

    /// One part of one buffer, for a transfer that overlaps with nothing.
    pub fn scratch(&mut self) -> &mut [u8] {
        &mut self.0.bytes_mut()[..OPERAND_BYTES]
    }

    /// Reads each chunk, shows it to `work` in order, and writes it. Chunks must not overlap.
    pub fn run(
        &mut self,
        chunks: Vec<Chunk>,
        mut work: impl FnMut(&Chunk, &mut Scratch<'_>),
    ) -> Result<()> {
        let (recycle, free) = channel::<Scratch<'_>>();
        for buffer in self.0.bytes_mut().chunks_mut(OPERANDS * OPERAND_BYTES) {
            let mut parts = buffer.chunks_mut(OPERAND_BYTES);
            let _ = recycle.send(std::array::from_fn(|_| parts.next().unwrap_or_default()));
        }
        let ((hand_over, filled), (finish, finished)) = (channel(), channel());
        // A thread that fails drops its ends of the channels, which stops the other two.
        let read = move || {
            for (chunk, mut scratch) in chunks.into_iter().zip(free) {
                for (transfer, copy) in chunk.transfers.iter().zip(&mut scratch) {
                    if let Some(Transfer { file: Some(file), bytes, reads: true, .. }) = transfer {
                        file.read(bytes.start, &mut copy[..bytes.len()])?;
                    }
                }
                let _ = hand_over.send((chunk, scratch));
            }
            Ok(())
        };
        let write = move || {
            for (chunk, scratch) in finished {
                let (chunk, scratch): (Chunk, Scratch<'_>) = (chunk, scratch);
                for (transfer, copy) in chunk.transfers.iter().zip(&scratch) {
                    if let Some(Transfer { file: Some(file), bytes, writes: true, .. }) = transfer {
                        file.write(bytes.start, &copy[..bytes.len()])?;
                    }
                }
                let _ = recycle.send(scratch);
            }
            Ok(())
        };
        std::thread::scope(|scope| {
            let refused = |error| Error::Io("start a thread for the disk".into(), error);
            let writer = std::thread::Builder::new().spawn_scoped(scope, write).map_err(refused)?;
            let reader = std::thread::Builder::new().spawn_scoped(scope, read).map_err(refused)?;
            for (chunk, mut scratch) in filled {
                work(&chunk, &mut scratch);
                let _ = finish.send((chunk, scratch));
            }
            drop(finish);
            [reader, writer].into_iter().try_for_each(|thread| {
                thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            })
        })
    }
}
