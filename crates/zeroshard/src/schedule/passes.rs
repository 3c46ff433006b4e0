//! One engine's passes on one rank: what each event needs, before the other ranks have a say.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::sync::Arc;

use super::agreement::{Call, Offer, Want};
use super::arrivals::Arrivals;
use super::ledger::{Ledger, Sums};
use super::queries::{Edit, Standing};
use super::residency::Residency;
use super::scripts::PassId;
use super::turns::Turns;
use super::window::{Share, Weight, Window};
use super::{Command, Event, Hold, Todo};
use crate::error::Result;
use crate::layout::Layout;

/// What the model is doing. Nothing else keeps a copy of it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Phase {
    Idle,
    Forward,
    Backward {
        /// The factor of its gradients.
        factor: f32,
        /// Its weight, until it has been counted in the window.
        uncounted: Option<Weight>,
        /// Whether a forward pass goes on after it, as in a model that differentiates its energy.
        in_forward: bool,
    },
}

impl Phase {
    /// The user's word for the pass, if it is one.
    pub fn name(self) -> Option<&'static str> {
        match self {
            Phase::Idle => None,
            Phase::Forward => Some("forward"),
            Phase::Backward { .. } => Some("backward"),
        }
    }
}

/// The settings that shape an engine's schedule. They are the same on every rank.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Policy {
    pub accumulation: usize,
    /// Whether the sums take no memory from a step to the next backward.
    pub frees_gradients: bool,
    /// The elements to gather ahead of their use. Above zero, that is at least one gather.
    pub prefetch: usize,
    /// Whether a rank sums whole gradients by itself, to reduce once a step.
    pub holds: bool,
    /// Whether a rank in a pass may need the others for a gather, so that all must leave together.
    pub serves_gathers: bool,
}

pub(crate) struct Passes {
    pub engine: usize,
    pub layout: Arc<Layout>,
    pub policy: Policy,
    pub window: Window,
    pub turns: Turns,
    pub ledger: Ledger,
    pub residency: Residency,
    /// Which parameters the optimizer has. The gradients of the others are dropped.
    pub trained: Vec<bool>,
    /// Whether the script has overwritten a gradient of this window that had overflowed.
    pub overflowed: bool,
    phase: Phase,
    /// The passes so far, and their stretches. One ends when the phase or the weights change.
    passes: u64,
    stretches: u64,
    arrivals: Arrivals,
    /// Which parameters have gradients that this rank has summed but not yet reduced.
    held: Vec<bool>,
    todo: VecDeque<Todo>,
}

impl Passes {
    pub fn new(engine: usize, layout: &Arc<Layout>, policy: Policy) -> Self {
        Self {
            engine,
            layout: Arc::clone(layout),
            policy,
            window: Window::new(policy.accumulation),
            turns: Turns::default(),
            ledger: Ledger::new(layout.params.len()),
            residency: Residency::new(layout),
            trained: layout.params.iter().map(|param| param.group.is_some()).collect(),
            overflowed: false,
            phase: Phase::Idle,
            passes: 0,
            stretches: 0,
            arrivals: Arrivals::new(layout),
            held: vec![false; layout.params.len()],
            todo: VecDeque::new(),
        }
    }

    pub fn phase(&self) -> Phase {
        self.phase
    }

    /// The parameters whose gradient the ranks have summed or this one holds, unless it was cleared.
    pub fn with_gradients(&self) -> Vec<usize> {
        let is_cleared = |param| self.window.edits.get(&param) == Some(&Edit::Clear);
        let has =
            |&param: &usize| (self.ledger.has(param) || self.held[param]) && !is_cleared(param);
        (0..self.held.len()).filter(has).collect()
    }

    /// Whether it is between passes of a window, with sums that it has held back.
    pub fn can_flush(&self) -> bool {
        self.phase == Phase::Idle && self.held.contains(&true)
    }

    fn may_hold(&self) -> bool {
        self.policy.holds && (self.window.accumulation > 1 || self.window.forced_boundary.is_some())
    }

