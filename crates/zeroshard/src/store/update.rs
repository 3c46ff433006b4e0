//! Runs the kernels over the state: in place in memory, and a chunk at a time on disk.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use zeroshard_comm::Result;
use zeroshard_kernels::{Cpu, Dtype, FloatsMut, Moment, Precision, Shard, Squares, Step};

use super::buffer::Buffer;
use super::stream::{CHUNK, Chunk, OPERANDS, Scratch, Transfer};
use super::{GRAD, MASTER, Store, WEIGHT, chunks};

/// What a kernel does with one buffer.
#[derive(Clone, Copy)]
struct Operand {
    name: &'static str,
    reads: bool,
    writes: bool,
}

/// A kernel's operands for one parameter: the master, the gradient, two moments, and the 16-bit
/// weights, each unless it has no use for it.
type Operands = [Option<Operand>; OPERANDS];

impl Store {
    /// The squares of this rank's summed gradients of `params`.
    pub fn grad_squares(&mut self, params: &[usize]) -> Result<Squares> {
        let grad = Some(Operand { name: GRAD, reads: true, writes: false });
        let items = params.iter().map(|&param| (param, [None, grad, None, None, None]));
        let mut total = Squares::default();
        self.visit(items.collect(), |_, shard| {
            total = total.merge(Cpu::best().squares(shard.grad))
        })?;
        Ok(total)
    }

    /// Casts masters that a foreign optimizer has updated.
    pub fn cast_masters(&mut self, params: &[usize]) -> Result<()> {
        let items = params.iter().map(|&param| {
            let [master, .., weights] = self.operands(param, &[], true);
            (param, [master, None, None, None, weights])
        });
        self.visit(items.collect(), |_, shard| {
            if let Shard { master, weights: Some(weights), .. } = shard {
                Cpu::best().cast((&*master).into(), weights);
            }
        })
    }

    /// Advances Lamb's moments. Returns the squares of each piece and of its coming update.
    pub fn lamb_moments(&mut self, steps: &[(usize, Step)]) -> Result<Vec<[Squares; 2]>> {
        let mut sums = vec![[Squares::default(); 2]; steps.len()];
        self.visit(self.items(steps, false), |item, shard| {
            let squares = Cpu::best().lamb_moments(&steps[item].1, shard);
            sums[item] = [0, 1].map(|of| sums[item][of].merge(squares[of]));
        })?;
        Ok(sums)
    }

    pub fn update(&mut self, steps: &[(usize, Step)]) -> Result<()> {
        self.visit(self.items(steps, true), |item, shard| Cpu::best().update(&steps[item].1, shard))
    }

    /// Advances Muon's momentum.
    pub fn advance_momentum(&mut self, steps: &[(usize, Step)]) -> Result<()> {
        self.visit(self.items(steps, false), |item, shard| {
            Cpu::best().update(&steps[item].1, shard)
        })
    }

    /// Makes some `elements` of this rank's piece of a master `shrink * master - rate * update`.
    pub fn descend(
        &mut self,
        param: usize,
        elements: &Range<usize>,
        [shrink, rate]: [f32; 2],
        updates: &[f32],
    ) -> Result<()> {
        self.modify((param, self.resolve(param, MASTER)), elements, false, |part, bytes| {
            let masters = bytemuck::cast_slice_mut::<_, f32>(bytes).iter_mut();
            masters
                .zip(&updates[part])
                .for_each(|(master, u)| *master = *master * shrink - rate * u);
        })
    }

    fn items(&self, steps: &[(usize, Step)], updates: bool) -> Vec<(usize, Operands)> {
        let operands =
            |param, step: &Step| self.operands(param, step.hyper.rule.moments(), updates);
        steps.iter().map(|(param, step)| (*param, operands(*param, step))).collect()
    }

