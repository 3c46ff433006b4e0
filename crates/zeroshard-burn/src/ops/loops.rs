//! Loops that the compiler vectorises. They add in a fixed order, so the SIMD width changes no bit.

use rayon::prelude::*;

const LANES: usize = 16;
/// Less work than this stays on one thread.
const GRAIN: usize = 1 << 15;

/// Runs `work` with the processor's widest instructions. It must be `#[inline(always)]`.
#[inline(always)]
pub(super) fn wide<T>(work: impl FnOnce() -> T) -> T {
    pulp::Arch::new().dispatch(work)
}

/// Calls `each` with every row and its number, [widely](wide), and returns the results in order.
pub(super) fn for_rows<T: Send>(
    values: &mut [f32],
    columns: usize,
    each: impl Fn(usize, &mut [f32]) -> T + Sync,
) -> Vec<T> {
    let one = |(row, values): (usize, &mut [f32])| {
        wide(
            #[inline(always)]
            || each(row, values),
        )
    };
    if values.len() < GRAIN || rayon::current_num_threads() == 1 {
        return values.chunks_mut(columns.max(1)).enumerate().map(one).collect();
    }
    values.par_chunks_mut(columns).enumerate().map(one).collect()
}

#[inline(always)]
fn fold(a: &[f32], b: &[f32], start: f32, add: impl Fn(f32, f32, f32) -> f32) -> [f32; LANES] {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut lanes = [start; LANES];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..LANES {
            lanes[lane] = add(lanes[lane], a[lane], b[lane]);
        }
    }
    let mut all = lanes;
    for ((lane, a), b) in all.iter_mut().zip(a_rest).zip(b_rest) {
        *lane = add(*lane, *a, *b);
    }
    all
}

#[inline(always)]
pub(super) fn dot(a: &[f32], b: &[f32]) -> f32 {
    fold(a, b, 0.0, |sum, a, b| sum + a * b).iter().sum()
}

/// Turns `values` into their softmax, and returns the logarithm of the sum of their exponentials.
#[inline(always)]
pub(super) fn softmax(values: &mut [f32]) -> f32 {
    let larger = |most: f32, value: f32| if value > most { value } else { most };
    let most = fold(values, values, f32::MIN, |most, value, _| larger(most, value));
    let most = most.into_iter().fold(f32::MIN, larger);
    // In parts, or fp32 would drop the tail of a large vocabulary.
    let mut sum = 0.0;
    for part in values.chunks_mut(512) {
        for value in part.iter_mut() {
            *value = exp(*value - most);
        }
        sum += f64::from(fold(part, part, 0.0, |sum, value, _| sum + value).iter().sum::<f32>());
    }
    let scale = sum.recip() as f32;
    for value in values {
        *value *= scale;
    }
    most + sum.ln() as f32
}

/// `e^x` to two ulps, up to `e^60`. Below `e^-60` it is zero, which keeps slow subnormal numbers away.
#[inline(always)]
pub(super) fn exp(x: f32) -> f32 {
    const LIMIT: f32 = 60.0;
    // Adding this rounds to a whole number, which then stands in the lowest bits.
    const ROUNDER: f32 = 12_582_912.0;
    // Their sum is ln 2, and the first has so few bits that its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let bounded = x.clamp(-LIMIT, LIMIT);
    let rounded = bounded * std::f32::consts::LOG2_E + ROUNDER;
    let twos = rounded - ROUNDER;
    let rest = bounded - twos * LN_2[0] - twos * LN_2[1];
    let mut series = 1.0 / 5040.0;
    for factor in [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series * rest + factor;
    }
    let power = f32::from_bits(rounded.to_bits().wrapping_add(127) << 23);
    if x < -LIMIT { 0.0 } else { series * power }
}

#[cfg(test)]
mod tests {
    use super::exp;

    #[test]
    fn exp_is_exact_to_two_ulps_and_keeps_nan() {
        for x in (-60_000..=60_000).map(|n| n as f32 / 1000.0) {
            let error = f64::from(exp(x)) / f64::from(x).exp() - 1.0;
            assert!(error.abs() < 2.0 * f64::from(f32::EPSILON), "{x}: {error}");
        }
        assert!(exp(f32::NAN).is_nan() && exp(f32::NEG_INFINITY) == 0.0);
    }
}
