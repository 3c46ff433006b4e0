//! Casts to and from the two 8-bit float formats.

use serde::{Deserialize, Serialize};

use crate::cpu::{Cpu, Kernel, Split};
use crate::element::{Element, Floats, INFINITY, SIGN, with_element};

const NAN: u32 = 0x7f;

/// An 8-bit float format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fp8 {
    /// Three bits of mantissa and no infinities.
    E4M3,
    /// Two bits of mantissa and fp16's range.
    E5M2,
}

impl Fp8 {
    /// The largest finite value.
    pub fn max(self) -> f32 {
        match self {
            Fp8::E4M3 => 448.0,
            Fp8::E5M2 => 57344.0,
        }
    }

    fn shape(self) -> Shape {
        let (mantissa, bias, not_finite) = match self {
            Fp8::E4M3 => (3, 7, NAN),
            Fp8::E5M2 => (2, 15, 0x7c),
        };
        let (dropped, rebias) = (23 - mantissa, (127 - bias) << 23);
        let grid = f32::from_bits(rebias + ((dropped + 1) << 23));
        Shape { dropped, rebias, grid, max: self.max().to_bits(), not_finite }
    }
}

/// A format's constants, so that one branch-free loop serves both.
#[derive(Clone, Copy)]
struct Shape {
    /// The bits of an f32's mantissa that are rounded away.
    dropped: u32,
    /// The difference between the exponent biases, in an f32's exponent field.
    rebias: u32,
    /// An f32 whose last bit is worth the step of the format's subnormals.
    grid: f32,
    /// The bits of the largest finite value, as an f32.
    max: u32,
    /// The lowest magnitude that is not a number.
    not_finite: u32,
}

impl Cpu {
    /// The largest magnitude in `values`. It is NaN if one of them is.
    pub fn amax(self, values: Floats<'_>) -> f32 {
        f32::from_bits(self.run(&Amax, values))
    }

    /// Writes `values * scale` to `out`, rounding to nearest even and saturating, and returns the
    /// [`amax`](Self::amax) of `values`. An infinite value becomes NaN, so that it isn't hidden.
    pub fn quantize(self, values: Floats<'_>, scale: f32, format: Fp8, out: &mut [u8]) -> f32 {
        assert_eq!(values.numel(), out.len());
        f32::from_bits(self.run(&Quantize(format.shape(), scale), (values, out)))
    }

    /// Widens `bytes`, without a scale. Whatever is not finite becomes NaN.
    pub fn dequantize(self, bytes: &[u8], format: Fp8, out: &mut [f32]) {
        assert_eq!(bytes.len(), out.len());
        self.run(&Dequantize(format.shape()), (bytes, out));
    }
}

impl Split for (Floats<'_>, &mut [u8]) {
    fn len(&self) -> usize {
        self.1.len()
    }

    fn split_at(self, mid: usize) -> (Self, Self) {
        let (from, to) = (self.0.split_at(mid), self.1.split_at_mut(mid));
        ((from.0, to.0), (from.1, to.1))
    }
}

impl Split for (&[u8], &mut [f32]) {
    fn len(&self) -> usize {
        self.1.len()
    }

    fn split_at(self, mid: usize) -> (Self, Self) {
        let (from, to) = (self.0.split_at(mid), self.1.split_at_mut(mid));
        ((from.0, to.0), (from.1, to.1))
    }
}

impl Split for Floats<'_> {
    fn len(&self) -> usize {
        self.numel()
    }

    fn split_at(self, mid: usize) -> (Self, Self) {
        (self.slice(0..mid), self.slice(mid..self.numel()))
    }
}

struct Amax;

impl Kernel<Floats<'_>> for Amax {
    type Output = u32;

    #[inline(always)]
    fn apply(&self, values: Floats<'_>) -> u32 {
        let mut largest = 0;
        with_element!(values.dtype(), T => for value in values.typed::<T>() {
            largest = largest.max(value.widen().to_bits() & !SIGN);
        });
        largest
    }

    fn merge(left: u32, right: u32) -> u32 {
        left.max(right)
    }
}

struct Quantize(Shape, f32);

impl Kernel<(Floats<'_>, &mut [u8])> for Quantize {
    type Output = u32;

    #[inline(always)]
    fn apply(&self, (values, out): (Floats<'_>, &mut [u8])) -> u32 {
        let Self(Shape { dropped, rebias, grid, max, .. }, scale) = *self;
        let mut largest = 0;
        with_element!(values.dtype(), T => for (out, value) in out.iter_mut().zip(values.typed::<T>()) {
            let bits = value.widen().to_bits();
            largest = largest.max(bits & !SIGN);
            let magnitude = (f32::from_bits(bits & !SIGN) * scale).to_bits().min(max);
            let subnormal = (f32::from_bits(magnitude) + grid).to_bits() - grid.to_bits();
            let half = (1 << (dropped - 1)) - 1 + ((magnitude >> dropped) & 1);
            let normal = (magnitude + half).wrapping_sub(rebias) >> dropped;
            let code = if magnitude < rebias + (1 << 23) { subnormal } else { normal };
            *out = if bits & !SIGN >= INFINITY { NAN } else { code | (bits & SIGN) >> 24 } as u8;
        });
        largest
    }

    fn merge(left: u32, right: u32) -> u32 {
        left.max(right)
    }
}

struct Dequantize(Shape);

impl Kernel<(&[u8], &mut [f32])> for Dequantize {
    type Output = ();

    #[inline(always)]
    fn apply(&self, (bytes, out): (&[u8], &mut [f32])) {
        let Shape { dropped, rebias, grid, not_finite, .. } = self.0;
        for (out, &byte) in out.iter_mut().zip(bytes) {
            let code = u32::from(byte & 0x7f);
            let subnormal = (f32::from_bits(grid.to_bits() + code) - grid).to_bits();
            let bits =
                if code << dropped < 1 << 23 { subnormal } else { (code << dropped) + rebias };
            let value = f32::from_bits(bits | u32::from(byte & 0x80) << 24);
            *out = if code >= not_finite { f32::NAN } else { value };
        }
    }

    fn merge((): (), (): ()) {}
}
