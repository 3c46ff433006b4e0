//! The optimizer step: meet, measure the gradient, skip or update, and publish the new weights.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;
use zeroshard_kernels::{Rule, Squares, Step};

use super::Engine;
use super::rescue::Gap;
use super::turns::Turn;
use crate::error::{Error, Result};
use crate::executor::Fault;
use crate::memory::Runner;
use crate::monitor::{Activity, StepReport};
use crate::numerics::Updater;
use crate::schedule::{Edits, Event, JOIN, OpenStep, Passes, STEP, Share};
use crate::sync::lock;

const UPDATE: &str = "the update";

/// A step that all ranks have agreed on.
#[derive(Clone, Debug)]
pub struct Update {
    /// What to tell the user.
    pub report: StepReport,
    /// The parameters to update: those with a gradient on some rank, or none if the step is skipped.
    pub params: Vec<usize>,
    /// The factor that unscales, averages and clips their summed gradients.
    pub grad_scale: f32,
    /// Each group's updater. A rank that has joined gets the others'.
    pub updaters: Vec<Updater>,
    /// Whether it is a further optimizer's part of the step before.
    pub follows: bool,
}

/// What a rank brings to a step.
#[derive(Serialize, Deserialize)]
struct Intent {
    share: Share,
    updaters: Vec<Updater>,
    /// Whether it is ready to end the window.
    ends: bool,
    /// The groups that it steps, if not all.
    only: Option<Range<usize>>,
    amaxes: Vec<f32>,
    edits: Edits,
    /// Hashes of which parameter is in which group, and of the weights that stay whole.
    groups: u64,
    replicas: u64,
}

/// What a rank finds when it looks at its gradients.
#[derive(Serialize, Deserialize)]
pub(super) struct Finding {
    squares: Squares,
    pub fault: Option<Fault>,
    pub loss: Option<f64>,
}

impl Engine {
    /// Whether the next [`step`](Self::step) ends the accumulation window.
    pub fn is_boundary(&self) -> bool {
        self.passes(|passes| passes.window.is_boundary())
    }

    /// Whether this rank has begun an accumulation window.
    pub fn is_window_begun(&self) -> bool {
        self.passes(|passes| passes.window.is_begun())
    }

    /// Overrides the count of micro-steps from now on.
    pub fn set_boundary(&self, is_boundary: bool) {
        self.passes(|passes| passes.window.forced_boundary = Some(is_boundary));
    }

    /// Ends a micro-step, and at the end of a window updates the weights with our kernels.
    ///
    /// A rank that has `joined` has no more batches: it takes part in the others' next step, and
    /// gets `None` once no rank has gradients left.
    pub async fn step(&mut self, joined: bool) -> Result<Option<StepReport>> {
        let Some(update) = self.begin_step(joined, None).await? else { return Ok(None) };
        self.update(&update).await?;
        self.finish_step(update).await.map(Some)
    }

    /// The part of [`step`](Self::step) before the update. It may be `only` of one optimizer's groups.
    pub async fn begin_step(
        &mut self,
        joined: bool,
        only: Option<Range<usize>>,
    ) -> Result<Option<Update>> {
        let before = match self.take_turn(only.as_ref())? {
            Turn::Own => None,
            Turn::Idle => return Ok(None),
            Turn::Follows(step) => Some(step),
        };
        let Some(intents) = self.meet_for_step(joined, &only, before.is_some()).await? else {
            self.passes(|passes| passes.window.next_micro_step());
            return Ok(None);
        };
        let update = self.agree_on_step(intents, only, before).await;
        update.inspect_err(|_| self.passes(|passes| passes.drop_window()))
    }

