//! Runs the kernels over the shards: in place in memory, and a chunk at a time on disk.

use std::ops::Range;

use zeroshard_comm::{Memory, Result};
use zeroshard_kernels::{Cpu, Dtype, FloatsMut, Shard, Squares, Step};

use super::homes::{Homes, Lane};
use super::stream::{CHUNK, Chunk, Rooms};
use super::{Shards, rounds};

/// What a pass over a parameter reads and writes.
#[derive(Clone, Copy)]
enum Pass {
    /// Reads the gradient.
    Measure,
    /// Reads the master, and writes the 16-bit weights.
    Narrow,
    /// Reads the master, the gradient and this many moments, and writes the moments.
    Moments(usize),
    /// The same, and also writes the master and the 16-bit weights.
    Update(usize),
}

impl Pass {
    /// Whether the pass reads `lane` of a parameter in `dtype`, and whether it writes it.
    fn uses(self, lane: Lane, dtype: Dtype) -> [bool; 2] {
        let master = if dtype == Dtype::F32 { Lane::Weights } else { Lane::Masters };
        match (self, lane) {
            (Pass::Measure, _) => [lane == Lane::Grads, false],
            _ if lane == master => [true, matches!(self, Pass::Update(_))],
            (Pass::Narrow | Pass::Update(_), Lane::Weights) => [false, true],
            (Pass::Narrow, _) | (_, Lane::Weights | Lane::Masters) => [false; 2],
            (_, Lane::Grads) => [true, false],
            (Pass::Moments(count) | Pass::Update(count), _) => {
                [Lane::MOMENTS[..count].contains(&lane); 2]
            }
        }
    }
}

impl Shards {
    /// The squares of this rank's summed gradients of `params`.
    pub fn grad_squares(&mut self, params: &[usize]) -> Result<Squares> {
        let passes: Vec<_> = params.iter().map(|&param| (param, Pass::Measure)).collect();
        let mut total = Squares::default();
        self.visit(&passes, |_, shard| total = total.merge(Cpu::best().squares(shard.grad)))?;
        Ok(total)
    }

    /// Casts masters that another optimizer has updated.
    pub(crate) fn narrow(&mut self, params: impl Iterator<Item = usize>) -> Result<()> {
        let passes: Vec<_> = params.map(|param| (param, Pass::Narrow)).collect();
        self.visit(&passes, |_, shard| {
            if let Shard { master, narrow: Some(narrow), .. } = shard {
                Cpu::best().cast((&*master).into(), narrow);
            }
        })
    }

    /// Advances Lamb's moments. Returns the squares of each piece and of its coming update.
    pub(crate) fn lamb_moments(
        &mut self,
        steps: &[(usize, Step)],
    ) -> Result<Vec<(usize, [Squares; 2])>> {
        let mut sums: Vec<_> =
            steps.iter().map(|&(param, _)| (param, [Squares::default(); 2])).collect();
        self.visit(&passes(steps, Pass::Moments), |item, shard| {
            let squares = Cpu::best().lamb_moments(&steps[item].1, shard);
            sums[item].1 = [0, 1].map(|of| sums[item].1[of].merge(squares[of]));
        })?;
        Ok(sums)
    }

    pub(crate) fn update(&mut self, steps: &[(usize, Step)]) -> Result<()> {
        let passes = passes(steps, Pass::Update);
        self.visit(&passes, |item, shard| Cpu::best().update(&steps[item].1, shard))
    }

    /// Shows `work` each listed piece, whole or in parts, with its position in the list.
    fn visit(
        &mut self,
        passes: &[(usize, Pass)],
        mut work: impl FnMut(usize, Shard<'_>),
    ) -> Result<()> {
        let lens: Vec<usize> = passes.iter().map(|&(param, _)| self.len(param)).collect();
        let Self { homes, memories, stream, .. } = self;
        let homes = &*homes;
        if !homes.has_files() || passes.is_empty() {
            for (item, (&(param, _), len)) in passes.iter().zip(lens).enumerate() {
                work(item, shard(homes, memories, param, &(0..len), None));
            }
            return Ok(());
        }
        let chunks = lens.into_iter().enumerate().flat_map(|(item, len)| {
            rounds(len, CHUNK).map(move |elements| chunk(homes, item, passes[item], elements))
        });
        stream.run(chunks, |Chunk { item, elements, .. }, rooms| {
            work(*item, shard(homes, memories, passes[*item].0, elements, Some(rooms)));
        })
    }
}

fn passes(steps: &[(usize, Step)], pass: fn(usize) -> Pass) -> Vec<(usize, Pass)> {
    steps.iter().map(|(param, step)| (*param, pass(step.hyper.rule.moments().len()))).collect()
}

fn chunk(
    homes: &Homes,
    item: usize,
    (param, pass): (usize, Pass),
    elements: Range<usize>,
) -> Chunk {
    let (bucket, dtype) = (homes.layout.places[param].bucket, homes.layout.params[param].dtype);
    let [reads, writes] = [0, 1].map(|access| {
        let lanes = Lane::ALL.into_iter().filter(|&lane| pass.uses(lane, dtype)[access]);
        let extent = |lane| homes.extent(bucket, lane, homes.part(param, lane, &elements));
        lanes.filter_map(|lane| Some((lane, extent(lane)?))).collect()
    });
    Chunk { item, elements, reads, writes }
}

/// Some `elements` of `param` in every lane. Those of a lane on disk are in its room.
fn shard<'a>(
    homes: &Homes,
    memories: &'a mut [Memory; Lane::ALL.len()],
    param: usize,
    elements: &Range<usize>,
    rooms: Option<&'a mut Rooms<'_>>,
) -> Shard<'a> {
    let bucket = homes.layout.places[param].bucket;
    let (mut lanes, mut rooms) = (Lane::ALL.into_iter(), rooms.into_iter().flatten());
    let [weights, masters, grads, first, second] = memories.each_mut().map(|memory| {
        let lane = lanes.next().unwrap_or(Lane::Weights);
        let bytes = homes.part(param, lane, elements);
        match rooms.next().filter(|_| homes.file(bucket, lane).is_some()) {
            Some(room) => &mut room[..bytes.len()],
            None => &mut memory.bytes_mut()[bytes],
        }
    });
    let (master, narrow) = match homes.layout.params[param].dtype {
        Dtype::F32 => (weights, None),
        dtype => (masters, Some(FloatsMut::new(dtype, weights))),
    };
    let [master, grad, first, second] =
        [master, grads, first, second].map(bytemuck::cast_slice_mut);
    Shard { master, grad, moments: [first, second], narrow }
}
