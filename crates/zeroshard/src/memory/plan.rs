//! What a job will need on each rank, worked out from its layout before anything is allocated.

pub use super::Runner;
pub use super::traffic::Cluster;
use super::traffic::Traffic;
use super::{Job, MemoryReport};
use crate::config::Settings;
use crate::error::Result;
use crate::layout::{Layout, Param};
use crate::numerics::{Updater, muon};

/// What the fullest rank of a job needs.
#[derive(Clone, Debug)]
pub struct Plan {
    /// Its bytes at their peak.
    pub memory: MemoryReport,
    /// The bytes that it sends in one optimizer step.
    pub sent: usize,
    /// The ranks that its state is cut over.
    pub shard_size: usize,
    traffic: Vec<Traffic>,
}

impl Plan {
    /// `updaters` has one for each parameter that is trained.
    pub fn new(
        params: &[Param],
        updaters: &[Option<&Updater>],
        settings: &Settings,
        (ranks, accumulation): (usize, usize),
        runner: Runner,
    ) -> Result<Self> {
        let mesh = runner.mesh(settings, ranks)?;
        let layout = &Layout::new(params.to_vec(), settings, mesh, runner.fabric());
        let job = Job { layout, settings, runner, accumulation, updaters };
        let traffic = job.traffic();
        let sent = traffic.iter().map(Traffic::sent).sum::<f64>().round() as usize;
        Ok(Self { memory: job.peak(layout.fullest_rank()), sent, shard_size: mesh.shard, traffic })
    }

    /// An estimate of the seconds that a step's collectives take, one after the other.
    pub fn seconds(&self, cluster: &Cluster) -> f64 {
        self.traffic.iter().map(|traffic| traffic.seconds(cluster)).sum()
    }
}

impl Job<'_> {
    /// The most that `rank` will hold, if the model uses its units in their order.
    pub fn peak(&self, rank: usize) -> MemoryReport {
        let mut report = MemoryReport::new(self, rank, [self.gathered(); 2]);
        if self.runner == Runner::Torch {
            // A bucket is reduced from a copy into a shard. Gloo takes a second copy.
            let size = self.settings.reduce_dtype.map_or(4, |dtype| dtype.size());
            let trained = self.layout.buckets.iter().filter(|bucket| !bucket.frozen);
            let largest =
                trained.map(|bucket| size * (2 * bucket.gathered_len + bucket.shard_len)).max();
            let bytes = largest.unwrap_or(0);
            report.buffers += bytes;
            report.device += bytes;
            report.peak += bytes;
        }
        let bytes = self.for_muon();
        (report.buffers, report.device) = (report.buffers + bytes, report.device + bytes);
        report.peak += bytes;
        report
    }

    /// A rank's matrices of one batch: whole and on their way, and twice more for the largest.
    fn for_muon(&self) -> usize {
        let params =
            Vec::from_iter(self.muon_params().map(|(param, _)| &self.layout.params[param]));
        let matrix = |param: &&Param| muon::matrix_shape(&param.shape).iter().product::<usize>();
        let (largest, all) =
            (params.iter().map(matrix).max(), params.iter().map(|p| p.numel()).sum::<usize>());
        let batch = all.div_ceil(self.layout.mesh.size()).min(muon::BATCH);
        largest.map_or(0, |largest| 4 * (2 * batch.max(largest) + 2 * largest))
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
        let budget = self.runner.prefetch(self.settings, self.layout);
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
}

/// A number of bytes for people, in decimal units.
pub fn show_bytes(bytes: usize) -> String {
    let units = [(1e15, "PB"), (1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")];
    match units.into_iter().find(|(size, _)| bytes as f64 >= *size) {
        Some((size, unit)) => format!("{:.2} {unit}", bytes as f64 / size),
        None => format!("{bytes} B"),
    }
}
