//! Runs a model sharded and as a plain twin, and compares the two.

use std::collections::BTreeMap;
use std::ops::Range;

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param};
use burn::optim::{AdamWConfig, GradientsParams, ModuleOptimizer};
use burn::tensor::{DType, Device, Tensor, TensorData};
use zeroshard_burn::{Config, Engine, Pass, StepReport, World};

pub type Weights = BTreeMap<String, Vec<f32>>;

/// A model with its data. Batch numbers run on over ranks, micro-steps and steps.
pub trait Case: Module + 'static {
    fn build(device: &Device) -> Self;

    fn loss(&self, batch: usize, dtype: DType) -> Tensor<1>;

    /// The same loss, for models that have blocks.
    fn sharded_loss(&self, _: &Pass, batch: usize, dtype: DType) -> Tensor<1> {
        self.loss(batch, dtype)
    }
}

pub fn device() -> Device {
    Device::flex().autodiff()
}

/// Values in [-1, 1). Burn's own generator is one for all threads, so tests don't use it.
pub fn noise<const D: usize>(shape: [usize; D], seed: usize, dtype: DType) -> Tensor<D> {
    let value = |i: usize| {
        let x =
            ((i as u64) << 32 | seed as u64).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ((x ^ x >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    let values: Vec<f32> = (0..shape.iter().product()).map(value).collect();
    Tensor::from_data(TensorData::new(values, shape), (&device(), dtype))
}

pub fn mse<const D: usize>(output: Tensor<D>, batch: usize) -> Tensor<1> {
    let target = noise(output.dims(), 7000 + batch, DType::F32);
    (output.cast(DType::F32) - target).square().mean()
}

/// The model with weights that depend only on `seed`.
pub fn seeded<M: Case>(seed: usize) -> M {
    struct Fill(usize, BTreeMap<u64, usize>);
    impl ModuleMapper for Fill {
        fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
            let next = self.0 + self.1.len();
            let seed = *self.1.entry(param.id.val()).or_insert(next);
            param.map(|old| match old.is_require_grad() {
                true => (noise(old.dims(), seed, DType::F32) * 0.5).detach().require_grad(),
                false => old,
            })
        }
    }
    M::build(&device()).map(&mut Fill(100_000 * (seed + 1), BTreeMap::new()))
}

/// Every float tensor with its name, in the module's order.
pub fn tensors<M: Module>(module: &M) -> Vec<(String, TensorData)> {
    struct Collect(Vec<String>, Vec<(String, TensorData)>);
    impl ModuleVisitor for Collect {
        fn enter_module(&mut self, name: &str, _: &str) {
            self.0.push(name.into());
        }

        fn exit_module(&mut self, _: &str, _: &str) {
            self.0.pop();
        }

        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.1.push((self.0.join("."), param.val().into_data()));
        }
    }
    let mut collect = Collect(Vec::new(), Vec::new());
    module.valid().visit(&mut collect);
    collect.1
}

pub fn flat(tensors: Vec<(String, TensorData)>) -> Weights {
    tensors.into_iter().map(|(name, data)| (name, data.iter().collect())).collect()
}

pub const ADAMW: &str =
    r#"{"type": "AdamW", "params": {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}}"#;
pub const SGD: &str = r#"{"type": "SGD", "params": {"lr": 0.01}}"#;

/// Burn's own optimizer for [`ADAMW`].
pub fn adamw() -> ModuleOptimizer {
    AdamWConfig::new().with_epsilon(1e-3).with_weight_decay(0.1).init()
}

/// `layout` is `flat`, `tensor`, `unpacked` or `whole`. `extra` is more top-level keys.
pub fn config(stage: u8, layout: &str, optimizer: &str, extra: &str) -> Config {
    let (layout, pack) = if layout == "unpacked" { ("tensor", false) } else { (layout, true) };
    let text = format!(
        r#"{{"zero_optimization": {{"stage": {stage}, "stage3_param_persistence_threshold": 0}},
            "zeroshard": {{"layout": "{layout}", "pack": {pack}, "timeout_s": 60}},
            "optimizer": {optimizer}, {extra}}}"#
    );
    text.parse().unwrap()
}

pub fn on_ranks<T: Send>(ranks: usize, body: impl Fn(&World) -> T + Sync) -> Vec<T> {
    World::run_threads(ranks, |world| body(&world)).unwrap()
}

/// An engine whose ranks start with different weights, of which only rank 0's must count.
pub fn engine<M: Case>(config: &Config, world: &World) -> Engine<M> {
    Engine::new(seeded(world.rank()), config, world).unwrap()
}

/// One step on `batches`, dealt to the ranks in turn. Returns it with this rank's losses.
pub fn step<M: Case>(
    engine: &mut Engine<M>,
    world: &World,
    batches: Range<usize>,
    dtype: DType,
) -> (StepReport, Vec<f32>) {
    let (mut report, mut losses) = (None, Vec::new());
    for batch in batches.skip(world.rank()).step_by(world.size()) {
        assert_eq!(report, None, "the window ended early");
        let loss = engine.forward(|model, pass| model.sharded_loss(pass, batch, dtype)).unwrap();
        losses.push(loss.clone().into_scalar());
        engine.backward(loss).unwrap();
        report = engine.step().unwrap();
    }
    (report.expect("the window did not end"), losses)
}

/// One plain step on `loss`.
pub fn twin_step<M: Module>(model: M, optimizer: &mut ModuleOptimizer, loss: Tensor<1>) -> M {
    let grads = GradientsParams::from_grads(loss.backward(), &model);
    optimizer.step(0.01, model, grads)
}

pub fn mean_loss<M: Case>(model: &M, batches: Range<usize>) -> Tensor<1> {
    Tensor::cat(batches.map(|batch| model.loss(batch, DType::F32)).collect(), 0).mean()
}

/// The twin's weights at the start and after each of `steps` steps of `batches` batches.
pub fn twin<M: Case>(mut optimizer: ModuleOptimizer, steps: usize, batches: usize) -> Vec<Weights> {
    let mut model: M = seeded(0);
    let mut history = vec![flat(tensors(&model))];
    for step in 0..steps {
        let loss = mean_loss(&model, step * batches..(step + 1) * batches);
        model = twin_step(model, &mut optimizer, loss);
        history.push(flat(tensors(&model)));
    }
    history
}

pub fn distance(a: &[f32], b: &[f32]) -> f32 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt()
}

/// Asserts that `got` is off `want` by at most `tolerance` of how far `want` moved from `start`.
/// An optimizer that does nothing is off by 1, and one that is off by a factor of 2 by a half.
#[track_caller]
pub fn assert_follows(got: &Weights, want: &Weights, start: &Weights, tolerance: f32) {
    let all = |of: &Weights| got.keys().flat_map(|name| of[name].clone()).collect::<Vec<_>>();
    let (error, moved) = (distance(&all(got), &all(want)), distance(&all(want), &all(start)));
    assert!(moved > 0.0 && error <= tolerance * moved, "off by {error} after moving {moved}");
}

pub fn weights<M: Module>(engine: &Engine<M>) -> Weights {
    flat(engine.state_dict().unwrap())
}
