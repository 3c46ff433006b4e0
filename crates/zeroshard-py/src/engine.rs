//! One engine's calls. Those that may need Python's help return a task.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_lock::MutexGuardArc;
use pyo3::prelude::*;
use zeroshard::frontend::{
    self, Dtype, Edit, Event, GRAD, Gradient, MASTER, MOMENTS, Update, Updater, WEIGHT, Weight,
};
use zeroshard::{Error, MemoryReport, Result};

use crate::memory::{Buffer, HostTensor, Stored};
use crate::task::{Gate, Task};
use crate::{Plain, layout, raise};

/// One sharded model on one rank.
#[pyclass(frozen, weakref, module = "zeroshard._core")]
pub struct Engine {
    state: Arc<async_lock::Mutex<State>>,
    gate: Gate,
}

pub struct State {
    pub engine: frontend::Engine,
    /// The gradients in host memory that wait for the rest of their unit, the oldest first.
    gradients: Vec<(usize, HostTensor)>,
    /// The step between `begin_step` and `finish_step`.
    update: Option<Update>,
}

/// Each loss, with its pass's `weight` and `divided`.
type Losses = Vec<(f64, Option<f64>, bool)>;

impl State {
    fn note_losses(&self, losses: Losses) {
        for (loss, weight, divided) in losses {
            self.engine.note_loss(loss, weight_of(weight, divided));
        }
    }

    fn update(&self) -> Result<&Update> {
        self.update.as_ref().ok_or_else(|| Error::Usage("no step is under way".into()))
    }

    async fn handle(&mut self, event: Event) -> Result<()> {
        let lent = self
            .gradients
            .iter()
            .map(|(param, tensor)| Ok(Gradient { param: *param, values: tensor.floats()? }));
        let mut lent: Vec<_> = lent.collect::<Result<_>>()?;
        let outcome = self.engine.handle_with(event, &mut lent).await;
        let left = if outcome.is_ok() { lent.len() } else { 0 };
        self.gradients.drain(..self.gradients.len() - left);
        outcome
    }
}

impl Engine {
    pub fn new(engine: frontend::Engine, gate: Gate) -> Self {
        Self { state: Arc::new(State { engine, gradients: Vec::new(), update: None }.into()), gate }
    }

    pub fn call<T, F>(&self, work: impl FnOnce(MutexGuardArc<State>) -> F + Send + 'static) -> Task
    where
        F: Future<Output = Result<T>> + Send,
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        let state = Arc::clone(&self.state);
        self.gate.task(async move { work(state.lock_arc().await).await })
    }

    /// Runs something that needs neither other ranks nor Python.
    pub fn local<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut frontend::Engine) -> T + Send,
    ) -> PyResult<T> {
        py.detach(|| self.gate.enter().map(|_permit| work(&mut self.state.lock_blocking().engine)))
    }

    fn event(&self, event: Event) -> Task {
        self.call(async |mut state| state.handle(event).await)
    }
}

fn weight_of(weight: Option<f64>, divided: bool) -> Weight {
    weight.map_or(if divided { Weight::Divided } else { Weight::Plain }, Weight::Given)
}

#[pymethods]
impl Engine {
    /// The engine's number in its world, and its layout.
    fn layout(&self, py: Python<'_>) -> PyResult<(usize, Plain<serde_json::Value>)> {
        self.local(py, |engine| {
            (engine.id(), Plain(layout::describe(engine.layout(), engine.world().rank())))
        })
    }

    fn summary(
        &self,
        py: Python<'_>,
        optimizer: Option<&str>,
        schedule: Option<&str>,
    ) -> PyResult<String> {
        self.local(py, |engine| engine.summary(optimizer, schedule))
    }

    /// The steps, the skipped steps, the loss scale, and whether the next step ends a window.
    fn progress(&self, py: Python<'_>) -> PyResult<(u64, u64, f64, bool)> {
        self.local(py, |engine| {
            (engine.steps(), engine.skipped_steps(), engine.loss_scale(), engine.is_boundary())
        })
    }

    fn memory_report(&self, py: Python<'_>) -> PyResult<Plain<MemoryReport>> {
        self.local(py, |engine| Plain(engine.memory_report()))
    }

