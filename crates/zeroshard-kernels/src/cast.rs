//! Copies between float formats.

use crate::cpu::{Cpu, Kernel, Split};
use crate::element::{Element, Floats, FloatsMut, with_element};

impl Cpu {
    /// Copies `from` into `to`, rounding to nearest even where `to` is narrower.
    pub fn cast(self, from: Floats<'_>, to: FloatsMut<'_>) {
        assert_eq!(from.numel(), to.numel());
        self.run(&Cast, (from, to));
    }
}

impl Split for (Floats<'_>, FloatsMut<'_>) {
    fn len(&self) -> usize {
        self.0.numel()
    }

    fn split_at(self, mid: usize) -> (Self, Self) {
        let (left, right) = self.1.split_at(mid);
        ((self.0.slice(0..mid), left), (self.0.slice(mid..self.0.numel()), right))
    }
}

struct Cast;

impl Kernel<(Floats<'_>, FloatsMut<'_>)> for Cast {
    type Output = ();

    #[inline(always)]
    fn apply(&self, (from, to): (Floats<'_>, FloatsMut<'_>)) {
        if from.dtype() == to.dtype() {
            return with_element!(to.dtype(), T => to.typed::<T>().copy_from_slice(from.typed()));
        }
        with_element!(from.dtype(), F => with_element!(to.dtype(), T => {
            for (to, from) in to.typed::<T>().iter_mut().zip(from.typed::<F>()) {
                *to = T::round_from(from.widen());
            }
        }));
    }

    fn merge((): (), (): ()) {}
}
