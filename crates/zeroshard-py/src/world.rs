//! The ranks, over shared memory or over Python's torch.distributed.

use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use zeroshard::frontend::comm::{Job, Key};
use zeroshard::frontend::{self, Activity, Hypers, Model, Param, Room};

use crate::config::Config;
use crate::engine::Engine;
use crate::memory::Format;
use crate::relay::RelayLink;
use crate::task::{Task, Worker};
use crate::{from_json, log, raise};

/// One rank's connection to the others.
#[pyclass(frozen, module = "zeroshard._core")]
pub struct World {
    world: zeroshard::World,
    worker: Option<Arc<Worker>>,
}

/// A parameter's name, shape, dtype and group, and whether it is frozen, persistent and FP8.
#[derive(FromPyObject)]
struct Spec(String, Vec<usize>, Format, Option<usize>, bool, bool, bool);

#[pymethods]
impl World {
    /// A secret for `shared`, which rank 0 makes and gives to the others.
    #[staticmethod]
    fn new_key() -> PyResult<String> {
        Key::random().map(|key| key.to_string()).map_err(|error| raise(error.into()))
    }

    #[staticmethod]
    fn shared(py: Python<'_>, key: &str, rank: usize, size: usize, seconds: f64) -> PyResult<Self> {
        let connect = || {
            zeroshard::World::connect(
                Job { key: key.parse()?, rank, size },
                Duration::from_secs_f64(seconds),
            )
        };
        Ok(Self { world: py.detach(connect).map_err(raise)?, worker: None })
    }

    #[staticmethod]
    fn relayed(rank: usize, size: usize, seconds: f64) -> PyResult<Self> {
        let (worker, asker) = Worker::start()?;
        let link = RelayLink { asker, timeout: Duration::from_secs_f64(seconds) };
        Ok(Self { world: zeroshard::World::over(rank, size, Box::new(link)), worker: Some(worker) })
    }

    fn engine(
        &self,
        py: Python<'_>,
        config: &Config,
        params: Vec<Spec>,
        hypers: &str,
        room: (Option<usize>, usize),
    ) -> PyResult<Task> {
        log::install();
        let params = params.into_iter().map(
            |Spec(name, shape, Format(dtype), group, frozen, persistent, fp8)| Param {
                name,
                shape,
                dtype,
                group,
                frozen,
                persistent,
                fp8,
            },
        );
        let model = Model {
            params: params.collect(),
            hypers: Hypers::Live(from_json(hypers)?),
            views: true,
        };
        let room = Room { device: room.0, returned: room.1 };
        let (world, config, worker) = (self.world.clone(), config.0.clone(), self.worker.clone());
        Task::start(py, self.worker.as_ref(), move || {
            Ok(Engine::new(frontend::Engine::within(&world, &config, model, room)?, worker))
        })
    }

    fn share_text(&self, py: Python<'_>, call: String, text: String) -> PyResult<Task> {
        let world = self.world.clone();
        Task::start(py, self.worker.as_ref(), move || world.share_text(&call, text))
    }

    /// Starts an activity on this rank's clock, and returns the one that it ends.
    fn switch(&self, activity: &str) -> &'static str {
        let named = Activity::ALL.into_iter().find(|known| known.name() == activity);
        self.world.clock().switch(named.unwrap_or(Activity::Other)).name()
    }

    /// Tells the other ranks that this one gives up.
    fn abort(&self, py: Python<'_>, message: String) -> PyResult<Task> {
        let world = self.world.clone();
        Task::start(py, self.worker.as_ref(), move || {
            world.abort(&message);
            Ok(())
        })
    }
}
