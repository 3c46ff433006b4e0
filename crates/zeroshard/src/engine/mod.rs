//! One sharded model on one rank: the calls that a front end makes.
//!
//! `pass` has forward and backward, `step` the update, and `state` and `gradients` reads and
//! writes from outside. A call that may need the front end is an `async fn`; `executor/mailbox.rs` says how
//! it is driven.
//!
//! May import: `checkpoint`, `config`, `executor`, `layout`, `memory`, `monitor`, `numerics`, `ranks`,
//! `schedule`, `store`.

mod checkpoint;
mod fp8;
mod gradients;
mod groups;
mod masters;
mod memory;
mod moments;
mod pass;
mod rescue;
mod skips;
mod start;
mod state;
mod step;
mod summary;
mod turns;
mod writes;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

pub use self::step::Update;
use crate::config::{Batch, Config, Settings};
use crate::error::Result;
use crate::executor::Executor;
use crate::layout::{Layout, Param};
use crate::memory::Runner;
use crate::monitor::Monitor;
use crate::numerics::fp8::Scales;
use crate::numerics::{Scaler, Updater};
use crate::ranks::{Driver, Together, World};
use crate::schedule::Passes;

/// What a front end tells the engine about a model.
#[derive(Clone, Debug, Default)]
pub struct Model {
    /// Its parameters, in its own order.
    pub params: Vec<Param>,
    /// The updater of each parameter group.
    pub updaters: Vec<Updater>,
    /// Whether the engine applies the config's schedule. If not, the front end
    /// [sets](Engine::set_updaters) the rates.
    pub scheduled: bool,
    /// Whether it computes on the engine's own memory for kept weights, and not on a copy.
    pub views: bool,
}

/// One sharded model on one rank.
pub struct Engine {
    world: World,
    id: usize,
    config: Config,
    batch: Batch,
    layout: Arc<Layout>,
    runner: Runner,
    /// Each parameter's group in the optimizer. The layout has those that it started with.
    groups: Vec<Option<usize>>,
    updaters: Vec<Updater>,
    scheduled: bool,
    /// The parameters whose saved state the last load left out, as the optimizer didn't have them.
    unloaded: BTreeSet<usize>,
    /// The 16-bit parameters whose weights were written, and whose masters have yet to follow.
    written: BTreeSet<usize>,
    /// The front end's checksums of buckets that stay whole.
    fingerprints: Vec<(usize, i64)>,
    /// What makes a gradient of each sum that the last step has used, unless it overwrote that.
    spent_factors: Vec<Option<f64>>,
    progress: Progress,
    /// What caused the first of the current run of skipped steps.
    first_skip: Option<String>,
    /// The optimizers, by their first group, whose own last step was skipped.
    skipping: BTreeSet<usize>,
    fp8: Arc<Mutex<Scales>>,
    checkpoints: checkpoint::Checkpoints,
    rescue: Option<rescue::Rescue>,
    /// On rank 0 of a model that is trained.
    monitor: Option<Monitor>,
}

/// How far training has come. It is the same on every rank.
#[derive(Clone, Debug)]
struct Progress {
    /// Windows ended, skipped ones included.
    steps: u64,
    skipped: u64,
    scaler: Scaler,
    /// The updates of each parameter.
    counts: Vec<u64>,
}

impl Engine {
    /// The ranks.
    pub fn world(&self) -> &World {
        &self.world
    }

    /// The engine's number in its world.
    pub fn id(&self) -> usize {
        self.id
    }

    /// The settings in effect.
    pub fn settings(&self) -> &Settings {
        self.config.settings()
    }

    /// The batch sizes in effect.
    pub fn batch(&self) -> Batch {
        self.batch
    }

    /// Who owns what.
    pub fn layout(&self) -> &Arc<Layout> {
        &self.layout
    }

    /// The windows that have ended, skipped ones included.
    pub fn steps(&self) -> u64 {
        self.progress.steps
    }

    /// The steps that were skipped.
    pub fn skipped_steps(&self) -> u64 {
        self.progress.skipped
    }

    /// The factor by which the next loss must be scaled.
    pub fn loss_scale(&self) -> f64 {
        self.progress.scaler.scale
    }

    fn driver(&self) -> async_lock::MutexGuard<'_, Driver> {
        let mut driver = self.world.driver();
        driver.set_timeout(self.settings().timeout);
        driver
    }

    /// Looks at this engine's part of the schedule.
    fn passes<T>(&self, look: impl FnOnce(&mut Passes) -> T) -> T {
        look(self.world.driver().schedule.engine(self.id))
    }

    /// Has the executor do something that the other ranks may be waiting on.
    async fn execute<T>(
        &self,
        work: impl AsyncFnOnce(&mut Executor) -> zeroshard_comm::Result<T>,
    ) -> Result<T> {
        let mut driver = self.driver();
        let outcome = work(driver.executor(self.id)).await;
        driver.guard(outcome)
    }

    /// This engine's call named `call`, which every rank must make.
    fn together<'a>(&'a self, call: &'a str) -> Together<'a> {
        self.world.driver().set_timeout(self.settings().timeout);
        Together { engine: Some(self.id), ..self.world.together(call) }
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        // A front end that moves the bytes can't be asked now, and must have waited by itself.
        if !self.world.is_over_torch()
            && let Err(error) = pollster::block_on(self.finish_saving())
        {
            tracing::error!("the save in the background failed: {error}");
        }
        self.world.forget(self.id);
    }
}
