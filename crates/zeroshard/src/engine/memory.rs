//! An engine's memory: claiming it at the start, and reporting it.

use std::sync::Arc;

use super::{Engine, Hypers};
use crate::budget::{Claim, Room, refusal};
use crate::channel::Channel;
use crate::config::Offload;
use crate::error::{Error, Result};
use crate::host::Homes;
use crate::layout::Layout;
use crate::memory::{Job, MemoryReport, Runner};
use crate::plan::show_bytes;

impl Engine {
    /// The bytes that this rank holds.
    pub fn memory_report(&self) -> MemoryReport {
        let leased = self.channel().member(self.id).executor.gathered_bytes();
        let kept = self.layout.buckets.iter().filter(|bucket| bucket.kept);
        let kept: usize = kept.map(|bucket| bucket.gathered_len * bucket.dtype.size()).sum();
        // The model's copy of kept weights is leased too, but counts as weights.
        let copies = if self.runner.has_copies() { kept } else { 0 };
        self.memory_report_with(leased.map(|bytes| bytes.saturating_sub(copies)))
    }

    /// The same, for a front end that knows the bytes `gathered` now and at their peak.
    pub fn memory_report_with(&self, gathered: [usize; 2]) -> MemoryReport {
        let (layout, hypers) = (&self.layout, self.hypers());
        let moments = (0..layout.params.len()).map(|param| self.moments(param, &hypers));
        let moments: &Vec<_> = &moments.map(|names| names.map(<[_]>::len)).collect();
        let (runner, accumulation) = (self.runner, self.batch.accumulation);
        let job = Job { layout, settings: self.settings(), runner, accumulation, moments };
        let bytes_gathered = self.channel().member(self.id).gathered;
        MemoryReport { bytes_gathered, ..MemoryReport::new(&job, self.world.rank(), gathered) }
    }

    /// The summary's line on offload, which is empty without any.
    pub(super) fn describe_offload(&self) -> String {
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
    pub(super) fn describe_memory(&self) -> String {
        let report = self.memory_report_with([0; 2]);
        let places = [(report.device, "with the model"), (report.host, "on the host")];
        let places = places.into_iter().chain([(report.disk, "on disk")]);
        let places = places.filter(|(bytes, _)| *bytes > 0);
        let places = places.map(|(bytes, place)| format!("{} {place}", show_bytes(bytes)));
        places.collect::<Vec<_>>().join(", ")
    }
}

/// The number of moments of each parameter that is trained from the start.
pub(super) fn initial_moments(layout: &Layout, hypers: &Hypers) -> Vec<Option<usize>> {
    let (Hypers::Scheduled(groups) | Hypers::Live(groups)) = hypers;
    let count = |group: usize| groups.get(group).map_or(0, |hyper| hyper.rule.moments().len());
    layout.params.iter().map(|param| param.group.filter(|_| !param.frozen).map(count)).collect()
}

/// Checks that `job` fits, and makes its files. It fails on every rank or on none.
pub(super) fn claim(
    channel: &mut Channel,
    call: &str,
    (job, layout): (&Job<'_>, &Arc<Layout>),
    rank: usize,
    room: Room,
) -> Result<Homes> {
    let claims = channel.exchange(call, &Claim::new(job, rank, room))?;
    if let Some(refusal) = refusal(job, &claims) {
        return Err(Error::System(refusal));
    }
    let homes = Homes::new(layout, rank, job.runner == Runner::Views, job.settings, job.moments);
    let problems = channel.exchange(call, &homes.as_ref().err().map(ToString::to_string))?;
    match problems.iter().enumerate().find_map(|(rank, problem)| Some((rank, problem.as_ref()?))) {
        Some((rank, problem)) => Err(Error::System(format!("rank {rank} {problem}"))),
        None => Ok(homes?),
    }
}
