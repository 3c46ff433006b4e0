//! SIMD loops over host slices: casts, sums, norms, optimizer updates and FP8.
//!
//! This crate is internal to `zeroshard` and makes no promise of a stable API.
//!
//! Each loop is written once, over single elements, and compiled for every instruction set that
//! [`Cpu`] can pick. None fuses a multiply with an add or reorders a floating-point sum, so vector
//! width, thread count and the way a slice is cut change no bit.

mod cast;
mod cpu;
mod element;
mod format;
mod fp8;
mod moments;
mod rule;
mod squares;
mod sum;
mod update;

pub use cpu::Cpu;
pub use element::{Dtype, Floats, FloatsMut};
pub use format::{CODE_BLOCK, Format, Precision};
pub use fp8::Fp8;
pub use moments::Moment;
pub use rule::{Hyper, MOMENTS, Method, Rule, Scaling};
pub use squares::Squares;
pub use sum::Term;
pub use update::{Shard, Step};
