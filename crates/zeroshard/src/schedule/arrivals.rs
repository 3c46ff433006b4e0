//! When to reduce, for a front end whose gradients arrive one at a time.

use std::sync::Arc;

use crate::layout::Layout;

/// The gradients that a rank has but has not reduced. They are always of one unit.
pub(super) struct Arrivals {
    layout: Arc<Layout>,
    /// How many parameters of each unit start out trained.
    expected: Vec<usize>,
    /// How many it has in all.
    sizes: Vec<usize>,
    pending: Vec<usize>,
}

impl Arrivals {
    /// Nothing is pending.
    pub fn new(layout: &Arc<Layout>) -> Self {
        let (mut expected, mut sizes) = (vec![0; layout.units()], vec![0; layout.units()]);
        for (param, place) in layout.params.iter().zip(&layout.places) {
            expected[place.unit] += usize::from(!param.frozen);
            sizes[place.unit] += 1;
        }
        Self { layout: Arc::clone(layout), expected, sizes, pending: Vec::new() }
    }

    pub fn size_of(&self, unit: usize) -> usize {
        self.sizes[unit]
    }

    /// Records `param`'s gradient, and returns the batches to reduce now, in order of arrival.
    ///
    /// A unit goes when it is complete, and at the latest when another unit's gradient arrives:
    /// waiting for the rest would hoard memory when some of its parameters go unused.
    pub fn arrive(&mut self, param: usize) -> Vec<Vec<usize>> {
        let unit = self.layout.places[param].unit;
        let is_other = |&pending: &usize| self.layout.places[pending].unit != unit;
        let mut batches = Vec::new();
        if self.pending.first().is_some_and(is_other) || self.pending.contains(&param) {
            batches.push(self.take());
        }
        self.pending.push(param);
        if self.pending.len() == self.expected[unit] {
            batches.push(self.take());
        }
        batches
    }

    /// Returns what is still pending, at the end of a backward pass.
    pub fn take(&mut self) -> Vec<usize> {
        std::mem::take(&mut self.pending)
    }
}