    pub fn standing(&self, joined: bool) -> Standing {
        // In a backward, the sums that it is about to offer are no longer marked as held.
        let (share, may_hold) = (self.window.share, self.may_hold());
        let is_ahead = matches!(self.phase, Phase::Backward { .. });
        let partial =
            self.held.contains(&true) || (is_ahead && (may_hold || share.given.is_some()));
        let freed = self.ledger.spent_sums == Sums::Freed;
        Standing { share: Share { joined, ..share }, partial, freed }
    }

    /// Forgets the window's gradients. All ranks must have met.
    pub fn drop_window(&mut self) {
        self.window.reset();
        self.turns = Turns::default();
        self.held.fill(false);
        self.overflowed = false;
        self.ledger.close();
    }

    pub(super) fn handle(&mut self, event: Event) -> Result<VecDeque<Todo>> {
        match event {
            Event::BeginForward => {
                self.abandon();
                self.enter(Phase::Forward, false);
            }
            // An exception has kept it from beginning, or the front end from seeing it end.
            Event::EndForward { .. } if self.phase == Phase::Idle => {}
            Event::EndForward { keep } => {
                self.abandon();
                self.enter(Phase::Idle, keep);
                // Ranks that hold the whole model may call it unequally often, as in generation.
                if self.policy.serves_gathers && !self.residency.has_pinned_all() {
                    self.want(Call::LeaveForward);
                }
            }
            // Where a backward reduces, its first round does the same.
            Event::BeforeBackward if self.may_hold() => {
                self.want(Call::EnterBackward);
            }
            Event::BeforeBackward => {}
            Event::BeginBackward { weight, rescale, noticed } => {
                let factor = self.window.factor(weight)? * rescale;
                self.abandon();
                let in_forward = self.phase == Phase::Forward;
                self.enter(Phase::Backward { factor, uncounted: Some(weight), in_forward }, true);
                if !noticed {
                    self.count_backward();
                }
            }
            Event::EndBackward => self.end_backward(),
            Event::Abandon => self.abandon(),
            Event::Use(gathers) => {
                let needed = self.residency.touch(&gathers);
                self.release();
                needed.into_iter().for_each(|number| self.want(Call::Gather(number)));
                gathers
                    .into_iter()
                    .for_each(|number| self.local(Command::Expose(self.engine, number)));
            }
            Event::Fetch(number) => {
                self.residency.unmanaged = true;
                self.want(Call::Gather(number));
            }
            Event::Pin(gathers) => self.residency.pin(&gathers),
            Event::Unpin(gathers) => {
                self.residency.unpin(&gathers);
                if self.phase == Phase::Idle {
                    self.enter(Phase::Idle, false);
                }
            }
            Event::ReleaseAll => {
                // What was prefetched goes too, so the rest of this pass can't follow the script.
                self.stretches += 1;
                for number in self.residency.clear() {
                    self.local(Command::Release(self.engine, number));
                }
            }
            Event::Gradient(param) => {
                self.count_backward();
                for params in self.arrivals.arrive(param) {
                    self.release_if_done(&params);
                    self.reduce(params);
                }
            }
            Event::Gradients(params) => {
                self.by_unit(params).into_iter().for_each(|params| self.reduce(params));
            }
            Event::EndWindow => self.flush(),
        }
        Ok(std::mem::take(&mut self.todo))
    }

    /// Starts `phase`. Backward starts where forward ended, so it pays to `keep` what was used last.
    fn enter(&mut self, phase: Phase, keep: bool) {
        self.passes += u64::from(self.phase == Phase::Idle);
        self.stretches += 1;
        self.phase = phase;
        if !keep {
            self.residency.forget_recent();
        }
        self.release();
    }

    fn count_backward(&mut self) {
        if let Phase::Backward { uncounted, .. } = &mut self.phase
            && let Some(weight) = uncounted.take()
        {
            self.window.count(weight);
        }
    }

    fn end_backward(&mut self) {
        let Phase::Backward { uncounted, .. } = self.phase else { return };
        let rest = self.arrivals.take();
        self.reduce(rest);
        self.leave_backward();
        // A pass for the gradients of inputs alone concerns the others only if they need gathers.
        if uncounted.is_none() || self.policy.serves_gathers {
            let mut done = self.window.pass;
            self.window.pass.repeat += 1;
            // The script may look at the gradients next, so all ranks must know which there are.
            if self.policy.holds && self.window.is_boundary() {
                self.flush();
                done = self.window.pass;
            }
            self.want(Call::LeaveBackward(done));
        }
    }

