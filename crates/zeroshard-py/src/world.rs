//! The ranks, over shared memory or over Python's torch.distributed.

use std::sync::Mutex;
use std::time::Duration;

use pyo3::prelude::*;
use zeroshard::Error;
use zeroshard::frontend::comm::{self, Job, Key, Process, Shm};
use zeroshard::frontend::{self, Activity, Dtype, Headroom, Model, Param, Raw, Updater};

use crate::config::Config;
use crate::engine::Engine;
use crate::task::{Gate, Task};
use crate::{Plain, interrupts, log, raise};

/// One rank's connection to the others.
#[pyclass(frozen, module = "zeroshard._core")]
pub struct World(Gate);

/// A [`Param`] as a dict.
#[derive(serde::Deserialize)]
struct Spec {
    name: String,
    shape: Vec<usize>,
    dtype: Dtype,
    group: Option<usize>,
    frozen: bool,
    #[serde(default)]
    persistent: bool,
    #[serde(default)]
    fp8: bool,
    #[serde(default)]
    whole: bool,
    raw: Option<Raw>,
}

/// Why Python could not carry out a request.
#[pyclass(frozen, module = "zeroshard._core")]
pub enum Cause {
    Exited {
        ranks: Vec<usize>,
    },
    Late {
        ranks: Vec<usize>,
        seconds: f64,
    },
    /// Another rank gave up with this message.
    Aborted {
        message: String,
    },
    Failed {
        message: String,
    },
}

/// For each rank of a group: its rank in the job, and its process if that is on this machine.
type Processes = Vec<(usize, Option<u32>)>;

fn processes(ranks: Processes) -> Vec<Process> {
    ranks.into_iter().map(|(rank, pid)| Process { rank, pid }).collect()
}

/// The places of the `ranks` that are known to have ended.
#[pyfunction]
pub fn which_ended(ranks: Processes) -> Vec<usize> {
    comm::which_ended(&processes(ranks))
}

/// How long a wait has lasted, without the time in which the process was suspended.
#[pyclass(frozen, module = "zeroshard._core")]
#[derive(Default)]
pub struct Patience(Mutex<comm::Patience>);

#[pymethods]
impl Patience {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// In seconds. It must be asked several times a second.
    fn waited(&self) -> PyResult<f64> {
        let waited = frontend::lock(&self.0).waited();
        waited.map(|waited| waited.as_secs_f64()).map_err(|error| raise(error.into()))
    }
}

#[pymethods]
impl World {
    /// A secret for `over_shm`, which rank 0 makes and gives to the others.
    #[staticmethod]
    fn new_key() -> PyResult<String> {
        Key::random().map(|key| key.to_string()).map_err(|error| raise(error.into()))
    }

    #[staticmethod]
    fn over_shm(
        py: Python<'_>,
        key: &str,
        rank: usize,
        ranks: Processes,
        seconds: f64,
    ) -> PyResult<Self> {
        let (timeout, size) = (Duration::from_secs_f64(seconds), ranks.len());
        let connect = || {
            Shm::connect_watching(Job { key: key.parse()?, rank, size }, timeout, processes(ranks))
        };
        let shm = interrupts::detach(py, connect)?.map_err(|error| raise(error.into()))?;
        Ok(Self(Gate::new(zeroshard::World::over_transport(Box::new(shm)))))
    }

    #[staticmethod]
    fn over_torch(rank: usize, size: usize, seconds: f64) -> Self {
        Self(Gate::new(zeroshard::World::over_torch(rank, size, Duration::from_secs_f64(seconds))))
    }

    fn engine(
        &self,
        config: &Config,
        params: Plain<Vec<Spec>>,
        updaters: Plain<Vec<Updater>>,
        headroom: (Option<usize>, usize),
    ) -> Task {
        log::install();
        let param = |Spec { name, shape, dtype, group, frozen, persistent, fp8, whole, raw }| {
            Param { name, shape, dtype, group, frozen, persistent, fp8, whole, raw }
        };
        let params = params.0.into_iter().map(param).collect();
        let model = Model { params, updaters: updaters.0, scheduled: false, views: true };
        let (gate, config, headroom) = (
            self.0.clone(),
            config.0.clone(),
            Headroom { device: headroom.0, returned: headroom.1 },
        );
        self.0.task(async move {
            let engine = frontend::Engine::within(&gate.world, &config, model, headroom).await?;
            Ok(Engine::new(engine, gate))
        })
    }

    /// Gives every rank's `text` to every rank, once all have made `call`.
    fn share(&self, call: String, text: String) -> Task {
        let world = self.0.world.clone();
        self.0.task(async move { world.together(&call).share(&text).await })
    }

    /// Gives the first rank whose `lines` are unlike rank 0's, and the first lines that differ.
    fn first_difference(&self, call: String, lines: Vec<String>) -> Task {
        let world = self.0.world.clone();
        self.0.task(async move { world.together(&call).first_difference(lines).await })
    }

    fn serve_before_collective(&self, seconds: f64) -> Task {
        let world = self.0.world.clone();
        self.0.task(async move {
            world.serve_before_collective(Duration::from_secs_f64(seconds)).await;
            Ok(())
        })
    }

    /// Whether requests may still come for an engine that has been dropped.
    fn needs(&self, engine: usize) -> bool {
        self.0.try_enter().is_none_or(|_permit| self.0.world.following() == Some(engine))
    }

    /// Whether a call is under way.
    fn is_busy(&self) -> bool {
        self.0.try_enter().is_none()
    }

    fn has_failed(&self) -> bool {
        self.0.world.has_failed()
    }

    /// Starts an activity on this rank's clock, and returns the one that it ends.
    fn switch(&self, activity: &str) -> &'static str {
        let named = Activity::ALL.into_iter().find(|known| known.name() == activity);
        self.0.world.clock().switch(named.unwrap_or(Activity::Other)).name()
    }

    /// Tells the other ranks that this one gives up.
    fn abort(&self, message: String) -> Task {
        let world = self.0.world.clone();
        self.0.task(async move {
            world.abort(&message);
            Ok(())
        })
    }

    /// The same, because a request has failed. The task ends in the error.
    fn fail(&self, cause: &Cause) -> Task {
        let cause = match cause {
            Cause::Exited { ranks } => comm::Error::Exited(ranks.clone()),
            Cause::Late { ranks, seconds } => {
                comm::Error::Late(ranks.clone(), Duration::from_secs_f64(*seconds))
            }
            Cause::Aborted { message } => comm::Error::Aborted(message.clone()),
            Cause::Failed { message } => comm::Error::Setup(message.clone()),
        };
        let world = self.0.world.clone();
        self.0.task(async move { Err::<(), Error>(world.fail(cause)) })
    }
}
