//! FP8 layers, and scales that agree across ranks.

use burn::module::Module;
use burn::nn::LinearConfig;
use burn::tensor::{DType, Device, Tensor};
use zeroshard::frontend::{Cpu, Fp8};
use zeroshard_burn::{Config, Engine, Fp8Linear, Fp8Scaling, LoadOptions, Pass, SaveOptions};

use crate::harness::*;

#[derive(Module, Debug)]
struct Pair {
    layers: Vec<Fp8Linear>,
}

impl Case for Pair {
    fn build(device: &Device) -> Self {
        Self { layers: (0..2).map(|_| LinearConfig::new(16, 16).init(device).into()).collect() }
    }

    fn loss(&self, batch: usize, dtype: DType) -> Tensor<1> {
        mse(self.layers.iter().fold(input(batch, dtype), |x, layer| layer.forward(x)), batch)
    }

    fn sharded_loss(&self, pass: &Pass, batch: usize, dtype: DType) -> Tensor<1> {
        let x =
            pass.block(&self.layers[0], (), move |layer, ()| layer.forward(input(batch, dtype)));
        mse(pass.block(&self.layers[1], x, Fp8Linear::forward).into_tensor(), batch)
    }
}

fn input(batch: usize, dtype: DType) -> Tensor<2> {
    noise([16, 16], batch, dtype) * (1 + batch) as f32
}

fn fp8(stage: u8, optimizer: &str, extra: &str, keys: &[(&str, &str)]) -> Config {
    let set = |config: Config, (key, value): &(&str, &str)| {
        config.with(&format!("zeroshard.fp8.{key}"), *value).unwrap()
    };
    keys.iter().chain(&[("enabled", "true")]).fold(config(stage, "flat", optimizer, extra), set)
}

fn scalings(engine: &Engine<Pair>) -> Vec<Fp8Scaling> {
    (0..2)
        .flat_map(|layer| engine.fp8_scaling(&format!("layers.{layer}.weight")).unwrap())
        .collect()
}

fn amax(tensor: Tensor<2>) -> f32 {
    tensor.cast(DType::F32).abs().max().into_scalar()
}

/// The values that a cast of `tensor` stands for, times `scale`.
fn rounded(tensor: Tensor<2>, scale: f32, format: Fp8) -> Tensor<2> {
    let mut values: Vec<f32> = tensor.into_data().iter().collect();
    let mut bytes = vec![0; values.len()];
    Cpu::best().quantize(values.as_slice().into(), scale, format, &mut bytes);
    Cpu::best().dequantize(&bytes, format, &mut values);
    Tensor::<1>::from_data(values.as_slice(), &Device::flex()).reshape([16, 16])
}