    /// This rank's shard of one of a bucket's buffers, if its state is on the host.
    fn stored(&self, py: Python<'_>, bucket: usize, name: &str) -> PyResult<Stored> {
        let name = [MASTER, GRAD].into_iter().chain(MOMENTS).find(|known| *known == name);
        let name = name.unwrap_or(WEIGHT);
        self.local(py, |engine| engine.region(bucket, name))?.map(Stored::from).map_err(raise)
    }

    fn set_updaters(&self, py: Python<'_>, updaters: Plain<Vec<Updater>>) -> PyResult<()> {
        self.local(py, |engine| engine.set_updaters(updaters.0))?.map_err(raise)
    }

    fn set_groups(&self, py: Python<'_>, groups: Vec<Option<usize>>) -> PyResult<()> {
        self.local(py, |engine| engine.set_groups(groups))?.map_err(raise)
    }

    fn set_fingerprints(&self, py: Python<'_>, checksums: Vec<(usize, i64)>) -> PyResult<()> {
        self.local(py, |engine| engine.set_fingerprints(checksums))
    }

    fn check_replicas(&self, call: String) -> Task {
        self.call(async move |state| state.engine.check_replicas(&call).await)
    }

    fn set_boundary(&self, py: Python<'_>, is_boundary: bool) -> PyResult<()> {
        self.local(py, |engine| engine.set_boundary(is_boundary))
    }

    fn begin_forward(&self) -> Task {
        self.event(Event::BeginForward)
    }

    fn end_forward(&self, keep: bool) -> Task {
        self.event(Event::EndForward { keep })
    }

    fn begin_backward(
        &self,
        weight: Option<f64>,
        divided: bool,
        scale: f64,
        noticed: bool,
    ) -> Task {
        let weight = weight_of(weight, divided);
        self.call(async move |mut state| {
            let rescale = state.engine.rescale(scale);
            state.handle(Event::BeginBackward { weight, rescale, noticed }).await
        })
    }

    fn is_in_backward(&self, py: Python<'_>) -> PyResult<bool> {
        self.local(py, |engine| engine.is_in_backward())
    }

    fn note_failed_backward(&self, py: Python<'_>) -> PyResult<()> {
        self.local(py, |engine| engine.note_failed_backward())
    }

    fn end_backward(&self) -> Task {
        self.event(Event::EndBackward)
    }

    fn abandon(&self) -> Task {
        self.event(Event::Abandon)
    }

