//! Starting an engine: checking that the ranks mean the same job, and saying what is in effect.

use std::sync::{Arc, Mutex};

use xxhash_rust::xxh3::xxh3_64;
use zeroshard_kernels::Dtype;

use super::memory::{claim, initial_moments};
use super::{Engine, Hypers, Model, Progress};
use crate::budget::Room;
use crate::channel::{Channel, Member};
use crate::config::{Batch, Choice, Config, LossScale, Offload, Settings, TransportKind};
use crate::error::{Error, Result};
use crate::executor::{Link, Setup};
use crate::fp8::Scales;
use crate::layout::Layout;
use crate::ledger::Ledger;
use crate::memory::{Job, Runner};
use crate::monitor::Monitor;
use crate::scaler::Scaler;
use crate::window::Window;
use crate::world::World;

const CALL: &str = "initialize";

impl Engine {
    /// Shards `model` over `world`. Every rank must call it, and then write the initial weights.
    pub fn new(world: &World, config: &Config, model: Model) -> Result<Self> {
        Self::within(world, config, model, Room::default())
    }

    /// The same, for a front end that knows more of the memory than the system does.
    pub fn within(world: &World, config: &Config, model: Model, room: Room) -> Result<Self> {
        let settings = config.settings();
        let mut channel = world.channel();
        channel.link.set_timeout(settings.timeout);
        // First, so that whatever is refused below is refused on every rank.
        check_alike(&mut channel, &describe(settings, &model))?;
        check_support(settings, &*channel.link, &model)?;
        if settings.fp8.enabled && !model.params.iter().any(|param| param.fp8) {
            return Err(Error::Config(
                "zeroshard.fp8 is enabled, but the model has no layer for it: a linear layer whose \
                 sizes are multiples of 16 in PyTorch, or an Fp8Linear in Burn; turn it off"
                    .into(),
            ));
        }
        let batch = config.batch(world.size())?;
        if let (Hypers::Scheduled(groups), Some(Choice::BuiltIn(schedule))) =
            (&model.hypers, &settings.scheduler)
        {
            schedule.check(groups.len())?;
        }

        let Model { params, hypers, views } = model;
        let count = params.len();
        let layout = Arc::new(Layout::new(params, settings, world.size()));
        let (rank, runner) = (world.rank(), Runner::of(channel.link.name(), views));
        let (accumulation, moments) = (batch.accumulation, &initial_moments(&layout, &hypers));
        let job = Job { layout: &layout, settings, runner, accumulation, moments };
        let homes = &claim(&mut channel, CALL, (&job, &layout), rank, room)?;
        let monitor = open_monitor(&mut channel, world, (settings, batch), &layout)?;
        let setup = Setup { engine: channel.created, rank, layout: &layout, settings, homes };
        let executor = channel.guard(CALL, |channel| channel.link.executor(&setup))?;
        let fp8_weights = (0..count).filter(|&param| layout.params[param].fp8);
        let fp8 = Arc::new(Mutex::new(Scales::new(settings.fp8, fp8_weights)));
        let id = channel.add(Member {
            fp8: Arc::clone(&fp8),
            gathered: 0,
            layout: Arc::clone(&layout),
            executor,
            ledger: Ledger::new(count),
        });
        if world.rank() == 0 {
            config.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
        }
        let scaler = Scaler::new(settings.loss_scale);
        Ok(Self {
            world: world.clone(),
            id,
            config: config.clone(),
            batch,
            layout,
            runner,
            link: (channel.link.name(), channel.link.shares_memory()),
            hypers,
            window: Window::new(batch.accumulation),
            held: vec![false; count],
            progress: Progress { steps: 0, skipped: 0, scaler, counts: vec![0; count] },
            first_skip: None,
            fp8,
            checkpoints: Default::default(),
            monitor,
        })
    }

