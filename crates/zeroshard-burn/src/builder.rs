//! Makes an engine from a module: its groups, its layout and its initial weights.

use std::collections::HashMap;
use std::sync::Arc;

use burn::module::{Module, Param};
use burn::tensor::{DType, Tensor, TensorData};
use zeroshard::checkpoint::{Meter, Progress};
use zeroshard::config::Choice;
use zeroshard::frontend::{self, FutureExt, Hyper, Model, Updater, lock, muon};
use zeroshard::{Config, Error, Result, World};

use crate::engine::Engine;
use crate::survey::{Each, map, stand_in, survey};
use crate::weights::{Shared, burn_dtype};

const CALL: &str = "initialize";

/// How a group of parameters differs from the config's optimizer.
#[derive(Clone, Copy, Debug, Default)]
pub struct Group {
    lr: Option<f64>,
    weight_decay: Option<f64>,
}

impl Group {
    /// A group that differs in nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the group's learning rate. A schedule that names its own rates overrides it.
    #[must_use]
    pub fn lr(self, lr: f64) -> Self {
        Self { lr: Some(lr), ..self }
    }

    /// Sets the group's weight decay.
    #[must_use]
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay: Some(weight_decay), ..self }
    }

    fn apply(&self, base: Hyper) -> Result<Hyper> {
        let (lr, weight_decay) =
            (self.lr.unwrap_or(base.lr), self.weight_decay.unwrap_or(base.weight_decay));
        if [lr, weight_decay].iter().all(|value| value.is_finite() && *value >= 0.0) {
            return Ok(Hyper { lr, weight_decay, ..base });
        }
        Err(Error::Usage(format!(
            "a group's rate and weight decay must be finite and not negative: {self:?}"
        )))
    }
}

type Filter<'a> = Box<dyn Fn(&str) -> bool + 'a>;

/// An [`Engine`] in the making. [`Engine::builder`] starts one.
pub struct Builder<'a, M> {
    model: M,
    config: &'a Config,
    groups: Vec<(Filter<'a>, Group)>,
}

impl<'a, M: Module> Builder<'a, M> {
    pub(crate) fn new(model: M, config: &'a Config) -> Self {
        Self { model, config, groups: Vec::new() }
    }

    /// Puts the parameters whose dotted names pass `filter` into a group of their own.
    ///
    /// The first group that matches wins. Parameters that match none are group 0, and the added
    /// groups follow in order. With Muon they then come again, for the parameters that Adam trains.
    #[must_use]
    pub fn group(mut self, filter: impl Fn(&str) -> bool + 'a, group: Group) -> Self {
        self.groups.push((Box::new(filter), group));
        self
    }

    /// Shards the model over `world`, starting from rank 0's weights. Every rank must call it.
    ///
    /// Lazy parameters are initialised one at a time and on rank 0 only, so a model fresh from
    /// Burn's `init` is never whole in memory.
    pub fn build(self, world: &World) -> Result<Engine<M>> {
        let (hypers, has_side) = (self.hypers()?, self.config.settings().side_optimizer.is_some());
        let entries = survey(&self.model);
        let fp8_ids: Vec<_> =
            entries.iter().filter(|entry| entry.is_fp8).map(|entry| entry.id).collect();
        let (mut indices, mut params, mut devices) = (HashMap::new(), Vec::new(), Vec::new());
        for entry in entries.iter().filter(|entry| !entry.is_buffer) {
            if *indices.entry(entry.id).or_insert(params.len()) < params.len() {
                continue;
            }
            let group = self.groups.iter().position(|(filter, _)| filter(&entry.name));
            let is_aside = has_side && !muon::is_for_muon(&entry.name, entry.shape.len());
            let group =
                group.map_or(0, |group| group + 1) + usize::from(is_aside) * hypers.len() / 2;
            params.push(frontend::Param {
                name: entry.name.clone(),
                shape: entry.shape.clone(),
                dtype: self.config.settings().precision,
                group: (!hypers.is_empty()).then_some(group),
                frozen: !entry.trainable || hypers.is_empty(),
                persistent: false,
                fp8: self.config.settings().fp8.enabled && fp8_ids.contains(&entry.id),
                ..Default::default()
            });
            devices.push(entry.device.clone().inner());
        }
        if params.is_empty() {
            return Err(Error::Usage(
                "the module has no float parameters, so there is nothing to shard".into(),
            ));
        }

        if !hypers.is_empty() && !entries.iter().any(|entry| entry.device.is_autodiff()) {
            return Err(Error::Usage(
                "the module's device has no autodiff, so it can't be trained; build it on `device.autodiff()`".into(),
            ));
        }

        let dtype = burn_dtype(self.config.settings().precision);
        let unfit = devices.iter().find(|device| !device.supports_dtype(dtype)).map(|device| {
            format!("{device:?} can't compute in {dtype:?}; turn bf16 and fp16 off, or use another device")
        });
        let all: Vec<usize> = (0..params.len()).collect();
        let updaters = hypers.into_iter().map(Updater::Kernel).collect();
        let spec = Model { params, updaters, scheduled: true, views: false };
        let shared = Shared::new(
            frontend::Engine::new(world, self.config, spec).block_on()?,
            indices,
            devices,
        );
        lock(&shared.core).meet(CALL, unfit).block_on()?;
        let bytes = shared.layout.params.iter().map(|param| 4 * param.numel()).sum();
        let meter = Progress::default().start("sharding the model".into(), world.rank(), bytes);
        let mut adopt =
            Adopt { shared: &shared, done: vec![false; all.len()], meter, result: Ok(()) };
        let template = map(self.model, &mut adopt);
        drop(adopt.meter);
        adopt.result?;
        lock(&shared.core).publish(CALL, &all).block_on()?;
        shared.refresh()?;
        let shared = Arc::new(shared);
        crate::rescue::on_sigterm(&shared)?;
        Ok(Engine::from_parts(shared, template, entries))
    }