    /// Once all of a unit's parameters have their gradients, backward has no more use for it. That
    /// makes room for the copy in which they travel.
    fn release_if_done(&mut self, params: &[usize]) {
        let (layout, unit) = (&self.layout, self.layout.places[params[0]].unit);
        if self.policy.serves_gathers && params.len() == self.arrivals.size_of(unit) {
            self.residency.forget(|number| layout.gathers[number].unit == unit);
            self.release();
        }
    }

    /// Offers all that this rank has held back.
    fn flush(&mut self) {
        let held = (0..self.held.len()).filter(|&param| self.held[param]).collect();
        self.by_unit(held).into_iter().for_each(|params| self.offer(params, 1.0, true));
    }

    /// Whether the window has only a part of some backward pass.
    pub fn has_partial_pass(&self) -> bool {
        self.window.is_cut || matches!(self.phase, Phase::Backward { uncounted: None, .. })
    }

    fn abandon(&mut self) {
        self.window.is_cut = self.has_partial_pass();
        self.leave_backward();
    }

    /// Drops the gradients that are still pending.
    fn leave_backward(&mut self) {
        let Phase::Backward { in_forward, .. } = self.phase else { return };
        for param in self.arrivals.take() {
            self.local(Command::Discard(self.engine, param));
        }
        self.enter(if in_forward { Phase::Forward } else { Phase::Idle }, false);
    }

    /// Adds the gradients of `params`, which are of one unit, to the window.
    fn reduce(&mut self, params: Vec<usize>) {
        let factor = if let Phase::Backward { factor, .. } = self.phase { factor } else { 0.0 };
        // A pass of no weight adds nothing, even if its gradients are NaN.
        let counts = |&param: &usize| factor != 0.0 && self.trained[param];
        let (params, dropped): (Vec<_>, Vec<_>) = params.into_iter().partition(counts);
        dropped.into_iter().for_each(|param| self.local(Command::Discard(self.engine, param)));
        let holds = self.policy.holds && !self.window.is_boundary();
        if !holds && !params.iter().any(|&param| self.held[param]) {
            return self.offer(params, factor, false);
        }
        for &param in &params {
            let fresh = !std::mem::replace(&mut self.held[param], true);
            self.local(Command::Hold(self.engine, Hold { param, factor, fresh }));
        }
        if !holds {
            self.offer(params, 1.0, true);
        }
    }

    fn offer(&mut self, mut params: Vec<usize>, factor: f32, held: bool) {
        params.sort_unstable();
        params.iter().for_each(|&param| self.held[param] = false);
        if let Some(unit) = params.first().map(|&param| self.layout.places[param].unit) {
            let (pass, flush) = (self.window.pass, held && self.phase == Phase::Idle);
            self.want(Call::Reduce(Offer { pass, unit, params, factor, held, flush }));
        }
    }

    /// `params` by unit, the last unit first, as backward comes to them.
    fn by_unit(&self, mut params: Vec<usize>) -> Vec<Vec<usize>> {
        let unit = |param: &usize| self.layout.places[*param].unit;
        params.sort_by_key(|param| Reverse(unit(param)));
        params.chunk_by(|a, b| unit(a) == unit(b)).map(Vec::from).collect()
    }

    fn release(&mut self) {
        self.todo.push_back(Todo::Sweep(self.engine));
    }

    fn local(&mut self, command: Command) {
        self.todo.push_back(Todo::Local(command));
    }

    fn want(&mut self, call: Call) {
        let (pass, stretch, engine) = (self.passes, self.stretches, self.engine);
        let id = |backward, factor| PassId { engine, pass, stretch, backward, factor };
        let id = match self.phase {
            Phase::Idle => None,
            Phase::Forward => Some(id(false, 1.0)),
            Phase::Backward { factor, .. } => Some(id(true, factor)),
        };
        self.todo.push_back(Todo::Want(Want { engine: Some(engine), call }, id));
    }
}
