//! The optimizer step: meet, measure the gradient, skip or update, and publish the new weights.

use serde::{Deserialize, Serialize};
use zeroshard_kernels::{Hyper, Rule, Squares, Step};

use super::Engine;
use crate::agreement::{JOIN, STEP};
use crate::clock::Activity;
use crate::config::{Choice, Settings};
use crate::error::{Error, Result};
use crate::executor::Fault;
use crate::host::Shards;
use crate::scaler::Stuck;
use crate::window::Share;
use crate::world::lock;

/// What one optimizer step did. It is the same on every rank.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct StepReport {
    /// The step's number, from 1. Skipped steps count.
    pub step: u64,
    /// The mean loss over ranks and micro-batches, weighted as the gradient is. `None` if no loss
    /// passed through the engine.
    pub loss: Option<f64>,
    /// The learning rate of the first parameter group.
    pub lr: f64,
    /// The norm of the whole averaged gradient, before clipping. Infinite if the step was skipped.
    pub grad_norm: f64,
    /// The loss scale that made the gradient.
    pub loss_scale: f64,
    /// Why the weights were left as they were, if they were.
    pub skipped: Option<String>,
}

/// A step that all ranks have agreed on.
#[derive(Clone, Debug)]
pub struct Update {
    /// What to tell the user.
    pub report: StepReport,
    /// The parameters to update: those with a gradient on some rank, or none if the step is skipped.
    pub params: Vec<usize>,
    /// The factor that unscales, averages and clips their summed gradients.
    pub grad_scale: f32,
    /// The groups' hyperparameters.
    pub hypers: Vec<Hyper>,
}

/// What a rank brings to a step.
#[derive(Serialize, Deserialize)]
struct Request {
    share: Share,
    hypers: Vec<Hyper>,
    /// Whether it is ready to end the window.
    ends: bool,
    amaxes: Vec<f32>,
}

/// What a rank finds when it looks at its gradients.
#[derive(Serialize, Deserialize)]
struct Finding {
    squares: Squares,
    fault: Option<Fault>,
    loss: Option<f64>,
}

impl Engine {
    /// Whether the next [`step`](Self::step) ends the accumulation window.
    pub fn is_boundary(&self) -> bool {
        self.window.is_boundary()
    }

    /// Overrides the count of micro-steps from now on.
    pub fn set_boundary(&mut self, is_boundary: bool) {
        self.window.forced_boundary = Some(is_boundary);
    }

    /// Ends a micro-step, and at the end of a window updates the weights with our kernels.
    ///
    /// A rank that has `joined` has no more batches: it takes part in the others' next step, and
    /// gets `None` once no rank has gradients left.
    pub fn step(&mut self, joined: bool) -> Result<Option<StepReport>> {
        let Some(update) = self.begin_step(joined)? else { return Ok(None) };
        self.run_kernels(&update)?;
        self.finish_step(update).map(Some)
    }

    /// The part of [`step`](Self::step) before the update.
    pub fn begin_step(&mut self, joined: bool) -> Result<Option<Update>> {
        let Some(requests) = self.meet_for_step(joined)? else {
            self.window.next_micro_step();
            return Ok(None);
        };
        let (shares, hypers): (Vec<Share>, Vec<Vec<Hyper>>) =
            requests.into_iter().map(|request| (request.share, request.hypers)).unzip();
        let loss = self.window.loss;
        self.window.reset();
        if shares.iter().all(Share::is_idle) {
            return Ok(None);
        }

        self.world.clock().switch(Activity::Update);
        let (params, findings) = self.measure(loss)?;
        let hypers = common_hypers(&shares, hypers)?;
        let loss_scale = self.loss_scale();
        let weight = self.window.divisor(&shares)?;
        let losses = findings.iter().filter_map(|finding| finding.loss);
        let loss = losses.reduce(|a, b| a + b).map(|sum| sum / weight);
        let divisor = weight * loss_scale;
        let squares: Squares = findings.iter().map(|finding| finding.squares).sum();
        let grad_norm = if params.is_empty() { 0.0 } else { squares.norm() / divisor };
        let clip = self.settings().clip.map_or(1.0, |most| ((grad_norm + 1e-6) / most).max(1.0));

        self.progress.steps += 1;
        let skipped = if squares.is_finite() { self.accept() } else { self.skip(&findings)? };
        let params = if skipped.is_none() { params } else { Vec::new() };
        params.iter().for_each(|&param| self.progress.counts[param] += 1);
        let lr = hypers.first().map_or(0.0, |hyper| hyper.lr);
        let report =
            StepReport { step: self.progress.steps, loss, lr, grad_norm, loss_scale, skipped };
        Ok(Some(Update { report, params, grad_scale: (divisor * clip).recip() as f32, hypers }))
    }

