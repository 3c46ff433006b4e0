//! FP8 casts equal a search for the nearest value, on each instruction set.

use half::{bf16, f16};
use zeroshard_kernels::{Cpu, Dtype, Floats, Fp8};

/// The finite values from zero up, by their code.
fn grid(format: Fp8) -> Vec<f32> {
    let (bits, bias) = if format == Fp8::E4M3 { (3, 7) } else { (2, 15) };
    let value = |code: i32| {
        let (exponent, fraction) = (code >> bits, (code % (1 << bits)) as f32 / (1 << bits) as f32);
        (fraction + exponent.min(1) as f32) * 2f32.powi(exponent.max(1) - bias)
    };
    (0..128).map(value).take_while(|&value| value <= format.max()).collect()
}

fn nearest(grid: &[f32], value: f32, scale: f32) -> u8 {
    let size = f64::from((value.abs() * scale).min(grid[grid.len() - 1]));
    let above = grid.partition_point(|&step| f64::from(step) < size);
    let rank = |&code: &usize| ((f64::from(grid[code]) - size).abs().to_bits(), code % 2);
    let code = [above.saturating_sub(1), above].into_iter().min_by_key(rank).unwrap() as u8;
    if value.is_finite() { code | u8::from(value.is_sign_negative()) << 7 } else { 0x7f }
}

#[test]
fn every_16_bit_value_rounds_to_the_nearest_even_and_saturates() {
    let all: Vec<u16> = (0..3).flat_map(|_| 0..=u16::MAX).collect();
    for (dtype, format) in
        [Dtype::Bf16, Dtype::F16].into_iter().flat_map(|d| [(d, Fp8::E4M3), (d, Fp8::E5M2)])
    {
        let widen = |&bits: &u16| {
            if dtype == Dtype::F16 {
                f16::from_bits(bits).to_f32()
            } else {
                bf16::from_bits(bits).to_f32()
            }
        };
        let grid = grid(format);
        for scale in [1.0, 0.37, 3e30] {
            let want: Vec<u8> = all.iter().map(|bits| nearest(&grid, widen(bits), scale)).collect();
            for cpu in Cpu::all() {
                let mut got = vec![0; all.len()];
                let amax = cpu.quantize(
                    Floats::new(dtype, bytemuck::cast_slice(&all)),
                    scale,
                    format,
                    &mut got,
                );
                assert!(
                    got == want && amax.is_nan(),
                    "{dtype} to {format:?} at {scale} on {cpu:?}"
                );
            }
        }
    }
}

#[test]
fn every_code_widens_exactly() {
    let codes: Vec<u8> = (0..=255).collect();
    for (cpu, format) in Cpu::all().into_iter().flat_map(|cpu| [(cpu, Fp8::E4M3), (cpu, Fp8::E5M2)])
    {
        let (grid, mut wide) = (grid(format), vec![0.0; 256]);
        cpu.dequantize(&codes, format, &mut wide);
        for (code, got) in wide.into_iter().enumerate() {
            let want = grid.get(code % 128).map(|&size| if code < 128 { size } else { -size });
            assert_eq!(got.to_bits(), want.unwrap_or(f32::NAN).to_bits(), "{code} in {format:?}");
        }
    }
}

#[test]
fn the_amax_is_the_largest_magnitude_before_scaling() {
    let mut values = vec![0.5f32; 200_001];
    values[170_000] = -3.0;
    for cpu in Cpu::all() {
        assert_eq!(cpu.amax(values.as_slice().into()), 3.0);
        assert_eq!(
            cpu.quantize(values.as_slice().into(), 9.0, Fp8::E4M3, &mut vec![0; values.len()]),
            3.0
        );
    }
}
