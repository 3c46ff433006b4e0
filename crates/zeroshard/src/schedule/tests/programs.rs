//! Random programs of the ranks, and what a front end would tell the schedule of them.

use std::sync::Arc;

use proptest::prelude::*;
use zeroshard_kernels::Dtype;

use crate::config::{Config, Settings};
use crate::layout::{Fabric, Layout, Mesh, Param};
use crate::schedule::window::Pass;
use crate::schedule::{Event, Weight};

pub const PARAMS_IN_UNIT: usize = 3;
pub const NUMEL: usize = 16;

/// What all ranks have in common.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub depth: usize,
    pub accumulation: usize,
    /// The units that fit the prefetch budget.
    pub prefetch: usize,
    /// Whether gathers need no agreement.
    pub shares_memory: bool,
    /// Whether ranks reduce once a step.
    pub holds: bool,
    /// Whether engine 1 is trained too, and not a frozen reference. Then no rank joins early.
    pub both_trained: bool,
}

/// What one engine does with one micro-batch.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    /// The units of the forward pass, in order of use.
    pub forward: Vec<usize>,
    /// The parameters of each backward pass, in the order that their gradients arrive.
    pub backwards: Vec<Vec<usize>>,
    /// What else happens in the forward pass, and before which use.
    pub aside: Option<(usize, Aside)>,
}

#[derive(Clone, Copy, Debug)]
pub enum Aside {
    /// A forward pass of the other engine.
    Nested,
    Pin,
    /// All gathered weights are dropped.
    Write,
    /// An exception ends the pass, and another begins.
    Restart,
}

/// A rank's micro-batches, for engines 0 and 1.
pub type Program = Vec<[Batch; 2]>;

/// Up to 8 programs. If `ordered` they only skip units, and otherwise also repeat and reorder them.
///
/// Many batches are one of two usual ones, so that there are scripts to follow and to stray from.
pub fn jobs(depth: usize, ordered: bool) -> impl Strategy<Value = (Shape, Vec<Program>)> {
    // With two trained engines, a rank that skips one's backward gets ahead in the other's. The
    // rule can't know which engine comes first, so it promises no order there.
    let both = prop::bool::weighted(if ordered { 0.0 } else { 0.3 });
    let shares_memory = prop::bool::weighted(if ordered { 1.0 } else { 0.2 });
    let flags = (shares_memory, prop::bool::weighted(0.2), both);
    let shapes = (1..=depth, 1..=3usize, 0..3usize, flags).prop_map(
        |(depth, accumulation, prefetch, (shares_memory, holds, both_trained))| {
            let holds = holds && !shares_memory;
            Shape { depth, accumulation, prefetch, shares_memory, holds, both_trained }
        },
    );
    let usual = shapes.prop_flat_map(move |shape| {
        let batch = || batches(shape.depth, ordered);
        (Just(shape), [batch(), batch()], 1..=8usize, 1..=20u32)
    });
    usual.prop_flat_map(move |(shape, [first, second], most, odds)| {
        let batch = || {
            let (first, second) = (Just(first.clone()), Just(second.clone()));
            prop_oneof![2 * odds => first, odds / 4 + 1 => second, 2 => batches(shape.depth, ordered)]
        };
        let count = if shape.both_trained { most } else { 0 }..=most;
        let program = prop::collection::vec([batch(), batch()], count);
        (Just(shape), prop::collection::vec(program, 1..=8))
    })
}

fn batches(depth: usize, ordered: bool) -> impl Strategy<Value = Batch> {
    let backwards = prop::collection::vec(uses(depth * PARAMS_IN_UNIT, ordered), 0..=2);
    let aside =
        prop::sample::select(&[Aside::Nested, Aside::Pin, Aside::Write, Aside::Restart][..]);
    let aside = prop::option::weighted(0.25, (0..depth, aside));
    (uses(depth, ordered), backwards, aside).prop_map(|(forward, mut backwards, aside)| {
        backwards.iter_mut().for_each(|params| params.reverse());
        Batch { forward, backwards, aside }
    })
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
        ..Param::default()
    };
    let defaults = Config::default().settings().clone();
    let settings = Settings { stage: 3, param_persistence_threshold: 0, ..defaults };
    Arc::new(Layout::new(
        (0..depth * PARAMS_IN_UNIT).map(param).collect(),
        &settings,
        Mesh { shard: ranks, replicate: 1 },
        Fabric::Network,
    ))
}

/// One thing that a rank does.
#[derive(Clone, Debug)]
pub enum Action {
    Event(usize, Event),
    /// Steps an engine. A rank that has `joined` does so until all ranks are idle.
    Step {
        engine: usize,
        joined: bool,
    },
    /// Some other call that needs every rank.
    Call(Option<usize>, &'static str),
}

pub fn actions(shape: Shape, program: &Program) -> Vec<Action> {
    let (mut actions, trained) = (Vec::new(), 1 + usize::from(shape.both_trained));
    for batches in program {
        (0..2).for_each(|engine| actions.extend(forward(engine, &batches[engine])));
        for (engine, batch) in batches.iter().enumerate().take(trained) {
            for params in &batch.backwards {
                let begin =
                    Event::BeginBackward { weight: Weight::Plain, rescale: 1.0, noticed: false };
                let each = |&p: &usize| [Event::Use(vec![p / PARAMS_IN_UNIT]), Event::Gradient(p)];
                let events = [begin].into_iter().chain(params.iter().flat_map(each));
                actions
                    .extend(events.chain([Event::EndBackward]).map(|e| Action::Event(engine, e)));
            }
            actions.push(Action::Step { engine, joined: false });
        }
    }
    actions.extend((0..trained).rev().map(|engine| Action::Step { engine, joined: true }));
    actions
}

fn forward(engine: usize, batch: &Batch) -> Vec<Action> {
    let of = |engine, events: Vec<Event>| events.into_iter().map(move |e| Action::Event(engine, e));
    let mut actions = vec![Action::Event(engine, Event::BeginForward)];
    for (nth, &unit) in batch.forward.iter().enumerate() {
        let used = || Event::Use(vec![unit]);
        actions.extend(match batch.aside.filter(|(at, _)| *at == nth).map(|(_, aside)| aside) {
            Some(Aside::Nested) => {
                of(1 - engine, vec![Event::BeginForward, used(), Event::EndForward { keep: false }])
            }
            Some(Aside::Pin) => {
                of(engine, vec![Event::Pin(vec![unit]), used(), Event::Unpin(vec![unit])])
            }
            Some(Aside::Write) => of(engine, vec![Event::ReleaseAll]),
            Some(Aside::Restart) => of(engine, vec![Event::BeginForward]),
            None => of(engine, Vec::new()),
        });
        actions.push(Action::Event(engine, used()));
    }
    actions.push(Action::Event(engine, Event::EndForward { keep: true }));
    actions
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
