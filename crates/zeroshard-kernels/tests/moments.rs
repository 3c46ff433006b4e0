//! Moments in bf16 and in 8-bit codes.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use zeroshard_kernels::{CODE_BLOCK, Cpu, Format, Hyper, Moment, Precision, Rule, Shard, Step};

const NARROW: [Precision; 2] = [Precision::Bf16, Precision::Codes];

fn round_trip(format: Format, values: &[f32]) -> Vec<f32> {
    let (mut bytes, mut decoded) = (vec![0; format.bytes(values.len())], vec![0.0; values.len()]);
    Cpu::best().encode(format, values.into(), &mut bytes);
    Cpu::best().decode(format, &bytes, &mut decoded);
    decoded
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn codes_are_near_and_encode_again_without_loss(
        powers in prop::collection::vec((-1f32..1.0, 0..8), 0..200), range in 0f32..60.0, signed: bool,
    ) {
        let value = |&(power, kind): &(f32, i32)| match kind {
            0 => 0.0,
            1 | 2 if signed => -(power * range).exp2(),
            _ => (power * range).exp2(),
        };
        let (values, format) = (Vec::from_iter(powers.iter().map(value)), Format::Codes { signed });
        let decoded = round_trip(format, &values);
        prop_assert_eq!(&round_trip(format, &decoded), &decoded);
        for (got, want) in decoded.iter().zip(&values) {
            let tolerance = if range < 1.0 { 1.0 / 64.0 } else { 1.0 / 8.0 };
            prop_assert!(range > 15.0 || (got - want).abs() <= tolerance * want.abs());
            // A divisor must not vanish.
            prop_assert!(signed || (*got >= want * 0.87 && (*got == 0.0) == (*want == 0.0)));
        }
    }
}

/// Adam on `len` elements, `chunk` at a time, with gradients that fall. Returns masters and moments.
fn train(cpu: Cpu, precision: Precision, len: usize, chunk: usize, steps: u64) -> [Vec<f32>; 3] {
    let rule =
        Rule::Adam { betas: [0.9, 0.999], eps: 1e-8, decoupled: true, bias_correction: true };
    let formats = ["exp_avg", "exp_avg_sq"].map(|name| precision.of(name));
    let (mut master, mut moments) = (vec![0.0; len], formats.map(|_| vec![0u32; len + CODE_BLOCK]));
    for count in 1..=steps {
        let size = if count < 5 { 1.0 } else { 1e-3 };
        let grad = Vec::from_iter((0..len).map(|at| size * (1.0 + (at % 61) as f32)));
        let hyper = Hyper { lr: 0.1, weight_decay: 0.0, rule };
        let step = Step { hyper, count, grad_scale: 1.0, trust: 1.0, param: 3 };
        for start in (0..len).step_by(chunk) {
            let (at, mut formats) = (start..len.min(start + chunk), formats.into_iter());
            let moments = moments.each_mut().map(|words| {
                let format = formats.next().unwrap();
                Moment { format, bytes: &mut bytemuck::cast_slice_mut(words)[format.span(&at)] }
            });
            let (master, grad) = (&mut master[at.clone()], &grad[at]);
            cpu.update(&step, Shard { start, master, grad, moments, weights: None });
        }
    }
    let [first, second] = [0, 1].map(|nth| {
        let (format, mut values) = (formats[nth], vec![0.0; len]);
        cpu.decode(format, &bytemuck::cast_slice(&moments[nth])[..format.bytes(len)], &mut values);
        values
    });
    [master, first, second]
}

#[test]
fn no_instruction_set_thread_or_cut_changes_a_bit() {
    for precision in NARROW {
        let (len, cut) = (140_001, if precision == Precision::Codes { CODE_BLOCK } else { 1 });
        let twin = train(Cpu::all()[0], precision, len, cut, 3);
        assert!(Cpu::all().into_iter().all(|cpu| train(cpu, precision, len, len, 3) == twin));
    }
}

#[test]
fn changes_of_less_than_half_a_step_count() {
    let want = train(Cpu::best(), Precision::F32, 4000, 4000, 700);
    for precision in NARROW {
        let got = train(Cpu::best(), precision, 4000, 4000, 700);
        for (got, want) in got.iter().zip(&want) {
            let ratio = got.iter().zip(want).map(|(got, want)| got / want).sum::<f32>() / 4000.0;
            assert!((ratio - 1.0).abs() < 0.02, "{precision}: {ratio}");
        }
    }
}
