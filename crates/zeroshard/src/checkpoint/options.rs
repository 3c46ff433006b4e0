//! How to save a checkpoint, and what to load from one.

use super::Progress;

/// How to save a checkpoint. Every rank must pass the same.
#[derive(Clone, Debug)]
pub struct SaveOptions {
    pub(crate) tag: Option<String>,
    pub(crate) save_latest: bool,
    pub(crate) exclude_frozen: bool,
    pub(crate) async_save: bool,
    pub(crate) keep: Option<usize>,
    pub(crate) progress: Progress,
}

impl Default for SaveOptions {
    fn default() -> Self {
        Self {
            tag: None,
            save_latest: true,
            exclude_frozen: false,
            async_save: false,
            keep: None,
            progress: Progress::default(),
        }
    }
}

impl SaveOptions {
    /// Everything is saved before the call returns, and nothing older is deleted.
    pub fn new() -> Self {
        Self::default()
    }

    /// Names the checkpoint's sub-folder, which is otherwise `global_step{N}`.
    #[must_use]
    pub fn tag(self, tag: impl Into<String>) -> Self {
        Self { tag: Some(tag.into()), ..self }
    }

    /// Whether a load with no tag may pick this checkpoint. It may by default.
    #[must_use]
    pub fn save_latest(self, save_latest: bool) -> Self {
        Self { save_latest, ..self }
    }

    /// Whether to leave out frozen parameters that have never been updated.
    #[must_use]
    pub fn exclude_frozen(self, exclude_frozen: bool) -> Self {
        Self { exclude_frozen, ..self }
    }

    /// Whether to return after one copy in memory, and write in the background.
    #[must_use]
    pub fn async_save(self, async_save: bool) -> Self {
        Self { async_save, ..self }
    }

    /// Once this checkpoint is complete, deletes all but the `newest` in its folder.
    #[must_use]
    pub fn keep(self, newest: usize) -> Self {
        Self { keep: Some(newest), ..self }
    }

    #[doc(hidden)]
    #[must_use]
    pub fn progress(self, progress: Progress) -> Self {
        Self { progress, ..self }
    }

    /// What must be the same on every rank.
    pub(crate) fn describe(&self) -> String {
        let Self { tag, save_latest, exclude_frozen, async_save, keep, progress: _ } = self;
        format!(
            "tag {tag:?}, save_latest {save_latest}, exclude_frozen {exclude_frozen}, async_save \
             {async_save}, keep {keep:?}"
        )
    }
}

/// What to load from a checkpoint. Every rank must pass the same.
#[derive(Clone, Debug)]
pub struct LoadOptions {
    pub(crate) tag: Option<String>,
    pub(crate) strict: bool,
    pub(crate) optimizer: bool,
    pub(crate) schedule: bool,
    pub(crate) module_only: bool,
}

impl Default for LoadOptions {
    fn default() -> Self {
        Self { tag: None, strict: true, optimizer: true, schedule: true, module_only: false }
    }
}

impl LoadOptions {
    /// Everything is loaded, from the newest complete checkpoint.
    pub fn new() -> Self {
        Self::default()
    }

    /// Names the checkpoint's sub-folder.
    #[must_use]
    pub fn tag(self, tag: impl Into<String>) -> Self {
        Self { tag: Some(tag.into()), ..self }
    }

    /// Whether a name that only the model or only the checkpoint has is an error, as by default.
    #[must_use]
    pub fn strict(self, strict: bool) -> Self {
        Self { strict, ..self }
    }

    /// Whether to load the moments, the parameters' update counts and the loss scale.
    #[must_use]
    pub fn optimizer(self, optimizer: bool) -> Self {
        Self { optimizer, ..self }
    }

    /// Whether to load the position in the learning-rate schedule.
    #[must_use]
    pub fn schedule(self, schedule: bool) -> Self {
        Self { schedule, ..self }
    }

    /// Whether to load weights and buffers, and leave even the step count as it is.
    #[must_use]
    pub fn module_only(self, module_only: bool) -> Self {
        Self { module_only, ..self }
    }

    pub(crate) fn loads_optimizer(&self) -> bool {
        self.optimizer && !self.module_only
    }

    /// What must be the same on every rank.
    pub(crate) fn describe(&self) -> String {
        let Self { tag, strict, optimizer, schedule, module_only } = self;
        format!(
            "tag {tag:?}, strict {strict}, optimizer {optimizer}, schedule {schedule}, module_only \
             {module_only}"
        )
    }
}
