//! Where `train` and `generate` run the model. The engine's shards are on the host either way.

use anyhow::Result;
use burn::tensor::Device;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
pub enum Kind {
    #[default]
    Cpu,
    /// A GPU, in a build with the cargo feature `wgpu`
    Wgpu,
}

impl Kind {
    /// This process's device.
    pub fn open(self) -> Result<Device> {
        match self {
            Self::Cpu => Ok(Device::flex()),
            Self::Wgpu => wgpu(),
        }
    }
}

/// A machine's ranks take its discrete GPUs in turn. Without any, all share the best other adapter.
#[cfg(feature = "wgpu")]
fn wgpu() -> Result<Device> {
    use anyhow::Context;
    use burn::tensor::{DeviceKind, DeviceType};

    let names = ["LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"];
    let rank = names.iter().find_map(|name| std::env::var(name).ok()?.parse().ok()).unwrap_or(0);
    let all = Device::enumerate(DeviceType::Wgpu).into_vec();
    let cards = (0..all.len()).map(|nth| Device::wgpu(DeviceKind::DiscreteGpu(nth)));
    let cards = Vec::from_iter(cards.filter(|card| all.contains(card)));
    let best = (!all.is_empty()).then(|| Device::wgpu(DeviceKind::DefaultDevice));
    let own = cards.into_iter().cycle().nth(rank).or(best);
    own.context("wgpu finds no GPU; install its Vulkan driver, or leave --device out")
}

#[cfg(not(feature = "wgpu"))]
fn wgpu() -> Result<Device> {
    anyhow::bail!("this build has no wgpu; build it with `--features wgpu`, or leave --device out")
}

/// The name that a GPU gives itself.
pub fn name(device: &Device) -> Option<String> {
    #[cfg(feature = "wgpu")]
    return device.identity().map(|identity| identity.name);
    #[cfg(not(feature = "wgpu"))]
    (device != &Device::flex()).then(|| format!("{device:?}"))
}
