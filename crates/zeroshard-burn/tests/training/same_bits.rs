//! No stage, layout or split into ranks and micro-batches changes a bit.

use burn::tensor::DType;

use crate::harness::*;
use crate::models::{Encoder, Mlp, Routed};

fn all_agree<M: Case>(optimizer: &str, moments: &str, precision: &str, dtype: DType) {
    let run = |stage, layout, ranks: usize| {
        let extra = format!(
            r#""gradient_accumulation_steps": {}, "gradient_clipping": 0.05, {precision}"#,
            4 / ranks
        );
        let config =
            config(stage, layout, optimizer, &extra).with("zeroshard.reproducible", true).unwrap();
        let config = config.with("zeroshard.optimizer_state", moments).unwrap();
        on_ranks(ranks, |world| {
            let mut engine = engine::<M>(&config, world);
            let norms = [0, 4, 8].map(|at| step(&mut engine, world, at..at + 4, dtype).0.grad_norm);
            let bits: Vec<u32> =
                weights(&engine).into_values().flatten().map(f32::to_bits).collect();
            (norms, bits)
        })
    };
    let first = run(0, "flat", 1).remove(0);
    assert!(first.0.iter().all(|norm| (0.05..1e3).contains(norm)), "every step must clip");
    for stage in 0..=3 {
        for layout in ["flat", "tensor", "unpacked", "whole"] {
            for ranks in [1, 2, 4] {
                let same = run(stage, layout, ranks).iter().all(|result| *result == first);
                assert!(same, "stage {stage}, {layout}, {ranks} ranks");
            }
        }
    }
}

#[test]
fn in_fp32_with_adamw() {
    all_agree::<Mlp>(ADAMW, "fp32", "", DType::F32);
}

#[test]
fn in_bf16_with_lamb_blocks_and_a_tied_weight() {
    all_agree::<Encoder>(
        r#"{"type": "Lamb"}"#,
        "bf16",
        r#""bf16": {"enabled": true}"#,
        DType::BF16,
    );
}

#[test]
fn in_fp16_with_ranks_that_skip_layers() {
    all_agree::<Routed>(SGD, "fp32", r#""fp16": {"enabled": true, "loss_scale": 8}"#, DType::F16);
}

#[test]
fn with_muon_and_8_bit_moments() {
    all_agree::<Mlp>(r#"{"type": "Muon"}"#, "8bit", "", DType::F32);
}
