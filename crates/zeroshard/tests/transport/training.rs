//! A training run without a model, whose result is the same bits on every transport.
//!
//! Gradients are small whole numbers, so their sums are exact in any order.

use zeroshard::frontend::{
    Dtype, Engine, Event, Floats, FutureExt, Gradient, Hyper, MASTER, Model, Param, Rule, Updater,
    Weight,
};
use zeroshard::{Config, Result, World};

const ACCUMULATION: usize = 2;
const STEPS: usize = 2;

/// One way to train.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    pub stage: u8,
    pub layout: &'static str,
    /// The elements of the largest parameter.
    pub large: usize,
    /// Whether ranks skip different units and have different numbers of batches.
    pub diverge: bool,
}

impl Run {
    pub const SMALL: Run = Run { stage: 3, layout: "flat", large: 300, diverge: false };

    pub fn engine(self, world: &World, trained: bool, timeout_s: u32) -> Result<Engine> {
        let config = Config::default()
            .with("gradient_accumulation_steps", ACCUMULATION)?
            .with("zero_optimization.stage", self.stage)?
            .with("zero_optimization.stage3_param_persistence_threshold", 4)?
            .with("zeroshard.layout", self.layout)?
            .with("zeroshard.timeout_s", timeout_s)?;
        let param = |(name, numel, dtype): (&str, usize, Dtype)| Param {
            name: format!("layers.{name}"),
            shape: vec![numel],
            dtype,
            group: trained.then_some(0),
            frozen: !trained,
            ..Param::default()
        };
        let params = [
            ("0.fc.bias", 3, Dtype::F32),
            ("0.fc.weight", self.large, Dtype::F32),
            ("0.norm.weight", 1001, Dtype::F32),
            ("1.fc.weight", self.large / 3, Dtype::Bf16),
            ("1.fc.bias", 7, Dtype::Bf16),
            ("2.fc.weight", 5, Dtype::F32),
            ("2.fc.bias", 0, Dtype::F32),
        ];
        let rule = Rule::Sgd { momentum: 0.5, dampening: 0.0, nesterov: false };
        let updater =
            trained.then_some(Updater::Kernel(Hyper { lr: 0.5, weight_decay: 0.0, rule }));
        let updaters = updater.into_iter().collect();
        let model = Model { params: params.map(param).into(), updaters, ..Model::default() };
        let engine = Engine::new(world, &config, model).block_on()?;
        let all: Vec<usize> = (0..params.len()).collect();
        for &param in &all {
            let bytes = made_up(&engine, param, param + usize::from(trained));
            engine.write(param, MASTER, Floats::new(params[param].2, &bytes)).block_on()?;
        }
        engine.publish("initialize", &all).block_on()?;
        Ok(engine)
    }

    /// Trains a policy beside a frozen reference. Returns a hash of every weight that this rank
    /// gathered, of every step's gradient norm, and of the final weights.
    pub fn train(self, world: &World) -> Result<Vec<u64>> {
        let (mut policy, reference) =
            (self.engine(world, true, 60)?, self.engine(world, false, 60)?);
        let (rank, mut seen) = (world.rank(), Vec::new());
        let batches = STEPS * ACCUMULATION - if self.diverge { rank % 4 } else { 0 };
        for batch in 0..batches {
            let uses = |unit: usize| !self.diverge || !(unit + rank + batch).is_multiple_of(3);
            if uses(0) {
                seen.extend(forward(&reference, uses)?);
            }
            seen.extend(forward(&policy, uses)?);
            backward(&mut policy, 7 * rank + batch, uses)?;
            seen.extend(policy.step(false).block_on()?.map(|report| report.grad_norm.to_bits()));
        }
        while let Some(report) = policy.step(true).block_on()? {
            seen.push(report.grad_norm.to_bits());
        }
        for param in 0..policy.layout().params.len() {
            seen.push(hash(bytemuck::cast_slice(&policy.read("read", param, MASTER).block_on()?)));
        }
        Ok(seen)
    }
}

/// Gathers the units in use, and returns a hash of each of their parameters.
pub fn forward(engine: &Engine, uses: impl Fn(usize) -> bool) -> Result<Vec<u64>> {
    let (layout, mut seen) = (engine.layout(), Vec::new());
    engine.handle(Event::BeginForward).block_on()?;
    for number in (0..layout.gathers.len()).filter(|&number| uses(layout.gathers[number].unit)) {
        for (bucket, lease) in engine.gather(number).block_on()? {
            let size = layout.buckets[bucket].dtype.size();
            for &param in &layout.buckets[bucket].params {
                let bytes = &lease.as_ref()[layout.places[param].offset * size..];
                seen.push(hash(&bytes[..layout.params[param].numel() * size]));
            }
        }
    }
    engine.handle(Event::EndForward { keep: false }).block_on()?;
    Ok(seen)
}

pub fn backward(engine: &mut Engine, seed: usize, uses: impl Fn(usize) -> bool) -> Result<()> {
    let layout = engine.layout().clone();
    let used = (0..layout.params.len()).filter(|&param| uses(layout.places[param].unit));
    let values: Vec<_> = used.map(|param| (param, made_up(engine, param, seed + param))).collect();
    let gradients = values.iter().map(|(param, bytes)| Gradient {
        param: *param,
        values: Floats::new(layout.params[*param].dtype, bytes),
    });
    engine.begin_backward(Weight::Plain, 1.0).block_on()?;
    engine.reduce(&gradients.collect::<Vec<_>>()).block_on()?;
    engine.handle(Event::EndBackward).block_on()
}

/// Whole numbers in `param`'s dtype, with a period that divides no round.
fn made_up(engine: &Engine, param: usize, seed: usize) -> Vec<u8> {
    const PERIOD: usize = 127;
    let param = &engine.layout().params[param];
    let size = param.dtype.size();
    // The upper half of an fp32 number is its bf16.
    let element = |i| (((i * 5 + seed) % PERIOD) as f32).to_le_bytes().into_iter().skip(4 - size);
    let period: Vec<u8> = (0..PERIOD).flat_map(element).collect();
    let mut bytes = period.repeat(param.numel() / PERIOD + 1);
    bytes.truncate(param.numel() * size);
    bytes
}

fn hash(bytes: &[u8]) -> u64 {
    xxhash_rust::xxh3::xxh3_64(bytes)
}

/// What each of `ranks` sees in `run` over shared memory.
pub fn over_shared_memory(ranks: usize, run: Run) -> Vec<Vec<u64>> {
    World::run_threads(ranks, |world| run.train(&world).unwrap()).unwrap()
}
