//! One sharded model on one rank: the calls that a front end makes.
//!
//! `pass` has forward and backward, `step` the update, and `state` reading and writing weights.

mod checkpoint;
mod fp8;
mod memory;
mod pass;
mod start;
mod state;
mod step;
mod writes;

use std::sync::{Arc, Mutex, MutexGuard};

use zeroshard_kernels::Hyper;

pub use self::state::LocalState;
pub use self::step::{StepReport, Update};
use crate::channel::Channel;
use crate::config::{Batch, Config, Settings};
use crate::fp8::Scales;
use crate::layout::Layout;
use crate::memory::Runner;
use crate::model::Param;
use crate::monitor::Monitor;
use crate::scaler::Scaler;
use crate::window::Window;
use crate::world::World;

/// What a front end tells the engine about a model.
#[derive(Clone, Debug)]
pub struct Model {
    /// Its parameters, in its own order.
    pub params: Vec<Param>,
    /// Its optimizer's groups.
    pub hypers: Hypers,
    /// Whether it computes on the engine's own memory for kept weights, and not on a copy.
    pub views: bool,
}

/// Where the hyperparameters of the groups come from.
#[derive(Clone, Debug)]
pub enum Hypers {
    /// These, with the config's schedule applied by the engine.
    Scheduled(Vec<Hyper>),
    /// These, until the front end [sets](Engine::set_hypers) others. Empty if there is no
    /// optimizer, or one without kernels.
    Live(Vec<Hyper>),
}

/// One sharded model on one rank.
pub struct Engine {
    world: World,
    id: usize,
    config: Config,
    batch: Batch,
    layout: Arc<Layout>,
    runner: Runner,
    /// The link's name, and whether it shares memory.
    link: (&'static str, bool),
    hypers: Hypers,
    window: Window,
    /// Which parameters have gradients that this rank has summed but not yet reduced.
    held: Vec<bool>,
    progress: Progress,
    /// What caused the first of the current run of skipped steps.
    first_skip: Option<String>,
    fp8: Arc<Mutex<Scales>>,
    checkpoints: checkpoint::Checkpoints,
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

    /// The hyperparameters that the next step will use.
    pub fn hypers(&self) -> Vec<Hyper> {
        match &self.hypers {
            Hypers::Live(hypers) => hypers.clone(),
            Hypers::Scheduled(bases) => {
                step::scheduled(self.settings(), bases, self.schedule_steps())
            }
        }
    }

    /// Replaces the hyperparameters of all groups.
    pub fn set_hypers(&mut self, hypers: Vec<Hyper>) {
        self.hypers = Hypers::Live(hypers);
    }

    /// The names of `param`'s moments, or `None` if it has no training state.
    fn moments(&self, param: usize, hypers: &[Hyper]) -> Option<&'static [&'static str]> {
        let Param { group, frozen, .. } = self.layout.params[param];
        let group = group.filter(|_| !frozen || self.progress.counts[param] > 0)?;
        Some(hypers.get(group).map_or(&[], |hyper| hyper.rule.moments()))
    }

    fn shares_memory(&self) -> bool {
        self.link.1
    }

    fn channel(&self) -> MutexGuard<'_, Channel> {
        let mut channel = self.world.channel();
        channel.link.set_timeout(self.settings().timeout);
        channel
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.world.forget(self.id);
    }
}
