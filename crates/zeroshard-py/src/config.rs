//! The config reader and the schedules.

use std::path::PathBuf;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use serde_json::{Value, json};
use zeroshard::config::{Choice, TrainerArguments};
use zeroshard::lr_schedule::LrSchedule;

use crate::{Plain, raise};

/// A checked config.
#[pyclass(frozen, module = "zeroshard._core")]
pub struct Config(pub zeroshard::Config);

#[pymethods]
impl Config {
    #[staticmethod]
    fn from_file(path: PathBuf) -> PyResult<Self> {
        zeroshard::Config::from_file(path).map(Self).map_err(raise)
    }

    #[staticmethod]
    fn from_text(text: &str) -> PyResult<Self> {
        text.parse().map(Self).map_err(raise)
    }

    /// A copy that agrees with a Trainer's arguments.
    fn for_trainer(&self, arguments: Plain<TrainerArguments>) -> PyResult<Self> {
        self.0.for_trainer(&arguments.0).map(Self).map_err(raise)
    }

    /// The document as written.
    fn document(&self) -> Plain<Value> {
        Plain(self.0.value().clone())
    }

    /// What it means: the fields of `Settings`, with the timeout in seconds, and whether it `offloads`.
    fn settings(&self) -> Plain<Value> {
        let (settings, mut fields) = (self.0.settings(), json!(self.0.settings()));
        fields["timeout"] = settings.timeout.as_secs_f64().into();
        fields["offloads"] = settings.offloads().into();
        fields["optimizer_state"] = json!(settings.optimizer_state);
        Plain(fields)
    }

    /// The micro-batch size, if it is known, and the accumulation.
    fn batch(&self, ranks: usize) -> PyResult<(Option<usize>, usize)> {
        self.0.batch(ranks).map(|batch| (batch.micro, batch.accumulation)).map_err(raise)
    }

    /// Each group's rate and betas under the built-in schedule, after `applied` updates.
    fn rates(&self, applied: u64, base_lrs: Vec<f64>) -> PyResult<Vec<(f64, Option<[f64; 2]>)>> {
        let schedule = self.schedule()?;
        schedule.check(base_lrs.len()).map_err(raise)?;
        let rates =
            base_lrs.iter().enumerate().map(|(group, &base)| schedule.at(applied, group, base));
        Ok(rates.map(|rate| (rate.lr, rate.betas)).collect())
    }
}

impl Config {
    fn schedule(&self) -> PyResult<&LrSchedule> {
        match &self.0.settings().scheduler {
            Some(Choice::BuiltIn(schedule)) => Ok(schedule),
            _ => Err(PyValueError::new_err("the config has no built-in schedule")),
        }
    }
}