    /// Returns every rank's request, or `None` if the window goes on. Inside a window the ranks meet
    /// only if they have FP8 layers, to reduce the amaxes of all of them at once.
    fn meet_for_step(&mut self, joined: bool) -> Result<Option<Vec<Request>>> {
        let ends = joined || self.window.is_boundary();
        if ends {
            self.reduce_all_held()?;
        }
        loop {
            let amaxes = lock(&self.fp8).seen();
            if !ends && amaxes.is_empty() {
                return Ok(None);
            }
            let own = Request {
                share: Share { joined, ..self.window.share },
                hypers: self.hypers(),
                ends,
                amaxes,
            };
            let mut all =
                self.channel().together(Some(self.id), if joined { JOIN } else { STEP }, &own)?;
            lock(&self.fp8).advance(
                &all.iter_mut().map(|r| std::mem::take(&mut r.amaxes)).collect::<Vec<_>>(),
            );
            let Some(inside) = all.iter().position(|request| !request.ends) else {
                return Ok(Some(all));
            };
            if let Some(other) =
                all.iter().position(|request| request.ends && !request.share.joined)
            {
                return Err(Error::Ranks(format!(
                    "rank {other} is at the end of an accumulation window, but rank {inside} is not; \
                     with FP8, every rank must call step equally often"
                )));
            }
            if !joined {
                return Ok(None);
            }
        }
    }

    /// Closes the window. Returns the parameters that have gradients, and every rank's finding.
    fn measure(&self, loss: Option<f64>) -> Result<(Vec<usize>, Vec<Finding>)> {
        let mut channel = self.channel();
        let ledger = &mut channel.member(self.id).ledger;
        let (disorder, params) = (ledger.disorder, ledger.close());
        let mut counted = params.clone();
        counted.retain(|&param| self.layout.counts(param, self.world.rank()));
        let (squares, fault) =
            channel.execute(self.id, STEP, |executor| executor.measure(&counted))?;
        if let Some((param, rank)) = disorder.filter(|_| self.settings().reproducible) {
            return Err(Error::Usage(format!(
                "zeroshard.reproducible is set, but rank {rank}'s gradient of {} came twice in one \
                 backward or out of the units' order, so its sum depends on the world size and the \
                 step was dropped; turn the setting off to accept differences of rounding",
                self.layout.params[param].name
            )));
        }
        Ok((params, channel.exchange(STEP, &Finding { squares, fault, loss })?))
    }

    fn accept(&mut self) -> Option<String> {
        self.progress.scaler.applied(self.config.settings().loss_scale);
        self.first_skip = None;
        None
    }

    /// Returns why the step is skipped, or fails if skipping has gone on too long.
    fn skip(&mut self, findings: &[Finding]) -> Result<Option<String>> {
        let bad_loss =
            findings.iter().position(|finding| finding.loss.is_some_and(|loss| !loss.is_finite()));
        let gradient = match findings.iter().filter_map(|finding| finding.fault).min() {
            Some(Fault { param, rank }) => {
                format!(
                    "the gradient of {} is not finite on rank {rank}",
                    self.layout.params[param].name
                )
            }
            None => "the sum of the gradients overflows".into(),
        };
        let reason = match bad_loss {
            Some(rank) => format!("the loss itself is not finite on rank {rank}, and {gradient}"),
            None => gradient,
        };
        let (settings, step) = (self.config.settings(), self.progress.steps);
        let first = self.first_skip.get_or_insert_with(|| format!("step {step}, where {reason}"));
        self.progress.skipped += 1;
        let scaler = &mut self.progress.scaler;
        let Err(stuck) =
            scaler.skipped(settings.loss_scale, bad_loss.is_none(), settings.max_skipped_steps)
        else {
            if self.world.rank() == 0 {
                tracing::warn!(
                    "skipped step {step}: {reason}; the loss scale is now {}",
                    scaler.scale
                );
            }
            return Ok(Some(reason));
        };
        let limit = match stuck {
            Stuck::LowestScale => format!("the loss scale is at its minimum, {}", scaler.scale),
            Stuck::Incurable => {
                format!("zeroshard.max_skipped_steps is {}", settings.max_skipped_steps)
            }
        };
        Err(Error::NonFinite(format!(
            "every step has been skipped since {first}, and {limit}; check the data and the \
             learning rate, or train in a wider format"
        )))
    }

