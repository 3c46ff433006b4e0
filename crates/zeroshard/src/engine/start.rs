//! Starting an engine: checking that the ranks mean the same job and that it fits, and making its parts.

use std::sync::{Arc, Mutex};

use super::groups::check_updaters;
use super::{Engine, Model, Progress};
use crate::config::{Batch, Choice, Config, Settings, TransportKind};
use crate::error::{Error, Result};
use crate::executor::Executor;
use crate::layout::{Fabric, Layout, Param};
use crate::memory::{Claim, Headroom, Job, Runner, refusal};
use crate::monitor::Monitor;
use crate::numerics::Scaler;
use crate::numerics::fp8::Scales;
use crate::ranks::World;
use crate::schedule::{Passes, Policy};
use crate::store::{Access, Store};

const CALL: &str = "initialize";

impl Engine {
    /// Shards `model` over `world`. Every rank must call it, and then write the initial weights.
    pub async fn new(world: &World, config: &Config, model: Model) -> Result<Self> {
        Self::within(world, config, model, Headroom::default()).await
    }

    /// The same, for a front end that knows more of the memory than the system does.
    pub async fn within(
        world: &World,
        config: &Config,
        model: Model,
        headroom: Headroom,
    ) -> Result<Self> {
        let (settings, together, rank) = (config.settings(), world.together(CALL), world.rank());
        world.driver().set_timeout(settings.timeout);
        // First, so that whatever is refused below is refused on every rank.
        if let Some((other, lines)) = together.first_difference(describe(settings, &model)).await? {
            let [first, theirs] =
                lines.map(|line| if line.is_empty() { "no more parameters".into() } else { line });
            return Err(Error::Ranks(format!(
                "the ranks were given different models or configs: rank 0 has {first}, but rank \
                 {other} has {theirs}; build the same model and pass the same config on every rank"
            )));
        }
        check_support(settings, world, &model)?;
        let batch = config.batch(world.size())?;

        let Model { params, updaters, scheduled, views } = model;
        let (runner, accumulation) = (Runner::of(world.facts.transport, views), batch.accumulation);
        let on_accelerator = headroom.device.is_some();
        let fabric = if on_accelerator { Fabric::Accelerators } else { runner.fabric() };
        let mesh = runner.mesh(settings, world.size())?;
        let layout = Arc::new(Layout::new(params, settings, mesh, fabric));
        let updater = |param: &Param| updaters.get(param.group.filter(|_| !param.frozen)?);
        let trained = &Vec::from_iter(layout.params.iter().map(updater));
        let job = Job { layout: &layout, settings, runner, accumulation, updaters: trained };
        if let Some(refusal) =
            refusal(&job, &together.share(&Claim::new(&job, rank, headroom)).await?)
        {
            return Err(Error::System(refusal));
        }

        let shared = world.facts.shares_memory;
        let rescued = shared && settings.rescue.is_some() && !updaters.is_empty();
        let access = Access { views: runner == Runner::Views, shared, rescued, on_accelerator };
        let store = (runner != Runner::Torch || settings.offloads())
            .then(|| Store::new(&layout, rank, settings, trained, access))
            .transpose()
            .map_err(|error| Error::System(format!("rank {rank} {error}")));
        let parts =
            store.and_then(|store| Ok((store, open_monitor(world, settings, batch, &layout)?)));
        let (store, monitor) = together.succeed(parts).await?;

        let fp8_weights = (0..layout.params.len()).filter(|&param| layout.params[param].fp8);
        let fp8 = Arc::new(Mutex::new(Scales::new(settings.fp8, fp8_weights)));
        let policy = Policy {
            accumulation,
            frees_gradients: runner == Runner::Torch && settings.stage == 3 && !settings.offloads(),
            prefetch: runner.prefetch(settings, &layout),
            holds: !shared && settings.stage < 2,
            serves_gathers: !shared && layout.buckets.iter().any(|bucket| !bucket.kept),
        };
        let mut driver = world.driver();
        let (id, links) = (driver.created, (driver.transport.as_ref(), &driver.mailbox));
        let executor = Executor::new((id, rank), &layout, store, links, Arc::clone(&fp8));
        let mut executor = driver.guard(executor)?;
        executor.orthogonalizes = runner.has_copies();
        executor.measures_sent = !on_accelerator;
        driver.add(executor, Passes::new(id, &layout, policy));
        drop(driver);
        config
            .warnings()
            .iter()
            .filter(|_| rank == 0)
            .for_each(|warning| tracing::warn!("{warning}"));

        let (scaler, counts) = (Scaler::new(settings.loss_scale), vec![0; layout.params.len()]);
        let mut engine = Self {
            world: world.clone(),
            id,
            config: config.clone(),
            batch,
            groups: layout.params.iter().map(|param| param.group).collect(),
            layout,
            runner,
            updaters,
            scheduled,
            unloaded: Default::default(),
            written: Default::default(),
            fingerprints: Vec::new(),
            spent_factors: Vec::new(),
            progress: Progress { steps: 0, skipped: 0, scaler, counts },
            first_skip: None,
            skipping: Default::default(),
            fp8,
            checkpoints: Default::default(),
            rescue: None,
            monitor,
        };
        engine.arm(CALL).await?;
        Ok(engine)
    }
}

