//! A sum of squares that is the same however its elements are cut, ordered or grouped.
//!
//! The square of an f32 is exact in f64. Each square is written in base 2^50, with signed digits at
//! fixed positions, and digits are added as integers, position by position. The total keeps the
//! two highest positions that any element reaches. A part whose own elements are smaller kept
//! lower positions too, which are dropped when it is merged, so the total never depends on the
//! parts. What is dropped is at most 2^-49 of the largest square for each element.

use serde::{Deserialize, Serialize};

use crate::cpu::{Cpu, Kernel, Split, prefetch};
use crate::element::{INFINITY, SIGN};

const DIGIT_BITS: i32 = 50;
/// Elements that share their positions. They are read twice, so they must fit the cache.
const BLOCK: usize = 2048;
/// Elements between prefetches of the next block.
const STRIDE: usize = 128;

/// A sum of squares.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Squares {
    /// `digits[i]` counts units of `2^(50 * (top - i))`.
    top: i32,
    digits: [i128; 2],
    finite: bool,
}

impl Default for Squares {
    fn default() -> Self {
        Self { top: top_position(0), digits: [0; 2], finite: true }
    }
}

impl Squares {
    /// The square of a norm that was computed elsewhere.
    pub fn of_norm(norm: f32) -> Self {
        block(&[norm])
    }

    /// The sum over the elements of both.
    #[must_use]
    pub fn merge(self, other: Self) -> Self {
        let (mut high, low) = if self.top >= other.top { (self, other) } else { (other, self) };
        let gap = (high.top - low.top) as usize;
        for (digit, addend) in high.digits.iter_mut().skip(gap).zip(low.digits) {
            *digit += addend;
        }
        high.finite &= low.finite;
        high
    }

    /// Whether every element was finite.
    pub fn is_finite(&self) -> bool {
        self.finite
    }

    /// The L2 norm, or infinity if an element was not finite.
    pub fn norm(&self) -> f64 {
        if !self.finite {
            return f64::INFINITY;
        }
        let terms = (0..2).rev().map(|i| self.digits[i] as f64 * unit(self.top - i as i32));
        terms.sum::<f64>().sqrt()
    }
}

impl std::iter::Sum for Squares {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), Self::merge)
    }
}

impl Cpu {
    /// The sum of the squares of `values`.
    pub fn squares(self, values: &[f32]) -> Squares {
        self.run(&SumSquares, values)
    }
}

impl Split for &[f32] {
    fn len(&self) -> usize {
        <[f32]>::len(self)
    }

    fn split_at(self, mid: usize) -> (Self, Self) {
        <[f32]>::split_at(self, mid)
    }
}

struct SumSquares;

impl Kernel<&[f32]> for SumSquares {
    type Output = Squares;

    #[inline(always)]
    fn apply(&self, values: &[f32]) -> Squares {
        let mut total = Squares::default();
        for values in values.chunks(BLOCK) {
            total = total.merge(block(values));
        }
        total
    }

    fn merge(left: Squares, right: Squares) -> Squares {
        left.merge(right)
    }
}

/// The value of a one at `position`.
#[inline(always)]
fn unit(position: i32) -> f64 {
    f64::from_bits(((1023 + DIGIT_BITS * position) as u64) << 52)
}

/// The highest position at which the square of the f32 with these bits can have a digit. The square
/// is below half a unit of the next position, so it rounds to zero there.
#[inline(always)]
fn top_position(magnitude: u32) -> i32 {
    let square_bits = 2 * ((magnitude >> 23) as i32 - 126);
    square_bits.div_euclid(DIGIT_BITS)
}

/// The sum of squares of at most [`BLOCK`] values.
#[inline(always)]
pub(crate) fn block(values: &[f32]) -> Squares {
    let mut largest = 0;
    for value in values {
        largest = largest.max(value.to_bits() & !SIGN);
    }
    if largest >= INFINITY {
        return Squares { finite: false, ..Squares::default() };
    }
    let top = top_position(largest);
    // Adding such a constant rounds to a whole number of units and leaves that number in the low
    // bits. Integer sums are associative, so the compiler may vectorise them.
    let rounder = [0, 1].map(|i| unit(top - i) * 1.5 * (1u64 << 52) as f64);
    // Both are whole numbers of the higher unit, so their sum less a rounded square is exact.
    let both = rounder[0] + rounder[1];
    let mut sums = [0u64; 2];
    for values in values.chunks(STRIDE) {
        prefetch(values, 4 * BLOCK);
        for &value in values {
            let square = f64::from(value) * f64::from(value);
            let high = square + rounder[0];
            sums[0] = sums[0].wrapping_add(high.to_bits());
            sums[1] = sums[1].wrapping_add((square + (both - high)).to_bits());
        }
    }
    let digits = [0, 1].map(|i| {
        let offset = rounder[i].to_bits().wrapping_mul(values.len() as u64);
        i128::from(sums[i].wrapping_sub(offset) as i64)
    });
    Squares { top, digits, finite: true }
}
