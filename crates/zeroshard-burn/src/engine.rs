//! The calls of a training loop.

use std::sync::Arc;

use burn::module::{Module, Param};
use burn::tensor::{DType, Tensor};
use zeroshard::frontend::fp8::OPERANDS;
use zeroshard::frontend::{Event, FutureExt, Weight, lock};
use zeroshard::{Config, Error, MemoryReport, Result, StepReport, World};

use crate::block::{Pass, Tape};
use crate::builder::Builder;
use crate::checkpoint::Carried;
use crate::fp8::Fp8Scaling;
use crate::survey::{Each, Entry, map};
use crate::weights::{Scope, Shared};

/// A Burn module whose training state is sharded over the ranks of a [`World`].
///
/// A micro-batch is [`forward`](Self::forward), [`backward`](Self::backward), [`step`](Self::step).
/// Ranks may run different layers. See the [crate documentation](crate) for an example.
pub struct Engine<M> {
    pub(crate) shared: Arc<Shared>,
    /// The module with one element for each weight, and its real running state.
    pub(crate) template: M,
    pub(crate) entries: Vec<Entry>,
    /// The forward passes since the last step.
    pub(crate) tape: Tape,
    /// What Burn's generator was seeded with at the last step, save or load.
    pub(crate) seed: Option<u64>,
    /// What a rescue holds beside the training state.
    pub(crate) carried: Carried,
}

impl<M: Module> Engine<M> {
    /// Shards `model` over `world`, starting from rank 0's weights. Every rank must call it.
    pub fn new(model: M, config: &Config, world: &World) -> Result<Self> {
        Self::builder(model, config).build(world)
    }

