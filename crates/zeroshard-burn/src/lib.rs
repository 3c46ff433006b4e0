//! ZeRO training for [Burn](https://burn.dev) modules.
//!
//! An [`Engine`] takes the place of Burn's optimizer. It shards a module's optimizer state, gradients
//! and weights over the ranks that `zeroshard launch --ranks N -- PROGRAM` starts, and gives the
//! result of training on all their batches in one process.
//!
//! ```
//! use burn::nn::LinearConfig;
//! use burn::tensor::{Device, Distribution, Tensor};
//! use zeroshard_burn::{Config, Engine, World};
//!
//! let world = World::from_env()?;
//! let config: Config = r#"{
//!     "zero_optimization": {"stage": 2},
//!     "optimizer": {"type": "AdamW", "params": {"lr": 0.05}}
//! }"#.parse()?;
//! let device = Device::flex().autodiff();
//! let mut engine = Engine::new(LinearConfig::new(4, 1).init(&device), &config, &world)?;
//!
//! let mut last = f32::INFINITY;
//! for _ in 0..200 {
//!     let x = Tensor::<2>::random([16, 4], Distribution::Default, &device); // this rank's batch
//!     let y = x.clone().sum_dim(1);
//!     let loss = engine.forward(|model, _| (model.forward(x) - y).square().mean())?;
//!     last = loss.clone().into_scalar();
//!     engine.backward(loss)?;
//!     engine.step()?;
//! }
//! assert!(last < 0.1);
//! # Ok::<(), zeroshard_burn::Error>(())
//! ```
//!
//! Any module trains at any stage. Burn has no gradient hooks, so stages 2 and 3 also save memory
//! *during* a pass only if its forward is written as blocks: see [`Pass::block`]. [`ops`] has
//! faster forms of a transformer's operations.
//!
//! # Limits
//!
//! - Weights and running statistics are cast to the config's precision. Cast inputs yourself.
//! - Running statistics start as rank 0's and are then each rank's own.
//! - Each step reseeds Burn's generator from itself, so that a checkpoint can hold its state.
//! - Shards and updates are on the host, whatever the module's device. Burn's Flex back end is tested.
//!   That of the feature `wgpu` has run only on software Vulkan.
//! - Quantized parameters are refused.

mod backward;
mod block;
mod builder;
mod checkpoint;
mod engine;
mod fp8;
mod loan;
pub mod ops;
mod rescue;
mod state;
mod survey;
mod weights;

pub use block::{Activation, Inputs, Pass};
pub use builder::{Builder, Group};
pub use checkpoint::Restored;
pub use engine::Engine;
pub use fp8::{Fp8Linear, Fp8Scaling};
pub use zeroshard::{
    Config, Error, LoadOptions, MemoryReport, Result, SaveOptions, StepReport, World,
};

/// Makes the manual's Rust snippets tests.
#[cfg(doctest)]
#[doc = include_str!("../../../README.md")]
#[doc = include_str!("../../../docs/checkpoints.md")]
struct Manual;
