//! The config's Muon, against its formulas written with Burn's tensors.

use burn::tensor::{DType, Tensor};

use crate::harness::*;
use crate::models::Mlp;

fn newton_schulz(matrix: Tensor<2>) -> Tensor<2> {
    let norm: f32 = matrix.clone().square().sum().sqrt().into_scalar();
    (0..5).fold(matrix / (norm + 1e-7), |x, _| {
        let gram = x.clone().matmul(x.clone().transpose());
        let factor = gram.clone().matmul(gram.clone()) * 2.0315 - gram * 4.775;
        factor.matmul(x.clone()) + x * 3.4445
    })
}

#[test]
fn matrices_follow_the_formulas_also_from_disk() {
    let mut model: Mlp = seeded(0);
    let start = flat(tensors(&model));
    let mut momenta: [Option<Tensor<2>>; 3] = Default::default();
    for at in 0..3 {
        let grads = mean_loss(&model, 2 * at..2 * at + 2).backward();
        for (layer, momentum) in model.layers.iter_mut().chain([&mut model.head]).zip(&mut momenta)
        {
            let grad = layer.weight.grad(&grads).unwrap();
            let kept = momentum.take().unwrap_or(grad.zeros_like()) * 0.95 + grad.clone() * 0.05;
            let update = newton_schulz(grad * 0.05 + momentum.insert(kept).clone() * 0.95);
            let [rows, columns] = update.dims().map(|len| len as f32);
            let rate = 0.05 * (rows / columns).max(1.0).sqrt();
            layer.weight = layer
                .weight
                .clone()
                .map(|weight| Tensor::from_inner(weight.inner() - update * rate).require_grad());
        }
    }
    let (want, folder) = (flat(tensors(&model)), tempfile::tempdir().unwrap());
    let muon = r#"{"type": "Muon", "params": {"muon_lr": 0.05, "adam_lr": 0}}"#;
    for (stage, device) in [(0, "none"), (3, "none"), (2, "nvme")] {
        let offload = serde_json::json!({"device": device, "nvme_path": folder.path()});
        let config = config(stage, "flat", muon, "");
        let config = config.with("zero_optimization.offload_optimizer", offload).unwrap();
        on_ranks(2, |world| {
            let mut engine = engine::<Mlp>(&config, world);
            (0..3).for_each(|at| drop(step(&mut engine, world, 2 * at..2 * at + 2, DType::F32)));
            assert_follows(&weights(&engine), &want, &start, 1e-3);
        });
    }
}
