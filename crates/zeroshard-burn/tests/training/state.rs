//! State dicts, evaluation, and calls that are refused.

use burn::module::Module;
use burn::nn::Linear;
use burn::tensor::{DType, Device, Tensor, TensorData};
use zeroshard_burn::{Config, Engine};

use crate::harness::*;
use crate::models::{ConvNet, Mlp};

/// Two layers with one weight.
#[derive(Module, Debug)]
struct Tied {
    first: Linear,
    second: Linear,
}

impl Case for Tied {
    fn build(device: &Device) -> Self {
        let first = Linear::build(device);
        Self { second: Linear { weight: first.weight.clone(), ..Linear::build(device) }, first }
    }

    fn loss(&self, batch: usize, dtype: DType) -> Tensor<1> {
        self.first.loss(batch, dtype) + self.second.loss(batch + 50, dtype)
    }
}

#[test]
fn a_loaded_state_dict_comes_back_with_the_same_names_order_and_bits() {
    let state = tensors(&seeded::<Tied>(9));
    assert_eq!(
        state.iter().map(|(name, _)| name).collect::<Vec<_>>(),
        ["first.weight", "first.bias", "second.weight", "second.bias"]
    );
    for precision in ["", r#""bf16": {"enabled": true}"#, r#""fp16": {"enabled": true}"#] {
        for (stage, layout, ranks) in
            [(0, "flat", 2), (1, "whole", 3), (2, "tensor", 1), (3, "flat", 3), (3, "unpacked", 2)]
        {
            on_ranks(ranks, |world| {
                let mut engine = engine::<Tied>(&config(stage, layout, ADAMW, precision), world);
                engine.load_state_dict(&state).unwrap();
                assert_eq!(engine.state_dict().unwrap(), state);
                assert_eq!(tensors(&engine.to_module().unwrap()), state);
                let seen =
                    engine.evaluate(|model, _| model.second.weight.val().into_data()).unwrap();
                assert_eq!(seen, state[2].1.clone().convert_dtype(seen.dtype()));
            });
        }
    }
}

#[test]
fn a_tied_weight_gets_both_gradients_and_is_held_once() {
    let mut twin = seeded::<Tied>(0);
    twin.second.weight = twin.first.weight.clone();
    let (start, loss) = (flat(tensors(&twin)), mean_loss(&twin, 0..2));
    twin = twin_step(twin, &mut adamw(), loss);
    twin.second.weight = twin.first.weight.clone();
    let want = flat(tensors(&twin));
    on_ranks(2, |world| {
        let mut engine = engine::<Tied>(&config(3, "tensor", ADAMW, ""), world);
        step(&mut engine, world, 0..2, DType::F32);
        assert_follows(&weights(&engine), &want, &start, 1e-4);
        assert_eq!(engine.memory_report().weights, 4 * (512 + 32 + 32) / 2);
    });
}

#[test]
fn running_statistics_count_each_batch_once_and_can_be_loaded() {
    let twin = twin::<ConvNet>(adamw(), 3, 1);
    on_ranks(1, |world| {
        let mut engine = engine::<ConvNet>(&config(3, "flat", ADAMW, ""), world);
        let start = engine.state_dict().unwrap();
        (0..3).for_each(|at| drop(step(&mut engine, world, at..at + 1, DType::F32)));
        let mut statistics = weights(&engine);
        statistics.retain(|name, _| name.contains("running"));
        assert_follows(&statistics, &twin[3], &twin[0], 1e-5);
        step(&mut engine, world, 3..4, DType::F32);
        engine.load_state_dict(&start).unwrap();
        assert_eq!(engine.state_dict().unwrap(), start);
    });
}

#[test]
fn one_rank_can_validate_between_steps() {
    let twin = twin::<Mlp>(adamw(), 2, 2);
    on_ranks(2, |world| {
        let mut engine = engine::<Mlp>(&config(3, "flat", ADAMW, ""), world);
        step(&mut engine, world, 0..2, DType::F32);
        let plain = engine.to_module().unwrap().valid();
        if world.rank() == 1 {
            let x = noise([2, 5], 0, DType::F32).inner();
            let output = engine.evaluate(|model, _| model.head.forward(x.clone())).unwrap();
            assert!(!output.is_autodiff());
            assert_eq!(output.into_data(), plain.head.forward(x).into_data());
        }
        step(&mut engine, world, 2..4, DType::F32);
        assert_follows(&weights(&engine), &twin[2], &twin[0], 1e-4);
    });
}

#[test]
fn a_state_dict_that_does_not_fit_is_refused_on_every_rank() {
    on_ranks(2, |world| {
        let mut engine = engine::<Linear>(&config(3, "flat", SGD, ""), world);
        let (before, mut state) = (weights(&engine), tensors(&seeded::<Linear>(5)));
        if world.rank() == 1 {
            state[1].1 = TensorData::zeros::<f32, _>([31]);
        }
        let error = engine.load_state_dict(&state).unwrap_err().to_string();
        assert!(
            error.starts_with("on rank 1, the state dict has bias as [31], not [32]"),
            "{error}"
        );
        assert!(
            engine.load_state_dict(&state[..1]).unwrap_err().to_string().contains("lacks bias")
        );
        assert_eq!(weights(&engine), before);
    });
}

#[test]
fn misuse_is_an_error_and_not_a_panic() {
    on_ranks(1, |world| {
        let mut engine = engine::<Linear>(&config(1, "flat", SGD, ""), world);
        let mut loss = || engine.forward(|model, _| model.loss(0, DType::F32)).unwrap();
        let (stale, wide) = (loss(), loss().repeat_dim(0, 2));
        assert!(engine.backward(wide).unwrap_err().to_string().contains("take its mean"));
        assert!(
            engine
                .backward_weighted(stale.clone(), -1.0)
                .unwrap_err()
                .to_string()
                .contains("not negative")
        );
        engine.step().unwrap();
        assert!(engine.backward(stale).unwrap_err().to_string().contains("since its last `step`"));

        let mut frozen =
            Engine::new(Linear::build(&Device::flex()), &Config::default(), world).unwrap();
        assert!(frozen.step().unwrap_err().to_string().contains("no optimizer"));
        let plain = Engine::new(Linear::build(&Device::flex()), &config(1, "flat", SGD, ""), world);
        assert!(plain.err().unwrap().to_string().contains("device.autodiff()"));
    });
}
