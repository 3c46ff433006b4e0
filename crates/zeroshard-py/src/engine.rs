//! One engine's calls. Those that may communicate return a task.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use zeroshard::frontend::{
    self, Arrivals, Gradient, Phase, Residency, Slot, Squares, Update, Weight, lock,
};
use zeroshard::{Error, Result};

use crate::disk::Disk;
use crate::memory::{Buffer, Pointer};
use crate::task::{Task, Worker};
use crate::{from_json, plan, raise};

/// One sharded model on one rank.
#[pyclass(frozen, module = "zeroshard._core")]
pub struct Engine {
    state: Arc<Mutex<State>>,
    worker: Option<Arc<Worker>>,
}

pub struct State {
    pub engine: frontend::Engine,
    residency: Residency,
    arrivals: Arrivals,
    /// The step between `begin_step` and `finish_step`.
    update: Option<Update>,
}

impl State {
    fn update(&self) -> Result<&Update> {
        self.update.as_ref().ok_or_else(|| Error::Usage("no step is under way".into()))
    }
}

impl Engine {
    pub fn new(engine: frontend::Engine, worker: Option<Arc<Worker>>) -> Self {
        let settings = engine.settings();
        // A gather over shared memory is a copy on this thread, so nothing could overlap with it.
        let budget =
            if worker.is_some() && settings.overlap_comm { settings.prefetch_size } else { 0 };
        let (residency, arrivals) =
            (Residency::new(engine.layout(), budget), Arrivals::new(engine.layout()));
        Self {
            state: Arc::new(Mutex::new(State { engine, residency, arrivals, update: None })),
            worker,
        }
    }

    pub fn task<T>(
        &self,
        py: Python<'_>,
        job: impl FnOnce(&mut State) -> Result<T> + Send + 'static,
    ) -> PyResult<Task>
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        let state = Arc::clone(&self.state);
        Task::start(py, self.worker.as_ref(), move || job(&mut lock(&state)))
    }

    /// Runs something that needs neither other ranks nor Python.
    pub fn local<T: Send>(
        &self,
        py: Python<'_>,
        job: impl FnOnce(&mut State) -> T + Send,
    ) -> PyResult<T> {
        self.worker.iter().try_for_each(|worker| worker.check_idle())?;
        Ok(py.detach(|| job(&mut lock(&self.state))))
    }
}

fn weight_of(weight: Option<f64>, divided: bool) -> Weight {
    weight.map_or(if divided { Weight::Divided } else { Weight::Plain }, Weight::Given)
}

#[pymethods]
impl Engine {
    /// The engine's number in its world, and its layout in JSON.
    fn plan(&self, py: Python<'_>) -> PyResult<(usize, String)> {
        self.local(py, |State { engine, .. }| {
            (engine.id(), plan::layout(engine.layout(), engine.world().rank()))
        })
    }

    fn summary(
        &self,
        py: Python<'_>,
        optimizer: Option<&str>,
        schedule: Option<&str>,
    ) -> PyResult<String> {
        self.local(py, |state| state.engine.summary(optimizer, schedule))
    }

    /// The steps, the skipped steps, the loss scale, and whether the next step ends a window.
    fn progress(&self, py: Python<'_>) -> PyResult<(u64, u64, f64, bool)> {
        self.local(py, |State { engine, .. }| {
            (engine.steps(), engine.skipped_steps(), engine.loss_scale(), engine.is_boundary())
        })
    }

    fn memory_report(&self, py: Python<'_>) -> PyResult<String> {
        self.local(py, |State { engine, residency, .. }| {
            serde_json::json!(engine.memory_report_with(residency.gathered_bytes())).to_string()
        })
    }

    /// The weights and the gradients of a bucket in host memory.
    fn bucket_buffers(&self, py: Python<'_>, bucket: usize) -> PyResult<[Buffer; 2]> {
        self.local(py, |state| {
            state.engine.with_shards(|shards| shards.bucket_regions(bucket).map(Buffer::from))
        })?
        .map_err(raise)
    }

