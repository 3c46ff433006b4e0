//! The optimizer's parameter groups, which a script may change between steps.

use super::Engine;
use crate::config::{Choice, Offload, Settings};
use crate::error::{Error, Result};
use crate::numerics::Updater;

impl Engine {
    /// Each group's updater, as the next step will use it.
    pub fn updaters(&self) -> Vec<Updater> {
        let mut updaters = self.updaters.clone();
        if let (true, Some(Choice::BuiltIn(schedule))) =
            (self.scheduled, &self.settings().scheduler)
        {
            for (group, updater) in updaters.iter_mut().enumerate() {
                updater.follow(|base| schedule.at(self.schedule_steps(), group, base));
            }
        }
        updaters
    }

    /// Replaces the updaters of all groups.
    pub fn set_updaters(&mut self, updaters: Vec<Updater>) -> Result<()> {
        check_updaters(self.settings(), &updaters)?;
        self.updaters = updaters;
        Ok(())
    }

    /// Gives each parameter its group, or none. Every rank must have done so alike by the next step.
    pub fn set_groups(&mut self, groups: Vec<Option<usize>>) -> Result<()> {
        assert_eq!(groups.len(), self.groups.len(), "there is an entry for each parameter");
        if let Some(&param) = self.unloaded.iter().find(|&&param| groups[param].is_some()) {
            return Err(Error::Usage(format!(
                "the checkpoint had optimizer state for {}, which was left out because the \
                 optimizer didn't have that parameter yet; add it before load_checkpoint",
                self.layout.params[param].name
            )));
        }
        self.passes(|passes| passes.trained = groups.iter().map(Option::is_some).collect());
        self.groups = groups;
        Ok(())
    }

    /// The updater of `param`'s group, if it has one.
    pub(super) fn updater(&self, param: usize) -> Option<&Updater> {
        self.updaters.get(self.groups[param]?)
    }

    /// The name of `param`'s optimizer if that has no kernel, when the front end has `given` one.
    pub(super) fn foreign_name<'a>(
        &'a self,
        param: usize,
        given: &'a Option<String>,
    ) -> Option<&'a String> {
        match self.updater(param) {
            Some(Updater::Kernel(_)) => None,
            Some(Updater::Foreign { name, .. }) => given.as_ref().and(Some(name)),
            None => given.as_ref(),
        }
    }

    /// The [updater](Self::updater), unless `param` has been frozen from the start, and so has no training state.
    pub(super) fn trained_by(&self, param: usize) -> Option<&Updater> {
        self.updater(param).filter(|_| !self.is_untouched(param))
    }

    /// Whether `param` is not trained and never was.
    pub(super) fn is_untouched(&self, param: usize) -> bool {
        (self.layout.params[param].frozen || self.groups[param].is_none())
            && self.progress.counts[param] == 0
    }
}

pub(super) fn check_updaters(settings: &Settings, updaters: &[Updater]) -> Result<()> {
    let offloads = [&settings.offload_optimizer, &settings.offload_param];
    match updaters.iter().find(|updater| updater.hyper().is_none()) {
        Some(Updater::Foreign { name, .. })
            if offloads.iter().any(|to| matches!(to, Offload::Nvme { .. })) =>
        {
            Err(Error::Config(format!(
                "{name}, as configured, keeps its state in memory, so it can't be offloaded to \
                 nvme; use Adam, AdamW, SGD, Adagrad, Lion, Lamb or Muon, or offload to \"cpu\""
            )))
        }
        Some(Updater::Foreign { name, .. })
            if !settings.optimizer_state.is_full()
                && updaters.iter().all(|u| u.hyper().is_none()) =>
        {
            Err(Error::Config(format!(
                "zeroshard.optimizer_state is \"{}\", but {name}, as configured, keeps its own \
                 state; remove the key, or use a built-in optimizer",
                settings.optimizer_state
            )))
        }
        _ => Ok(()),
    }
}
