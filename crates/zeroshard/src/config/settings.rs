//! What a config means, as plain data: every default applied, every old spelling resolved.

use std::path::PathBuf;
use std::time::Duration;

use serde::Serialize;
use zeroshard_kernels::{Dtype, Hyper, Precision};

use crate::config::lr_schedule::LrSchedule;

/// The settings that the engine and its front ends act on.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Settings {
    /// What stays sharded between uses: 0 nothing, 1 optimizer state, 2 gradients, 3 weights.
    pub stage: u8,
    /// How elements are dealt to ranks.
    pub layout: LayoutKind,
    /// The neighbouring ranks that state is cut over, if not all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shard_size: Option<usize>,
    /// The format in which the torch executor sums gradients, if the config names one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reduce_dtype: Option<Dtype>,
    /// With the `tensor` layout, whether a unit's pieces travel together.
    pub pack: bool,
    /// With the packed `tensor` layout, the most elements that travel together.
    pub bucket_size: usize,
    /// At stage 3, parameters of at most this many elements stay whole on every rank.
    pub param_persistence_threshold: usize,
    /// The most elements that may stay whole by that rule, over the entire model.
    pub model_persistence_threshold: usize,
    /// How many elements the torch executor gathers ahead of their use, if the config says.
    pub prefetch_size: Option<usize>,
    /// Whether the torch executor communicates while it computes.
    pub overlap_comm: bool,
    /// Whether `save_16bit_model` is expected to gather a stage-3 model.
    pub gather_16bit_weights_on_model_save: bool,
    /// Where masters, gradients and moments live.
    pub offload_optimizer: Offload,
    /// Where stage 3's weight shards live.
    pub offload_param: Offload,
    /// The batch sizes that the config gives.
    pub batch: BatchSizes,
    /// Whether the loader drops a last, short batch.
    pub dataloader_drop_last: bool,
    /// The global norm that gradients are clipped to.
    pub clip: Option<f64>,
    /// The dtype that the model computes in.
    pub precision: Dtype,
    /// Whether float inputs are cast to `precision`.
    pub auto_cast: bool,
    /// The dtype of `torch.autocast` around forward, if that is on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub autocast: Option<Dtype>,
    /// `Static(1.0)` unless one of the two is fp16.
    pub loss_scale: LossScale,
    /// How FP8 layers scale their tensors.
    pub fp8: Fp8Settings,
    /// How many steps in a row may be skipped for a cause that the loss scale can't cure.
    pub max_skipped_steps: u32,
    /// The `optimizer` section.
    pub optimizer: Option<Choice<Hyper>>,
    /// If that is Muon: the Adam for the parameters that it doesn't take.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub side_optimizer: Option<Hyper>,
    /// How the built-in optimizers keep their moments.
    #[serde(skip_serializing_if = "Precision::is_full")]
    pub optimizer_state: Precision,
    /// The `scheduler` section.
    pub scheduler: Option<Choice<LrSchedule>>,
    /// How bytes move between ranks.
    pub transport: TransportKind,
    /// Whether summing gradients out of (micro-step, rank) order is an error.
    pub reproducible: bool,
    /// The host memory that the ranks on one machine may take: `None` for what is free, 0 for any.
    pub memory_limit: Option<usize>,
    /// The folder that gets the last finished step when the job fails.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rescue: Option<PathBuf>,
    /// How long a rank waits for the others.
    pub timeout: Duration,
    /// What rank 0 says after a step.
    pub monitor: MonitorSettings,
}

impl Settings {
    /// Whether any state is offloaded. The update then runs on the host.
    pub fn offloads(&self) -> bool {
        self.offload_optimizer != Offload::None || self.offload_param != Offload::None
    }
}

/// What rank 0 says after a step.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct MonitorSettings {
    /// The steps between log lines.
    pub print_every: Option<u64>,
    /// Whether it says where the time goes.
    pub breakdown: bool,
    /// The folder of TensorBoard's event file.
    pub tensorboard: Option<PathBuf>,
    /// The folder of the CSV files.
    pub csv: Option<PathBuf>,
}

/// How a parameter's elements are dealt to ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum LayoutKind {
    /// A unit is one buffer, cut evenly across parameter borders.
    Flat,
    /// Each parameter is cut by itself into pieces of `ceil(n / ranks)`, zero-padded.
    Tensor,
    /// Each parameter goes whole to the rank with the least so far.
    Whole,
}

/// How bytes move between ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum TransportKind {
    /// Chosen from where the model and the ranks are.
    Auto,
    /// Shared memory on one machine.
    Shm,
    /// torch.distributed.
    Torch,
    /// MPI.
    Mpi,
}

/// Where offloaded state lives.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Offload {
    /// With the model.
    None,
    /// In host memory.
    Cpu {
        /// Whether buffers that a GPU copies to and from are page-locked.
        pin_memory: bool,
    },
    /// In files.
    Nvme {
        /// The folder of the files.
        path: PathBuf,
    },
}

/// The batch sizes that a config gives; any may be absent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct BatchSizes {
    /// Samples in one step, over all ranks.
    pub total: Option<usize>,
    /// Samples in one micro-batch on one rank.
    pub micro: Option<usize>,
    /// Micro-batches in one step.
    pub accumulation: Option<usize>,
}

/// The batch sizes in effect at one world size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Batch {
    /// Samples in one micro-batch on one rank, or `None` to take batches as they come.
    pub micro: Option<usize>,
    /// Micro-batches in one step.
    pub accumulation: usize,
}

/// How the loss is scaled before backward.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum LossScale {
    /// A fixed factor.
    Static(f64),
    /// A factor that halves on overflows and doubles after a run of clean steps.
    Dynamic {
        /// The first scale.
        initial: f64,
        /// The clean steps in a row after which the scale doubles.
        window: u64,
        /// The overflow on which the scale first halves.
        hysteresis: u32,
        /// Whether every clean step restores the hysteresis.
        consecutive_hysteresis: bool,
        /// The lowest scale.
        min: f64,
    },
}

/// How FP8 layers scale their tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Fp8Settings {
    /// Whether the config itself turns FP8 on.
    pub enabled: bool,
    /// Whether scales come from earlier micro-steps, and not from the tensor being cast.
    pub delayed: bool,
    /// Whether gradients are E5M2.
    pub hybrid: bool,
    /// Delayed scales are divided by two to this power.
    pub margin: u32,
    /// The micro-steps whose amaxes are kept.
    pub history_len: usize,
    /// Whether a delayed scale follows the last amax, and not the largest of the history.
    pub most_recent: bool,
    /// Whether amaxes are the largest over all ranks.
    pub reduce_amax: bool,
}

/// An optimizer or a scheduler that a config names.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub enum Choice<T> {
    /// One that the engine implements.
    BuiltIn(T),
    /// One that only PyTorch can supply.
    Torch {
        /// Its class in `torch.optim` or `torch.optim.lr_scheduler`.
        name: String,
        /// Its keyword arguments.
        params: serde_json::Map<String, serde_json::Value>,
    },
}