    /// The weights and the gradients of a bucket, where they are on disk instead.
    fn bucket_files(&self, py: Python<'_>, bucket: usize) -> PyResult<[Option<Disk>; 2]> {
        let extents =
            |state: &mut State| state.engine.with_shards(|own| own.bucket_extents(bucket));
        Ok(self.local(py, extents)?.map_err(raise)?.map(|extent| extent.map(Disk::from)))
    }

    /// This rank's master and gradient of a parameter in host memory.
    fn piece_buffers(&self, py: Python<'_>, param: usize) -> PyResult<[Buffer; 2]> {
        let slots = [Slot::Weight, Slot::Grad];
        self.local(py, |state| {
            state.engine.with_shards(|shards| slots.map(|slot| shards.region(param, slot).into()))
        })?
        .map_err(raise)
    }

    /// The units to release and to gather before a use of `units`.
    fn touch(&self, py: Python<'_>, units: Vec<usize>) -> PyResult<(Vec<usize>, Vec<usize>)> {
        self.local(py, |state| state.residency.touch(&units))
            .map(|moves| (moves.release, moves.gather))
    }

    fn pin(&self, py: Python<'_>, units: Vec<usize>, pinned: bool) -> PyResult<()> {
        self.local(py, |state| {
            if pinned { state.residency.pin(&units) } else { state.residency.unpin(&units) }
        })
    }

    fn turn(&self, py: Python<'_>, phase: &str, keep: bool) -> PyResult<Vec<usize>> {
        let phase = match phase {
            "forward" => Phase::Forward,
            "backward" => Phase::Backward,
            _ => Phase::Idle,
        };
        self.local(py, |state| state.residency.turn(phase, keep))
    }

    fn release_all(&self, py: Python<'_>) -> PyResult<Vec<usize>> {
        self.local(py, |state| state.residency.clear())
    }

    fn gather(&self, py: Python<'_>, buckets: Vec<usize>) -> PyResult<Task> {
        self.task(py, move |state| {
            let leases = state.engine.gather(&buckets)?.into_iter();
            Ok(leases
                .map(|(bucket, lease)| (bucket, Buffer::from(lease)))
                .collect::<BTreeMap<_, _>>())
        })
    }

    fn leave_forward(&self, py: Python<'_>) -> PyResult<Task> {
        self.task(py, |state| state.engine.leave_forward())
    }

    fn begin_backward(
        &self,
        py: Python<'_>,
        weight: Option<f64>,
        divided: bool,
        scale: f64,
    ) -> PyResult<()> {
        self.local(py, |state| state.engine.begin_backward(weight_of(weight, divided), scale))?
            .map_err(raise)
    }

    /// The batches of parameters to reduce, now that `param` has a gradient or, with `None`, that
    /// backward has ended.
    fn arrive(&self, py: Python<'_>, param: Option<usize>) -> PyResult<Vec<Vec<usize>>> {
        self.local(py, |state| match param {
            Some(param) => state.arrivals.arrive(param),
            None => vec![state.arrivals.take()],
        })
    }

    fn reduce(&self, py: Python<'_>, gradients: Vec<(usize, Option<Pointer>)>) -> PyResult<Task> {
        self.task(py, move |state| {
            let gradients = gradients.iter().map(|(param, pointer)| Gradient {
                param: *param,
                values: pointer.as_ref().map(Pointer::floats),
            });
            state.engine.reduce(&gradients.collect::<Vec<_>>())
        })
    }

    fn end_backward(&self, py: Python<'_>) -> PyResult<Task> {
        self.task(py, |state| state.engine.end_backward())
    }

    fn zero_grad(&self, py: Python<'_>) -> PyResult<Task> {
        self.task(py, |state| state.engine.zero_grad())
    }

