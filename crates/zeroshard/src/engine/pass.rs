//! Forward and backward: telling the schedule what the model does.

use super::Engine;
use crate::error::{Error, Result};
use crate::executor::{Gradient, Lease, Request};
use crate::monitor::Activity;
use crate::ranks::Driver;
use crate::schedule::{Event, Phase, Weight};

impl Engine {
    /// Does what `event` comes to.
    pub async fn handle(&self, event: Event) -> Result<()> {
        self.handle_with(event, &mut Vec::new()).await
    }

    /// The same, for a front end whose `gradients` are in host memory. They are in the order of their
    /// arrival, and those that are used up are removed.
    pub async fn handle_with(&self, event: Event, gradients: &mut Vec<Gradient<'_>>) -> Result<()> {
        gradients.iter().try_for_each(|gradient| self.check(gradient))?;
        let is_edited = || self.passes(|passes| !passes.window.edits.is_empty());
        if matches!(event, Event::BeginBackward { .. }) {
            let was_skipped = self.passes(|p| p.turns.open.is_some_and(|step| step.is_skipped));
            self.close_open_step();
            self.passes(|passes| passes.turns.begin_backward());
            match is_edited() {
                true => self.exchange_edits().await?,
                false => self.drive(&mut self.driver(), Event::BeforeBackward, gradients).await?,
            }
            // An overflow in the gradients that a skipped step left has been counted.
            self.passes(|passes| passes.overflowed &= !was_skipped);
        }
        self.drive(&mut self.driver(), event, gradients).await
    }

    pub(super) async fn drive(
        &self,
        driver: &mut Driver,
        event: Event,
        gradients: &mut Vec<Gradient<'_>>,
    ) -> Result<()> {
        let before = driver.schedule.engine(self.id).phase();
        let commands = driver.schedule.handle(self.id, event)?;
        let after = driver.schedule.engine(self.id).phase();
        if before.name() != after.name() {
            self.world.clock().switch(match after {
                Phase::Idle => Activity::Other,
                Phase::Forward => Activity::Forward,
                Phase::Backward { .. } => Activity::Backward,
            });
        }
        driver.call = before.name().or(after.name()).unwrap_or("a gather of weights").into();
        driver.run(commands, gradients).await.map(drop)
    }

    /// The factor for the gradients of a loss that was multiplied by `scale`. Only the
    /// [`loss_scale`](Self::loss_scale) guards against underflow, but any gives the right sum.
    pub fn rescale(&self, scale: f64) -> f32 {
        (self.loss_scale() / scale) as f32
    }

    /// Whether a backward pass is under way.
    pub fn is_in_backward(&self) -> bool {
        matches!(self.passes(|passes| passes.phase()), Phase::Backward { .. })
    }

    /// The backward pass under way has failed, though the front end may yet end it with the others.
    pub fn note_failed_backward(&self) {
        self.passes(|passes| passes.window.is_cut = passes.has_partial_pass());
    }

    /// Starts a backward pass whose loss was multiplied by `scale`.
    pub async fn begin_backward(&self, weight: Weight, scale: f64) -> Result<()> {
        let rescale = self.rescale(scale);
        self.handle(Event::BeginBackward { weight, rescale, noticed: false }).await
    }

    /// Assembles the buckets of a gather on the host, for a front end that drops them by itself.
    pub async fn gather(&self, number: usize) -> Result<Vec<(usize, Lease)>> {
        let mut driver = self.driver();
        self.drive(&mut driver, Event::Fetch(number), &mut Vec::new()).await?;
        let leases = driver.mailbox.take().into_iter().filter_map(|(_, request)| match request {
            Request::Gathered { bucket, lease, .. } => Some((bucket, lease)),
            _ => None,
        });
        Ok(leases.collect())
    }

    /// Adds complete gradients to the window. Those of parameters outside the optimizer are dropped.
    pub async fn reduce(&self, gradients: &[Gradient<'_>]) -> Result<()> {
        let params = gradients.iter().map(|gradient| gradient.param).collect();
        self.handle_with(Event::Gradients(params), &mut gradients.to_vec()).await
    }

    /// Records the unscaled loss of one of this window's passes, for the step's report.
    pub fn note_loss(&self, loss: f64, weight: Weight) {
        self.passes(|passes| passes.window.add_loss(loss, weight));
    }

    /// Drops the gradients made since the last call of `step`, and returns whether there were any.
    /// After a backward that was cut short on some rank, it drops the whole window.
    pub async fn zero_grad(&self) -> Result<bool> {
        let (window, is_open, is_cut) =
            self.passes(|p| (p.window.clone(), p.turns.open.is_some(), p.has_partial_pass()));
        // A caller that sets the boundaries itself doesn't call `step` between them.
        let is_spared = window.forced_boundary == Some(false) && !is_cut;
        if !is_open && (!window.has_passes || is_spared) {
            return Ok(false);
        }
        let is_cut = self.together("zero_grad").share(&is_cut).await?.contains(&true);
        if window.pass.micro_step > 0 && !is_cut {
            return Err(Error::Usage(
                "zero_grad came between backward and step, but that gradient is already added to \
                 earlier micro-batches'; call step first, or freeze the model during that backward"
                    .into(),
            ));
        }
        self.drop_window().await.map(|()| true)
    }

    /// Forgets the window's gradients. The ranks must have met.
    pub(super) async fn drop_window(&self) -> Result<()> {
        self.passes(|passes| passes.drop_window());
        self.execute(async |executor| executor.measure(&[]).await.map(drop)).await
    }

    fn check(&self, &Gradient { param, values }: &Gradient<'_>) -> Result<()> {
        let param = &self.layout.params[param];
        if (values.dtype(), values.numel()) == (param.dtype, param.numel()) {
            return Ok(());
        }
        Err(Error::Usage(format!(
            "the gradient of {} has {} {} elements, but the parameter has {} {}; don't change a \
             parameter's shape or dtype once the engine has it",
            param.name,
            values.numel(),
            values.dtype(),
            param.numel(),
            param.dtype
        )))
    }
}
