//! Models, optimizers and settings follow their unsharded twin.

use burn::module::Module;
use burn::nn::Linear;
use burn::optim::decay::WeightDecayConfig;
use burn::optim::momentum::MomentumConfig;
use burn::optim::{AdaGradConfig, AdamConfig, GradientsParams, ModuleOptimizer, SgdConfig};
use burn::tensor::{DType, Tensor};
use zeroshard_burn::{Engine, Group};

use crate::harness::*;
use crate::models::{ConvNet, Encoder, Mlp};

/// Rank `rank`'s piece of each of `names` under the `tensor` layout.
fn padded_pieces(whole: &Weights, names: &Weights, rank: usize, ranks: usize) -> Weights {
    let piece = |values: &[f32]| {
        let len = values.len().div_ceil(ranks);
        (rank * len..(rank + 1) * len).map(|at| values.get(at).copied().unwrap_or(0.0)).collect()
    };
    names.keys().map(|name| (name.clone(), piece(&whole[name]))).collect()
}

fn pieces_follow_the_twin<M: Case>() {
    let fp16 = r#""fp16": {"enabled": true, "initial_scale_power": 5}"#;
    for ranks in 1..=3 {
        let twin = twin::<M>(adamw(), 4, ranks);
        for (precision, dtype, tolerance) in [("", DType::F32, 1e-4), (fp16, DType::F16, 0.05)] {
            for layout in ["tensor", "unpacked"] {
                on_ranks(ranks, |world| {
                    let mut engine = engine::<M>(&config(3, layout, ADAMW, precision), world);
                    for at in 1..twin.len() {
                        let (report, _) =
                            step(&mut engine, world, (at - 1) * ranks..at * ranks, dtype);
                        assert_eq!(report.loss_scale, if dtype == DType::F16 { 32.0 } else { 1.0 });
                        let own = engine.local_state().unwrap().into_iter();
                        let own: Weights =
                            own.map(|(name, state)| (name, state["weight"].clone())).collect();
                        let piece = |whole| padded_pieces(whole, &own, world.rank(), ranks);
                        assert_eq!(
                            own.len(),
                            twin[0].keys().filter(|name| !name.contains("running")).count()
                        );
                        assert_follows(&own, &piece(&twin[at]), &piece(&twin[0]), tolerance);
                    }
                });
            }
        }
    }
}

#[test]
fn an_mlp_with_layers_called_twice_follows_its_twin() {
    pieces_follow_the_twin::<Mlp>();
}

#[test]
fn a_residual_conv_net_with_batch_norm_follows_its_twin() {
    pieces_follow_the_twin::<ConvNet>();
}

#[test]
fn an_encoder_with_recomputed_blocks_follows_its_twin() {
    pieces_follow_the_twin::<Encoder>();
}

