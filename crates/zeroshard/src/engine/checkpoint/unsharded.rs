//! Loads a parameter of bytes that the checkpoint has as a buffer, or as floats of the same dtype.
//! Format versions 1 and 2 have them so.

use super::fit::Fit;
use crate::checkpoint::{Files, Kind, SavedParam, Tensor, tensor_type};
use crate::engine::Engine;
use crate::error::Result;
use crate::layout::Raw;

/// Where such a parameter is.
pub(super) enum Stored<'a> {
    Buffer(&'a Tensor<'static>),
    Weight(&'a SavedParam),
}

impl Stored<'_> {
    pub fn is_like(&self, raw: &Raw) -> bool {
        let (dtype, shape) = match self {
            Stored::Buffer(buffer) => (Some(buffer.dtype), &buffer.shape),
            Stored::Weight(saved) => (saved.dtype.map(tensor_type), &saved.shape),
        };
        (dtype, shape) == (Some(raw.dtype), &raw.shape)
    }
}

impl Engine {
    /// This rank's piece of each.
    pub(super) fn read_as_bytes(
        &self,
        files: &mut Files,
        fit: &Fit<'_>,
    ) -> Result<Vec<(usize, Vec<u8>)>> {
        let read = |(param, stored): &(usize, Stored<'_>)| {
            let (range, saved) = match (self.own_range(*param), stored) {
                (range, Stored::Buffer(buffer)) => {
                    return Ok((*param, buffer.bytes[range].to_vec()));
                }
                (range, Stored::Weight(saved)) => (range, saved),
            };
            let (size, scratch) = (saved.dtype_of(Kind::Weight).size(), &mut Vec::new());
            let elements = range.start / size..range.end.div_ceil(size);
            let bytes = files.read(saved, Kind::Weight, elements, scratch)?.bytes();
            Ok((*param, bytes[range.start % size..][..range.len()].to_vec()))
        };
        fit.as_bytes.iter().map(read).collect()
    }
}
