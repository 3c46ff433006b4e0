//! Offload changes no bit of a Burn model's training.

use burn::tensor::DType;

use crate::harness::*;
use crate::models::Encoder;

#[test]
fn nvme_changes_no_bit() {
    let folder = tempfile::tempdir().unwrap();
    let run = |stage, sections: &[&str]| {
        let mut config = config(stage, "flat", ADAMW, r#""bf16": {"enabled": true}"#);
        for section in sections {
            let set = |key: &str| format!("zero_optimization.offload_{section}.{key}");
            config = config.with(&set("nvme_path"), folder.path().to_str().unwrap()).unwrap();
            config = config.with(&set("device"), "nvme").unwrap();
        }
        on_ranks(2, |world| {
            let mut engine = engine::<Encoder>(&config, world);
            let norms =
                [0, 2].map(|at| step(&mut engine, world, at..at + 2, DType::BF16).0.grad_norm);
            assert_eq!(engine.memory_report().disk > 0, !sections.is_empty());
            (norms, weights(&engine))
        })
    };
    let want = run(0, &[]);
    assert!(run(1, &["optimizer"]) == want);
    assert!(run(3, &["optimizer", "param"]) == want);
}
