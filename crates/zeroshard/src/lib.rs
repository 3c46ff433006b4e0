//! A ZeRO training engine that knows no tensor library.
//!
//! To train, use a front end: the `zeroshard-burn` crate, or the `zeroshard` Python package. This
//! crate has the types that they share with their users.

#[doc(hidden)]
pub mod checkpoint;
#[doc(hidden)]
pub mod config;
mod engine;
mod error;
mod executor;
mod layout;
mod memory;
mod monitor;
mod numerics;
mod ranks;
mod schedule;
mod store;
mod sync;
#[doc(hidden)]
pub mod text;

pub use checkpoint::{LoadOptions, SaveOptions};
pub use config::Config;
pub use error::{Error, Result};
pub use memory::MemoryReport;
pub use monitor::StepReport;
pub use ranks::World;
#[doc(hidden)]
pub use {checkpoint::pretrained, config::lr_schedule, memory::plan, zeroshard_comm::launch};

/// What the front ends are built on. It changes without notice.
#[doc(hidden)]
pub mod frontend {
    pub use pollster::FutureExt;
    pub use xxhash_rust::xxh3::xxh3_64;
    pub use zeroshard_comm as comm;
    pub use zeroshard_kernels::{Cpu, Dtype, Floats, FloatsMut, Fp8, Hyper, MOMENTS, Rule};

    pub use crate::checkpoint::state_dict::{Fit, Outline, fit};
    pub use crate::engine::{Engine, Model, Update};
    pub use crate::executor::{Answer, Gradient, Lease, Request};
    pub use crate::layout::{ALIGN, Layout, Mesh, Param, Raw};
    pub use crate::memory::Headroom;
    pub use crate::monitor::Activity;
    pub use crate::numerics::{Updater, fp8, muon};
    pub use crate::schedule::{Edit, Event, Weight};
    pub use crate::store::{GRAD, MASTER, Region, WEIGHT};
    pub use crate::sync::lock;
}
