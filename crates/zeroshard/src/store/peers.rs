//! Putting buffers where the other ranks of a machine can read them, and reading theirs.

use std::ops::Range;

use zeroshard_comm::{Result, Transport};

use super::{GRAD, Source, Store, WEIGHT};

impl Store {
    /// Shares the weights, and for a rescue all but the gradients. Every rank must call it, before
    /// anything is written.
    pub fn share(&mut self, transport: &mut dyn Transport) -> Result<()> {
        let is_shared = |name: &str| name == WEIGHT || self.access.rescued && name != GRAD;
        for (_, buffer) in self.buffers.iter_mut().filter(|(name, _)| is_shared(name)) {
            let shared = transport.share(buffer.memory.bytes().len())?;
            (buffer.memory, buffer.peers) = (shared.own, shared.peers);
            if let Some(extent) = &buffer.extent {
                buffer.files = transport.share_files(&extent.file)?;
            }
        }
        Ok(())
    }

    /// Some `elements` of `rank`'s piece of `param`, to read. Another rank's buffer must be shared.
    pub fn source_of(
        &self,
        rank: usize,
        (param, name): (usize, &'static str),
        elements: &Range<usize>,
    ) -> Source<'_> {
        let (buffer, bytes) = (&self.buffers[name], self.bytes(param, name, rank, elements));
        match buffer.on_disk(self.layout.places[param].bucket, &bytes) {
            Some((own, bytes)) if rank == self.rank => Source::Disk(own, bytes),
            Some((_, bytes)) => Source::Disk(&buffer.files[rank], bytes),
            None if rank == self.rank => Source::Memory(&buffer.memory.bytes()[bytes]),
            None => Source::Peer(buffer.peers[rank].as_ref().expect("it is shared"), bytes),
        }
    }

    /// The same for a rescue. A weight that stays whole comes from this rank's own copy, which only
    /// this rank's script can have changed.
    pub fn source_for_rescue(
        &self,
        rank: usize,
        (param, name): (usize, &'static str),
        elements: &Range<usize>,
    ) -> Source<'_> {
        if name == WEIGHT && self.is_viewed(self.layout.places[param].bucket) {
            let bytes = self.bytes(param, name, rank, elements);
            return Source::Memory(&self.buffers[name].memory.bytes()[bytes]);
        }
        self.source_of(rank, (param, name), elements)
    }

    /// Copies `owner`'s piece of a weight that stays whole into this rank's copy.
    ///
    /// # Safety
    ///
    /// A collective must separate the call from the owner's writes.
    pub unsafe fn fetch(&mut self, param: usize, owner: usize) {
        let len = self.layout.piece(param, owner).range.len();
        let bytes = self.bytes(param, WEIGHT, owner, &(0..len));
        let buffer = self.buffers.get_mut(WEIGHT).expect("every store has weights");
        if let Some(Some(peer)) = buffer.peers.get(owner) {
            // SAFETY: the caller's promise.
            unsafe { peer.read(bytes.start, &mut buffer.memory.bytes_mut()[bytes]) };
        }
    }
}
