//! A model that is only a list of shapes, and its whole state to compare.

use std::fs;
use std::path::Path;

use zeroshard::checkpoint::{Expected, Extras, Loaded, Tensor, TensorType};
use zeroshard::config::Choice;
use zeroshard::frontend::{
    Cpu, Dtype, Engine, Event, Floats, FloatsMut, FutureExt, Gradient, Hyper, MASTER, Model, Param,
    Updater, Weight,
};
use zeroshard::{Config, LoadOptions, Result, SaveOptions, World};

pub const MANIFEST: &str = "zeroshard-checkpoint.json";

/// A name, a shape, and whether it starts out frozen.
pub type Spec = (String, Vec<usize>, bool);

/// Sizes that divide by nothing, and one frozen layer.
pub fn mlp() -> Vec<Spec> {
    let specs: [(&str, &[usize], bool); 5] = [
        ("0.weight", &[13, 7], false),
        ("0.bias", &[13], false),
        ("1.weight", &[13, 13], true),
        ("2.weight", &[5, 13], false),
        ("2.bias", &[5], false),
    ];
    specs.map(|(name, shape, frozen)| (name.into(), shape.into(), frozen)).into()
}

/// AdamW with a warm-up. `precision` is `fp32`, `bf16` or `fp16`.
pub fn config(stage: u8, layout: &str, precision: &str) -> Config {
    let text = format!(
        r#"{{"zero_optimization": {{"stage": {stage}, "stage3_param_persistence_threshold": 5}},
            "zeroshard": {{"layout": "{layout}", "timeout_s": 60}},
            "bf16": {{"enabled": {}}},
            "fp16": {{"enabled": {}, "initial_scale_power": 4, "loss_scale_window": 3, "hysteresis": 1}},
            "optimizer": {{"type": "AdamW", "params": {{"lr": 0.01, "weight_decay": 0.1}}}},
            "scheduler": {{"type": "WarmupLR", "params": {{"warmup_min_lr": 0.001, "warmup_num_steps": 20}}}}}}"#,
        precision == "bf16",
        precision == "fp16",
    );
    text.parse().unwrap()
}

pub fn plain() -> Config {
    config(2, "flat", "fp32")
}

pub fn on_ranks<T: Send>(ranks: usize, body: impl Fn(&World) -> T + Sync) -> Vec<T> {
    World::run_threads(ranks, |world| body(&world)).unwrap()
}