    async fn agree_on_step(
        &mut self,
        mut intents: Vec<Intent>,
        only: Option<Range<usize>>,
        before: Option<OpenStep>,
    ) -> Result<Option<Update>> {
        if let Some(other) = intents.iter().position(|intent| intent.only != intents[0].only) {
            self.drop_window().await?;
            return Err(Error::Ranks(format!(
                "the step was dropped, because rank 0 and rank {other} stepped different optimizers; \
                 step them in one order on every rank, and inside join call engine.step"
            )));
        }
        let edits = intents.iter_mut().enumerate().filter_map(|(rank, intent)| {
            let edits = std::mem::take(&mut intent.edits);
            // A rank that has joined no longer runs the script, and takes the others' edits.
            (!intent.share.joined || !edits.is_empty()).then_some((rank, edits))
        });
        let edits = self.common_edits(edits);
        let replicas_differ = intents.iter().any(|intent| intent.replicas != intents[0].replicas);
        let regrouped = intents.iter().position(|intent| intent.groups != intents[0].groups);
        let (shares, updaters): (Vec<Share>, Vec<Vec<Updater>>) =
            intents.into_iter().map(|intent| (intent.share, intent.updaters)).unzip();
        let window = self.passes(|passes| passes.window.reset());
        if shares.iter().all(Share::is_idle) {
            return Ok(None);
        }

        self.world.clock().switch(Activity::Update);
        self.driver().executor(self.id).sum_groups();
        let groups = self.groups.clone();
        let takes = |param: usize| {
            only.as_ref()
                .is_none_or(|only| groups[param].is_some_and(|group| only.contains(&group)))
        };
        let (own, left): (Edits, Edits) =
            edits.clone().unwrap_or_default().into_iter().partition(|(param, _)| takes(*param));
        let scale = self.fold_edits(&own, takes).await?;
        let (taken, findings) = self.measure(window.loss, only.is_some(), takes).await?;
        edits?;
        if replicas_differ {
            self.check_replicas(STEP).await?;
        }
        if let Some(other) = regrouped {
            return Err(Error::Ranks(format!(
                "the step was dropped, because the optimizers of rank 0 and rank {other} have \
                 different parameters; change the groups alike on every rank, and not inside join"
            )));
        }
        self.merge_writes().await?;
        let updaters = common_updaters(&shares, updaters)?;
        let loss_scale = self.loss_scale();
        let weight = window.divisor(&shares)?;
        let losses = findings.iter().filter_map(|finding| finding.loss);
        let loss = losses.reduce(|a, b| a + b).map(|sum| sum / weight);
        let divisor = before.map_or(weight * loss_scale, |step| step.divisor);
        let squares: Squares = findings.iter().map(|finding| finding.squares).sum();
        let grad_norm = if taken.is_empty() { 0.0 } else { scale.abs() * squares.norm() / divisor };
        let clip = self.settings().clip.map_or(1.0, |most| ((grad_norm + 1e-6) / most).max(1.0));

        self.progress.steps += u64::from(before.is_none());
        self.skipping.retain(|first| only.as_ref().is_some_and(|only| only.start != *first));
        self.skipping.extend(only.iter().filter(|_| !squares.is_finite()).map(|only| only.start));
        let skipped = match (squares.is_finite(), before) {
            (true, None) if self.skipping.is_empty() => self.accept(),
            (true, _) => None,
            (false, Some(OpenStep { is_skipped: true, .. })) => {
                Some("the gradient is not finite".into())
            }
            (false, _) => self.skip(&findings)?,
        };
        self.driver().executor(self.id).was_skipped = skipped.is_some();
        let is_skipped = skipped.is_some() || before.is_some_and(|step| step.is_skipped);
        let params = if skipped.is_none() { taken.clone() } else { Vec::new() };
        self.withdraw(Gap::Updating);
        params.iter().for_each(|&param| self.progress.counts[param] += 1);
        let lr = updaters.first().and_then(Updater::lr).unwrap_or(0.0);
        let report =
            StepReport { step: self.progress.steps, loss, lr, grad_norm, loss_scale, skipped };
        let (grad_scale, follows) = ((scale / (divisor * clip)) as f32, before.is_some());
        let update = Update { report, params, grad_scale, updaters, follows };
        // Each sum's factor after the update: to make a gradient of it, or a sum of the window.
        let after = |param, untouched, scaled| self.sum_after(&update, param, untouched, scaled);
        if only.is_some() {
            let untouched = if update.params.is_empty() { scale } else { scale / clip };
            let stepped = taken.iter().map(|&param| (param, after(param, untouched, divisor)));
            self.leave_gradients(OpenStep { divisor, is_skipped }, left, stepped.collect());
        } else {
            let factors = (0..groups.len()).map(|param| after(param, grad_scale.into(), 1.0));
            self.spent_factors = factors.collect();
        }
        Ok(Some(update))
    }

