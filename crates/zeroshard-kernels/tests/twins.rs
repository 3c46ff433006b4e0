//! Every kernel equals its scalar twin bit for bit, on each instruction set and thread count.
//!
//! The twin of a loop is the same call made one element at a time, which no vector can hold. Casts
//! are also checked against the `half` crate, and updates against their formulas in f64.

use bytemuck::{cast_slice, cast_slice_mut};
use half::{bf16, f16};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use zeroshard_kernels::{Cpu, Dtype, Floats, FloatsMut, Hyper, Rule, Shard, Squares, Step, Term};

const BETAS: [f64; 2] = [0.9, 0.99];
const RULES: [Rule; 8] = [
    Rule::Adam { betas: BETAS, eps: 1e-3, decoupled: true, bias_correction: true },
    Rule::Adam { betas: BETAS, eps: 1e-3, decoupled: false, bias_correction: false },
    Rule::Sgd { momentum: 0.0, dampening: 0.0, nesterov: false },
    Rule::Sgd { momentum: 0.9, dampening: 0.1, nesterov: false },
    Rule::Sgd { momentum: 0.9, dampening: 0.0, nesterov: true },
    Rule::Adagrad { eps: 1e-3, lr_decay: 0.1, initial_accumulator: 0.2 },
    Rule::Lion { betas: BETAS },
    Rule::Lamb {
        betas: BETAS,
        eps: 1e-3,
        bias_correction: true,
        eps_inside_sqrt: false,
        min_coeff: 0.01,
        max_coeff: 10.0,
    },
];

