//! The collectives of one optimizer step, and an estimate of their time on a cluster.

use super::{Job, Runner};

/// The links between ranks. Speeds are bytes a second in one direction.
#[derive(Clone, Copy, Debug)]
pub struct Cluster {
    /// The ranks on one machine.
    pub machine_size: usize,
    /// Of one rank, to the others on its machine.
    pub link: f64,
    /// Of one machine as a whole, to the others.
    pub network: f64,
    /// The seconds that each step of a collective takes to start.
    pub latency: f64,
}

/// Alike gathers or reduce-scatters. An all-reduce counts as one of each.
#[derive(Clone, Copy, Debug)]
pub(super) struct Traffic {
    count: f64,
    /// The size of the whole buffer of one.
    bytes: f64,
    /// The ranks that take part, and how far apart they are.
    ranks: usize,
    stride: usize,
}

impl Traffic {
    /// The bytes that one rank sends.
    pub fn sent(&self) -> f64 {
        self.count * self.bytes * (self.ranks - 1) as f64 / self.ranks as f64
    }

    /// The bytes go round a ring, which enters and leaves each machine once and shares its network
    /// with the rings of the other ranks there. Latency grows as in a tree.
    pub fn seconds(&self, cluster: &Cluster) -> f64 {
        let (size, span) = (cluster.machine_size, self.ranks * self.stride);
        let stays = span <= size && size.is_multiple_of(span);
        let rings = self.stride.min(size) as f64;
        let speed = if stays { cluster.link } else { cluster.link.min(cluster.network / rings) };
        self.sent() / speed + self.count * cluster.latency * (self.ranks as f64).log2().ceil()
    }
}

impl Job<'_> {
    /// Over shared memory, a byte counts as sent for each other rank that reads it.
    pub(super) fn traffic(&self) -> Vec<Traffic> {
        let (mesh, passes) = (self.layout.mesh, self.accumulation as f64);
        let (holds, on_torch) =
            (self.runner.holds(self.settings, self.accumulation), self.runner == Runner::Torch);
        let in_groups = on_torch && self.layout.is_hybrid();
        let summing = if in_groups { mesh.shard } else { mesh.size() };
        let mut all = Vec::new();
        for bucket in &self.layout.buckets {
            let mut add = |count: f64, elements: usize, size: usize, ranks, stride| {
                all.push(Traffic { count, bytes: (elements * size) as f64, ranks, stride });
            };
            let gathers = match (bucket.cut, bucket.kept) {
                (None, _) => 0.0,
                (Some(_), true) => f64::from(!bucket.frozen),
                (Some(_), false) => 2.0 * passes,
            };
            add(gathers, bucket.gathered_len, bucket.dtype.size(), mesh.shard, 1);
            if bucket.frozen {
                continue;
            }
            let copies = match (bucket.cut, self.runner) {
                (Some(_), _) => (summing / mesh.shard) as f64,
                (None, Runner::Views | Runner::Copies) => summing as f64,
                (None, Runner::Mpi | Runner::Torch) => 2.0,
            };
            let size = match self.settings.reduce_dtype {
                Some(dtype) if on_torch => dtype.size(),
                _ if holds || on_torch => 4,
                _ => bucket.dtype.size(),
            };
            add(
                if holds { copies } else { passes * copies },
                bucket.gathered_len,
                size,
                summing,
                1,
            );
            if in_groups {
                add(2.0, bucket.shard_len, size, mesh.replicate, mesh.shard);
            }
        }
        // Muon's matrices go to one rank each, and their updates to every owner.
        let elements = self.muon_params().map(|(param, _)| self.layout.params[param].numel());
        if let bytes @ 1.. = 4 * elements.sum::<usize>() {
            let (ranks, copies) = (mesh.size(), mesh.replicate + usize::from(mesh.shard > 1));
            let bytes = (bytes * copies) as f64 / (2 * ranks) as f64;
            all.push(Traffic { count: 2.0, bytes, ranks, stride: 1 });
        }
        all
    }
}
