//! Sums the ranks' gradients onto their owners, in fp32 and in rank order.

use std::ops::Range;

use zeroshard_comm::{Memory, Result, Transport};
use zeroshard_kernels::{Cpu, Dtype, Floats, Term};

use super::homes::Lane;
use super::{Host, Shards, Span, in_bytes, rounds};
use crate::executor::{Fault, Gradient, Reduction, Sender, Summand};
use crate::layout::{ALIGN, Layout};
use crate::world::lock;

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
    pub(super) fn hold_gradient(
        &mut self,
        gradient: Gradient<'_>,
        weight: f32,
        fresh: bool,
    ) -> Result<()> {
        let held = match &mut self.held {
            Some(held) => held,
            none => none.insert(Held::new(&self.layout)?),
        };
        let sum = &mut held.sums.bytes_mut()[held.ranges[gradient.param].clone()];
        let terms = gradient.values.map(|values| Term { values, weight });
        Cpu::best().sum(bytemuck::cast_slice_mut(sum), terms.as_slice(), fresh);
        Ok(())
    }

    /// Streams the bucket through the transport a round at a time, so that a gradient is still in
    /// the cache when its owner adds it, and no buffer grows with the model.
    pub(super) fn reduce_bucket(
        &mut self,
        reduction: &Reduction,
        own: &[Gradient<'_>],
    ) -> Result<()> {
        let (layout, me) = (&self.layout, self.rank);
        let bucket = &layout.buckets[reduction.bucket];
        let summands = &reduction.summands;
        self.shards.activate(reduction.bucket)?;

        let dtype_of = |sender: &Sender| if sender.held { Dtype::F32 } else { bucket.dtype };
        let senders = summands.iter().flat_map(|summand| &summand.senders);
        let widest = senders.map(|sender| dtype_of(sender).size()).max().unwrap_or(1);
        let mine = summands.iter().map(|summand| {
            match (summand.senders.iter().find(|sender| sender.rank == me)?.held, &self.held) {
                (true, Some(Held { sums, ranges })) => {
                    Some(Floats::new(Dtype::F32, &sums.bytes()[ranges[summand.param].clone()]))
                }
                _ => own.iter().find(|gradient| gradient.param == summand.param)?.values,
            }
        });
        let mine: Vec<Option<Floats<'_>>> = mine.collect();

        // Where every rank owns everything, one lane serves them all. Over a network that costs each
        // rank a copy from every other, so there they each sum a part and then trade the sums.
        let split = bucket.cut.is_none() && self.peers.is_empty() && layout.ranks > 2;
        let scattered = bucket.cut.is_some() || split;
        let lanes = if scattered { layout.ranks } else { 1 };
        let parts = if split { layout.ranks } else { 1 };
        let mut transport = lock(&self.transport);
        let most = transport.outbox().len() / lanes / ALIGN * ALIGN / widest;
        for round in rounds(bucket.shard_len, most * parts) {
            let len = round.len().div_ceil(parts);
            let span = |param, rank| {
                let start = round.start + rank % parts * len;
                Span::of(&layout.piece(param, rank), &(start..round.end.min(start + len)))
            };
            let lane = (len * widest).next_multiple_of(ALIGN);
            let mut carries_any = false;
            for owner in 0..lanes {
                let outbox = &mut transport.outbox()[owner * lane..];
                let leaves = if scattered { owner != me } else { layout.ranks > 1 };
                for (summand, values) in summands.iter().zip(&mine) {
                    let Some(span) = span(summand.param, owner) else { continue };
                    carries_any = true;
                    if leaves && let Some(values) = values {
                        outbox[in_bytes(&span.in_round, values.dtype().size())]
                            .copy_from_slice(values.slice(span.in_param).bytes());
                    }
                }
            }
            match (carries_any, scattered) {
                (false, _) => continue,
                (true, true) => transport.all_to_all(lane)?,
                (true, false) => transport.all_gather(lane)?,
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
                                .slice(span.in_round.clone()),
                        };
                        Term { values: values.slice(part.clone()), weight: sender.factor }
                    });
                    let (sum, terms) = (bytemuck::cast_slice_mut(sum), terms.collect::<Vec<_>>());
                    if let Some(culprit) = Cpu::best().sum(sum, &terms, summand.fresh) {
                        let rank = summand.senders[culprit].rank;
                        let fault = Fault { param: summand.param, rank };
                        self.fault = self.fault.into_iter().chain([fault]).min();
                    }
                };
                let sums = (summand.param, Lane::Grads);
                self.shards.modify(sums, &span.in_piece, summand.fresh, add)?;
            }
            if split {
                let spans = |rank| {
                    let span =
                        |summand: &Summand| Some((summand.param, span(summand.param, rank)?));
                    summands.iter().filter_map(span).collect()
                };
                trade_sums(&mut **transport, &mut self.shards, len, spans)?;
            }
        }
        Ok(())
    }
}

/// Gives every rank the sums that each made of its own `spans`, which lie within `len` elements.
fn trade_sums(
    transport: &mut dyn Transport,
    shards: &mut Shards,
    len: usize,
    spans: impl Fn(usize) -> Vec<(usize, Span)>,
) -> Result<()> {
    let me = transport.rank();
    for (param, span) in spans(me) {
        let outbox = &mut transport.outbox()[in_bytes(&span.in_round, 4)];
        shards.source(param, Lane::Grads, &span.in_piece).copy_to(outbox)?;
    }
    transport.all_gather(4 * len)?;
    for rank in (0..transport.size()).filter(|&rank| rank != me) {
        for (param, span) in spans(rank) {
            let sums = &transport.inbox(rank)[in_bytes(&span.in_round, 4)];
            shards.modify((param, Lane::Grads), &span.in_piece, true, |part, own| {
                own.copy_from_slice(&sums[in_bytes(&part, 4)]);
            })?;
        }
    }
    Ok(())
}
