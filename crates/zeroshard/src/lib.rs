//! A ZeRO training engine that knows no tensor library.
//!
//! To train, use a front end: the `zeroshard-burn` crate, or the `zeroshard` Python package. This
//! crate has the types that they share with their users.

mod agreement;
mod arrivals;
mod budget;
mod channel;
#[doc(hidden)]
pub mod checkpoint;
mod clock;
#[doc(hidden)]
pub mod config;
mod engine;
mod error;
mod executor;
mod fp8;
mod host;
mod layout;
mod ledger;
mod limits;
#[doc(hidden)]
pub mod lr_schedule;
mod memory;
mod model;
mod monitor;
#[doc(hidden)]
pub mod plan;
#[doc(hidden)]
pub mod pretrained;
mod progress;
mod residency;
mod scaler;
mod state_dict;
#[doc(hidden)]
pub mod text;
mod window;
mod world;

pub use checkpoint::{LoadOptions, SaveOptions};
pub use config::Config;
pub use engine::StepReport;
pub use error::{Error, Result};
pub use memory::MemoryReport;
pub use world::World;
#[doc(hidden)]
pub use zeroshard_comm::launch;

/// What the front ends are built on. It changes without notice.
#[doc(hidden)]
pub mod frontend {
    pub use zeroshard_comm as comm;
    pub use zeroshard_kernels::{Cpu, Dtype, Floats, FloatsMut, Fp8, Hyper, Rule, Squares, Step};

    pub use crate::arrivals::Arrivals;
    pub use crate::budget::Room;
    pub use crate::clock::Activity;
    pub use crate::engine::{Engine, Hypers, LocalState, Model, Update};
    pub use crate::executor::*;
    pub use crate::host::{Extent, Lease, Region, Shards};
    pub use crate::layout::{ALIGN, Bucket, Layout, Piece, Place};
    pub use crate::model::Param;
    pub use crate::residency::{Moves, Phase, Residency};
    pub use crate::state_dict::{Fit, Outline, fit};
    pub use crate::window::Weight;
    pub use crate::world::lock;

    /// FP8 scaling.
    pub mod fp8 {
        pub use crate::fp8::*;
    }
}