    /// A few lines on what is in effect. A front end that supplies the optimizer or the schedule
    /// describes it.
    pub fn summary(&self, optimizer: Option<&str>, schedule: Option<&str>) -> String {
        let (settings, layout, ranks) = (self.settings(), &self.layout, self.world.size());
        let elements = |trained: bool| -> usize {
            let params =
                layout.params.iter().filter(|p| !trained || p.group.is_some() && !p.frozen);
            params.map(|param| param.numel()).sum()
        };
        let (Hypers::Scheduled(groups) | Hypers::Live(groups)) = &self.hypers;
        let own_optimizer = groups.first().map_or("none".into(), |first| {
            format!("{} at rate {}, {} group(s)", first.rule.name(), first.lr, groups.len())
        });
        let own_schedule = match &settings.scheduler {
            Some(Choice::BuiltIn(schedule)) => format!("{schedule}, from the config"),
            _ => "constant".into(),
        };
        let scale = match settings.loss_scale {
            LossScale::Dynamic { initial, .. } => format!(", dynamic loss scale from {initial}"),
            LossScale::Static(scale) if settings.precision == Dtype::F16 => {
                format!(", loss scale {scale}")
            }
            LossScale::Static(_) => String::new(),
        };
        let recipe = if settings.fp8.delayed { "delayed" } else { "current" };
        let fp8 = match layout.params.iter().filter(|param| param.fp8).count() {
            0 => String::new(),
            layers => format!("{layers} layer(s), {recipe} scaling"),
        };
        let micro = self.batch.micro.map_or("as given".into(), |micro| micro.to_string());
        let autos = self.config.autos().iter().map(|(key, value)| format!("{key} = {value}"));
        let rows = [
            (
                "model",
                format!(
                    "{} parameters, {} trained, in {} unit(s)",
                    elements(false),
                    elements(true),
                    layout.units()
                ),
            ),
            ("precision", format!("{}{scale}", settings.precision)),
            (
                "batch",
                format!(
                    "micro-batch {micro} x accumulation {} x {ranks} rank(s)",
                    self.batch.accumulation
                ),
            ),
            ("optimizer", optimizer.map_or(own_optimizer, str::to_owned)),
            ("schedule", schedule.map_or(own_schedule, str::to_owned)),
            ("FP8", fp8),
            ("clipping", settings.clip.map_or("off".into(), |norm| format!("at norm {norm}"))),
            ("offload", self.describe_offload()),
            ("memory", self.describe_memory()),
            ("\"auto\"", autos.collect::<Vec<_>>().join(", ")),
            ("no effect", self.config.no_effect().join(", ")),
        ];
        let kind = format!("{:?}", settings.layout).to_lowercase();
        let mut text = format!(
            "zeroshard: stage {} on {ranks} rank(s) over {}, {kind} layout",
            settings.stage, self.link.0
        );
        for (label, value) in rows.iter().filter(|(_, value)| !value.is_empty()) {
            text += &format!("\n  {label:<10} {value}");
        }
        text
    }
}

/// Only rank 0 has one, but every rank hears if it can't be opened.
fn open_monitor(
    channel: &mut Channel,
    world: &World,
    (settings, batch): (&Settings, Batch),
    layout: &Layout,
) -> Result<Option<Monitor>> {
    let is_wanted = world.rank() == 0 && layout.params.iter().any(|param| param.group.is_some());
    let samples =
        batch.micro.map_or(1, |micro| micro.saturating_mul(batch.accumulation * world.size()));
    let opened =
        is_wanted.then(|| Monitor::new(settings, samples, world.clock().clone())).transpose();
    match channel.exchange(CALL, &opened.as_ref().err().cloned())?.swap_remove(0) {
        Some(problem) => Err(Error::Config(problem)),
        None => Ok(opened.unwrap_or_default()),
    }
}

fn check_support(settings: &Settings, link: &dyn Link, model: &Model) -> Result<()> {
    let (Hypers::Scheduled(groups) | Hypers::Live(groups)) = &model.hypers;
    let lacks_kernels = groups.is_empty() && model.params.iter().any(|param| param.group.is_some());
    let asked = format!("{:?}", settings.transport).to_lowercase();
    let problem = if settings.transport != TransportKind::Auto && asked != link.name() {
        format!(
            "zeroshard.transport is \"{asked}\", but these ranks talk over \"{}\"; set it to \"auto\"",
            link.name()
        )
    } else if settings.reproducible && !link.shares_memory() {
        format!(
            "zeroshard.reproducible needs shared memory, but these ranks talk over \"{}\", which \
             promises equal results only to rounding; turn it off, or run on one machine's CPUs",
            link.name()
        )
    } else if lacks_kernels
        && [&settings.offload_optimizer, &settings.offload_param]
            .iter()
            .any(|to| matches!(to, Offload::Nvme { .. }))
    {
        "offload to nvme needs a built-in optimizer; choose one, or offload to \"cpu\"".into()
    } else {
        return Ok(());
    };
    Err(Error::Config(problem))
}

/// One line for each thing that must be the same on every rank.
fn describe(settings: &Settings, model: &Model) -> Vec<String> {
    let values = serde_json::to_value(settings).unwrap_or_default();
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

fn check_alike(channel: &mut Channel, lines: &Vec<String>) -> Result<()> {
    let hashes = channel.together(None, CALL, &xxh3_64(lines.join("\n").as_bytes()))?;
    let Some(other) = hashes.iter().position(|hash| *hash != hashes[0]) else { return Ok(()) };
    let lines = channel.exchange(CALL, lines)?;
    let at = lines[0].iter().zip(&lines[other]).take_while(|(a, b)| a == b).count();
    let line = |rank: usize| lines[rank].get(at).map_or("no more parameters", String::as_str);
    Err(Error::Ranks(format!(
        "the ranks were given different models or configs: rank 0 has {}, but rank {other} has \
         {}; build the same model and pass the same config on every rank",
        line(0),
        line(other)
    )))
}
