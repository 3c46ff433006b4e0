//! Assembles whole weights from the owners' pieces.

use zeroshard_comm::Result;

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
            self.copy_pieces(index, target);
        }
        Ok(lease)
    }

    /// Copies straight out of the owners' memory, without their help.
    fn copy_pieces(&self, bucket: usize, target: &mut [u8]) {
        let (layout, bucket) = (&self.layout, &self.layout.buckets[bucket]);
        let owners = if bucket.cut.is_some() { 0..layout.ranks } else { self.rank..self.rank + 1 };
        for &param in &bucket.params {
            let target = &mut target[layout.places[param].offset * bucket.dtype.size()..];
            for owner in owners.clone() {
                let peer = self.peers.get(owner).and_then(Option::as_ref);
                let source = peer.map_or(self.shards.weights(), |peer| peer.bytes());
                target[in_bytes(&layout.piece(param, owner).range, bucket.dtype.size())]
                    .copy_from_slice(&source[self.shards.weight_bytes(param, owner)]);
            }
        }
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
                let piece = &self.shards.weights()[self.shards.weight_bytes(param, self.rank)];
                transport.outbox()[in_bytes(&span.in_round, size)]
                    .copy_from_slice(&piece[in_bytes(&span.in_piece, size)]);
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
            if !self.shards.is_viewed(index) || bucket.cut.is_none() {
                continue;
            }
            copied = true;
            for (owner, peer) in self.peers.iter().enumerate() {
                let Some(peer) = peer else { continue };
                for &param in &bucket.params {
                    let bytes = self.shards.weight_bytes(param, owner);
                    self.shards.weights_mut()[bytes.clone()].copy_from_slice(&peer.bytes()[bytes]);
                }
            }
        }
        // The user may write to the model next, so the others must have finished reading.
        if copied { lock(&self.transport).barrier() } else { Ok(()) }
    }
}