    /// `untouched` if `update` leaves the sum of `param` as it is, `scaled` if it makes it the gradient,
    /// and `None` if it overwrites it.
    fn sum_after(&self, update: &Update, param: usize, untouched: f64, scaled: f64) -> Option<f64> {
        let on_host = self.runner != Runner::Torch || self.settings().offloads();
        let updater = self.groups[param].and_then(|group| update.updaters.get(group));
        match updater.map(|updater| updater.hyper().map(|hyper| hyper.rule)) {
            _ if update.params.is_empty() => Some(untouched),
            None => Some(untouched),
            Some(Some(_)) if on_host => Some(untouched),
            Some(Some(Rule::Lamb { .. })) => None,
            _ => Some(scaled),
        }
    }

    /// Returns every rank's intent, or `None` if the window goes on. Inside a window the ranks meet
    /// only if they have FP8 layers, to reduce the amaxes of all of them at once.
    async fn meet_for_step(
        &self,
        joined: bool,
        only: &Option<Range<usize>>,
        follows: bool,
    ) -> Result<Option<Vec<Intent>>> {
        let (ends, share) =
            (joined || follows || self.is_boundary(), self.passes(|passes| passes.window.share));
        if ends {
            self.handle(Event::EndWindow).await?;
        }
        loop {
            let amaxes = lock(&self.fp8).seen();
            if !ends && amaxes.is_empty() {
                return Ok(None);
            }
            let own = Intent {
                share: Share { joined, ..share },
                updaters: self.updaters(),
                ends,
                only: only.clone(),
                groups: hash(&self.groups),
                replicas: hash(&self.fingerprints),
                amaxes,
                edits: self.passes(|passes| passes.window.edits.clone()),
            };
            let mut all = self.together(if joined { JOIN } else { STEP }).share(&own).await?;
            if !follows {
                let seen = all.iter_mut().map(|intent| std::mem::take(&mut intent.amaxes));
                lock(&self.fp8).advance(&Vec::from_iter(seen));
            }
            let Some(inside) = all.iter().position(|intent| !intent.ends) else {
                return Ok(Some(all));
            };
            if let Some(other) = all.iter().position(|intent| intent.ends && !intent.share.joined) {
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

    /// Closes the window, and maybe `keeps` its gradients. Returns the parameters that have gradients and
    /// that the step `takes`, and every rank's finding.
    async fn measure(
        &self,
        loss: Option<f64>,
        keeps: bool,
        takes: impl Fn(usize) -> bool,
    ) -> Result<(Vec<usize>, Vec<Finding>)> {
        let (disorder, mut params) = self.passes(|Passes { ledger, .. }| {
            (ledger.disorder, if keeps { ledger.carry() } else { ledger.close() })
        });
        // One may have left the optimizer since its backward.
        params.retain(|&param| self.groups[param].is_some() && takes(param));
        let mut counted = params.clone();
        counted.retain(|&param| self.layout.counts(param, self.world.rank()));
        let (squares, fault) =
            self.execute(async |executor| executor.measure(&counted).await).await?;
        let overflowed = self.passes(|passes| std::mem::take(&mut passes.overflowed));
        let squares = if overflowed { Squares::of_norm(f32::INFINITY) } else { squares };
        if let Some((param, rank)) = disorder.filter(|_| self.settings().reproducible) {
            return Err(Error::Usage(format!(
                "zeroshard.reproducible is set, but rank {rank}'s gradient of {} came twice in one \
                 backward or out of the units' order, so its sum depends on the world size and the \
                 step was dropped; turn the setting off to accept differences of rounding",
                self.layout.params[param].name
            )));
        }
        Ok((params, self.together(STEP).share(&Finding { squares, fault, loss }).await?))
    }

    /// Updates the masters with the kernels, and casts them. Where a group has a foreign updater,
    /// the front end has already updated them.
    pub async fn update(&self, update: &Update) -> Result<()> {
        let (mut steps, mut foreign) = (Vec::new(), Vec::new());
        for &param in &update.params {
            match self.groups[param].and_then(|group| update.updaters.get(group)?.hyper()) {
                Some(hyper) => {
                    let (count, grad_scale) = (self.progress.counts[param], update.grad_scale);
                    steps.push((param, Step { hyper, count, grad_scale, trust: 1.0, param }));
                }
                None => foreign.push(param),
            }
        }
        steps.sort_by_key(|(param, step)| (self.groups[*param], step.count));
        let is_lamb = |(_, step): &mut (usize, Step)| matches!(step.hyper.rule, Rule::Lamb { .. });
        let lambs = steps.extract_if(.., is_lamb).collect();
        steps.extend(self.with_trust_ratios(lambs).await?);
        let is_muon = |(_, step): &mut (usize, Step)| matches!(step.hyper.rule, Rule::Muon { .. });
        let muons = Vec::from_iter(steps.extract_if(.., is_muon));
        self.execute(async |executor| executor.muon(&muons).await).await?;
        foreign.extend(muons.iter().map(|(param, _)| param));
        self.execute(async |executor| executor.update(&steps, foreign).await).await
    }

    /// Advances Lamb's moments, and finds its factors from the norms of each whole weight and update.
    async fn with_trust_ratios(&self, mut steps: Vec<(usize, Step)>) -> Result<Vec<(usize, Step)>> {
        if steps.is_empty() {
            return Ok(steps);
        }
        let own = self.execute(async |executor| executor.lamb_moments(&steps).await).await?;
        let all = self.together(UPDATE).share(&own).await?;
        for (index, (param, step)) in steps.iter_mut().enumerate() {
            let ranks =
                || all.iter().enumerate().filter(|(rank, _)| self.layout.counts(*param, *rank));
            let norm = |of: usize| ranks().map(|(_, own)| own[index][of]).sum::<Squares>().norm();
            step.trust = step.hyper.trust_ratio(norm(0), norm(1));
        }
        Ok(steps)
    }

    /// The part of [`step`](Self::step) after the update.
    pub async fn finish_step(&mut self, update: Update) -> Result<StepReport> {
        if self.world.facts.shares_memory {
            // No rank may read the others' shards before they are written.
            self.meet(UPDATE, None).await?;
        }
        self.publish_at_once(UPDATE, &update.params).await?;
        self.world.clock().switch(Activity::Other);
        self.monitor
            .iter_mut()
            .filter(|_| !update.follows)
            .for_each(|monitor| monitor.record(&update.report));
        Ok(update.report)
    }
}

fn hash(value: &impl Serialize) -> u64 {
    xxh3_64(&postcard::to_stdvec(value).expect("it is plain data"))
}

/// The updaters of the ranks that still have batches, which must agree.
fn common_updaters(shares: &[Share], mut updaters: Vec<Vec<Updater>>) -> Result<Vec<Updater>> {
    let mut stepping = (0..shares.len()).filter(|&rank| !shares[rank].joined);
    let first = stepping.next().unwrap_or(0);
    let Some(other) = stepping.find(|&rank| updaters[rank] != updaters[first]) else {
        return Ok(updaters.swap_remove(first));
    };
    let group = updaters[first].iter().zip(&updaters[other]).take_while(|(a, b)| a == b).count();
    let show = |rank: usize| {
        updaters[rank].get(group).map_or("nothing".into(), |updater| format!("{updater:?}"))
    };
    Err(Error::Ranks(format!(
        "the step was dropped, because for parameter group {group} rank {first} has {}, but rank \
         {other} has {}; step schedulers alike on every rank, with metrics averaged over the ranks",
        show(first),
        show(other)
    )))
}
