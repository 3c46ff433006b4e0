//! How state is stored: as floats, or as 8-bit codes.
//!
//! Codes come in blocks of 64, followed by a little-endian word. A code `c` above zero stands for the
//! fp32 number with the bits `(base + c - 1) << shift`, where the word is `base << 8 | shift`. So a block
//! has a window of 255 neighbouring floats, or 127 and a sign, with 2 to 7 bits of mantissa: as many as
//! let the window span its values. Every value is on a grid that doesn't depend on the block, so what has
//! been decoded encodes again without loss.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::cpu::{Cpu, Kernel, Split};
use crate::element::{Dtype, Floats, FloatsMut, SIGN};

/// The elements in a block of codes.
pub const CODE_BLOCK: usize = 64;
const BLOCK_BYTES: usize = CODE_BLOCK + 4;
/// The bits that a code drops of an fp32 number. The last leaves a window of 31 or 63 binades.
const SHIFTS: Range<u32> = 16..22;
/// The noise that rounds to nearest.
const HALF: u32 = 0x7fff;

/// How moments are kept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Precision {
    #[serde(rename = "8bit")]
    Codes,
    #[serde(rename = "bf16")]
    Bf16,
    #[default]
    #[serde(rename = "fp32")]
    F32,
}

impl Precision {
    /// Whether it is fp32.
    pub fn is_full(&self) -> bool {
        *self == Precision::F32
    }

    /// The format of the moment `name`.
    pub fn of(self, name: &str) -> Format {
        match self {
            Precision::F32 => Format::Floats(Dtype::F32),
            Precision::Bf16 => Format::Floats(Dtype::Bf16),
            Precision::Codes => Format::Codes { signed: !["exp_avg_sq", "sum"].contains(&name) },
        }
    }

    /// A parameter may be cut only at multiples of this many elements.
    pub fn grain(self) -> usize {
        if self == Precision::Codes { CODE_BLOCK } else { 1 }
    }
}

impl std::fmt::Display for Precision {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(["8bit", "bf16", "fp32"][*self as usize])
    }
}

/// The format of one kind of state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// One number for each element.
    Floats(Dtype),
    /// Blocks of codes. Below its window, a signed value becomes zero. An unsigned one, which is a
    /// divisor, becomes the window's least.
    Codes {
        /// Whether a code's top bit is the sign.
        signed: bool,
    },
}

impl Format {
    /// The bytes of so many elements.
    #[inline(always)]
    pub fn bytes(self, elements: usize) -> usize {
        match self {
            Format::Floats(dtype) => elements * dtype.size(),
            Format::Codes { .. } => elements.div_ceil(CODE_BLOCK) * BLOCK_BYTES,
        }
    }

    /// The bytes of some `elements`, which must start with a block.
    pub fn span(self, elements: &Range<usize>) -> Range<usize> {
        self.bytes(elements.start)..self.bytes(elements.end)
    }

    /// The first element of the block that has `element`.
    pub fn block_start(self, element: usize) -> usize {
        if let Format::Codes { .. } = self { element - element % CODE_BLOCK } else { element }
    }

    /// For moments, so for bf16 and codes only.
    #[inline(always)]
    pub(crate) fn unpack(self, bytes: &[u8], values: &mut [f32]) {
        let Format::Codes { signed } = self else {
            for (value, half) in values.iter_mut().zip(bytes.as_chunks().0) {
                *value = f32::from_bits(u32::from(u16::from_ne_bytes(*half)) << 16);
            }
            return;
        };
        let (blocks, (whole, rest)) = (bytes.as_chunks().0, values.as_chunks_mut());
        for (values, block) in whole.iter_mut().zip(blocks) {
            decode_block(block, signed, values);
        }
        if !rest.is_empty() {
            let mut padded = [0.0; CODE_BLOCK];
            decode_block(&blocks[whole.len()], signed, &mut padded);
            rest.copy_from_slice(&padded[..rest.len()]);
        }
    }

    /// The reverse. Each value rounds up with a chance that its 16 bits of `noise` decide.
    #[inline(always)]
    pub(crate) fn pack(self, values: &[f32], noise: &[u32], bytes: &mut [u8]) {
        let Format::Codes { signed } = self else {
            for ((half, value), noise) in bytes.as_chunks_mut().0.iter_mut().zip(values).zip(noise)
            {
                *half = ((value.to_bits().wrapping_add(*noise) >> 16) as u16).to_ne_bytes();
            }
            return;
        };
        let (blocks, (whole, rest)) = (bytes.as_chunks_mut().0, values.as_chunks());
        for ((block, values), noise) in blocks.iter_mut().zip(whole).zip(noise.as_chunks().0) {
            encode_block(values, noise, signed, block);
        }
        if !rest.is_empty() {
            let (mut padded, mut own) = ([0.0; CODE_BLOCK], [0; CODE_BLOCK]);
            padded[..rest.len()].copy_from_slice(rest);
            own[..rest.len()].copy_from_slice(&noise[CODE_BLOCK * whole.len()..][..rest.len()]);
            encode_block(&padded, &own, signed, &mut blocks[whole.len()]);
        }
    }
}

