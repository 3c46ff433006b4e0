//! Random programs of one rank, and the wants that a front end would make of them.

use std::collections::BTreeSet;
use std::sync::Arc;

use proptest::prelude::*;
use zeroshard_kernels::Dtype;

use super::{Call, JOIN, Offer, STEP, Want};
use crate::arrivals::Arrivals;
use crate::config::{Config, Settings};
use crate::layout::Layout;
use crate::model::Param;
use crate::residency::{Phase, Residency};
use crate::window::{Pass, Share, Weight, Window};

pub const PARAMS_IN_UNIT: usize = 3;
const NUMEL: usize = 16;

/// What all ranks have in common.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub depth: usize,
    pub accumulation: usize,
    /// The units that fit the prefetch budget.
    pub prefetch: usize,
    /// Whether gathers need no agreement.
    pub shares_memory: bool,
    /// Whether engine 1 is trained too, and not a frozen reference. Then no rank joins early.
    pub both_trained: bool,
}

/// What one engine does with one micro-batch.
#[derive(Clone, Debug)]
pub struct Batch {
    /// The units of the forward pass, in order of use.
    pub forward: Vec<usize>,
    /// The parameters of each backward pass, in the order that their gradients arrive.
    pub backwards: Vec<Vec<usize>>,
}

/// A rank's micro-batches, for engines 0 and 1.
pub type Program = Vec<[Batch; 2]>;

/// Up to 8 programs. If `ordered` they only skip units, and otherwise also repeat and reorder them.
pub fn jobs(depth: usize, ordered: bool) -> impl Strategy<Value = (Shape, Vec<Program>)> {
    // With two trained engines, a rank that skips one's backward gets ahead in the other's. The
    // rule can't know which engine comes first, so it promises no order there.
    let both = prop::bool::weighted(if ordered { 0.0 } else { 0.3 });
    (1..=depth, 1..=3usize, 0..3usize, any::<bool>(), both, 1..=5usize).prop_flat_map(
        move |(depth, accumulation, prefetch, shares_memory, both_trained, batches)| {
            let shape = Shape { depth, accumulation, prefetch, shares_memory, both_trained };
            let batch = || {
                let backwards = prop::collection::vec(uses(depth * PARAMS_IN_UNIT, ordered), 0..=2);
                (uses(depth, ordered), backwards).prop_map(|(forward, mut backwards)| {
                    backwards.iter_mut().for_each(|params| params.reverse());
                    Batch { forward, backwards }
                })
            };
            let count = if both_trained { batches } else { 0 }..=batches;
            let program = prop::collection::vec([batch(), batch()], count);
            (Just(shape), prop::collection::vec(program, 1..=8))
        },
    )
}

fn uses(count: usize, ordered: bool) -> BoxedStrategy<Vec<usize>> {
    let all = Vec::from_iter(0..count);
    let skipping = prop_oneof![Just(all.clone()), prop::sample::subsequence(all, 0..=count)];
    match ordered {
        true => skipping.boxed(),
        false => prop_oneof![skipping, prop::collection::vec(0..count, 0..=count + 2)].boxed(),
    }
}

/// A stage-3 model whose units have one bucket each.
pub fn layout(depth: usize, ranks: usize) -> Arc<Layout> {
    let param = |index: usize| Param {
        name: format!("layers.{}.fc.{index}", index / PARAMS_IN_UNIT),
        shape: vec![NUMEL],
        dtype: Dtype::F32,
        group: Some(0),
        frozen: false,
        persistent: false,
        fp8: false,
    };
    let defaults = Config::default().settings().clone();
    let settings = Settings { stage: 3, param_persistence_threshold: 0, ..defaults };
    Arc::new(Layout::new((0..depth * PARAMS_IN_UNIT).map(param).collect(), &settings, ranks))
}

/// All that a rank will ask for. It doesn't depend on the other ranks.
#[derive(Default)]
pub struct Script {
    /// The last is a join, which the rank repeats until all ranks are idle.
    pub wants: Vec<Want>,
    /// The most units that were gathered, and gradients that were unreduced, in one engine at once.
    pub peak_gathered: usize,
    pub peak_pending: usize,
}

impl Script {
    pub fn new(shape: Shape, layout: &Arc<Layout>, program: &Program) -> Self {
        let mut script = Self::default();
        let mut engines = [0, 1].map(|id| FrontEnd {
            id,
            shape,
            residency: Residency::new(layout, shape.prefetch * PARAMS_IN_UNIT * NUMEL),
            arrivals: Arrivals::new(layout),
            window: Window::new(shape.accumulation),
            gathered: BTreeSet::new(),
        });
        let trained = 1 + usize::from(shape.both_trained);
        for batches in program {
            for (engine, batch) in engines.iter_mut().zip(batches) {
                engine.forward(&batch.forward, &mut script);
            }
            for (engine, batch) in engines.iter_mut().zip(batches).take(trained) {
                batch.backwards.iter().for_each(|params| engine.backward(params, &mut script));
                engine.step(false, &mut script);
            }
        }
        engines[..trained].iter_mut().rev().for_each(|engine| engine.step(true, &mut script));
        script
    }
}

