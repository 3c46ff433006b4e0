//! What a job will need on each rank, worked out from its layout before anything is allocated.

pub use super::Runner;
use super::{Job, MemoryReport};
use crate::config::Settings;
use crate::layout::{Layout, Mesh, Param};
use crate::numerics::Updater;

/// What the fullest rank of a job needs.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    /// Its bytes at their peak.
    pub memory: MemoryReport,
    /// The bytes that it sends in one optimizer step.
    pub sent: usize,
}

impl Plan {
    /// `updaters` has one for each parameter that is trained.
    pub fn new(
        params: &[Param],
        updaters: &[Option<&Updater>],
        settings: &Settings,
        (ranks, accumulation): (usize, usize),
        runner: Runner,
    ) -> Self {
        let layout = &Layout::new(params.to_vec(), settings, Mesh::of_stage(settings.stage, ranks));
        let job = Job { layout, settings, runner, accumulation, updaters };
        Self { memory: job.peak(layout.fullest_rank()), sent: job.sent() }
    }
}

impl Job<'_> {
    /// The most that `rank` will hold, if the model uses its units in their order.
    pub fn peak(&self, rank: usize) -> MemoryReport {
        let mut report = MemoryReport::new(self, rank, [self.gathered(); 2]);
        if self.runner == Runner::Torch {
            // A bucket is reduced from an fp32 copy into a shard, while the last may be under way.
            let trained = self.layout.buckets.iter().filter(|bucket| !bucket.frozen);
            let largest = trained.map(|bucket| 4 * (bucket.gathered_len + bucket.shard_len)).max();
            let bytes = largest.unwrap_or(0) * if self.settings.overlap_comm { 2 } else { 1 };
            report.buffers += bytes;
            report.device += bytes;
            report.peak += bytes;
        }
        report
    }

    /// The unit in use, the one before it, and those that the torch executor gathers ahead.
    fn gathered(&self) -> usize {
        let mut units = vec![(0, 0); self.layout.units()];
        for bucket in self.layout.buckets.iter().filter(|bucket| !bucket.kept) {
            let (elements, bytes) = &mut units[self.layout.places[bucket.params[0]].unit];
            *elements += bucket.gathered_len;
            *bytes += bucket.gathered_len * bucket.dtype.size();
        }
        units.retain(|&(elements, _)| elements > 0);
        let budget = self.runner.prefetch(self.settings);
        let from = |first: usize| {
            let (recent, rest) = units[first..].split_at(2.min(units.len() - first));
            let mut total = 0;
            // Prefetch widens by one with each unit that is used.
            let ahead =
                rest.iter().take(first + 2).enumerate().take_while(|(index, (elements, _))| {
                    total += elements;
                    total <= budget || *index == 0 && budget > 0
                });
            recent.iter().chain(ahead.map(|(_, unit)| unit)).map(|(_, bytes)| bytes).sum()
        };
        (0..units.len()).map(from).max().unwrap_or(0)
    }

    /// Over shared memory, a byte counts as sent for each other rank that reads it.
    fn sent(&self) -> usize {
        let (ranks, passes) = (self.layout.mesh.size() as f64, self.accumulation as f64);
        let holds = self.runner.holds(self.settings, self.accumulation);
        let bucket_bytes = self.layout.buckets.iter().map(|bucket| {
            let size = bucket.dtype.size() as f64;
            let gathers = match (bucket.cut, bucket.kept) {
                (None, _) => 0.0,
                (Some(_), true) => f64::from(!bucket.frozen),
                (Some(_), false) => 2.0 * passes,
            };
            let copies = match (bucket.cut, self.runner) {
                _ if bucket.frozen => 0.0,
                (Some(_), _) => 1.0,
                (None, Runner::Views | Runner::Copies) => ranks,
                (None, Runner::Mpi | Runner::Torch) => 2.0,
            };
            let gradient = if holds || self.runner == Runner::Torch { 4.0 } else { size };
            let reduces = if holds { 1.0 } else { passes };
            bucket.gathered_len as f64 * (gathers * size + reduces * copies * gradient)
        });
        (bucket_bytes.sum::<f64>() * (ranks - 1.0) / ranks).round() as usize
    }
}

/// A number of bytes for people, in decimal units.
pub fn show_bytes(bytes: usize) -> String {
    let units = [(1e15, "PB"), (1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")];
    match units.into_iter().find(|(size, _)| bytes as f64 >= *size) {
        Some((size, unit)) => format!("{:.2} {unit}", bytes as f64 / size),
        None => format!("{bytes} B"),
    }
}