    /// Like [`new`](Self::new), with parameter groups.
    pub fn builder(model: M, config: &Config) -> Builder<'_, M> {
        Builder::new(model, config)
    }

    pub(crate) fn from_parts(shared: Arc<Shared>, template: M, entries: Vec<Entry>) -> Self {
        Self {
            shared,
            template,
            entries,
            tape: Tape::default(),
            seed: None,
            carried: Carried::default(),
        }
    }

    /// Runs a training forward pass, and returns what `run` returns.
    ///
    /// A sharded weight is gathered when `run` first reads it. Outside a [block](Pass::block) it
    /// then stays until the next [`step`](Self::step). Don't keep clones of the module past `run`.
    pub fn forward<T>(&mut self, run: impl FnOnce(&M, &Pass) -> T) -> Result<T> {
        let (output, tape) = self.shared.or_rescue(self.run(self.template.clone(), true, run))?;
        self.tape.leaves.extend(tape.leaves);
        self.tape.blocks.extend(tape.blocks);
        self.tape.exits.extend(tape.exits);
        Ok(output)
    }

    /// Runs a forward pass on the module's [`valid`](Module::valid) form: no autodiff, no dropout.
    pub fn evaluate<T>(&self, run: impl FnOnce(&M, &Pass) -> T) -> Result<T> {
        Ok(self.shared.or_rescue(self.run(self.template.valid(), false, run))?.0)
    }

    fn run<T>(
        &self,
        template: M,
        training: bool,
        run: impl FnOnce(&M, &Pass) -> T,
    ) -> Result<(T, Tape)> {
        lock(&self.shared.core).handle(Event::BeginForward).block_on()?;
        let (model, scope) = Scope::open(&self.shared, template, training, false);
        let pass = Pass::new(&self.shared, training);
        let output = scope.enter(|| run(&model, &pass));
        self.shared.check()?;
        lock(&self.shared.core).handle(Event::EndForward { keep: false }).block_on()?;
        Ok((output, Tape { leaves: scope.take_leaves(), ..pass.into_tape() }))
    }

    /// Adds the gradients of `loss`, a mean over this rank's micro-batch, to the coming step.
    pub fn backward(&mut self, loss: Tensor<1>) -> Result<()> {
        let outcome = self.differentiate(loss, Weight::Plain);
        self.shared.or_rescue(outcome)
    }

    /// Like [`backward`](Self::backward), for a step that is the weighted mean over ranks and
    /// micro-batches. With a mean loss per token, `weight` is the number of tokens.
    pub fn backward_weighted(&mut self, loss: Tensor<1>, weight: f64) -> Result<()> {
        let outcome = self.differentiate(loss, Weight::Given(weight));
        self.shared.or_rescue(outcome)
    }

    fn differentiate(&mut self, loss: Tensor<1>, weight: Weight) -> Result<()> {
        if loss.dims() != [1] {
            let len = loss.dims()[0];
            return Err(Error::Usage(format!("the loss has {len} elements; take its mean first")));
        }
        if self.tape.leaves.is_empty() && self.tape.blocks.is_empty() && loss.is_tracked() {
            return Err(Error::Usage(
                "the loss does not come from a `forward` of this engine since its last `step`; call \
                 forward, backward and step in that order"
                    .into(),
            ));
        }
        let loss = loss.cast(DType::F32);
        let value = loss.clone().into_scalar();
        let core = lock(&self.shared.core);
        let scale = core.loss_scale();
        core.begin_backward(weight, scale).block_on()?;
        core.note_loss(value, weight);
        drop(core);
        // A loss that reads only frozen weights adds nothing, but the other ranks' may.
        if loss.is_tracked() {
            self.tape.backward(&self.shared, loss * scale)?;
        }
        lock(&self.shared.core).handle(Event::EndBackward).block_on()
    }

    /// Ends a micro-batch. At the end of an accumulation window it updates the weights, on all ranks
    /// together, and reports the step.
    pub fn step(&mut self) -> Result<Option<StepReport>> {
        self.advance(false)
    }

    /// Tells the others that this rank is out of batches, and takes part in their steps until they
    /// are too. A last, partial window is then applied. Every rank must call it.
    ///
    /// A step divides by the accumulation times the ranks that contributed to it.
    pub fn join(&mut self) -> Result<Vec<StepReport>> {
        std::iter::from_fn(|| self.advance(true).transpose()).collect()
    }

    fn advance(&mut self, joined: bool) -> Result<Option<StepReport>> {
        let shared = Arc::clone(&self.shared);
        let _stepping = lock(&shared.stepping);
        shared.or_rescue(self.take_step(joined))
    }

    fn take_step(&mut self, joined: bool) -> Result<Option<StepReport>> {
        self.tape = Tape::default();
        let mut core = lock(&self.shared.core);
        if core.updaters().is_empty() {
            return Err(Error::Usage(
                "there is no optimizer to step; add an `optimizer` section to the config".into(),
            ));
        }
        let report = core.step(joined).block_on()?;
        drop(core);
        if report.as_ref().is_some_and(|report| report.skipped.is_none()) {
            self.shared.refresh()?;
        }
        if report.is_some() {
            self.mark_step()?;
        }
        Ok(report)
    }

    /// Trains only the parameters whose dotted names pass `filter`, from the next forward on.
    pub fn set_trainable(&mut self, filter: impl Fn(&str) -> bool) {
        struct Set<'a, F>(&'a Shared, F);
        impl<F: Fn(&str) -> bool> Each for Set<'_, F> {
            fn each<const D: usize>(
                &mut self,
                _: &str,
                param: Param<Tensor<D>>,
            ) -> Param<Tensor<D>> {
                match self.0.indices.get(&param.id) {
                    Some(&index) => {
                        param.set_require_grad(self.1(&self.0.layout.params[index].name))
                    }
                    None => param,
                }
            }
        }
        self.template = map(self.template.clone(), &mut Set(&self.shared, filter));
    }

    /// The scaling of the input, the weight and the output gradient of the FP8 layer whose weight
    /// has the dotted `name`, or `None` if there is no such layer.
    pub fn fp8_scaling(&self, name: &str) -> Option<[Fp8Scaling; 3]> {
        let param =
            self.shared.layout.params.iter().position(|param| param.fp8 && param.name == name)?;
        let scales = lock(&self.shared.fp8);
        Some(OPERANDS.map(|operand| {
            let (amax_history, scale) =
                (scales.history(param, operand), scales.scale(param, operand));
            Fp8Scaling { amax_history, scale, scale_inv: scale.recip() }
        }))
    }

    /// A few lines on the settings in effect.
    pub fn summary(&self) -> String {
        lock(&self.shared.core).summary(None, None)
    }

    /// The bytes of training state that this rank holds.
    pub fn memory_report(&self) -> MemoryReport {
        lock(&self.shared.core).memory_report()
    }
}