#[inline(always)]
fn decode_block(block: &[u8; BLOCK_BYTES], signed: bool, values: &mut [f32; CODE_BLOCK]) {
    let word = u32::from_le_bytes(std::array::from_fn(|at| block[CODE_BLOCK + at]));
    let (below, shift, sign) = ((word >> 8).wrapping_sub(1), word & 31, u32::from(signed) << 7);
    for (value, &byte) in values.iter_mut().zip(block) {
        let code = u32::from(byte) & !sign;
        let magnitude = if code == 0 { 0 } else { below.wrapping_add(code) << shift };
        *value = f32::from_bits(magnitude | (u32::from(byte) & sign) << 24);
    }
}

#[inline(always)]
fn encode_block(
    values: &[f32; CODE_BLOCK],
    noise: &[u32; CODE_BLOCK],
    signed: bool,
    block: &mut [u8; BLOCK_BYTES],
) {
    // Magnitudes are in the order of their bits. Zero wraps around, so that it is never the least.
    let (mut least, mut most) = (u32::MAX, 0);
    for value in values {
        let magnitude = value.to_bits() & !SIGN;
        (least, most) = (least.min(magnitude.wrapping_sub(1)), most.max(magnitude));
    }
    let (least, steps) = (least.wrapping_add(1), if signed { 126 } else { 254 });
    let top = |shift: u32| (most + ((1 << shift) - 1)) >> shift;
    let mut shift = SHIFTS.start;
    for finer in SHIFTS.start..SHIFTS.end - 1 {
        shift += u32::from(top(finer) - (least >> finer) > steps);
    }
    let (base, lowest, sign) =
        (top(shift).saturating_sub(steps), i32::from(!signed), u32::from(signed) << 7);
    for ((byte, value), noise) in block.iter_mut().zip(values).zip(noise) {
        let magnitude = value.to_bits() & !SIGN;
        let rounded = (magnitude + (noise << (shift - SHIFTS.start))) >> shift;
        let code = (rounded as i32 - (base as i32 - 1)).max(lowest) as u32;
        *byte = (if magnitude == 0 { 0 } else { code } | value.to_bits() >> 24 & sign) as u8;
    }
    block[CODE_BLOCK..].copy_from_slice(&(base << 8 | shift).to_le_bytes());
}

impl Cpu {
    /// Fills `values` from their `bytes` in `format`.
    pub fn decode(self, format: Format, bytes: &[u8], values: &mut [f32]) {
        assert_eq!(bytes.len(), format.bytes(values.len()));
        match format {
            Format::Floats(dtype) => self.cast(Floats::new(dtype, bytes), values.into()),
            Format::Codes { .. } => self.run(&Decode, Coded(format, bytes, values)),
        }
    }

    /// Stores `values` as `bytes` in `format`, rounded to nearest.
    pub fn encode(self, format: Format, values: Floats<'_>, bytes: &mut [u8]) {
        assert_eq!(bytes.len(), format.bytes(values.numel()));
        if let Format::Floats(dtype) = format {
            return self.cast(values, FloatsMut::new(dtype, bytes));
        }
        let mut wide = [0.0; 16 * CODE_BLOCK];
        let noise = wide.map(|_| HALF);
        for (at, bytes) in
            (0..).step_by(wide.len()).zip(bytes.chunks_mut(format.bytes(noise.len())))
        {
            let wide = &mut wide[..noise.len().min(values.numel() - at)];
            self.cast(values.slice(at..at + wide.len()), (&mut *wide).into());
            format.pack(wide, &noise, bytes);
        }
    }
}

struct Coded<'a>(Format, &'a [u8], &'a mut [f32]);

impl Split for Coded<'_> {
    fn len(&self) -> usize {
        self.2.len()
    }

    fn split_at(self, mid: usize) -> (Self, Self) {
        let (bytes, values) = (self.1.split_at(self.0.bytes(mid)), self.2.split_at_mut(mid));
        (Coded(self.0, bytes.0, values.0), Coded(self.0, bytes.1, values.1))
    }
}

struct Decode;

impl Kernel<Coded<'_>> for Decode {
    type Output = ();

    #[inline(always)]
    fn apply(&self, Coded(format, bytes, values): Coded<'_>) {
        format.unpack(bytes, values);
    }

    fn merge((): (), (): ()) {}
}
