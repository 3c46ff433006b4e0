//! Lets a kernel work in fp32 on moments of any format.
//!
//! Narrow ones are rounded stochastically, or a change of less than half a step would never count. The
//! noise depends only on the parameter, its count of updates and the element, so no cut changes a bit.

use crate::element::Dtype;
use crate::format::Format;

/// Elements updated at a time. They stay in the first-level cache until they are stored.
pub(crate) const BLOCK: usize = 512;

/// Some elements of one moment.
#[derive(Debug)]
pub struct Moment<'a> {
    /// How they are stored.
    pub format: Format,
    /// Their bytes, which start with a block.
    pub bytes: &'a mut [u8],
}

impl<'a> From<&'a mut [f32]> for Moment<'a> {
    fn from(values: &'a mut [f32]) -> Self {
        Self { format: Format::Floats(Dtype::F32), bytes: bytemuck::cast_slice_mut(values) }
    }
}

impl Moment<'_> {
    #[inline(always)]
    pub(crate) fn split_at(self, mid: usize) -> (Self, Self) {
        let Self { format, bytes } = self;
        let (left, right) = bytes.split_at_mut(format.bytes(mid).min(bytes.len()));
        (Self { format, bytes: left }, Self { format, bytes: right })
    }

    #[inline(always)]
    fn is_narrow(&self) -> bool {
        self.format != Format::Floats(Dtype::F32) && !self.bytes.is_empty()
    }

    /// Its `len` elements: in place, or in `scratch`.
    #[inline(always)]
    fn open<'s>(&'s mut self, len: usize, scratch: &'s mut [f32; BLOCK]) -> &'s mut [f32] {
        if self.bytes.is_empty() {
            return &mut [];
        }
        if !self.is_narrow() {
            return bytemuck::cast_slice_mut(self.bytes);
        }
        self.format.unpack(self.bytes, &mut scratch[..len]);
        &mut scratch[..len]
    }
}

/// The room in which a kernel sees narrow moments.
#[repr(align(64))]
pub(crate) struct Workbench {
    values: [[f32; BLOCK]; 2],
    noise: [[u32; BLOCK]; 2],
    seed: u32,
}

impl Workbench {
    #[inline(always)]
    pub fn new(seed: u32) -> Self {
        Self { values: [[0.0; BLOCK]; 2], noise: [[0; BLOCK]; 2], seed }
    }

    /// At most [`BLOCK`] elements of both moments, in fp32.
    #[inline(always)]
    pub fn open<'s>(
        &'s mut self,
        moments: &'s mut [Moment<'_>; 2],
        len: usize,
    ) -> [&'s mut [f32]; 2] {
        let ([first, second], [one, other]) = (moments, &mut self.values);
        [first.open(len, one), second.open(len, other)]
    }

    /// Stores what was opened, which starts at the parameter's element `start`.
    #[inline(always)]
    pub fn close(&mut self, moments: &mut [Moment<'_>; 2], start: usize, len: usize) {
        if !moments[0].is_narrow() {
            return;
        }
        let ([low, high], first) = (&mut self.noise, self.seed.wrapping_add(start as u32));
        for (at, (low, high)) in low[..len].iter_mut().zip(high).enumerate() {
            let bits = scramble(first.wrapping_add(at as u32));
            (*low, *high) = (bits & 0xffff, bits >> 16);
        }
        for ((moment, values), noise) in moments.iter_mut().zip(&self.values).zip(&self.noise) {
            if moment.is_narrow() {
                moment.format.pack(&values[..len], noise, moment.bytes);
            }
        }
    }
}

/// A bijection in which each bit of `x` flips about half of the result's.
#[inline(always)]
pub(crate) fn scramble(x: u32) -> u32 {
    let x = (x ^ x >> 16).wrapping_mul(0x7feb_352d);
    let x = (x ^ x >> 15).wrapping_mul(0x846c_a68b);
    x ^ x >> 16
}