    fn set_hypers(&self, py: Python<'_>, hypers: &str) -> PyResult<()> {
        let hypers = from_json(hypers)?;
        self.local(py, |state| state.engine.set_hypers(hypers))
    }

    fn set_boundary(&self, py: Python<'_>, is_boundary: bool) -> PyResult<()> {
        self.local(py, |state| state.engine.set_boundary(is_boundary))
    }

    /// Gives the parameters to update and the factor of their gradients, or `None` if no step is due.
    /// Each of `losses` comes with its pass's `weight` and `divided`.
    fn begin_step(
        &self,
        py: Python<'_>,
        joined: bool,
        losses: Vec<(f64, Option<f64>, bool)>,
    ) -> PyResult<Task> {
        self.task(py, move |state| {
            for (loss, weight, divided) in losses {
                state.engine.note_loss(loss, weight_of(weight, divided));
            }
            state.update = state.engine.begin_step(joined)?;
            Ok(state.update.as_ref().map(|update| (update.params.clone(), update.grad_scale)))
        })
    }

    fn run_kernels(&self, py: Python<'_>) -> PyResult<Task> {
        self.task(py, |state| state.engine.run_kernels(state.update()?))
    }

    /// The step's scalars in JSON, for an update on a device.
    fn batches(&self, py: Python<'_>) -> PyResult<String> {
        self.local(py, |state| Ok(plan::batches(&state.engine, state.update()?)))?.map_err(raise)
    }

    /// Lamb's factors, from the norms of this rank's pieces of each weight and of its update.
    fn trust_ratios(&self, py: Python<'_>, norms: Vec<(usize, [f32; 2])>) -> PyResult<Task> {
        let squares =
            norms.into_iter().map(|(param, norms)| (param, norms.map(Squares::of_norm))).collect();
        self.task(py, |state| state.engine.trust_ratios(state.update()?, squares))
    }

    /// Gives the gradient's norm, and why the step was skipped if it was.
    fn finish_step(&self, py: Python<'_>) -> PyResult<Task> {
        self.task(py, |state| {
            let report = state.engine.finish_step(state.update()?.clone())?;
            state.update = None;
            Ok((report.grad_norm, report.skipped))
        })
    }

    fn meet(&self, py: Python<'_>, call: String, problem: Option<String>) -> PyResult<Task> {
        self.task(py, move |state| state.engine.meet(&call, problem))
    }

    fn write_piece(&self, py: Python<'_>, param: usize, piece: Pointer) -> PyResult<Task> {
        self.task(py, move |state| state.engine.write_piece(param, Slot::Weight, piece.floats()))
    }

    fn publish(&self, py: Python<'_>, call: String, params: Vec<usize>) -> PyResult<Task> {
        self.task(py, move |state| state.engine.publish(&call, &params))
    }

    fn adopt(&self, py: Python<'_>, param: usize, whole: Pointer) -> PyResult<Task> {
        self.task(py, move |state| state.engine.adopt(param, whole.floats()))
    }

    fn adopt_together(&self, py: Python<'_>, writes: Vec<(usize, Pointer)>) -> PyResult<Task> {
        self.task(py, move |state| {
            let writes = writes.iter().map(|(param, whole)| (*param, whole.floats()));
            state.engine.adopt_together(&writes.collect::<Vec<_>>())
        })
    }

    fn read(&self, py: Python<'_>, call: String, param: usize) -> PyResult<Task> {
        self.task(py, move |state| state.engine.read(&call, param, Slot::Weight).map(Buffer::from))
    }

    fn local_state(&self, py: Python<'_>, param: usize) -> PyResult<Task> {
        self.task(py, move |state| {
            let pieces = state.engine.local_state(param)?.into_iter();
            Ok(pieces
                .map(|(kind, values)| (kind, Buffer::from(values)))
                .collect::<BTreeMap<_, _>>())
        })
    }
}