    /// Those of a kernel that advances `moments`, and if it `updates`, the weights too.
    fn operands(&self, param: usize, moments: &[&'static str], updates: bool) -> Operands {
        assert!(moments.len() <= 2, "a kernel's `Shard` has two moments");
        let master = self.resolve(param, MASTER);
        let operand = |name, reads, writes| Some(Operand { name, reads, writes });
        let moment = |index: usize| operand(*moments.get(index)?, true, true);
        let weights = operand(WEIGHT, false, true).filter(|_| updates && master != WEIGHT);
        [operand(master, true, updates), operand(GRAD, true, false), moment(0), moment(1), weights]
    }

    /// Shows `work` each listed piece, whole or in parts, with its position in the list.
    fn visit(
        &mut self,
        items: Vec<(usize, Operands)>,
        mut work: impl FnMut(usize, Shard<'_>),
    ) -> Result<()> {
        let names = items.iter().flat_map(|(_, operands)| operands.iter().flatten());
        names.into_iter().try_for_each(|operand| self.add(operand.name, |_| false))?;
        let streams = self.folders.iter().any(Option::is_some) && !items.is_empty();
        let parts = items.iter().enumerate().flat_map(|(item, (param, _))| {
            let most = if streams { CHUNK } else { usize::MAX / 2 };
            chunks(self.len(*param), most).map(move |elements| (item, elements))
        });
        let parts: Vec<_> =
            parts.map(|(item, elements)| self.chunk(item, &items[item], elements)).collect();
        let Self { buffers, stream, layout, .. } = self;
        let mut work = |chunk: &Chunk, scratch: Option<&mut Scratch<'_>>| {
            let dtype = layout.params[items[chunk.item].0].dtype;
            work(chunk.item, shard(buffers, chunk, (dtype, layout.moments), scratch));
        };
        if streams {
            return stream.run(parts, |chunk, scratch| work(chunk, Some(scratch)));
        }
        parts.iter().for_each(|chunk| work(chunk, None));
        Ok(())
    }

    fn chunk(
        &self,
        item: usize,
        (param, operands): &(usize, Operands),
        elements: Range<usize>,
    ) -> Chunk {
        let transfers = operands.map(|operand| {
            let Operand { name, reads, writes } = operand?;
            let bytes = self.bytes(*param, name, self.rank, &elements);
            let (file, bytes) =
                match self.buffers[name].on_disk(self.layout.places[*param].bucket, &bytes) {
                    Some((file, bytes)) => (Some(Arc::clone(file)), bytes),
                    None => (None, bytes),
                };
            Some(Transfer { name, file, bytes, reads, writes })
        });
        Chunk {
            item,
            start: self.layout.piece(*param, self.rank).range.start + elements.start,
            transfers,
        }
    }
}

/// The operands of `chunk`: in their buffers, or in `scratch` if they are on disk.
fn shard<'a>(
    buffers: &'a mut BTreeMap<&'static str, Buffer>,
    chunk: &Chunk,
    (dtype, precision): (Dtype, Precision),
    scratch: Option<&'a mut Scratch<'_>>,
) -> Shard<'a> {
    let mut memories: BTreeMap<_, _> =
        buffers.iter_mut().map(|(name, b)| (*name, &mut b.memory)).collect();
    let mut scratch = scratch.into_iter().flatten();
    let [master, grad, first, second, weights] = chunk.transfers.each_ref().map(|transfer| {
        let (copy, Transfer { name, file, bytes, .. }) = (scratch.next(), transfer.as_ref()?);
        Some(match file {
            Some(_) => &mut copy?[..bytes.len()],
            None => &mut memories.remove(name)?.bytes_mut()[bytes.clone()],
        })
    });
    let [master, grad] =
        [master, grad].map(|bytes| bytes.map(bytemuck::cast_slice_mut).unwrap_or_default());
    let moment = |operand: usize, bytes: Option<&'a mut [u8]>| {
        let name = chunk.transfers[operand].as_ref().map_or("", |transfer| transfer.name);
        Moment { format: precision.of(name), bytes: bytes.unwrap_or_default() }
    };
    Shard {
        start: chunk.start,
        master,
        grad,
        moments: [moment(2, first), moment(3, second)],
        weights: weights.map(|w| FloatsMut::new(dtype, w)),
    }
}