/// Only rank 0 of a model that is trained has one.
fn open_monitor(
    world: &World,
    settings: &Settings,
    batch: Batch,
    layout: &Layout,
) -> Result<Option<Monitor>> {
    let is_wanted = world.rank() == 0 && layout.params.iter().any(|param| param.group.is_some());
    let samples =
        batch.micro.map_or(1, |micro| micro.saturating_mul(batch.accumulation * world.size()));
    let opened = is_wanted.then(|| Monitor::new(settings, samples, world.clock().clone()));
    opened.transpose().map_err(Error::Config)
}

fn check_support(settings: &Settings, world: &World, model: &Model) -> Result<()> {
    if let (true, Some(Choice::BuiltIn(schedule))) = (model.scheduled, &settings.scheduler) {
        schedule.check(model.updaters.len())?;
    }
    let (asked, transport) =
        (format!("{:?}", settings.transport).to_lowercase(), world.facts.transport);
    check_updaters(settings, &model.updaters)?;
    let problem = if settings.transport != TransportKind::Auto && asked != transport {
        format!(
            "zeroshard.transport is \"{asked}\", but these ranks talk over \"{transport}\"; set it to \"auto\""
        )
    } else if settings.reproducible && !world.facts.shares_memory {
        format!(
            "zeroshard.reproducible needs shared memory, but these ranks talk over \"{transport}\", \
             which promises equal results only to rounding; turn it off, or run on one machine's CPUs"
        )
    } else if settings.fp8.enabled && !model.params.iter().any(|param| param.fp8) {
        "zeroshard.fp8 is enabled, but the model has no layer for it: a linear layer whose sizes are \
         multiples of 16 in PyTorch, or an Fp8Linear in Burn; turn it off"
            .into()
    } else {
        return Ok(());
    };
    Err(Error::Config(problem))
}

/// One line for each thing that must be the same on every rank.
fn describe(settings: &Settings, model: &Model) -> Vec<String> {
    let mut values = serde_json::to_value(settings).unwrap_or_default();
    // Also where they are absent, so that the ranks' lines stay aligned.
    values["shard_size"] = settings.shard_size.into();
    values["autocast"] = serde_json::json!(settings.autocast);
    values["side_optimizer"] = serde_json::json!(settings.side_optimizer);
    values["optimizer_state"] = serde_json::json!(settings.optimizer_state);
    values["rescue"] = serde_json::json!(settings.rescue);
    values["reduce_dtype"] = serde_json::json!(settings.reduce_dtype);
    let settings = values
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(key, _)| !["timeout", "monitor"].contains(&key.as_str()));
    let params = model.params.iter().map(|param| {
        let role = match param.group {
            None => "outside the optimizer".into(),
            Some(group) => {
                format!("{} in group {group}", if param.frozen { "frozen" } else { "trained" })
            }
        };
        format!(
            "parameter {} of shape {:?} in {}{}, {role}",
            param.name,
            param.shape,
            param.dtype,
            if param.fp8 { " and FP8" } else { "" }
        )
    });
    settings.map(|(key, value)| format!("the setting {key} = {value}")).chain(params).collect()
}
