//! Picks an instruction set at run time and spreads a loop over threads.

use pulp::{Arch, Simd, WithSimd};

/// Slices shorter than this stay on one thread: handing work over costs more than it saves.
const GRAIN: usize = 1 << 16;

/// An instruction set that this processor has. The kernels are its methods.
#[derive(Clone, Copy, Debug)]
pub struct Cpu(Arch);

impl Cpu {
    /// The widest instruction set: AVX-512, AVX2 or NEON.
    pub fn best() -> Self {
        Self(Arch::new())
    }

    /// Every instruction set that kernels can use here, the target's baseline first.
    pub fn all() -> Vec<Self> {
        let mut all = vec![Self(Arch::Scalar)];
        #[cfg(target_arch = "x86_64")]
        all.extend(pulp::x86::V3::try_new().map(|avx2| Self(Arch::V3(avx2))));
        all.push(Self::best());
        all
    }

    /// Runs `kernel` over all of `data`, on as many threads of the current rayon pool as pay.
    pub(crate) fn run<D: Split, K: Kernel<D>>(self, kernel: &K, data: D) -> K::Output {
        let len = data.len();
        let threads = if len < 2 * GRAIN { 1 } else { rayon::current_num_threads() };
        self.spread(kernel, data, threads.min(len / GRAIN))
    }

    fn spread<D: Split, K: Kernel<D>>(self, kernel: &K, data: D, threads: usize) -> K::Output {
        if threads <= 1 {
            return self.0.dispatch(Bound(kernel, data));
        }
        let half = threads / 2;
        // A multiple of 64 elements, so that no two threads write one cache line.
        let mid = (data.len() / threads * half) & !63;
        let (left, right) = data.split_at(mid);
        let (left, right) = rayon::join(
            || self.spread(kernel, left, half),
            || self.spread(kernel, right, threads - half),
        );
        K::merge(left, right)
    }
}

/// Asks for the cache lines that lie `ahead` bytes past `values`. A loop with much arithmetic
/// otherwise takes turns between computing and waiting for memory.
#[inline(always)]
pub(crate) fn prefetch<T>(values: &[T], ahead: usize) {
    for line in 0..size_of_val(values) / 64 {
        let _address = values.as_ptr().cast::<i8>().wrapping_add(ahead + 64 * line);
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch reads nothing, and never faults.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T0>(_address);
        }
    }
}

/// The operands of a loop, which can be cut at any element.
pub(crate) trait Split: Send + Sized {
    fn len(&self) -> usize;
    fn split_at(self, mid: usize) -> (Self, Self);
}

/// A loop. `apply` and all that it calls must be `#[inline(always)]`, or they are compiled for the
/// baseline instruction set only.
pub(crate) trait Kernel<D>: Sync {
    type Output: Send;
    fn apply(&self, data: D) -> Self::Output;
    fn merge(left: Self::Output, right: Self::Output) -> Self::Output;
}

struct Bound<'a, K, D>(&'a K, D);

impl<D, K: Kernel<D>> WithSimd for Bound<'_, K, D> {
    type Output = K::Output;

    #[inline(always)]
    fn with_simd<S: Simd>(self, _: S) -> K::Output {
        self.0.apply(self.1)
    }
}
