//! The float formats that kernels read and write, and their conversions.
//!
//! Conversions are branch-free integer arithmetic, so that they vectorise on every instruction set.

use serde::{Deserialize, Serialize};

/// A format that weights and gradients can have.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize,
)]
pub enum Dtype {
    /// IEEE single precision.
    #[default]
    #[serde(rename = "fp32")]
    F32,
    /// bfloat16.
    #[serde(rename = "bf16")]
    Bf16,
    /// IEEE half precision.
    #[serde(rename = "fp16")]
    F16,
    /// A byte of a frozen parameter of any other format. As a number it is exact in each of the rest.
    #[serde(rename = "bytes")]
    Byte,
}

impl Dtype {
    /// Bytes in one element.
    pub fn size(self) -> usize {
        match self {
            Dtype::F32 => 4,
            Dtype::Bf16 | Dtype::F16 => 2,
            Dtype::Byte => 1,
        }
    }
}

impl std::fmt::Display for Dtype {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Dtype::F32 => "fp32",
            Dtype::Bf16 => "bf16",
            Dtype::F16 => "fp16",
            Dtype::Byte => "bytes",
        })
    }
}

/// Floats of any [`Dtype`], to read.
#[derive(Clone, Copy, Debug)]
pub struct Floats<'a> {
    dtype: Dtype,
    bytes: &'a [u8],
}

impl<'a> Floats<'a> {
    /// Views `bytes`, which must be aligned for `dtype`.
    pub fn new(dtype: Dtype, bytes: &'a [u8]) -> Self {
        Self { dtype, bytes }
    }

    /// The elements' format.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// The elements' memory.
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// The number of elements.
    pub fn numel(&self) -> usize {
        self.bytes.len() / self.dtype.size()
    }

    /// The elements in `range`.
    pub fn slice(&self, range: std::ops::Range<usize>) -> Self {
        let size = self.dtype.size();
        Self::new(self.dtype, &self.bytes[range.start * size..range.end * size])
    }

    pub(crate) fn typed<T: Element>(&self) -> &'a [T] {
        if self.bytes.is_empty() { &[] } else { bytemuck::cast_slice(self.bytes) }
    }
}

impl<'a> From<&'a [f32]> for Floats<'a> {
    fn from(values: &'a [f32]) -> Self {
        Self::new(Dtype::F32, bytemuck::cast_slice(values))
    }
}

/// Floats of any [`Dtype`], to write.
#[derive(Debug)]
pub struct FloatsMut<'a> {
    dtype: Dtype,
    bytes: &'a mut [u8],
}

impl<'a> FloatsMut<'a> {
    /// Views `bytes`, which must be aligned for `dtype`.
    pub fn new(dtype: Dtype, bytes: &'a mut [u8]) -> Self {
        Self { dtype, bytes }
    }

    /// The elements' format.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// The number of elements.
    pub fn numel(&self) -> usize {
        self.bytes.len() / self.dtype.size()
    }

    pub(crate) fn split_at(self, mid: usize) -> (Self, Self) {
        let (left, right) = self.bytes.split_at_mut(mid * self.dtype.size());
        (Self::new(self.dtype, left), Self::new(self.dtype, right))
    }

    pub(crate) fn typed<T: Element>(self) -> &'a mut [T] {
        if self.bytes.is_empty() { &mut [] } else { bytemuck::cast_slice_mut(self.bytes) }
    }
}

impl<'a> From<&'a mut [f32]> for FloatsMut<'a> {
    fn from(values: &'a mut [f32]) -> Self {
        Self::new(Dtype::F32, bytemuck::cast_slice_mut(values))
    }
}

/// Runs `$body` with `$T` standing for the element type of `$dtype`.
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        match $dtype {
            $crate::Dtype::F32 => {
                type $T = f32;
                $body
            }
            $crate::Dtype::Bf16 => {
                type $T = $crate::element::Bf16;
                $body
            }
            $crate::Dtype::F16 => {
                type $T = $crate::element::F16;
                $body
            }
            $crate::Dtype::Byte => {
                type $T = u8;
                $body
            }
        }
    };
}
pub(crate) use with_element;

pub(crate) const SIGN: u32 = 0x8000_0000;
pub(crate) const INFINITY: u32 = 0x7f80_0000;

pub(crate) trait Element: bytemuck::Pod + PartialEq {
    fn widen(self) -> f32;
    /// Rounds to nearest, ties to even. What was widened comes back with its bits, even a NaN.
    fn round_from(value: f32) -> Self;
}

impl Element for f32 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }

    #[inline(always)]
    fn round_from(value: f32) -> Self {
        value
    }
}

impl Element for u8 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self.into()
    }

    #[inline(always)]
    fn round_from(value: f32) -> Self {
        value as u8
    }
}

#[derive(Clone, Copy, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub(crate) struct Bf16(u16);

impl Element for Bf16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.0) << 16)
    }

    #[inline(always)]
    fn round_from(value: f32) -> Self {
        let bits = if value.is_nan() && value.to_bits() & 0xffff != 0 {
            0x7fc0_0000
        } else {
            value.to_bits()
        };
        Self((bits.wrapping_add(0x7fff + ((bits >> 16) & 1)) >> 16) as u16)
    }
}

#[derive(Clone, Copy, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub(crate) struct F16(u16);

impl F16 {
    /// The difference between the two formats' exponent biases, in an f32's exponent field.
    const REBIAS: u32 = (127 - 15) << 23;
    /// The bits of 2^-14, the smallest normal value.
    const MIN_NORMAL: u32 = Self::REBIAS + (1 << 23);
    /// In [0.5, 1) an f32 steps by 2^-24, which is also the step of fp16's subnormals.
    const SUBNORMAL_GRID: f32 = 0.5;
}

impl Element for F16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        let magnitude = u32::from(self.0 & 0x7fff);
        let subnormal =
            f32::from_bits(Self::SUBNORMAL_GRID.to_bits() + magnitude) - Self::SUBNORMAL_GRID;
        let normal = (magnitude << 13) + Self::REBIAS;
        let bits = if magnitude < 0x0400 { subnormal.to_bits() } else { normal };
        let bits = if magnitude >= 0x7c00 { normal | INFINITY } else { bits };
        f32::from_bits(bits | u32::from(self.0 & 0x8000) << 16)
    }

    #[inline(always)]
    fn round_from(value: f32) -> Self {
        let magnitude = value.to_bits() & !SIGN;
        let subnormal = (f32::from_bits(magnitude) + Self::SUBNORMAL_GRID)
            .to_bits()
            .wrapping_sub(Self::SUBNORMAL_GRID.to_bits());
        let normal = (magnitude + 0x0fff + ((magnitude >> 13) & 1)).wrapping_sub(Self::REBIAS);
        let bits =
            if magnitude < Self::MIN_NORMAL { subnormal } else { (normal >> 13).min(0x7c00) };
        let nan = if magnitude & 0x1fff == 0 { 0x7c00 | magnitude >> 13 & 0x3ff } else { 0x7e00 };
        Self(
            (if magnitude > INFINITY { nan } else { bits } | (value.to_bits() & SIGN) >> 16) as u16,
        )
    }
}