/// Values in [-1, 1).
pub fn noise(len: usize, seed: usize) -> Vec<f32> {
    let value = |i: usize| {
        let x = ((i as u64) << 32 | seed as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ((x ^ x >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    (1..=len).map(value).collect()
}

/// An engine with two parameter groups, whose weights depend on `seed`.
pub fn engine(world: &World, config: &Config, specs: &[Spec], seed: usize) -> Engine {
    let dtype = config.settings().precision;
    let param = |(index, (name, shape, frozen)): (usize, &Spec)| {
        let (name, shape, group) = (name.clone(), shape.clone(), Some(index % 2));
        Param { name, shape, dtype, group, frozen: *frozen, ..Param::default() }
    };
    let updaters = match config.settings().optimizer {
        Some(Choice::BuiltIn(base)) => {
            [base, Hyper { weight_decay: 0.0, ..base }].map(Updater::Kernel).into()
        }
        _ => Vec::new(),
    };
    let params = specs.iter().enumerate().map(param).collect();
    let engine =
        Engine::new(world, config, Model { params, updaters, scheduled: true, views: false })
            .block_on()
            .unwrap();
    for (index, param) in engine.layout().params.iter().enumerate() {
        let values = noise(param.numel(), 1000 * seed + index);
        engine.write(index, MASTER, values[..].into()).block_on().unwrap();
    }
    engine.publish("publish", &Vec::from_iter(0..specs.len())).block_on().unwrap();
    engine
}

/// A backward pass whose mean gradient over the ranks depends on the step and the weights, but not
/// on their number. In fp16 the second step overflows.
pub fn backward(engine: &mut Engine, trains: impl Fn(&Param) -> bool) {
    let (layout, step) = (engine.layout().clone(), engine.steps() as usize);
    let mut gradients = Vec::new();
    for (index, param) in layout.params.iter().enumerate().filter(|(_, param)| trains(param)) {
        let scale = if param.dtype == Dtype::F16 && step == 1 { 1e9 } else { engine.loss_scale() };
        let weights = engine.read("read", index, MASTER).block_on().unwrap();
        let noise = noise(param.numel(), 77 * step + index);
        // Few enough bits that a sum over ranks is exact.
        let value = |(a, b): (&f32, f32)| (64.0 * (a + b)).round() / 64.0 * scale as f32;
        let values: Vec<f32> = weights.iter().zip(noise).map(value).collect();
        let mut rounded = vec![0_u32; values.len()];
        let bytes =
            &mut bytemuck::cast_slice_mut(&mut rounded)[..values.len() * param.dtype.size()];
        Cpu::best().cast(values[..].into(), FloatsMut::new(param.dtype, bytes));
        gradients.push((index, rounded));
    }
    let gradients = gradients.iter().map(|(index, rounded)| {
        let dtype = layout.params[*index].dtype;
        let bytes = &bytemuck::cast_slice(rounded)[..rounded.len() * dtype.size()];
        Gradient { param: *index, values: Floats::new(dtype, bytes) }
    });
    engine.begin_backward(Weight::Plain, engine.loss_scale()).block_on().unwrap();
    engine.reduce(&gradients.collect::<Vec<_>>()).block_on().unwrap();
    engine.handle(Event::EndBackward).block_on().unwrap();
}

pub fn train_where(engine: &mut Engine, steps: u64, trains: impl Fn(&Param) -> bool) {
    let end = engine.steps() + steps;
    while engine.steps() < end {
        backward(engine, &trains);
        engine.step(false).block_on().unwrap();
    }
}

pub fn train(engine: &mut Engine, steps: u64) {
    train_where(engine, steps, |param| !param.frozen);
}

/// An engine on [`mlp`] that has taken `steps` steps.
pub fn trained(world: &World, config: &Config, steps: u64) -> Engine {
    let mut engine = engine(world, config, &mlp(), 0);
    train(&mut engine, steps);
    engine
}

/// All that a resumed run must share with the uninterrupted one. Tensors are bits, by parameter.
#[derive(Clone, Debug, PartialEq)]
pub struct State {
    pub weights: Vec<Vec<u32>>,
    pub moments: [Vec<Vec<u32>>; 2],
    pub steps: [u64; 2],
    pub loss_scale: f64,
    pub hypers: Vec<Updater>,
}

pub fn state(engine: &Engine) -> State {
    let all = |name| {
        let read = |param| engine.read("read", param, name).block_on().unwrap();
        let params = 0..engine.layout().params.len();
        params.map(|param| read(param).into_iter().map(f32::to_bits).collect()).collect()
    };
    State {
        weights: all(MASTER),
        moments: ["exp_avg", "exp_avg_sq"].map(all),
        steps: [engine.steps(), engine.skipped_steps()],
        loss_scale: engine.loss_scale(),
        hypers: engine.updaters(),
    }
}

pub fn save(engine: &mut Engine, folder: &Path, options: SaveOptions) {
    engine.save_checkpoint(folder, &options, &Extras::default()).block_on().unwrap();
}

pub fn load(engine: &mut Engine, folder: &Path, options: LoadOptions) -> Result<Option<Loaded>> {
    engine.load_checkpoint(folder, &options, &Expected::default()).block_on()
}

/// Asserts that a load fails with one line that has all `causes`, and changes nothing.
#[track_caller]
pub fn assert_refused(engine: &mut Engine, folder: &Path, options: LoadOptions, causes: &[&str]) {
    let before = state(engine);
    let message = load(engine, folder, options).unwrap_err().to_string();
    assert!(causes.iter().all(|cause| message.contains(cause)), "{causes:?}: {message}");
    assert!(!message.contains('\n') && state(engine) == before, "{message}");
}

pub fn tensor<T: bytemuck::Pod>(dtype: TensorType, values: &[T]) -> Tensor<'static> {
    Tensor { dtype, shape: vec![values.len()], bytes: bytemuck::cast_slice(values).to_vec().into() }
}

pub fn names(folder: &Path) -> Vec<String> {
    let names = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name());
    let mut names: Vec<_> = names.map(|name| name.into_string().unwrap()).collect();
    names.sort();
    names
}
