//! Sums the ranks' gradients onto their owners, in fp32 and in rank order.

use std::ops::Range;

use zeroshard_comm::{Memory, Result, Transport};
use zeroshard_kernels::{Cpu, Dtype, Floats, Term};

use super::{Host, Span, in_bytes};
use crate::executor::{Fault, Gradient};
use crate::layout::{ALIGN, Layout};
use crate::schedule::{Hold, Reduction, Sender, Summand};
use crate::store::{GRAD, Store, chunks};
use crate::sync::lock;

/// This rank's own whole sums, for transports on which stages 0 and 1 reduce once a step.
pub(super) struct Held {
    sums: Memory,
    ranges: Vec<Range<usize>>,
}

impl Held {
    fn new(layout: &Layout) -> Result<Self> {
        let mut end = 0;
        let mut next = |numel: usize| {
            end += 4 * numel;
            end - 4 * numel..end
        };
        let ranges = layout.params.iter().map(|param| next(param.numel())).collect();
        Ok(Self { sums: Memory::zeroed(end.max(1))?, ranges })
    }
}

impl Host {
    pub fn hold(&mut self, layout: &Layout, hold: Hold, values: Floats<'_>) -> Result<()> {
        let held = match &mut self.held {
            Some(held) => held,
            none => none.insert(Held::new(layout)?),
        };
        let sum =
            bytemuck::cast_slice_mut(&mut held.sums.bytes_mut()[held.ranges[hold.param].clone()]);
        Cpu::best().sum(sum, &[Term { values, weight: hold.factor }], hold.fresh);
        Ok(())
    }

    /// Streams the bucket through the transport a chunk at a time, so that a gradient is still in
    /// the cache when its owner adds it, and no buffer grows with the model.
    pub fn reduce(
        &mut self,
        store: &mut Store,
        reduction: &Reduction,
        own: &[Gradient<'_>],
    ) -> Result<()> {
        let (layout, me) = (std::sync::Arc::clone(&store.layout), store.rank);
        let ranks = layout.mesh.size();
        let bucket = &layout.buckets[reduction.bucket];
        let summands = &reduction.summands;

        let dtype_of = |sender: &Sender| if sender.held { Dtype::F32 } else { bucket.dtype };
        let senders = summands.iter().flat_map(|summand| &summand.senders);
        let widest = senders.map(|sender| dtype_of(sender).size()).max().unwrap_or(1);
        let as_sender = |summand: &Summand| summand.senders.iter().find(|s| s.rank == me).copied();
        let mine = summands.iter().map(|summand| {
            match (as_sender(summand).filter(|_| summand.own)?.held, &self.held) {
                (true, Some(Held { sums, ranges })) => {
                    Some(Floats::new(Dtype::F32, &sums.bytes()[ranges[summand.param].clone()]))
                }
                _ => own
                    .iter()
                    .find(|gradient| gradient.param == summand.param)
                    .map(|gradient| gradient.values),
            }
        });
        let mine: Vec<Option<Floats<'_>>> = mine.collect();

        // Where every rank owns everything, one part of the outbox serves them all. Over a network that costs each
        // rank a copy from every other, so there they each sum a part and then trade the sums.
        let split = bucket.cut.is_none() && !self.shares_memory && ranks > 2;
        let scattered = bucket.cut.is_some() || split;
        let targets = if scattered { ranks } else { 1 };
        let parts = if split { ranks } else { 1 };
        let mut transport = lock(&self.transport);
        let most = transport.outbox().len() / targets / ALIGN * ALIGN / widest;
        for chunk in chunks(bucket.shard_len, most * parts) {
            let len = chunk.len().div_ceil(parts);
            let span = |param, rank| {
                let start = chunk.start + rank % parts * len;
                Span::of(&layout.piece(param, rank), &(start..chunk.end.min(start + len)))
            };
            let stride = (len * widest).next_multiple_of(ALIGN);
            let mut carries_any = false;
            for owner in 0..targets {
                let outbox = &mut transport.outbox()[owner * stride..];
                let leaves = if scattered { owner != me } else { ranks > 1 };
                for (summand, values) in summands.iter().zip(&mine) {
                    let Some(span) = span(summand.param, owner) else { continue };
                    carries_any = true;
                    let Some(sender) = as_sender(summand) else { continue };
                    let part = &mut outbox[in_bytes(&span.in_chunk, dtype_of(&sender).size())];
                    match values {
                        Some(values) if leaves => {
                            part.copy_from_slice(values.slice(span.in_param).bytes())
                        }
                        Some(_) => {}
                        None => part.fill(0),
                    }
                }
            }
            match (carries_any, scattered) {
                (false, _) => continue,
                (true, true) => transport.all_to_all(stride)?,
                (true, false) => transport.all_gather(stride)?,
            }
            for (summand, values) in summands.iter().zip(&mine) {
                let Some(span) = span(summand.param, me) else { continue };
                let add = |part: Range<usize>, sum: &mut [u8]| {
                    let terms = summand.senders.iter().map(|sender| {
                        let values = match values {
                            Some(values) if sender.rank == me => {
                                values.slice(span.in_param.clone())
                            }
                            _ => Floats::new(dtype_of(sender), transport.inbox(sender.rank))
                                .slice(span.in_chunk.clone()),
                        };
                        Term { values: values.slice(part.clone()), weight: sender.factor }
                    });
                    let (sum, terms) = (bytemuck::cast_slice_mut(sum), terms.collect::<Vec<_>>());
                    if let Some(culprit) = Cpu::best().sum(sum, &terms, summand.fresh) {
                        let rank = summand.senders[culprit].rank;
                        let fault = Fault { param: summand.param, rank: Some(rank) };
                        self.fault = self.fault.into_iter().chain([fault]).min();
                    }
                };
                let sums = (summand.param, GRAD);
                store.modify(sums, &span.in_piece, summand.fresh, add)?;
            }
            if split {
                let spans = |rank| {
                    let span =
                        |summand: &Summand| Some((summand.param, span(summand.param, rank)?));
                    summands.iter().filter_map(span).collect()
                };
                trade_sums(&mut **transport, store, len, spans)?;
            }
        }
        Ok(())
    }
}

/// Gives every rank the sums that each made of its own `spans`, which lie within `len` elements.
fn trade_sums(
    transport: &mut dyn Transport,
    store: &mut Store,
    len: usize,
    spans: impl Fn(usize) -> Vec<(usize, Span)>,
) -> Result<()> {
    let me = transport.rank();
    for (param, span) in spans(me) {
        let outbox = &mut transport.outbox()[in_bytes(&span.in_chunk, 4)];
        store.source(param, GRAD, &span.in_piece).read(0, outbox)?;
    }
    transport.all_gather(4 * len)?;
    for rank in (0..transport.size()).filter(|&rank| rank != me) {
        for (param, span) in spans(rank) {
            let sums = &transport.inbox(rank)[in_bytes(&span.in_chunk, 4)];
            store.modify((param, GRAD), &span.in_piece, true, |part, own| {
                own.copy_from_slice(&sums[in_bytes(&part, 4)]);
            })?;
        }
    }
    Ok(())
}
