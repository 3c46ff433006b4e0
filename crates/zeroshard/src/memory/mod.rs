//! The bytes that one rank holds, by kind and by place. The plan and the report both count here.
//!
//! May import: `config`, `layout`, `numerics`, `store`.

mod budget;
mod limits;
pub mod plan;
mod traffic;

use zeroshard_kernels::{Hyper, Rule};

pub use self::budget::Headroom;
pub(crate) use self::budget::{Claim, refusal};
use crate::config::{Offload, Settings};
use crate::error::Result;
use crate::layout::{Fabric, Layout, Mesh};
use crate::numerics::Updater;
use crate::store::{GRAD, MASTER, STREAM_BYTES, State, WEIGHT};

/// The bytes that one rank's engine holds. Activations are not counted.
///
/// The six kinds add up to the same as the three places.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct MemoryReport {
    /// Weights in the format that the model computes with.
    pub weights: usize,
    /// The fp32 copies of 16-bit weights.
    pub masters: usize,
    /// Summed gradients, in fp32.
    pub gradients: usize,
    /// The optimizer's moments.
    pub moments: usize,
    /// Stage 3's whole copies of the units in use.
    pub gathered: usize,
    /// The buffers that state passes through, on its way to other ranks or to the disk.
    pub buffers: usize,
    /// What is where the model computes. For a model on the CPU, that too is host memory.
    pub device: usize,
    /// What is offloaded to host memory.
    pub host: usize,
    /// What is offloaded to files.
    pub disk: usize,
    /// The most that `gathered` has been.
    pub peak_gathered: usize,
    /// The most that `device` and `host` have been together.
    pub peak: usize,
    /// What one process would hold of the first four kinds, with nothing sharded.
    pub unsharded: usize,
    /// Not held but moved: the sharded weights that this rank has gathered since the start.
    pub bytes_gathered: usize,
}

/// Who holds the buffers, and how the model gets at them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Runner {
    /// PyTorch on the CPU, over shared memory. The model computes on the engine's kept weights.
    Views,
    /// Burn over shared memory. The model has its own copy of kept weights.
    Copies,
    /// Burn over MPI.
    Mpi,
    /// PyTorch on any device, over torch.distributed.
    Torch,
}

impl Runner {
    pub(crate) fn of(transport: &str, views: bool) -> Self {
        match transport {
            "torch" => Runner::Torch,
            "mpi" => Runner::Mpi,
            _ if views => Runner::Views,
            _ => Runner::Copies,
        }
    }

    /// Whether it keeps whole sums, to reduce once a step.
    pub(crate) fn holds(self, settings: &Settings, accumulation: usize) -> bool {
        matches!(self, Runner::Mpi | Runner::Torch) && settings.stage < 2 && accumulation > 1
    }

    /// The elements that it gathers ahead of their use. On the host, nothing could overlap with that.
    pub(crate) fn prefetch(self, settings: &Settings, layout: &Layout) -> usize {
        let sharded = layout.gathers.iter().filter(|g| !layout.buckets[g.buckets[0]].kept);
        let largest = sharded.map(|gather| gather.elements).max().unwrap_or(0).min(50_000_000);
        let overlaps = self == Runner::Torch && settings.overlap_comm;
        if overlaps { settings.prefetch_size.unwrap_or(largest) } else { 0 }
    }

    pub(crate) fn fabric(self) -> Fabric {
        if self == Runner::Torch { Fabric::Network } else { Fabric::Host }
    }

    /// Our MPI transport has only collectives of all ranks, so groups would gain nothing there.
    pub(crate) fn mesh(self, settings: &Settings, ranks: usize) -> Result<Mesh> {
        let shard_size = settings.shard_size.filter(|_| self != Runner::Mpi);
        Mesh::new(&Settings { shard_size, ..settings.clone() }, ranks)
    }

    pub(crate) fn has_copies(self) -> bool {
        matches!(self, Runner::Copies | Runner::Mpi)
    }
}

/// One engine, as far as its memory depends on it.
#[derive(Clone, Copy)]
pub(crate) struct Job<'a> {
    pub layout: &'a Layout,
    pub settings: &'a Settings,
    pub runner: Runner,
    pub accumulation: usize,
    /// The updater of each parameter that is trained.
    pub updaters: &'a [Option<&'a Updater>],
}

impl Job<'_> {
    /// The parameters that Muon trains.
    fn muon_params(&self) -> impl Iterator<Item = (usize, Hyper)> {
        let hypers =
            self.updaters.iter().enumerate().filter_map(|(p, u)| Some((p, u.as_ref()?.hyper()?)));
        hypers.filter(|(_, hyper)| matches!(hyper.rule, Rule::Muon { .. }))
    }
}

impl MemoryReport {
    /// The training state on this rank, wherever it is: weights, masters, gradients and moments.
    pub fn total(&self) -> usize {
        self.weights + self.masters + self.gradients + self.moments
    }

    /// What `rank` holds with `gathered` bytes in use now and at their peak.
    pub(crate) fn new(job: &Job<'_>, rank: usize, [gathered, peak_gathered]: [usize; 2]) -> Self {
        let Job { layout, settings, runner, accumulation, updaters } = *job;
        let (for_weights, for_state) = (&settings.offload_param, &settings.offload_optimizer);
        let offloads = settings.offloads();
        // The torch executor's offload hands the whole update to the host.
        let host_updates = runner == Runner::Torch && offloads;
        let host = Offload::Cpu { pin_memory: false };
        let or_host = |to| if to == &Offload::None { &host } else { to };
        let for_state = if offloads { or_host(for_state) } else { for_state };

        let mut own = Self::default();
        for (index, param) in layout.params.iter().enumerate() {
            let (piece, numel) = (layout.piece(index, rank).padded_len, param.numel());
            let (size, kept) = (param.dtype.size(), layout.bucket_of(index).kept);
            if kept {
                own.weights += own.put(&Offload::None, numel * size);
                if host_updates || runner.has_copies() {
                    own.weights +=
                        own.put(if offloads { &host } else { for_weights }, piece * size);
                }
            } else if runner == Runner::Torch && !offloads && size < 4 && updaters[index].is_some()
            {
                // It casts the masters for each gather.
            } else {
                own.weights += own.put(for_weights, piece * size);
                if host_updates && *for_weights == Offload::None {
                    own.weights += own.put(&host, piece * size);
                }
            }
            for State { name, format } in State::all(param, updaters[index], layout.moments) {
                own.unsharded += format.bytes(numel);
                let bytes =
                    own.put(for_state, if name == WEIGHT { 0 } else { format.bytes(piece) });
                *match name {
                    MASTER => &mut own.masters,
                    GRAD => &mut own.gradients,
                    _ => &mut own.moments,
                } += bytes;
                if name == GRAD && runner.holds(settings, accumulation) {
                    own.gradients += own.put(&Offload::None, format.bytes(numel));
                }
            }
        }
        if own.disk > 0 {
            own.buffers += own.put(&host, STREAM_BYTES);
        }
        own.gathered = own.put(&Offload::None, gathered);
        own.peak_gathered = peak_gathered;
        own.peak = own.device + own.host - gathered + peak_gathered;
        own
    }

    /// Counts `bytes` at their place, and returns them.
    fn put(&mut self, place: &Offload, bytes: usize) -> usize {
        *match place {
            Offload::None => &mut self.device,
            Offload::Cpu { .. } => &mut self.host,
            Offload::Nvme { .. } => &mut self.disk,
        } += bytes;
        bytes
    }
}
