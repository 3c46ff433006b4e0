//! Adds gradients into an fp32 accumulator, in a fixed order.

use crate::cpu::{Cpu, Kernel, Split};
use crate::element::{Element, Floats, INFINITY, SIGN, with_element};

/// Elements summed at a time. Their accumulator stays in the first-level cache for all terms.
const BLOCK: usize = 2048;

/// One addend of [`Cpu::sum`].
#[derive(Clone, Copy, Debug)]
pub struct Term<'a> {
    /// The gradient.
    pub values: Floats<'a>,
    /// Its factor.
    pub weight: f32,
}

impl Cpu {
    /// Adds `terms` to `total` one after another; with `fresh`, the first replaces `total`.
    ///
    /// Returns the index of the first term that holds an infinity or a NaN.
    pub fn sum(self, total: &mut [f32], terms: &[Term<'_>], fresh: bool) -> Option<usize> {
        assert!(terms.iter().all(|term| term.values.numel() == total.len()));
        self.run(&Sum { terms, fresh }, Window { total, start: 0 })
    }
}

/// A part of the accumulator, and where it starts in the terms.
struct Window<'a> {
    total: &'a mut [f32],
    start: usize,
}

impl Split for Window<'_> {
    fn len(&self) -> usize {
        self.total.len()
    }

    fn split_at(self, mid: usize) -> (Self, Self) {
        let (left, right) = self.total.split_at_mut(mid);
        (
            Window { total: left, start: self.start },
            Window { total: right, start: self.start + mid },
        )
    }
}

struct Sum<'a> {
    terms: &'a [Term<'a>],
    fresh: bool,
}

impl Kernel<Window<'_>> for Sum<'_> {
    type Output = Option<usize>;

    #[inline(always)]
    fn apply(&self, Window { total, mut start }: Window<'_>) -> Option<usize> {
        let mut culprit = None;
        for total in total.chunks_mut(BLOCK) {
            for (index, term) in self.terms.iter().enumerate() {
                let values = term.values.slice(start..start + total.len());
                let finite = with_element!(values.dtype(), T => if self.fresh && index == 0 {
                    add::<T, true>(total, values.typed(), term.weight)
                } else {
                    add::<T, false>(total, values.typed(), term.weight)
                });
                if !finite {
                    culprit = Self::merge(culprit, Some(index));
                }
            }
            start += total.len();
        }
        culprit
    }

    fn merge(left: Option<usize>, right: Option<usize>) -> Option<usize> {
        left.into_iter().chain(right).min()
    }
}

/// Returns whether every value is finite.
#[inline(always)]
fn add<T: Element, const FRESH: bool>(total: &mut [f32], values: &[T], weight: f32) -> bool {
    let mut largest = 0;
    for (total, value) in total.iter_mut().zip(values) {
        let value = value.widen();
        largest = largest.max(value.to_bits() & !SIGN);
        *total = if FRESH { value * weight } else { *total + value * weight };
    }
    largest < INFINITY
}
