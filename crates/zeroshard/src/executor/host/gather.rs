//! Assembles whole weights from the owners' pieces.

use zeroshard_comm::Result;
use zeroshard_kernels::{Cpu, Fp8};

use super::{Host, Lease, Span, in_bytes};
use crate::layout::Bucket;
use crate::store::{Source, Store, WEIGHT, chunks};
use crate::sync::lock;

/// The form in which a bucket travels: as it is, or in FP8 with a scale for each parameter.
#[derive(Clone, Copy)]
struct Form<'a> {
    bucket: &'a Bucket,
    scales: Option<&'a [f32]>,
}

impl Form<'_> {
    /// The bytes of an element.
    fn size(self) -> usize {
        self.scales.map_or(self.bucket.dtype.size(), |_| 1)
    }

    /// Carries some weights of the bucket's `nth` parameter.
    fn carry(self, nth: usize, from: Source<'_>, to: &mut [u8]) -> Result<()> {
        let Some(scales) = self.scales else { return from.read(0, to) };
        from.in_parts(self.bucket.dtype, |at, part| {
            Cpu::best().quantize(part, scales[nth], Fp8::E4M3, &mut to[at..at + part.numel()]);
        })
    }
}

impl Host {
    /// Returns the bucket's weights if this rank is to `keep` them, in FP8 if there are `scales`.
    pub fn gather(
        &self,
        store: &Store,
        index: usize,
        scales: Option<&[f32]>,
        keep: bool,
    ) -> Result<Option<Lease>> {
        let form = Form { bucket: &store.layout.buckets[index], scales };
        let len = form.bucket.gathered_len * form.size();
        let mut lease = keep.then(|| self.pool.lease(len)).transpose()?;
        let target = lease.as_mut().map(Lease::bytes_mut);
        if !self.shares_memory && form.bucket.cut.is_some() {
            self.trade_pieces(store, form, target)?;
        } else if let Some(target) = target {
            self.copy_pieces(store, form, target)?;
        }
        Ok(lease)
    }

    /// Copies straight out of the owners' memory or files, without their help.
    fn copy_pieces(&self, store: &Store, form: Form<'_>, target: &mut [u8]) -> Result<()> {
        let (layout, bucket) = (&store.layout, form.bucket);
        let own = store.rank..store.rank + 1;
        let owners = if bucket.cut.is_some() { layout.mesh.group_of(store.rank) } else { own };
        for (nth, &param) in bucket.params.iter().enumerate() {
            let target = &mut target[layout.places[param].offset * form.size()..];
            for owner in owners.clone() {
                let elements = layout.piece(param, owner).range;
                let from = store.source_of(owner, (param, WEIGHT), &(0..elements.len()));
                form.carry(nth, from, &mut target[in_bytes(&elements, form.size())])?;
            }
        }
        Ok(())
    }

    /// Sends this rank's shard to all, and keeps what arrives if there is a `target`.
    fn trade_pieces(
        &self,
        store: &Store,
        form: Form<'_>,
        mut target: Option<&mut [u8]>,
    ) -> Result<()> {
        let (layout, bucket, size) = (&store.layout, form.bucket, form.size());
        let mut transport = lock(&self.transport);
        for chunk in chunks(bucket.shard_len, transport.outbox().len() / size) {
            let spans = |rank| {
                let span = |(nth, &param)| {
                    Some((nth, param, Span::of(&layout.piece(param, rank), &chunk)?))
                };
                bucket.params.iter().enumerate().filter_map(span).collect::<Vec<_>>()
            };
            for (nth, param, span) in spans(store.rank) {
                let from = store.source(param, WEIGHT, &span.in_piece);
                let to = &mut transport.outbox()[in_bytes(&span.in_chunk, size)];
                form.carry(nth, from, to)?;
            }
            transport.all_gather(chunk.len() * size)?;
            let Some(target) = target.as_deref_mut() else { continue };
            for owner in 0..layout.mesh.shard {
                for (_, param, span) in spans(owner) {
                    target[layout.places[param].offset * size..][in_bytes(&span.in_param, size)]
                        .copy_from_slice(&transport.inbox(owner)[in_bytes(&span.in_chunk, size)]);
                }
            }
        }
        Ok(())
    }

    /// Copies the other ranks' pieces into the buckets that the model computes on directly.
    pub fn publish(&mut self, store: &mut Store, buckets: &[usize]) -> Result<()> {
        self.pool.trim();
        let layout = std::sync::Arc::clone(&store.layout);
        let mut copied = false;
        for &index in buckets {
            let bucket = &layout.buckets[index];
            if !store.is_viewed(index) || bucket.cut.is_none() {
                continue;
            }
            copied = true;
            for owner in layout.mesh.group_of(store.rank) {
                for &param in &bucket.params {
                    // SAFETY: the ranks met after their writes, and pass the barrier before the next.
                    unsafe { store.fetch(param, owner) };
                }
            }
        }
        // The user may write to the model next, so the others must have finished reading.
        if copied { lock(&self.transport).barrier() } else { Ok(()) }
    }
}
