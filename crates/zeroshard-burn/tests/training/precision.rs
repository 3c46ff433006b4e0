//! Sixteen-bit weights, loss scaling and overflows.

use burn::module::{Module, Param};
use burn::nn::Linear;
use burn::tensor::{DType, Tensor};
use zeroshard_burn::{Engine, Error, Result, StepReport, World};

use crate::harness::*;

#[test]
fn freezing_weight_and_bias_in_turn_gives_the_twins_result() {
    let (mut twin, mut optimizer) = (seeded::<Linear>(0), adamw());
    let start = flat(tensors(&twin));
    for at in [0, 4, 8] {
        let detach = |param: Param<Tensor<1>>| param.no_grad();
        let only_weight = Linear { bias: twin.bias.clone().map(detach), ..twin.clone() };
        let only_bias = Linear { weight: twin.weight.clone().no_grad(), ..twin.clone() };
        let loss =
            (mean_loss(&only_weight, at..at + 2) + mean_loss(&only_bias, at + 2..at + 4)) / 2.0;
        twin = twin_step(twin, &mut optimizer, loss);
    }
    let want = flat(tensors(&twin));
    let extra =
        r#""fp16": {"enabled": true, "initial_scale_power": 8}, "gradient_accumulation_steps": 2"#;
    for stage in 0..=3 {
        on_ranks(2, |world| {
            let mut engine = engine::<Linear>(&config(stage, "flat", ADAMW, extra), world);
            for micro in 0..6 {
                engine.set_trainable(|name| name == ["weight", "bias"][micro % 2]);
                let loss = engine
                    .forward(|model, _| model.loss(2 * micro + world.rank(), DType::F16))
                    .unwrap();
                engine.backward(loss).unwrap();
                assert_eq!(engine.step().unwrap().is_some(), micro % 2 == 1);
            }
            assert_follows(&weights(&engine), &want, &start, 0.01);
        });
    }
}

/// An engine for one weight of 1.0.
fn scalar(optimizer: &str, extra: &str, world: &World) -> Engine<Vec<Param<Tensor<1>>>> {
    let weight = Param::from_tensor(Tensor::ones([1], &device()));
    Engine::new(vec![weight], &config(3, "flat", optimizer, extra), world).unwrap()
}

/// One micro-step whose gradient is `grad` and whose loss is `grad * weight + offset`.
fn push(
    engine: &mut Engine<Vec<Param<Tensor<1>>>>,
    grad: f32,
    offset: f32,
) -> Result<Option<StepReport>> {
    let loss = engine.forward(|model, _| model[0].val().cast(DType::F32) * grad + offset)?;
    engine.backward(loss)?;
    engine.step()
}

#[test]
fn masters_keep_updates_that_bf16_would_round_away() {
    on_ranks(2, |world| {
        let mut engine = scalar(
            r#"{"type": "SGD", "params": {"lr": 1e-4}}"#,
            r#""bf16": {"enabled": true}"#,
            world,
        );
        (0..100).for_each(|_| drop(push(&mut engine, 1.0, 0.0).unwrap()));
        assert!((weights(&engine)["0"][0] - 0.99).abs() < 1e-5);
        let seen = engine.evaluate(|model, _| model[0].val()).unwrap();
        assert_eq!((seen.dtype(), seen.into_scalar::<f32>()), (DType::BF16, 0.988_281_25));
    });
}

#[test]
fn bf16_gradients_accumulate_in_fp32() {
    on_ranks(1, |world| {
        let mut engine =
            scalar(SGD, r#""bf16": {"enabled": true}, "gradient_accumulation_steps": 257"#, world);
        push(&mut engine, 1.0, 0.0).unwrap();
        let last = (0..256).filter_map(|_| push(&mut engine, 1.0 / 512.0, 0.0).unwrap()).last();
        assert_eq!(last.unwrap().grad_norm, 1.5 / 257.0);
    });
}

#[test]
fn an_overflow_on_one_rank_skips_the_step_on_all() {
    on_ranks(2, |world| {
        let mut engine =
            scalar(ADAMW, r#""fp16": {"enabled": true, "initial_scale_power": 8}"#, world);
        push(&mut engine, 1.0, 0.0).unwrap();
        let before = engine.local_state().unwrap();
        for scale in [256.0, 256.0, 128.0] {
            let report = push(&mut engine, [1.0, 1e4][world.rank()], 0.0).unwrap().unwrap();
            assert_eq!(report.skipped.unwrap(), "the gradient of 0 is not finite on rank 1");
            assert_eq!(report.loss_scale, scale);
        }
        assert_eq!(engine.local_state().unwrap(), before);
        let report = push(&mut engine, 3.0, 0.0).unwrap().unwrap();
        assert_eq!(
            (report.step, report.skipped, report.loss_scale, report.grad_norm),
            (5, None, 64.0, 3.0)
        );
    });
}

#[test]
fn the_step_that_grows_the_scale_divides_by_the_old_one() {
    on_ranks(1, |world| {
        let mut engine = scalar(
            SGD,
            r#""fp16": {"enabled": true, "initial_scale_power": 2, "loss_scale_window": 1}"#,
            world,
        );
        let reports = [0; 3].map(|_| push(&mut engine, 1.0, 0.0).unwrap().unwrap());
        assert_eq!(
            reports.map(|report| (report.loss_scale, report.grad_norm)),
            [(4.0, 1.0), (4.0, 1.0), (8.0, 1.0)]
        );
        assert!((weights(&engine)["0"][0] - 0.97).abs() < 1e-6);
    });
}

#[test]
fn a_long_run_of_skips_names_the_first_parameter_and_rank_at_fault() {
    for precision in [r#""bf16": {"enabled": true}"#, r#""fp16": {"enabled": true}"#] {
        on_ranks(3, |world| {
            let mut engine = scalar(SGD, precision, world);
            let bad = if world.rank() == 2 { f32::NAN } else { 0.0 };
            let errors =
                (1..=10).filter_map(|at| Some((at, push(&mut engine, 1e-3 + bad, bad).err()?)));
            let [(10, Error::NonFinite(message))] = &errors.collect::<Vec<_>>()[..] else {
                panic!("no single error")
            };
            let cause = "since step 1, where the loss itself is not finite on rank 2, and the gradient of 0 is not finite on rank 2";
            assert!(message.contains(cause), "{message}");
            assert_eq!(weights(&engine)["0"], [1.0]);
        });
    }
}