fn seeded() -> ProptestConfig {
    ProptestConfig {
        cases: 48,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}

fn noise(len: usize, seed: u32) -> Vec<f32> {
    let hash = |i: u32| {
        (i ^ seed.wrapping_mul(0x85eb_ca6b))
            .wrapping_mul(0x9e37_79b9)
            .rotate_left(13)
            .wrapping_mul(0xc2b2_ae35)
    };
    (0..len as u32).map(|i| (hash(i) >> 8) as f32 / (1 << 23) as f32 - 1.0).collect()
}

fn bits(values: &[f32]) -> Vec<u32> {
    cast_slice(values).to_vec()
}

/// Runs `check` on every instruction set, with one thread and with three.
fn on_every_cpu(check: impl Fn(Cpu) + Sync) {
    for threads in [1, 3] {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        pool.install(|| Cpu::all().into_iter().for_each(&check));
    }
}

fn reference_widen(dtype: Dtype, bits: u16) -> f32 {
    if dtype == Dtype::F16 { f16::from_bits(bits).to_f32() } else { bf16::from_bits(bits).to_f32() }
}

fn reference_round(dtype: Dtype, x: f32) -> u16 {
    if dtype == Dtype::F16 { f16::from_f32(x).to_bits() } else { bf16::from_f32(x).to_bits() }
}

#[test]
fn every_16_bit_value_widens_exactly() {
    let all: Vec<u16> = (0..=u16::MAX).collect();
    on_every_cpu(|cpu| {
        for dtype in [Dtype::Bf16, Dtype::F16] {
            let mut wide = vec![0.0f32; all.len()];
            cpu.cast(Floats::new(dtype, cast_slice(&all)), wide.as_mut_slice().into());
            for (&bits, got) in all.iter().zip(wide) {
                let want = reference_widen(dtype, bits);
                assert!(got.to_bits() == want.to_bits() || got.is_nan() && want.is_nan());
            }
        }
    });
}

#[test]
fn a_cast_rounds_to_nearest_even_around_every_tie() {
    let around = |high: u32| [0, 1, 0xfff].map(|low| f32::from_bits(high << 12 | low));
    let values: Vec<f32> = (0..1 << 20).flat_map(around).collect();
    on_every_cpu(|cpu| {
        for dtype in [Dtype::Bf16, Dtype::F16] {
            let mut rounded = vec![0u16; values.len()];
            cpu.cast(values.as_slice().into(), FloatsMut::new(dtype, cast_slice_mut(&mut rounded)));
            for (&value, got) in values.iter().zip(rounded) {
                if value.is_nan() {
                    assert!(reference_widen(dtype, got).is_nan());
                } else {
                    assert_eq!(got, reference_round(dtype, value), "{value:e} to {dtype}");
                }
            }
        }
    });
}

#[test]
fn sums_add_terms_in_order_and_name_the_first_that_is_not_finite() {
    let len = 200_003;
    let (start, first) = (noise(len, 1), noise(len, 2));
    let second: Vec<bf16> = noise(len, 3).into_iter().map(bf16::from_f32).collect();
    let terms = [
        Term { values: first.as_slice().into(), weight: 3.0 },
        Term { values: Floats::new(Dtype::Bf16, cast_slice(&second)), weight: 0.7 },
    ];
    let mut bad = noise(len, 4);
    bad[len - 2] = f32::NAN;
    let bad = Term { values: bad.as_slice().into(), weight: 1.0 };
    on_every_cpu(|cpu| {
        for fresh in [false, true] {
            let mut total = start.clone();
            assert_eq!(cpu.sum(&mut total, &terms, fresh), None);
            let twin = |i: usize| {
                let head = if fresh { first[i] * 3.0 } else { start[i] + first[i] * 3.0 };
                head + second[i].to_f32() * 0.7
            };
            assert_eq!(bits(&total), bits(&(0..len).map(twin).collect::<Vec<_>>()));
            assert_eq!(cpu.sum(&mut total, &[terms[0], bad, bad], fresh), Some(1));
        }
    });
}

#[test]
fn long_sums_of_squares_equal_their_twin() {
    let mut values = noise(200_003, 5);
    values[150_000] = 3e6;
    let twin: Squares = values.iter().map(|&x| Squares::of_norm(x)).sum();
    on_every_cpu(|cpu| assert_eq!(cpu.squares(&values), twin));
    values[7] = f32::NEG_INFINITY;
    on_every_cpu(|cpu| assert!(!cpu.squares(&values).is_finite()));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_norm_is_accurate_and_does_not_depend_on_the_cuts(
        len in 0usize..6000, seed: u32, base in -140i32..90, spread in 0.0f32..35.0, cut in 1usize..3000,
    ) {
        let scales = noise(len, !seed).into_iter().map(|x| 2f64.powi(base + (x * spread) as i32));
        let values: Vec<f32> = noise(len, seed).into_iter().zip(scales).map(|(x, s)| (x as f64 * s) as f32).collect();
        let whole = Cpu::best().squares(&values);
        let in_parts: Squares = values.chunks(cut).rev().map(|part| Cpu::best().squares(part)).sum();
        prop_assert_eq!(whole, in_parts);
        let plain = values.iter().map(|&x| (x as f64).powi(2)).sum::<f64>().sqrt();
        prop_assert!((whole.norm() - plain).abs() <= 1e-12 * plain);
    }
}

/// Three steps on `len` elements, `chunk` at a time. Returns masters, both moments and the cast.
fn train(
    cpu: Cpu,
    hyper: Hyper,
    dtype: Dtype,
    len: usize,
    chunk: usize,
) -> ([Vec<f32>; 3], Vec<u16>) {
    let (mut master, mut m, mut v) = (noise(len, 0), vec![0.0; len], vec![0.0; len]);
    let mut rounded = vec![0u16; len];
    for count in 1..=3 {
        let grad = noise(len, count as u32);
        let mut pass = |run: &mut dyn FnMut(Shard<'_>)| {
            for start in (0..len).step_by(chunk) {
                let at = || start..len.min(start + chunk);
                run(Shard {
                    start,
                    master: &mut master[at()],
                    grad: &grad[at()],
                    moments: [(&mut m[at()]).into(), (&mut v[at()]).into()],
                    weights: Some(FloatsMut::new(dtype, cast_slice_mut(&mut rounded[at()]))),
                });
            }
        };
        let mut step = Step { hyper, count, grad_scale: 0.5, trust: 1.0, param: 0 };
        if let Rule::Lamb { .. } = hyper.rule {
            let mut parts = Vec::new();
            pass(&mut |shard| parts.push(cpu.lamb_moments(&step, shard)));
            let [weight, update] =
                [0, 1].map(|i| parts.iter().map(|p| p[i]).sum::<Squares>().norm());
            step.trust = hyper.trust_ratio(weight, update);
        }
        pass(&mut |shard| cpu.update(&step, shard));
    }
    ([master, m, v], rounded)
}

#[test]
fn updates_equal_their_twin_and_cast_the_new_weights() {
    let len = 140_001;
    for (rule, dtype) in RULES.into_iter().zip([Dtype::Bf16, Dtype::F16].into_iter().cycle()) {
        let hyper = Hyper { lr: 0.1, weight_decay: 0.1, rule };
        let (twin, _) = train(Cpu::all()[0], hyper, dtype, len, 1);
        let cast: Vec<u16> = twin[0].iter().map(|&x| reference_round(dtype, x)).collect();
        on_every_cpu(|cpu| {
            let (state, rounded) = train(cpu, hyper, dtype, len, len);
            assert!(
                state.iter().zip(&twin).all(|(a, b)| bits(a) == bits(b)),
                "{rule:?} on {cpu:?}"
            );
            assert!(rounded == cast, "{rule:?} on {cpu:?}");
        });
    }
}

/// The weights after `train`, from each optimizer's published formula.
fn by_formula(rule: Rule, lr: f64, decay: f64, len: usize) -> Vec<f64> {
    let mut p: Vec<f64> = noise(len, 0).into_iter().map(f64::from).collect();
    let (mut m, mut v) = (vec![0.0f64; len], vec![0.0f64; len]);
    let [b1, b2] = BETAS;
    for t in 1..=3 {
        let grad = noise(len, t as u32);
        let (c1, c2) = (1.0 - b1.powi(t), 1.0 - b2.powi(t));
        let update: Vec<f64> = (0..len)
            .map(|i| {
                let g = 0.5 * f64::from(grad[i]);
                let decayed = g + decay * p[i];
                let mut advance = |g: f64| {
                    (m[i], v[i]) = (b1 * m[i] + (1.0 - b1) * g, b2 * v[i] + (1.0 - b2) * g * g);
                    (m[i], v[i])
                };
                match rule {
                    Rule::Adam { decoupled: true, eps, .. } => {
                        let (m, v) = advance(g);
                        m / c1 / ((v / c2).sqrt() + eps) + decay * p[i]
                    }
                    Rule::Adam { eps, .. } => {
                        let (m, v) = advance(decayed);
                        m / (v.sqrt() + eps)
                    }
                    Rule::Lamb { eps, .. } => {
                        let (m, v) = advance(g);
                        m / (v.sqrt() + eps) + decay * p[i]
                    }
                    Rule::Sgd { momentum, dampening, nesterov } => {
                        m[i] = momentum * m[i]
                            + if t == 1 { decayed } else { (1.0 - dampening) * decayed };
                        if nesterov { decayed + momentum * m[i] } else { m[i] }
                    }
                    Rule::Adagrad { eps, lr_decay, initial_accumulator } => {
                        v[i] += decayed * decayed;
                        decayed
                            / ((v[i] + initial_accumulator).sqrt() + eps)
                            / (1.0 + f64::from(t - 1) * lr_decay)
                    }
                    Rule::Muon { .. } => unreachable!("its update is no kernel"),
                    Rule::Lion { .. } => {
                        let sign = (b1 * m[i] + (1.0 - b1) * g).signum();
                        m[i] = b2 * m[i] + (1.0 - b2) * g;
                        sign + decay * p[i]
                    }
                }
            })
            .collect();
        let norm = |x: &[f64]| x.iter().map(|x| x * x).sum::<f64>().sqrt();
        let rate = match rule {
            Rule::Lamb { .. } => lr * c2.sqrt() / c1 * (norm(&p) / norm(&update)).clamp(0.01, 10.0),
            _ => lr,
        };
        p.iter_mut().zip(update).for_each(|(p, update)| *p -= rate * update);
    }
    p
}

#[test]
fn updates_follow_their_formulas() {
    for rule in RULES {
        let hyper = Hyper { lr: 0.1, weight_decay: 0.1, rule };
        let ([master, ..], _) = train(Cpu::best(), hyper, Dtype::Bf16, 300, 300);
        for (got, want) in master.into_iter().zip(by_formula(rule, 0.1, 0.1, 300)) {
            assert!((f64::from(got) - want).abs() < 3e-6, "{rule:?}: {got} is not {want}");
        }
    }
}