#[test]
fn optimizers_follow_burns_own_at_every_stage() {
    let decay = || Some(WeightDecayConfig::new(0.1));
    let momentum = |nesterov| Some(MomentumConfig { momentum: 0.9, dampening: 0.0, nesterov });
    let sgd = |nesterov| {
        SgdConfig::new().with_momentum(momentum(nesterov)).with_weight_decay(decay()).init()
    };
    let cases: [(&str, &str, ModuleOptimizer); 6] = [
        ("AdamW", r#""eps": 1e-3"#, adamw()),
        (
            "Adam",
            r#""eps": 1e-3, "adam_w_mode": false"#,
            AdamConfig::new().with_epsilon(1e-3).with_weight_decay(decay()).init(),
        ),
        ("SGD", "", SgdConfig::new().with_weight_decay(decay()).init()),
        ("SGD", r#""momentum": 0.9"#, sgd(false)),
        ("SGD", r#""momentum": 0.9, "nesterov": true"#, sgd(true)),
        (
            "Adagrad",
            r#""eps": 1e-3"#,
            AdaGradConfig::new().with_epsilon(1e-3).with_weight_decay(decay()).init(),
        ),
    ];
    for (name, params, optimizer) in cases {
        let twin = twin::<Mlp>(optimizer, 3, 6);
        let section = format!(
            r#"{{"type": "{name}", "params": {{"lr": 0.01, "weight_decay": 0.1, {params}}}}}"#
        );
        for (stage, ranks) in [(0, 2), (1, 3), (2, 2), (3, 3)] {
            let accumulation = format!(r#""gradient_accumulation_steps": {}"#, 6 / ranks);
            on_ranks(ranks, |world| {
                let mut engine =
                    engine::<Mlp>(&config(stage, "flat", &section, &accumulation), world);
                (0..3)
                    .for_each(|at| drop(step(&mut engine, world, 6 * at..6 * at + 6, DType::F32)));
                assert_follows(&weights(&engine), &twin[3], &twin[0], 1e-4);
            });
        }
    }
}

/// The plain gradient of `loss`, by name.
fn gradient(model: &Linear, loss: Tensor<1>) -> Weights {
    let grads = GradientsParams::from_grads(loss.backward(), model);
    let weight = grads.get::<2>(model.weight.id).unwrap().into_data();
    let bias = grads.get::<1>(model.bias.as_ref().unwrap().id).unwrap().into_data();
    flat(vec![("weight".into(), weight), ("bias".into(), bias)])
}

/// The first twin's weights, and those after `change(name, weights, gradient)` is subtracted.
fn by_hand(
    loss: impl Fn(&Linear) -> Tensor<1>,
    change: impl Fn(&str, &[f32], &[f32]) -> Vec<f32>,
) -> (Weights, Weights) {
    let model: Linear = seeded(0);
    let (start, grads) = (flat(tensors(&model)), gradient(&model, loss(&model)));
    let moved = start.iter().map(|(name, values)| {
        let change = change(name, values, &grads[name]);
        (name.clone(), values.iter().zip(change).map(|(value, change)| value - change).collect())
    });
    (moved.collect(), start)
}

fn norm(values: &[f32]) -> f32 {
    distance(values, &vec![0.0; values.len()])
}

#[test]
fn lion_and_lamb_follow_their_formulas_across_the_cuts() {
    let lion = |_: &str, _: &[f32], grad: &[f32]| grad.iter().map(|g| 0.01 * g.signum()).collect();
    let lamb = |_: &str, weight: &[f32], grad: &[f32]| {
        let update: Vec<f32> =
            grad.iter().map(|g| 0.1 * g / ((0.001 * g * g).sqrt() + 1e-8)).collect();
        let rate = 0.01 * 0.001f32.sqrt() / 0.1 * norm(weight) / norm(&update);
        update.iter().map(|u| rate * u).collect()
    };
    let loss = |model: &Linear| mean_loss(model, 0..3);
    for (name, (want, start)) in [("Lion", by_hand(loss, lion)), ("Lamb", by_hand(loss, lamb))] {
        for stage in [0, 3] {
            let section = format!(r#"{{"type": "{name}", "params": {{"lr": 0.01}}}}"#);
            on_ranks(3, |world| {
                let mut engine = engine::<Linear>(&config(stage, "flat", &section, ""), world);
                step(&mut engine, world, 0..3, DType::F32);
                assert_follows(&weights(&engine), &want, &start, 1e-4);
            });
        }
    }
}

#[test]
fn clipping_uses_the_global_norm_and_reports_it_unclipped() {
    let model: Linear = seeded(0);
    let total = norm(
        &gradient(&model, mean_loss(&model, 0..2)).into_values().flatten().collect::<Vec<_>>(),
    );
    assert!(total > 0.2);
    let clipped =
        |_: &str, _: &[f32], grad: &[f32]| grad.iter().map(|g| 0.01 * g * 0.1 / total).collect();
    let (want, start) = by_hand(|model| mean_loss(model, 0..2), clipped);
    for stage in 0..=3 {
        on_ranks(2, |world| {
            let mut engine = engine::<Linear>(
                &config(stage, "whole", SGD, r#""gradient_clipping": 0.1"#),
                world,
            );
            let (report, _) = step(&mut engine, world, 0..2, DType::F32);
            assert!((report.grad_norm as f32 / total - 1.0).abs() < 1e-5);
            assert_follows(&weights(&engine), &want, &start, 1e-3);
        });
    }
}

#[test]
fn groups_have_their_own_rate_and_decay() {
    let (want, start) = by_hand(
        |model| mean_loss(model, 0..2),
        |name, weight, grad| {
            let (lr, decay) = if name == "bias" { (0.5, 0.2) } else { (0.01, 0.0) };
            grad.iter().zip(weight).map(|(g, w)| lr * (g + decay * w)).collect()
        },
    );
    on_ranks(2, |world| {
        let config = config(3, "flat", SGD, "");
        let builder = Engine::builder(seeded::<Linear>(0), &config);
        let builder = builder.group(|name| name == "bias", Group::new().lr(0.5).weight_decay(0.2));
        let mut engine = builder.build(world).unwrap();
        step(&mut engine, world, 0..2, DType::F32);
        assert_follows(&weights(&engine), &want, &start, 1e-5);
    });
}

#[test]
fn weighted_passes_give_the_weighted_mean_and_an_empty_one_adds_nothing() {
    let tokens = [1.0, 9.0, 0.0, 6.0];
    let loss = |model: &Linear| {
        let parts = [0, 1, 3].map(|batch| model.loss(batch, DType::F32) * tokens[batch]);
        Tensor::cat(parts.to_vec(), 0).sum() / 16.0
    };
    let (want, start) = by_hand(loss, |_, _, grad| grad.iter().map(|g| 0.01 * g).collect());
    on_ranks(2, |world| {
        let mut engine =
            engine::<Linear>(&config(2, "flat", SGD, r#""gradient_accumulation_steps": 2"#), world);
        for batch in [world.rank(), world.rank() + 2] {
            let loss = engine.forward(|model, _| model.loss(batch, DType::F32)).unwrap();
            engine.backward_weighted(loss * tokens[batch] / tokens[batch], tokens[batch]).unwrap();
            engine.step().unwrap();
        }
        assert_follows(&weights(&engine), &want, &start, 1e-4);
    });
}

#[test]
fn the_schedule_sets_each_steps_rate() {
    let schedule = r#""scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 2, "warmup_type": "linear"}}"#;
    on_ranks(2, |world| {
        let mut engine = engine::<Linear>(&config(1, "flat", SGD, schedule), world);
        let mut run = |at: usize| step(&mut engine, world, 2 * at..2 * at + 2, DType::F32).0.lr;
        assert_eq!([0, 1, 2].map(&mut run), [0.0, 0.0, 0.005]);
        let (want, start) = by_hand(
            |model| mean_loss(model, 4..6),
            |_, _, grad| grad.iter().map(|g| 0.005 * g).collect(),
        );
        assert_follows(&weights(&engine), &want, &start, 1e-3);
    });
}

#[test]
fn frozen_layers_keep_their_weights_and_have_no_state() {
    let freeze = |model: Mlp| Mlp { layers: model.layers.no_grad(), head: model.head };
    let (mut twin, mut optimizer) = (freeze(seeded(0)), adamw());
    let start = flat(tensors(&twin));
    let loss = mean_loss(&twin, 0..2);
    twin = twin_step(twin, &mut optimizer, loss);
    let want = flat(tensors(&twin));
    for stage in 0..=3 {
        on_ranks(2, |world| {
            let mut engine =
                Engine::new(freeze(seeded(0)), &config(stage, "flat", ADAMW, ""), world).unwrap();
            step(&mut engine, world, 0..2, DType::F32);
            assert_follows(&weights(&engine), &want, &start, 1e-4);
            assert_eq!(weights(&engine)["layers.0.weight"], start["layers.0.weight"]);
            for (name, state) in engine.local_state().unwrap() {
                assert_eq!(state.contains_key("exp_avg"), name.starts_with("head"), "{name}");
            }
        });
    }
}
