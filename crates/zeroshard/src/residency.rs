//! Which units a rank keeps gathered, for a front end that sees each use of a weight.
//!
//! Releasing a unit is always safe: a later use gathers it again. So the policy needs no word from
//! the model on when it is done with a unit, and ranks need not follow it alike. "Unit" here means
//! a [group](Layout::gather_group), which is a unit unless that has FP8 weights.

use std::collections::HashMap;

use crate::layout::Layout;

/// The units used last that stay gathered. Two, so that a block can alternate with a shared layer.
const RECENT: usize = 2;

/// What the model is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// A forward pass.
    Forward,
    /// A backward pass.
    Backward,
    /// Neither.
    Idle,
}

/// What to do before a use, releases first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Moves {
    /// Units to drop.
    pub release: Vec<usize>,
    /// Units to gather: those in use, then any that history says come next.
    pub gather: Vec<usize>,
}

/// The gathered units of one engine on one rank.
#[derive(Clone, Debug)]
pub struct Residency {
    /// The sharded elements of each unit.
    sizes: HashMap<usize, usize>,
    /// The sharded bytes of each unit, and the most that were gathered at once.
    bytes: HashMap<usize, usize>,
    peak: usize,
    /// The elements to gather ahead of their use.
    budget: usize,
    resident: Vec<usize>,
    /// The newest last.
    recent: Vec<usize>,
    ahead: Vec<usize>,
    pinned: Vec<usize>,
    phase: Phase,
    /// The order of uses in the last forward and the last backward, and in this pass so far.
    history: [Vec<usize>; 2],
    trace: Vec<usize>,
    /// How far this pass has come in its history.
    cursor: usize,
}

impl Residency {
    /// With a `budget` above zero, at least one unit is gathered ahead.
    pub fn new(layout: &Layout, budget: usize) -> Self {
        let (mut sizes, mut bytes) = (HashMap::new(), HashMap::new());
        for (index, bucket) in layout.buckets.iter().enumerate().filter(|(_, bucket)| !bucket.kept)
        {
            for in_fp8 in [false].into_iter().chain(bucket.fp8.then_some(true)) {
                let group = layout.gather_group(index, in_fp8);
                let size = if in_fp8 { 1 } else { bucket.dtype.size() };
                *sizes.entry(group).or_default() += bucket.gathered_len;
                *bytes.entry(group).or_default() += bucket.gathered_len * size;
            }
        }
        let (resident, recent, ahead, pinned, history, trace) = Default::default();
        Self {
            sizes,
            bytes,
            peak: 0,
            budget,
            resident,
            recent,
            ahead,
            pinned,
            phase: Phase::Idle,
            history,
            trace,
            cursor: 0,
        }
    }

    /// One operation is about to use `units`.
    pub fn touch(&mut self, units: &[usize]) -> Moves {
        for &unit in units {
            if !self.recent.contains(&unit) {
                self.follow(unit);
            }
            self.recent.retain(|&other| other != unit);
            self.recent.push(unit);
        }
        self.recent.drain(..self.recent.len().saturating_sub(RECENT.max(units.len())));
        let mut gather = Vec::new();
        for &unit in units.iter().chain(&self.ahead) {
            if !self.resident.contains(&unit) {
                self.resident.push(unit);
                gather.push(unit);
            }
        }
        let release = self.sweep();
        self.peak = self.peak.max(self.gathered_bytes()[0]);
        Moves { release, gather }
    }

    /// The bytes that are gathered now, and at their peak.
    pub fn gathered_bytes(&self) -> [usize; 2] {
        [self.resident.iter().filter_map(|unit| self.bytes.get(unit)).sum(), self.peak]
    }

    /// Moves on in the history. Prefetching in batches saves rounds of agreement, and it depends
    /// only on earlier passes, never on timing.
    fn follow(&mut self, unit: usize) {
        let Some(history) = self.history.get(self.phase as usize) else { return };
        self.trace.push(unit);
        let Some(skipped) = history[self.cursor..].iter().position(|&next| next == unit) else {
            return;
        };
        self.cursor += skipped + 1;
        let passed =
            self.ahead.iter().position(|&next| next == unit).map_or(self.ahead.len(), |at| at + 1);
        self.ahead.drain(..passed);
        if self.ahead.is_empty() && self.budget > 0 {
            let mut total = 0;
            for &next in &history[self.cursor..] {
                total += self.sizes.get(&next).unwrap_or(&0);
                if total > self.budget && !self.ahead.is_empty() {
                    break;
                }
                self.ahead.push(next);
            }
        }
    }

    /// Keeps `units` gathered, once touched, until as many calls of [`unpin`](Self::unpin).
    pub fn pin(&mut self, units: &[usize]) {
        self.pinned.extend(units);
    }

    /// Undoes one [`pin`](Self::pin). The next call that returns releases has these too.
    pub fn unpin(&mut self, units: &[usize]) {
        for unit in units {
            if let Some(at) = self.pinned.iter().position(|pinned| pinned == unit) {
                self.pinned.swap_remove(at);
            }
        }
    }

    /// Starts `phase`, and returns the units to release. Backward starts where forward ended, so
    /// between the two it pays to `keep` the recent ones.
    pub fn turn(&mut self, phase: Phase, keep: bool) -> Vec<usize> {
        let trace = std::mem::take(&mut self.trace);
        if let Some(history) = self.history.get_mut(self.phase as usize) {
            *history = trace;
        }
        (self.phase, self.cursor) = (phase, 0);
        self.ahead.clear();
        if !keep {
            self.recent.clear();
        }
        self.sweep()
    }

    /// Releases every unit, pinned or not, because the weights have changed.
    pub fn clear(&mut self) -> Vec<usize> {
        self.recent.clear();
        self.ahead.clear();
        std::mem::take(&mut self.resident)
    }

    fn sweep(&mut self) -> Vec<usize> {
        let wanted = [&self.recent, &self.ahead, &self.pinned];
        self.resident
            .extract_if(.., |unit| !wanted.iter().any(|units| units.contains(unit)))
            .collect()
    }
}
