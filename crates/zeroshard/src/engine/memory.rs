//! What an engine holds on this rank.

use super::Engine;
use crate::memory::{Job, MemoryReport};

impl Engine {
    /// The bytes that this rank holds.
    pub fn memory_report(&self) -> MemoryReport {
        let resident = self.passes(|passes| passes.residency.gathered_bytes());
        let mut driver = self.driver();
        let executor = driver.executor(self.id);
        let kept = self.layout.buckets.iter().filter(|bucket| bucket.kept);
        let kept: usize = kept.map(|bucket| bucket.gathered_len * bucket.dtype.size()).sum();
        // The model's copy of kept weights is leased too, but counts as weights.
        let copies = if self.runner.has_copies() { kept } else { 0 };
        let gathered =
            executor.leased_bytes().unwrap_or(resident).map(|bytes| bytes.saturating_sub(copies));

        let (layout, settings) = (&*self.layout, self.settings());
        let updaters =
            &Vec::from_iter((0..layout.params.len()).map(|param| self.trained_by(param)));
        let (runner, accumulation) = (self.runner, self.batch.accumulation);
        let job = Job { layout, settings, runner, accumulation, updaters };
        let report = MemoryReport::new(&job, self.world.rank(), gathered);
        MemoryReport { bytes_gathered: executor.bytes_gathered, ..report }
    }
}