    fn r#use(&self, gathers: Vec<usize>) -> Task {
        self.event(Event::Use(gathers))
    }

    fn pin(&self, gathers: Vec<usize>, pinned: bool) -> Task {
        self.event(if pinned { Event::Pin(gathers) } else { Event::Unpin(gathers) })
    }

    fn release_all(&self) -> Task {
        self.event(Event::ReleaseAll)
    }

    /// It has `values` unless Python's executor keeps them.
    fn gradient(&self, param: usize, values: Option<HostTensor>) -> Task {
        self.call(async move |mut state| {
            state.gradients.extend(values.map(|values| (param, values)));
            state.handle(Event::Gradient(param)).await
        })
    }

    fn clear_spent(&self, py: Python<'_>) -> PyResult<()> {
        self.local(py, |engine| engine.clear_spent())
    }

    fn with_gradients(&self, py: Python<'_>) -> PyResult<Vec<usize>> {
        self.local(py, |engine| engine.with_gradients())
    }

    fn grad_norms(&self, order: f32) -> Task {
        self.call(async move |state| state.engine.grad_norms(order).await)
    }

    fn read_grad(&self, param: usize) -> Task {
        self.call(async move |state| state.engine.read_grad(param).await.map(Buffer::from))
    }

    fn edit_grads(&self, py: Python<'_>, params: Vec<usize>, edit: Plain<Edit>) -> PyResult<()> {
        self.local(py, |engine| engine.edit_grads(&params, edit.0))
    }

    fn write_grad(&self, param: usize, whole: HostTensor) -> Task {
        self.call(async move |state| state.engine.write_grad(param, whole.floats()?).await)
    }

    fn moments(&self, py: Python<'_>) -> PyResult<Vec<(u64, &'static [&'static str])>> {
        self.local(py, |engine| engine.moments())
    }

    fn read_moment(&self, param: usize, name: String) -> Task {
        self.call(async move |state| state.engine.read_moment(param, &name).await.map(Buffer::from))
    }

    fn write_moment(&self, param: usize, name: String, whole: HostTensor) -> Task {
        self.call(async move |state| state.engine.write_moment(param, &name, whole.floats()?).await)
    }

    fn read_foreign(&self, param: usize, name: Option<String>) -> Task {
        self.call(async move |state| state.engine.read_foreign(param, name).await)
    }

    fn check_foreign_write(&self, param: usize, hash: i64) -> Task {
        self.call(async move |state| state.engine.check_foreign_write(param, hash).await)
    }

    fn set_counts(&self, counts: Vec<(usize, Option<u64>)>) -> Task {
        self.call(async move |mut state| state.engine.set_counts(&counts).await)
    }

    fn zero_grad(&self) -> Task {
        self.call(async |state| state.engine.zero_grad().await)
    }

    fn note_losses(&self, losses: Losses) -> Task {
        self.call(async move |state| {
            state.note_losses(losses);
            Ok(())
        })
    }

    /// Gives the parameters to update, the factor of their gradients and each group's updater, or `None`
    /// if no step is due.
    fn begin_step(&self, joined: bool, losses: Losses, only: Option<(usize, usize)>) -> Task {
        self.call(async move |mut state| {
            state.note_losses(losses);
            state.update =
                state.engine.begin_step(joined, only.map(|(start, end)| start..end)).await?;
            Ok(state.update.as_ref().map(|Update { params, grad_scale, updaters, .. }| {
                (params.clone(), *grad_scale, Plain(updaters.clone()))
            }))
        })
    }

    fn coming_step(&self, py: Python<'_>, only: Option<(usize, usize)>) -> PyResult<(bool, bool)> {
        self.local(py, |engine| engine.coming_step(only.map(|(start, end)| start..end).as_ref()))
    }

    /// Whether a step has been agreed on, and not finished.
    fn is_updating(&self, py: Python<'_>) -> bool {
        py.detach(|| self.state.try_lock().is_some_and(|state| state.update.is_some()))
    }

    fn update(&self) -> Task {
        self.call(async |state| state.engine.update(state.update()?).await)
    }

    /// Gives the gradient's norm, and why the step was skipped if it was.
    fn finish_step(&self) -> Task {
        self.call(async |mut state| {
            let update = state.update()?.clone();
            state.update = None;
            state.engine.finish_step(update).await.map(|report| (report.grad_norm, report.skipped))
        })
    }

    fn meet(&self, call: String, problem: Option<String>) -> Task {
        self.call(async move |state| state.engine.meet(&call, problem).await)
    }

    fn is_window_begun(&self, py: Python<'_>) -> PyResult<bool> {
        self.local(py, |engine| engine.is_window_begun())
    }

    fn end_gathered(&self, params: Vec<usize>) -> Task {
        self.call(async move |state| state.engine.end_gathered(params).await)
    }

    fn write_piece(&self, param: usize, piece: HostTensor) -> Task {
        self.call(async move |state| state.engine.write_piece(param, MASTER, piece.floats()?).await)
    }

    fn open_masters(&self, call: String) -> Task {
        self.call(async move |mut state| state.engine.open_masters(&call).await)
    }

    fn publish(&self, call: String, params: Vec<usize>) -> Task {
        self.call(async move |state| state.engine.publish(&call, &params).await)
    }

    fn adopt(&self, param: usize, whole: HostTensor) -> Task {
        self.call(async move |mut state| state.engine.adopt(param, whole.floats()?).await)
    }

    fn adopt_together(&self, writes: Vec<(usize, HostTensor)>) -> Task {
        self.call(async move |mut state| {
            let writes = writes.iter().map(|(param, whole)| Ok((*param, whole.floats()?)));
            let writes: Vec<_> = writes.collect::<Result<_>>()?;
            state.engine.adopt_together(&writes).await
        })
    }

    /// Gives the whole masters of `params`, or none to a rank that doesn't `keep` them.
    fn read_masters(
        &self,
        call: String,
        params: Vec<usize>,
        dtype: Plain<Dtype>,
        keep: bool,
    ) -> Task {
        self.call(async move |state| {
            let mut wholes = BTreeMap::new();
            let take = |param, bytes: Vec<u8>| _ = wholes.insert(param, Buffer::from(bytes));
            state.engine.read_masters(&call, (&params, dtype.0), keep, take).await.map(|()| wholes)
        })
    }

    fn local_state(&self, param: usize) -> Task {
        self.call(async move |state| {
            let pieces = state.engine.local_state(param).await?.into_iter();
            Ok(BTreeMap::from_iter(pieces.map(|(name, values)| (name, Buffer::from(values)))))
        })
    }
}
