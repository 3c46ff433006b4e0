//! Saying at the start what is in effect.

use zeroshard_kernels::Dtype;

use super::Engine;
use crate::config::{Choice, LossScale, Offload};
use crate::memory::Runner;
use crate::memory::plan::show_bytes;
use crate::numerics::Updater;

impl Engine {
    /// A few lines on what is in effect. A front end that supplies the optimizer or the schedule
    /// describes it.
    pub fn summary(&self, optimizer: Option<&str>, schedule: Option<&str>) -> String {
        let (settings, layout, ranks) = (self.settings(), &self.layout, self.world.size());
        let elements = |trained: bool| -> usize {
            let params =
                layout.params.iter().filter(|p| !trained || p.group.is_some() && !p.frozen);
            params.map(|param| param.numel()).sum()
        };
        let groups = &self.updaters;
        let own_optimizer =
            groups.first().and_then(Updater::hyper).map_or("none".into(), |first| {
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
        let autocast =
            settings.autocast.map_or(String::new(), |dtype| format!(", autocast to {dtype}"));
        let recipe = if settings.fp8.delayed { "delayed" } else { "current" };
        let fp8 = match layout.params.iter().filter(|param| param.fp8).count() {
            0 => String::new(),
            layers => format!("{layers} layer(s), {recipe} scaling"),
        };
        let micro = self.batch.micro.map_or("as given".into(), |micro| micro.to_string());
        let autos = self.config.autos().iter().map(|(key, value)| format!("{key} = {value}"));
        let groups_of_ranks = match layout.is_hybrid() {
            true => format!("{} of {} rank(s) each", layout.mesh.replicate, layout.mesh.shard),
            false => String::new(),
        };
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
            ("groups", groups_of_ranks),
            ("precision", format!("{}{autocast}{scale}", settings.precision)),
            (
                "batch",
                format!(
                    "micro-batch {micro} x accumulation {} x {ranks} rank(s)",
                    self.batch.accumulation
                ),
            ),
            ("optimizer", optimizer.map_or(own_optimizer, str::to_owned)),
            ("schedule", schedule.map_or(own_schedule, str::to_owned)),
            (
                "moments",
                Some(layout.moments)
                    .filter(|m| !m.is_full())
                    .map_or(String::new(), |m| m.to_string()),
            ),
            ("FP8", fp8),
            ("clipping", settings.clip.map_or("off".into(), |norm| format!("at norm {norm}"))),
            ("offload", self.describe_offload()),
            ("memory", self.describe_memory()),
            ("\"auto\"", autos.collect::<Vec<_>>().join(", ")),
            ("no effect", [self.config.no_effect(), &self.idle_keys()].concat().join(", ")),
        ];
        let kind = format!("{:?}", settings.layout).to_lowercase();
        let mut text = format!(
            "zeroshard: stage {} on {ranks} rank(s) over {}, {kind} layout",
            settings.stage, self.world.facts.transport
        );
        for (label, value) in rows.iter().filter(|(_, value)| !value.is_empty()) {
            text += &format!("\n  {label:<10} {value}");
        }
        text
    }

    /// The keys that would have an effect over another transport.
    fn idle_keys(&self) -> Vec<String> {
        let settings = self.settings();
        let idle = [
            (
                settings.reduce_dtype.is_some() && self.runner != Runner::Torch,
                "communication_data_type",
            ),
            (settings.shard_size.is_some() && self.runner == Runner::Mpi, "zeroshard.shard_size"),
        ];
        idle.into_iter().filter(|(is_idle, _)| *is_idle).map(|(_, key)| key.to_owned()).collect()
    }

    /// The summary's line on offload, which is empty without any.
    fn describe_offload(&self) -> String {
        let place = |offload: &Offload| match offload {
            Offload::None => None,
            Offload::Cpu { .. } if self.runner == Runner::Torch => Some("on cpu".into()),
            Offload::Cpu { .. } => Some("on cpu (no effect: the model is on the CPU)".into()),
            Offload::Nvme { path } => Some(format!("in {}", path.display())),
        };
        let weights = place(&self.settings().offload_param);
        let implied = weights.is_some() && self.runner == Runner::Torch;
        let optimizer = place(&self.settings().offload_optimizer)
            .or(implied.then(|| "on cpu (because the parameters are offloaded)".into()));
        let parts = [("optimizer", optimizer), ("parameters", weights)].into_iter();
        let parts = parts.filter_map(|(what, place)| Some(format!("{what} {}", place?)));
        parts.collect::<Vec<_>>().join(", ")
    }

    /// The summary's line on memory.
    fn describe_memory(&self) -> String {
        let report = self.memory_report();
        let places = [(report.device, "with the model"), (report.host, "on the host")];
        let places = places.into_iter().chain([(report.disk, "on disk")]);
        let places = places.filter(|(bytes, _)| *bytes > 0);
        let places = places.map(|(bytes, place)| format!("{} {place}", show_bytes(bytes)));
        places.collect::<Vec<_>>().join(", ")
    }
}