    /// The scalars of `param`'s update, or `None` if its optimizer has no kernel.
    pub fn step_of(&self, update: &Update, param: usize) -> Option<Step> {
        let hyper = *update.hypers.get(self.layout.params[param].group?)?;
        Some(Step {
            hyper,
            count: self.progress.counts[param],
            grad_scale: update.grad_scale,
            trust: 1.0,
        })
    }

    /// Updates buffers on the host with our kernels. Where the optimizer has none, the front end
    /// has updated the masters, and they are only cast.
    pub fn run_kernels(&self, update: &Update) -> Result<()> {
        let steps =
            update.params.iter().filter_map(|&param| Some((param, self.step_of(update, param)?)));
        let (lambs, others): (Vec<_>, Vec<_>) =
            steps.partition(|(_, step)| matches!(step.hyper.rule, Rule::Lamb { .. }));
        let foreign = update.params.iter().filter(|&&param| self.step_of(update, param).is_none());
        let squares = self.work_on_shards(|shards| {
            shards.narrow(foreign.copied())?;
            shards.update(&others)?;
            shards.lamb_moments(&lambs)
        })?;
        let trusts = self.trust_ratios(update, squares)?;
        let lambs = lambs.iter().zip(trusts);
        let lambs = lambs.map(|(&(param, step), trust)| (param, Step { trust, ..step }));
        self.work_on_shards(|shards| shards.update(&lambs.collect::<Vec<_>>()))
    }

    /// A disk may fail in `action`, and the other ranks must then hear of it.
    fn work_on_shards<T>(
        &self,
        action: impl FnOnce(&mut Shards) -> zeroshard_comm::Result<T>,
    ) -> Result<T> {
        let outcome = self.with_shards(action)?;
        self.channel().guard("the update", |_| outcome)
    }

    /// Lamb's factors, from the squares of this rank's pieces of each weight and of its update.
    pub fn trust_ratios(
        &self,
        update: &Update,
        squares: Vec<(usize, [Squares; 2])>,
    ) -> Result<Vec<f64>> {
        if squares.is_empty() {
            return Ok(Vec::new());
        }
        let all = self.channel().together(Some(self.id), "the update", &squares)?;
        let ratio = |(index, &(param, _)): (usize, &(usize, _))| {
            let ranks =
                || all.iter().enumerate().filter(|(rank, _)| self.layout.counts(param, *rank));
            let norm = |of: usize| ranks().map(|(_, own)| own[index].1[of]).sum::<Squares>().norm();
            self.step_of(update, param).map_or(1.0, |step| step.hyper.trust_ratio(norm(0), norm(1)))
        };
        Ok(squares.iter().enumerate().map(ratio).collect())
    }

    /// The part of [`step`](Self::step) after the update.
    pub fn finish_step(&mut self, update: Update) -> Result<StepReport> {
        self.publish("the update", &update.params)?;
        self.world.clock().switch(Activity::Other);
        self.monitor.iter_mut().for_each(|monitor| monitor.record(&update.report));
        Ok(update.report)
    }
}

/// The hyperparameters of the ranks that still have batches, which must agree.
fn common_hypers(shares: &[Share], mut hypers: Vec<Vec<Hyper>>) -> Result<Vec<Hyper>> {
    let mut stepping = (0..shares.len()).filter(|&rank| !shares[rank].joined);
    let first = stepping.next().unwrap_or(0);
    let Some(other) = stepping.find(|&rank| hypers[rank] != hypers[first]) else {
        return Ok(hypers.swap_remove(first));
    };
    let group = hypers[first].iter().zip(&hypers[other]).take_while(|(a, b)| a == b).count();
    let show = |rank: usize| {
        hypers[rank].get(group).map_or("nothing".into(), |hyper| format!("{hyper:?}"))
    };
    Err(Error::Ranks(format!(
        "the step was dropped, because for parameter group {group} rank {first} has {}, but rank \
         {other} has {}; step schedulers alike on every rank, with metrics averaged over the ranks",
        show(first),
        show(other)
    )))
}

/// The groups' hyperparameters after `applied` updates under the config's schedule.
pub(super) fn scheduled(settings: &Settings, bases: &[Hyper], applied: u64) -> Vec<Hyper> {
    let mut hypers = bases.to_vec();
    let Some(Choice::BuiltIn(schedule)) = &settings.scheduler else { return hypers };
    for (group, hyper) in hypers.iter_mut().enumerate() {
        let rate = schedule.at(applied, group, hyper.lr);
        hyper.lr = rate.lr;
        if let (
            Some(new),
            Rule::Adam { betas, .. } | Rule::Lion { betas } | Rule::Lamb { betas, .. },
        ) = (rate.betas, &mut hyper.rule)
        {
            *betas = new;
        }
    }
    hypers
}