    fn hypers(&self) -> Result<Vec<Hyper>> {
        let settings = self.config.settings();
        let only_torch = |what: &str, name: &str| {
            Error::Config(format!(
                "the {what} {name}, as configured, exists only in PyTorch; choose a built-in one"
            ))
        };
        if settings.autocast.is_some() {
            return Err(Error::Config(
                "torch_autocast exists only in PyTorch; set bf16.enabled or fp16.enabled".into(),
            ));
        }
        if let Some(Choice::Torch { name, .. }) = &settings.scheduler {
            return Err(only_torch("scheduler", name));
        }
        match &settings.optimizer {
            None => Ok(Vec::new()),
            Some(Choice::Torch { name, .. }) => Err(only_torch("optimizer", name)),
            Some(Choice::BuiltIn(base)) => {
                let with_groups = |base: Hyper| {
                    [Ok(base)]
                        .into_iter()
                        .chain(self.groups.iter().map(move |(_, group)| group.apply(base)))
                };
                [*base].into_iter().chain(settings.side_optimizer).flat_map(with_groups).collect()
            }
        }
    }
}

/// Moves rank 0's weights into the engine and its running state to every rank.
struct Adopt<'a> {
    shared: &'a Shared,
    done: Vec<bool>,
    meter: Meter,
    result: Result<()>,
}

impl Adopt<'_> {
    fn weight<const D: usize>(
        &mut self,
        name: &str,
        index: usize,
        param: &Param<Tensor<D>>,
    ) -> Result<()> {
        if std::mem::replace(&mut self.done[index], true) {
            return Ok(());
        }
        let core = lock(&self.shared.core);
        let value = (core.world().rank() == 0).then(|| param.val().inner());
        let problem = value.as_ref().and_then(|value| {
            let (shape, declared) =
                (value.shape().to_vec(), &self.shared.layout.params[index].shape);
            match value.dtype() {
                DType::QFloat(_) => Some(format!(
                    "{name} is quantized, which is not supported; dequantize it first"
                )),
                _ => (shape != *declared)
                    .then(|| format!("{name} was declared as {declared:?} but made as {shape:?}")),
            }
        });
        core.meet(CALL, problem).block_on()?;
        self.meter.add(4 * self.shared.layout.params[index].numel());
        let data = value.map(|value| value.cast(DType::F32).into_data());
        core.broadcast(
            CALL,
            index,
            data.as_ref().and_then(|data| data.as_slice().ok()).unwrap_or_default(),
        )
        .block_on()
    }

    fn buffer<const D: usize>(&self, value: Tensor<D>) -> Result<Tensor<D>> {
        let core = lock(&self.shared.core);
        let (device, dtype) = (value.device(), burn_dtype(core.settings().precision));
        let data = value.cast(dtype).into_data();
        let bytes = core.broadcast_bytes(CALL, data.as_bytes()).block_on()?;
        let data = TensorData::try_from_bytes_vec(bytes, data.shape().clone(), dtype);
        let data = data.map_err(|_| {
            Error::Ranks("running state differs in shape from rank 0's; build one model".into())
        })?;
        Ok(Tensor::from_data(data, (&device, dtype)))
    }
}

impl Each for Adopt<'_> {
    fn each<const D: usize>(&mut self, name: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        if self.result.is_err() {
            return param;
        }
        if let Some(&index) = self.shared.indices.get(&param.id) {
            self.result = self.weight(name, index, &param);
            return stand_in(param);
        }
        param.map(|value| {
            self.buffer(value.clone()).unwrap_or_else(|error| {
                self.result = Err(error);
                value
            })
        })
    }
}