/// Five steps. Returns, for each, the six tensors' scalings and this rank's own amaxes of them.
fn observe(stage: u8, reduce: &str) -> Vec<Vec<(Vec<Fp8Scaling>, [f32; 6])>> {
    let sgd = r#"{"type": "SGD", "params": {"lr": 10}}"#;
    let config = fp8(stage, sgd, r#""bf16": {"enabled": true}"#, &[("reduce_amax", reduce)]);
    on_ranks(2, |world| {
        let mut engine = engine::<Pair>(&config, world);
        let step = |at: usize| {
            let batch = 2 * at + world.rank();
            let (x, slope) = (
                input(batch, DType::BF16),
                (noise([16, 16], 99 + batch, DType::F32) / 1024.0).cast(DType::BF16),
            );
            let weights =
                engine.evaluate(|model, _| [0, 1].map(|at| model.layers[at].weight.val())).unwrap();
            let (hidden, loss) = engine
                .forward(|model, _| {
                    let hidden = model.layers[0].forward(x.clone());
                    (hidden.clone(), (model.layers[1].forward(hidden) * slope.clone()).sum())
                })
                .unwrap();
            let before = scalings(&engine);
            let (grad, weight) = (
                rounded(slope.clone(), before[5].scale, Fp8::E5M2),
                rounded(weights[1].clone(), before[4].scale, Fp8::E4M3),
            );
            let hidden_grad =
                grad.matmul(weight.transpose()) * before[5].scale_inv * before[4].scale_inv;
            engine.backward(loss).unwrap();
            engine.step().unwrap();
            let [first, second] = weights;
            (
                scalings(&engine),
                [x, first, hidden_grad.cast(DType::BF16), hidden, second, slope].map(amax),
            )
        };
        (0..5).map(step).collect()
    })
}

#[test]
fn scales_are_the_same_on_both_ranks_and_follow_both_ranks_tensors() {
    for stage in [0, 3] {
        let (ranks, mut largest) = (observe(stage, "true"), [0.0f32; 6]);
        for ((scalings, own), (others_scalings, others)) in ranks[0].iter().zip(&ranks[1]) {
            assert_eq!(scalings, others_scalings);
            for (at, scaling) in scalings.iter().enumerate() {
                let amax = own[at].max(others[at]);
                largest[at] = largest[at].max(amax);
                let scale = if at % 3 == 2 { 57344.0 } else { 448.0 } / largest[at];
                assert_eq!(
                    (scaling.amax_history[1023], scaling.scale, scaling.scale_inv),
                    (amax, scale, 1.0 / scale)
                );
            }
        }
    }
}

#[test]
fn without_the_reduction_the_ranks_differ() {
    let ranks = observe(2, "false");
    for ((scalings, own), (others, _)) in ranks[0].iter().zip(&ranks[1]) {
        assert_eq!(scalings[0].amax_history[1023], own[0]);
        assert!(scalings[0].scale != others[0].scale && scalings[2].scale != others[2].scale);
    }
}

#[test]
fn gathering_in_fp8_and_recomputing_change_no_bit() {
    for recipe in ["delayed", "current"] {
        let [kept, sharded] = [1, 3].map(|stage| {
            let config =
                fp8(stage, ADAMW, r#""gradient_accumulation_steps": 2"#, &[("recipe", recipe)]);
            on_ranks(3, |world| {
                let mut engine = engine::<Pair>(&config, world);
                for at in [0, 6, 12] {
                    engine
                        .evaluate(|model, _| {
                            model.layers[0].forward(input(900, DType::F32).inner())
                        })
                        .unwrap();
                    step(&mut engine, world, at..at + 6, DType::F32);
                }
                (weights(&engine), scalings(&engine))
            })
        });
        assert!(kept == sharded, "{recipe}");
        let history = &kept[0].1[0].amax_history;
        assert_eq!(history.iter().filter(|&&amax| amax > 0.0).count(), 6, "one row a micro-step");
        assert!(history[1023] < 20.0, "evaluation must not count");
    }
}

#[test]
fn fp8_is_near_the_plain_layer_when_on_and_equal_to_it_when_off() {
    let twin = twin::<Pair>(burn::optim::SgdConfig::new().init(), 1, 2);
    on_ranks(2, |world| {
        let [off, on] = [config(3, "flat", SGD, ""), fp8(3, SGD, "", &[("recipe", "current")])]
            .map(|config| {
                let mut engine = engine::<Pair>(&config, world);
                step(&mut engine, world, 0..2, DType::F32);
                weights(&engine)
            });
        assert_follows(&off, &twin[1], &twin[0], 1e-4);
        assert_follows(&on, &twin[1], &twin[0], 0.15);
        let name = "layers.0.weight";
        assert!(distance(&on[name], &off[name]) > 0.01 * distance(&off[name], &twin[0][name]));
    });
}

#[test]
fn a_resumed_run_has_the_same_scales_and_weights() {
    let (folder, config) = (tempfile::tempdir().unwrap(), fp8(3, ADAMW, "", &[]));
    on_ranks(2, |world| {
        let [mut straight, mut resumed] = [0; 2].map(|_| engine::<Pair>(&config, world));
        let train = |engine: &mut Engine<Pair>, first: usize| {
            (first..first + 5)
                .for_each(|at| drop(step(engine, world, 20 - 2 * at..22 - 2 * at, DType::F32)));
            (weights(engine), scalings(engine))
        };
        train(&mut straight, 0);
        straight.save_checkpoint(&folder, &SaveOptions::new(), ().into()).unwrap();
        resumed.load_checkpoint(&folder, &LoadOptions::new()).unwrap();
        assert!(train(&mut resumed, 5) == train(&mut straight, 5));
    });
}

#[test]
fn fp8_without_an_fp8_layer_is_refused() {
    on_ranks(1, |world| {
        let error =
            Engine::new(seeded::<burn::nn::Linear>(0), &fp8(1, SGD, "", &[]), world).err().unwrap();
        assert!(error.to_string().contains("Fp8Linear"));
    });
}
