//! An engine without a model, and steps on made-up gradients.

use std::path::Path;

use serde_json::{Value, json};
use zeroshard::config::Choice;
use zeroshard::frontend::{
    Cpu, Dtype, Engine, Event, Floats, FloatsMut, FutureExt, Gradient, MASTER, Model, Param,
    Updater, Weight,
};
use zeroshard::{Config, Result, World};

/// `offload` names the devices of the optimizer and of the parameters.
pub fn config(stage: u8, offload: [&str; 2], folder: &Path, keys: &[(&str, Value)]) -> Config {
    let [optimizer, param] = offload.map(|device| json!({"device": device, "nvme_path": folder}));
    let zero = json!({"stage": stage, "stage3_param_persistence_threshold": 10,
        "offload_optimizer": optimizer, "offload_param": param});
    let all = json!({"zero_optimization": zero, "optimizer": {"type": "AdamW"}});
    let config: Config = all.to_string().parse().unwrap();
    keys.iter().fold(config, |config, (key, value)| config.with(key, value.clone()).unwrap())
}

/// One unit for each parameter.
pub fn params(sizes: impl IntoIterator<Item = (usize, Dtype)>) -> Vec<Param> {
    let param = |(unit, (numel, dtype))| Param {
        name: format!("layers.{unit}.weight"),
        shape: vec![numel],
        dtype,
        group: Some(0),
        frozen: false,
        ..Param::default()
    };
    sizes.into_iter().enumerate().map(param).collect()
}

pub fn engine(world: &World, config: &Config, params: &[Param], views: bool) -> Result<Engine> {
    let Some(Choice::BuiltIn(hyper)) = config.settings().optimizer else { unreachable!() };
    let model = Model {
        params: params.into(),
        updaters: vec![Updater::Kernel(hyper)],
        scheduled: false,
        views,
    };
    Engine::new(world, config, model).block_on()
}

/// `len` elements in `dtype`, with a period that divides no chunk.
pub fn made_up(len: usize, dtype: Dtype, seed: usize) -> Vec<u8> {
    const PERIOD: usize = 251;
    let values: Vec<f32> = (0..PERIOD).map(|i| ((i * 7 + seed * 131) as f32).sin()).collect();
    let mut period = vec![0; PERIOD * dtype.size()];
    Cpu::best().cast(values.as_slice().into(), FloatsMut::new(dtype, &mut period));
    let mut bytes = period.repeat(len / PERIOD + 1);
    bytes.truncate(len * dtype.size());
    bytes
}

/// The first bytes of `source`, as values for `param`.
fn values<'a>(param: &Param, source: &'a [u8]) -> Floats<'a> {
    Floats::new(param.dtype, &source[..param.numel() * param.dtype.size()])
}

/// Writes the initial weights. `source` must be long enough, and valid in every dtype.
pub fn fill(engine: &Engine, source: &[u8]) {
    let params = &engine.layout().params;
    for (index, param) in params.iter().enumerate() {
        engine.write(index, MASTER, values(param, source)).block_on().unwrap();
    }
    engine.publish("initialize", &Vec::from_iter(0..params.len())).block_on().unwrap();
}

/// A forward that keeps two sharded units gathered and shows each to `look`, a backward with
/// `gradients`, and a step. Gives the norm if that ended a window.
pub fn step(engine: &mut Engine, gradients: &[u8], mut look: impl FnMut(&[u8])) -> Option<f64> {
    let (layout, mut leases) = (engine.layout().clone(), Vec::new());
    engine.handle(Event::BeginForward).block_on().unwrap();
    for bucket in (0..layout.buckets.len()).filter(|&bucket| !layout.buckets[bucket].kept) {
        leases.drain(..leases.len().saturating_sub(1));
        leases.extend(engine.gather(layout.buckets[bucket].gather).block_on().unwrap());
        look(leases[leases.len() - 1].1.as_ref());
    }
    drop(leases);
    engine.handle(Event::EndForward { keep: false }).block_on().unwrap();
    engine.begin_backward(Weight::Plain, 1.0).block_on().unwrap();
    for (param, spec) in layout.params.iter().enumerate().rev() {
        engine.reduce(&[Gradient { param, values: values(spec, gradients) }]).block_on().unwrap();
    }
    engine.handle(Event::EndBackward).block_on().unwrap();
    engine.step(false).block_on().unwrap().map(|report| report.grad_norm)
}
