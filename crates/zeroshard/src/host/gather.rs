//! Assembles whole weights from the owners' pieces.

use zeroshard_comm::Result;

use super::homes::Lane;
use super::{Host, Lease, Span, in_bytes, rounds};
use crate::world::lock;

impl Host {
    pub(super) fn gather_bucket(&mut self, index: usize, wants: bool) -> Result<Option<Lease>> {
        let bucket = &self.layout.buckets[index];
        let len = bucket.gathered_len * bucket.dtype.size();
        let mut lease = wants.then(|| self.pool.lease(len)).transpose()?;
        let target = lease.as_mut().map(Lease::bytes_mut);
        if self.peers.is_empty() && bucket.cut.is_some() {
            self.trade_pieces(index, target)?;
        } else if let Some(target) = target {
            self.copy_pieces(index, target)?;
        }
        Ok(lease)
    }

    /// Copies straight out of the owners' memory or files, without their help.
    fn copy_pieces(&self, bucket: usize, target: &mut [u8]) -> Result<()> {
        let (layout, bucket) = (&self.layout, &self.layout.buckets[bucket]);
        let owners = if bucket.cut.is_some() { 0..layout.ranks } else { self.rank..self.rank + 1 };
        for &param in &bucket.params {
            let target = &mut target[layout.places[param].offset * bucket.dtype.size()..];
            for owner in owners.clone() {
                let elements = layout.piece(param, owner).range;
                let target = &mut target[in_bytes(&elements, bucket.dtype.size())];
                let bytes = self.shards.homes.piece(param, Lane::Weights, owner);
                let file = self.files.get(owner).filter(|_| !bucket.kept);
                match (file, self.peers.get(owner).and_then(Option::as_ref)) {
                    (Some(file), _) => file.read(bytes.start, target)?,
                    (None, Some(peer)) => target.copy_from_slice(&peer.bytes()[bytes]),
                    (None, None) => {
                        self.shards.copy_out(param, Lane::Weights, &(0..elements.len()), target)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Sends this rank's shard to all, and keeps what arrives if there is a `target`.
    fn trade_pieces(&self, bucket: usize, mut target: Option<&mut [u8]>) -> Result<()> {
        let (layout, bucket) = (&self.layout, &self.layout.buckets[bucket]);
        let size = bucket.dtype.size();
        let mut transport = lock(&self.transport);
        for round in rounds(bucket.shard_len, transport.outbox().len() / size) {
            let spans = |rank| {
                let span =
                    |&param: &usize| Some((param, Span::of(&layout.piece(param, rank), &round)?));
                bucket.params.iter().filter_map(span).collect::<Vec<_>>()
            };
            for (param, span) in spans(self.rank) {
                let outbox = &mut transport.outbox()[in_bytes(&span.in_round, size)];
                self.shards.copy_out(param, Lane::Weights, &span.in_piece, outbox)?;
            }
            transport.all_gather(round.len() * size)?;
            let Some(target) = target.as_deref_mut() else { continue };
            for owner in 0..layout.ranks {
                for (param, span) in spans(owner) {
                    target[layout.places[param].offset * size..][in_bytes(&span.in_param, size)]
                        .copy_from_slice(&transport.inbox(owner)[in_bytes(&span.in_round, size)]);
                }
            }
        }
        Ok(())
    }

    /// Copies the other ranks' pieces into the buckets that the model computes on directly.
    pub(super) fn refresh_views(&mut self, buckets: &[usize]) -> Result<()> {
        let mut copied = false;
        for &index in buckets {
            let bucket = &self.layout.buckets[index];
            if !self.shards.homes.is_viewed(index) || bucket.cut.is_none() {
                continue;
            }
            copied = true;
            for (owner, peer) in self.peers.iter().enumerate() {
                let Some(peer) = peer else { continue };
                for &param in &bucket.params {
                    let bytes = self.shards.homes.piece(param, Lane::Weights, owner);
                    self.shards.weights_mut()[bytes.clone()].copy_from_slice(&peer.bytes()[bytes]);
                }
            }
        }
        // The user may write to the model next, so the others must have finished reading.
        if copied { lock(&self.transport).barrier() } else { Ok(()) }
    }
}
