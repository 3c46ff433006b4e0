//! A script: the collectives that a pass is expected to need, in order, and a rank's place in it.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::layout::Layout;

/// The passes after which an entry that no rank has used is dropped.
const FORGET_AFTER: u8 = 8;
/// The passes in a row that may stray from a script before the ranks stop following it.
const MOST_MISSES: u8 = 2;

/// A collective that a rank needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Need {
    Gather(usize),
    Reduce { unit: usize, held: bool },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Entry {
    pub need: Need,
    /// The parameters of a reduce, in ascending order.
    pub params: Vec<usize>,
}

impl Entry {
    fn serves(&self, other: &Entry) -> bool {
        let has = |param| self.params.binary_search(param).is_ok();
        self.need == other.need && other.params.iter().all(has)
    }
}

/// The union of what the ranks needed in their last few passes of one kind.
#[derive(Debug, Default)]
pub(super) struct Script {
    pub entries: Vec<Entry>,
    /// For each entry, the passes since a rank used it.
    idle: Vec<u8>,
    /// The passes in a row that needed something which the script lacked.
    misses: u8,
}

impl Script {
    /// Following a script that ranks keep straying from costs its collectives and saves no round.
    pub fn is_reliable(&self) -> bool {
        self.misses <= MOST_MISSES
    }

    /// Takes in each rank's `traces` of one pass. `order` is where the model would have a need.
    pub fn learn(&mut self, traces: &[Vec<Entry>], order: impl Fn(Need) -> isize) {
        self.idle.iter_mut().for_each(|idle| *idle += 1);
        let missed = traces.iter().fold(false, |missed, trace| self.merge(trace, &order) | missed);
        self.misses = if missed { self.misses.saturating_add(1) } else { 0 };
        if 2 * self.idle.iter().filter(|&&idle| idle > 1).count() > self.idle.len() {
            // Most of it was twice in vain, so the program has moved on.
            *self = Self { misses: self.misses, ..Self::default() };
            traces.iter().for_each(|trace| _ = self.merge(trace, &order));
        }
        let mut idle = self.idle.iter();
        self.entries.retain(|_| idle.next().is_some_and(|&idle| idle < FORGET_AFTER));
        self.idle.retain(|&idle| idle < FORGET_AFTER);
    }

    /// Makes `trace` a subsequence of the script, and returns whether that took a change.
    fn merge(&mut self, trace: &[Entry], order: impl Fn(Need) -> isize) -> bool {
        let (mut at, mut changed) = (0, false);
        for (index, entry) in trace.iter().enumerate() {
            match self.entries[at..].iter().position(|known| known.need == entry.need) {
                Some(skipped) => at += skipped,
                None => {
                    // In the model's order, so that a later pass that needs both finds both.
                    let next = trace.get(index + 1).map(|next| next.need);
                    let is_before = |known: &&Entry| {
                        order(known.need) < order(entry.need) && Some(known.need) != next
                    };
                    at += self.entries[at..].iter().take_while(is_before).count();
                    self.entries.insert(at, entry.clone());
                    self.idle.insert(at, 0);
                    changed = true;
                }
            }
            let known = &mut self.entries[at];
            if !known.serves(entry) {
                known.params.extend(&entry.params);
                known.params.sort_unstable();
                known.params.dedup();
                changed = true;
            }
            self.idle[at] = 0;
            at += 1;
        }
        changed
    }
}

/// A rank's place in the script that all ranks follow.
#[derive(Debug)]
pub(super) struct Cursor {
    pub engine: usize,
    pub entries: Vec<Entry>,
    /// The factor of each rank's gradients.
    pub factors: Vec<f32>,
    /// The script's parameters that this rank has given no gradient so far.
    pub unsent: BTreeSet<usize>,
    /// The first entry that the rank has not passed.
    next: usize,
    /// The first entry that prefetch has not passed, and the elements gathered from `next` to it.
    fetched: usize,
    ahead: usize,
    /// How many more gathers may go ahead. It grows with each that is passed, because a backward
    /// starts with the most activations, and often with a large last layer.
    credit: usize,
}

impl Cursor {
    pub fn new(engine: usize, entries: Vec<Entry>, factors: Vec<f32>) -> Self {
        let unsent = entries.iter().flat_map(|entry| entry.params.clone()).collect();
        Self { engine, entries, factors, unsent, next: 0, fetched: 0, ahead: 0, credit: 1 }
    }

    /// The first entry still to come that serves `wanted`.
    pub fn find(&self, wanted: &Entry) -> Option<usize> {
        (self.next..self.entries.len()).find(|&index| self.entries[index].serves(wanted))
    }

    /// Moves past entry `last`, and returns the entries to issue on the way.
    ///
    /// Gathers go early, as far as `budget` elements allow. Their order depends on the script alone,
    /// and not on where a rank pauses, so it is the same on every rank.
    pub fn advance(&mut self, last: usize, layout: &Layout, budget: usize) -> Vec<usize> {
        let size = |entry: &Entry| match entry.need {
            Need::Gather(number) => Some(layout.gathers[number].elements.max(1)),
            Need::Reduce { .. } => None,
        };
        let mut issued = Vec::new();
        while self.next <= last && self.next < self.entries.len() {
            let (at, own) = (self.next, size(&self.entries[self.next]));
            match own {
                Some(own) if at < self.fetched => {
                    (self.ahead, self.credit) = (self.ahead - own, self.credit + 2);
                }
                _ => issued.extend(own.map(|_| at)),
            }
            self.next += 1;
            self.fetched = self.fetched.max(self.next);
            while let Some(entry) = self.entries.get(self.fetched).filter(|_| budget > 0) {
                if let Some(size) = size(entry) {
                    if self.credit == 0 || (self.ahead > 0 && self.ahead + size > budget) {
                        break;
                    }
                    (self.ahead, self.credit) = (self.ahead + size, self.credit - 1);
                    issued.push(self.fetched);
                }
                self.fetched += 1;
            }
            issued.extend(own.is_none().then_some(at));
        }
        issued
    }

    /// The gathers that are issued but not yet passed.
    pub fn prefetched(&self) -> Vec<usize> {
        let end = if self.ahead > 0 { self.fetched } else { self.next };
        let gather = |entry: &Entry| match entry.need {
            Need::Gather(number) => Some(number),
            Need::Reduce { .. } => None,
        };
        self.entries[self.next..end].iter().filter_map(gather).collect()
    }
}