/// The gradients that `program` makes, as (engine, step, parameter, pass).
pub fn gradients(shape: Shape, program: &Program) -> Vec<(usize, usize, usize, Pass)> {
    let mut made = Vec::new();
    for (index, batches) in program.iter().enumerate() {
        let (step, micro_step) = (index / shape.accumulation, index % shape.accumulation);
        for (engine, batch) in batches.iter().enumerate().take(1 + usize::from(shape.both_trained))
        {
            for (repeat, params) in batch.backwards.iter().enumerate() {
                made.extend(params.iter().map(|&p| (engine, step, p, Pass { micro_step, repeat })));
            }
        }
    }
    made
}

pub fn together(engine: Option<usize>, name: &str, share: Share) -> Want {
    let call = Call::Together { name: name.into(), payload: postcard::to_stdvec(&share).unwrap() };
    Want { engine, alive: vec![0, 1], gathers: Vec::new(), call }
}

struct FrontEnd {
    id: usize,
    shape: Shape,
    residency: Residency,
    arrivals: Arrivals,
    window: Window,
    gathered: BTreeSet<usize>,
}

impl FrontEnd {
    fn forward(&mut self, units: &[usize], script: &mut Script) {
        self.turn(Phase::Forward, false);
        units.iter().for_each(|&unit| self.touch(unit, script));
        self.turn(Phase::Idle, true);
        if !self.shape.shares_memory {
            self.want(Call::LeaveForward, Vec::new(), script);
        }
    }

    fn backward(&mut self, params: &[usize], script: &mut Script) {
        self.window.begin_pass(Weight::Plain).unwrap();
        self.turn(Phase::Backward, true);
        let mut pending = 0;
        for &param in params {
            self.touch(param / PARAMS_IN_UNIT, script);
            pending += 1;
            script.peak_pending = script.peak_pending.max(pending);
            for batch in self.arrivals.arrive(param) {
                pending -= batch.len();
                self.reduce(batch, script);
            }
        }
        let rest = self.arrivals.take();
        self.reduce(rest, script);
        self.turn(Phase::Idle, false);
        assert!(self.gathered.is_empty(), "backward left {:?} gathered", self.gathered);
        self.want(Call::LeaveBackward(self.window.pass), Vec::new(), script);
        self.window.pass.repeat += 1;
    }

    fn step(&mut self, joined: bool, script: &mut Script) {
        if !joined && !self.window.is_boundary() {
            return self.window.next_micro_step();
        }
        let share = Share { joined, ..self.window.share };
        script.wants.push(together(Some(self.id), if joined { JOIN } else { STEP }, share));
        self.window.reset();
        let release = self.residency.clear();
        self.release(&release);
    }

    fn touch(&mut self, unit: usize, script: &mut Script) {
        let moves = self.residency.touch(&[unit]);
        self.release(&moves.release);
        assert!(moves.gather.iter().all(|&unit| self.gathered.insert(unit)), "gathered twice");
        assert!(self.gathered.contains(&unit), "unit {unit} is used but not gathered");
        script.peak_gathered = script.peak_gathered.max(self.gathered.len());
        if !moves.gather.is_empty() && !self.shape.shares_memory {
            self.want(Call::Gather, moves.gather, script);
        }
    }

    fn turn(&mut self, phase: Phase, keep: bool) {
        let release = self.residency.turn(phase, keep);
        self.release(&release);
    }

    fn release(&mut self, units: &[usize]) {
        assert!(units.iter().all(|unit| self.gathered.remove(unit)), "released twice");
    }

    fn reduce(&self, params: Vec<usize>, script: &mut Script) {
        let Some(unit) = params.first().map(|param| param / PARAMS_IN_UNIT) else { return };
        assert!(params.iter().all(|param| param / PARAMS_IN_UNIT == unit), "a batch mixes units");
        let (pass, factor) = (self.window.pass, self.window.factor);
        self.want(Call::Reduce(Offer { pass, unit, params, factor, held: false }), vec![], script);
    }

    fn want(&self, call: Call, gathers: Vec<usize>, script: &mut Script) {
        script.wants.push(Want { engine: Some(self.id), alive: vec![0, 1], gathers, call });
    }
}
