//! Forward and backward: gathering weights and reducing gradients.

use std::cmp::Reverse;

use super::Engine;
use crate::agreement::{Call, Offer};
use crate::channel::Request;
use crate::clock::Activity;
use crate::error::{Error, Result};
use crate::executor::Gradient;
use crate::host::Lease;
use crate::window::Weight;

impl Engine {
    /// Assembles the weights of `buckets`, and returns those that the executor hands back.
    pub fn gather(&self, buckets: &[usize]) -> Result<Vec<(usize, Lease)>> {
        if !self.shares_memory() {
            return self.call(Call::Gather, buckets, &[]);
        }
        self.channel().guard(Call::Gather.name(), |channel| {
            let leases = buckets.iter().map(|&bucket| {
                Ok(channel.gather(self.id, bucket, true)?.map(|lease| (bucket, lease)))
            });
            leases.filter_map(Result::transpose).collect()
        })
    }

    /// Serves the other ranks' gathers until they have all finished forward.
    pub fn leave_forward(&self) -> Result<()> {
        self.world.clock().switch(Activity::Other);
        if !self.shares_memory() && self.layout.buckets.iter().any(|bucket| !bucket.kept) {
            self.call(Call::LeaveForward, &[], &[])?;
        }
        Ok(())
    }

    /// Starts a backward pass whose loss was multiplied by `scale`. Only the
    /// [`loss_scale`](Self::loss_scale) guards against underflow, but any gives the right sum.
    pub fn begin_backward(&mut self, weight: Weight, scale: f64) -> Result<()> {
        self.window.begin_pass(weight)?;
        self.world.clock().switch(Activity::Backward);
        self.window.factor *= (self.loss_scale() / scale) as f32;
        Ok(())
    }

    /// Drops the gradients made since the last call of `step`, and returns whether there were any.
    pub fn zero_grad(&mut self) -> Result<bool> {
        // A caller that sets the boundaries itself doesn't call `step` between them.
        if !self.window.has_passes || self.window.forced_boundary == Some(false) {
            return Ok(false);
        }
        if self.window.pass.micro_step > 0 {
            return Err(Error::Usage(
                "zero_grad came between backward and step, but that gradient is already added to \
                 earlier micro-batches'; call step first, or freeze the model during that backward"
                    .into(),
            ));
        }
        self.meet("zero_grad", None)?;
        self.window.reset();
        self.held.fill(false);
        let mut channel = self.channel();
        channel.member(self.id).ledger.close();
        channel.execute(self.id, "zero_grad", |executor| executor.measure(&[]).map(|_| true))
    }

    /// Adds gradients to the window. Those of parameters outside the optimizer are dropped.
    pub fn reduce(&mut self, gradients: &[Gradient<'_>]) -> Result<()> {
        gradients.iter().try_for_each(|gradient| self.check(gradient))?;
        // A pass of no weight adds nothing, even if its gradients are NaN.
        let counts = |gradient: &&Gradient<'_>| {
            self.window.factor != 0.0 && self.layout.params[gradient.param].group.is_some()
        };
        let mut gradients: Vec<_> = gradients.iter().filter(counts).copied().collect();
        let layout = std::sync::Arc::clone(&self.layout);
        let unit = |gradient: &Gradient<'_>| layout.places[gradient.param].unit;
        gradients.sort_by_key(|gradient| Reverse(unit(gradient)));
        gradients.chunk_by(|a, b| unit(a) == unit(b)).try_for_each(|unit| self.reduce_unit(unit))
    }

    fn reduce_unit(&mut self, gradients: &[Gradient<'_>]) -> Result<()> {
        let params: Vec<usize> = gradients.iter().map(|gradient| gradient.param).collect();
        let factor = self.window.factor;
        // Below stage 2 a rank may keep whole gradients, which saves all but one reduce a step.
        let wait = !self.shares_memory() && self.settings().stage < 2 && !self.window.is_boundary();
        if !wait && !params.iter().any(|&param| self.held[param]) {
            return self.offer(params, factor, false, gradients);
        }
        for &gradient in gradients {
            let fresh = !std::mem::replace(&mut self.held[gradient.param], true);
            self.channel()
                .execute(self.id, "backward", |executor| executor.hold(gradient, factor, fresh))?;
        }
        if wait { Ok(()) } else { self.reduce_held(params) }
    }

    /// Reduces the sums that this rank has held back for `params`, which are of one unit.
    fn reduce_held(&mut self, params: Vec<usize>) -> Result<()> {
        params.iter().for_each(|&param| self.held[param] = false);
        self.offer(params, 1.0, true, &[])
    }

    /// Reduces all that this rank still holds back.
    pub(super) fn reduce_all_held(&mut self) -> Result<()> {
        let layout = std::sync::Arc::clone(&self.layout);
        let unit = |param: &usize| layout.places[*param].unit;
        let mut params: Vec<usize> =
            (0..self.held.len()).filter(|&param| self.held[param]).collect();
        params.sort_by_key(|param| Reverse(unit(param)));
        params
            .chunk_by(|a, b| unit(a) == unit(b))
            .try_for_each(|unit| self.reduce_held(unit.to_vec()))
    }

    fn offer(
        &self,
        params: Vec<usize>,
        factor: f32,
        held: bool,
        own: &[Gradient<'_>],
    ) -> Result<()> {
        let (pass, unit) = (self.window.pass, self.layout.places[params[0]].unit);
        self.call(Call::Reduce(Offer { pass, unit, params, factor, held }), &[], own).map(drop)
    }

    /// Serves the other ranks until they have all finished backward.
    pub fn end_backward(&mut self) -> Result<()> {
        let pass = self.window.pass;
        self.window.pass.repeat += 1;
        self.world.clock().switch(Activity::Other);
        self.call(Call::LeaveBackward(pass), &[], &[]).map(drop)
    }

    /// Records the unscaled loss of one of this window's passes, for the step's report.
    pub fn note_loss(&mut self, loss: f64, weight: Weight) {
        self.window.add_loss(loss, weight);
    }

    fn call(
        &self,
        call: Call,
        gathers: &[usize],
        own: &[Gradient<'_>],
    ) -> Result<Vec<(usize, Lease)>> {
        Ok(self.channel().request(Request { engine: Some(self.id), gathers, call, own })?.gathered)
    }

    fn check(&self, &Gradient { param, values }: &Gradient<'_>) -> Result<()> {
        let param = &self.layout.params[param];
        match values {
            Some(values) if (values.dtype(), values.numel()) != (param.dtype, param.numel()) => {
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
            _ => Ok(()),
        }
    }
}
