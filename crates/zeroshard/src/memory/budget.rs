//! Refuses a job that can't fit its memory, and finds the setting with which it would.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::limits::{Limit, host_limits, machine};
use super::plan::{Plan, show_bytes};
use super::{Job, MemoryReport};
use crate::config::{Offload, Settings};

const KEY: &str = "zeroshard.memory_limit";

/// What a front end knows of the memory around its model.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Headroom {
    /// The bytes that the engine may take on an accelerator, or `None` for a model on the CPU.
    pub device: Option<usize>,
    /// The host memory that the model gives up as the engine takes its weights over.
    pub returned: usize,
}

/// What one rank needs, and what it may draw on.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Claim {
    headroom: Headroom,
    /// Its peak on the device and on the host.
    needs: [usize; 2],
    limits: Vec<Limit>,
}

impl Claim {
    pub fn new(job: &Job<'_>, rank: usize, headroom: Headroom) -> Self {
        let (headroom, limits) = match job.settings.memory_limit {
            None => (headroom, host_limits(Path::new("/"))),
            Some(free) => {
                let limit = Limit { id: machine(), name: format!("allowed by {KEY}"), free };
                (Headroom { returned: 0, ..headroom }, vec![limit])
            }
        };
        Self { headroom, needs: needs(&job.peak(rank)), limits }
    }
}

fn needs(report: &MemoryReport) -> [usize; 2] {
    [report.device, report.host]
}

/// Why the job doesn't fit, if it doesn't. It gives the same answer on every rank.
pub(crate) fn refusal(job: &Job<'_>, claims: &[Claim]) -> Option<String> {
    if job.settings.memory_limit == Some(0) {
        return None;
    }
    let shortage = shortage(claims, |claim| claim.needs)?;
    let fitting = alternatives(job.settings).into_iter().find_map(|(change, settings)| {
        let (layout, batch) = (job.layout, (job.layout.mesh.size(), job.accumulation));
        let plan =
            Plan::new(&layout.params, job.updaters, &settings, batch, job.runner).ok()?.memory;
        let bytes = show_bytes(plan.device + plan.host);
        self::shortage(claims, |_| needs(&plan))
            .is_none()
            .then(|| format!("with {change} a rank needs {bytes}, which fits"))
    });
    let remedy = fitting.unwrap_or("no stage or offload fits, so use more machines".into());
    Some(format!("{shortage}; {remedy} ({KEY} = 0 turns this check off)"))
}

fn shortage(claims: &[Claim], needs: impl Fn(&Claim) -> [usize; 2]) -> Option<String> {
    for (rank, claim) in claims.iter().enumerate() {
        if let Some(free) = claim.headroom.device.filter(|&free| needs(claim)[0] > free) {
            let [needed, free] = [needs(claim)[0], free].map(show_bytes);
            return Some(format!(
                "the job needs {needed} on rank {rank}'s device before any activations, but only \
                 {free} are free"
            ));
        }
    }
    // By limit: its first rank and that rank's view of it, its ranks, their needs and their returns.
    let mut shared = std::collections::BTreeMap::new();
    for (rank, claim) in claims.iter().enumerate() {
        let [device, host] = needs(claim);
        for limit in &claim.limits {
            let sums = shared.entry(&limit.id).or_insert((rank, limit, 0, 0, 0));
            sums.2 += 1;
            sums.3 += host + if claim.headroom.device.is_none() { device } else { 0 };
            sums.4 += claim.headroom.returned;
        }
    }
    let short = shared.into_values().filter_map(|(rank, limit, ranks, needed, returned)| {
        let free = limit.free.saturating_add(returned);
        (needed > free).then_some((free, rank, ranks, needed, &limit.name))
    });
    let (free, rank, ranks, needed, name) = short.min()?;
    Some(format!(
        "the job needs {} of memory for the {ranks} rank(s) on rank {rank}'s machine before any \
         activations, but only {} are {name}",
        show_bytes(needed),
        show_bytes(free)
    ))
}

/// The settings that need less memory than these, those that cost the least time first.
fn alternatives(given: &Settings) -> Vec<(String, Settings)> {
    let level = |offload: &Offload| match offload {
        Offload::None => 0,
        Offload::Cpu { .. } => 1,
        Offload::Nvme { .. } => 2,
    };
    let places = [
        ("none", Offload::None),
        ("cpu", Offload::Cpu { pin_memory: true }),
        ("nvme", Offload::Nvme { path: Default::default() }),
    ];
    let now = [level(&given.offload_optimizer), level(&given.offload_param)];
    let mut found = Vec::new();
    for levels in [[0, 0], [1, 0], [1, 1], [2, 0], [2, 1], [2, 2]] {
        let levels = [0, 1].map(|kind| now[kind].max(levels[kind]));
        let lowest = if levels[1] > 0 { 3 } else { u8::from(levels[0] > 0) };
        for stage in given.stage.max(lowest)..=3 {
            let mut changes = Vec::new();
            changes.extend((stage != given.stage).then(|| format!("stage = {stage}")));
            for (kind, section) in ["offload_optimizer", "offload_param"].iter().enumerate() {
                let change = format!("{section}.device = \"{}\"", places[levels[kind]].0);
                changes.extend((levels[kind] != now[kind]).then_some(change));
            }
            let [offload_optimizer, offload_param] = levels.map(|level| places[level].1.clone());
            let settings = Settings { stage, offload_optimizer, offload_param, ..given.clone() };
            if !changes.is_empty() {
                found.push((format!("zero_optimization.{}", changes.join(" and ")), settings));
            }
        }
    }
    found
}
