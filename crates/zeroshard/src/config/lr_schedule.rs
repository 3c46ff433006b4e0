//! DeepSpeed's five learning-rate schedules, as pure functions of the number of updates applied.

use std::f64::consts::PI;
use std::fmt;

use serde::Serialize;

use crate::error::{Error, Result};

/// A learning-rate schedule. It has no state: the count of applied updates fixes the rate.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[allow(missing_docs)]
pub enum LrSchedule {
    /// Rises from `min` to `max` and stays there. With no `max`, the peak is the group's rate.
    Warmup { ramp: Ramp, min: PerGroup, max: Option<PerGroup> },
    /// The same rise, then a straight line back to `min`. `total` is `None` while it is `"auto"`.
    WarmupDecay { ramp: Ramp, min: PerGroup, max: Option<PerGroup>, total: Option<u64> },
    /// Rises from `start_ratio` of the group's rate to all of it, then falls to `end_ratio`.
    WarmupCosine { ramp: Ramp, start_ratio: f64, end_ratio: f64, total: Option<u64> },
    /// One rise and fall, then a slow decay.
    OneCycle(Cycle),
    /// Grows by `rate` times `min` every `steps` updates.
    RangeTest { min: PerGroup, steps: u64, rate: f64, staircase: bool },
}

/// What a schedule sets for one update of one group.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Rate {
    /// The learning rate.
    pub lr: f64,
    /// The betas, if the schedule cycles them. An optimizer that has none ignores them.
    pub betas: Option<[f64; 2]>,
}

/// A value that parameter groups share, or one for each group.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(untagged)]
#[allow(missing_docs)]
pub enum PerGroup {
    All(f64),
    Each(Vec<f64>),
}

/// The warm-up of the three warm-up schedules.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Ramp {
    /// Its length, at least 2.
    pub steps: u64,
    /// Whether it is linear rather than logarithmic.
    pub linear: bool,
}

/// The parameters of `OneCycle`. Pairs are (rise, fall) or (lowest, highest).
#[derive(Clone, Debug, PartialEq, Serialize)]
#[allow(missing_docs)]
pub struct Cycle {
    pub lr: [PerGroup; 2],
    pub momentum: Option<[PerGroup; 2]>,
    pub steps: [u64; 2],
    pub stairs: [u64; 2],
    pub decay_steps: u64,
    pub lr_decay: f64,
    pub momentum_decay: f64,
}

impl LrSchedule {
    /// The schedule's `type` in a config.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Warmup { .. } => "WarmupLR",
            Self::WarmupDecay { .. } => "WarmupDecayLR",
            Self::WarmupCosine { .. } => "WarmupCosineLR",
            Self::OneCycle(_) => "OneCycle",
            Self::RangeTest { .. } => "LRRangeTest",
        }
    }

    /// Checks that the schedule can drive `groups` parameter groups. Call it before [`Self::at`].
    pub fn check(&self, groups: usize) -> Result<()> {
        let fits = |key: &str, values: &PerGroup| match values {
            PerGroup::Each(each) if each.len() != groups => Err(Error::Config(format!(
                "scheduler.params.{key} is a list of {}, but the optimizer has {groups} parameter \
                 group(s); give one value, or one for each group",
                each.len()
            ))),
            _ => Ok(()),
        };
        match self {
            Self::WarmupDecay { total: None, .. } | Self::WarmupCosine { total: None, .. } => {
                Err(Error::Config(format!(
                    "scheduler.params.total_num_steps is \"auto\", but {} has no default for it \
                     and nothing filled it in; set it to the number of steps in the run",
                    self.name()
                )))
            }
            Self::Warmup { min, max, .. } | Self::WarmupDecay { min, max, .. } => {
                fits("warmup_min_lr", min)?;
                max.iter().try_for_each(|max| fits("warmup_max_lr", max))
            }
            Self::WarmupCosine { .. } => Ok(()),
            Self::OneCycle(Cycle { lr: [min, max], momentum, .. }) => {
                fits("cycle_min_lr", min).and(fits("cycle_max_lr", max))?;
                momentum.iter().try_for_each(|[min, max]| {
                    fits("cycle_min_mom", min).and(fits("cycle_max_mom", max))
                })
            }
            Self::RangeTest { min, .. } => fits("lr_range_test_min_lr", min),
        }
    }

    /// The rate of the update that follows `applied` updates. `base_lr` is the rate that the
    /// optimizer gave the group.
    pub fn at(&self, applied: u64, group: usize, base_lr: f64) -> Rate {
        // DeepSpeed's counter starts at -1, so a warm-up spends two updates at its lowest rate.
        let k = applied as f64 - 1.0;
        let between = |min: &PerGroup, max: &Option<PerGroup>, height: f64| {
            let (min, max) = (min.of(group), max.as_ref().map_or(base_lr, |max| max.of(group)));
            min + (max - min) * height
        };
        let end = |total: &Option<u64>| total.unwrap_or(u64::MAX) as f64;
        let lr = match self {
            Self::Warmup { ramp, min, max } => between(min, max, ramp.height(k).unwrap_or(1.0)),
            Self::WarmupDecay { ramp, min, max, total } => {
                let left = (end(total) - k) / (end(total) - ramp.steps as f64).max(1.0);
                between(min, max, ramp.height(k).unwrap_or(left.max(0.0)))
            }
            Self::WarmupCosine { .. } if applied == 0 => 0.0,
            Self::WarmupCosine { ramp, start_ratio, end_ratio, total } => {
                let warm = ramp.steps as f64;
                let progress = ((k - warm + 1.0) / (end(total) - warm).max(1.0)).min(1.0);
                let (floor, height) = match ramp.height(k) {
                    Some(height) => (start_ratio, height),
                    None => (end_ratio, (1.0 + (PI * progress).cos()) / 2.0),
                };
                base_lr * (floor + (1.0 - floor) * height)
            }
            Self::OneCycle(cycle) => return cycle.at(applied, group),
            Self::RangeTest { min, steps, rate, staircase } => {
                let intervals = applied as f64 / *steps as f64;
                let intervals = if *staircase { intervals.floor() } else { intervals };
                min.of(group) * (1.0 + rate * intervals)
            }
        };
        Rate { lr, betas: None }
    }
}

impl PerGroup {
    fn of(&self, group: usize) -> f64 {
        match self {
            Self::All(value) => *value,
            Self::Each(each) => each.get(group).or(each.last()).copied().unwrap_or_default(),
        }
    }
}

impl Ramp {
    /// How far the warm-up has risen, from 0 to 1, or `None` once it is over.
    fn height(&self, k: f64) -> Option<f64> {
        let (k, steps) = (k.max(0.0), self.steps as f64);
        (k < steps).then(|| if self.linear { k / steps } else { 1.0 / steps.ln() * (k + 1.0).ln() })
    }
}

impl Cycle {
    fn at(&self, applied: u64, group: usize) -> Rate {
        let bounds = |pair: &[PerGroup; 2]| pair.each_ref().map(|bound| bound.of(group));
        let (done, [rise, fall]) = (applied as f64, self.steps.map(|steps| steps as f64));
        let (height, decay) = if done < rise + fall {
            let (climbed, span, stairs) = if done <= rise {
                (done, rise, self.stairs[0] as f64)
            } else {
                (rise + fall - done, fall, self.stairs[1] as f64)
            };
            let stair = || (climbed * stairs / span).floor() / stairs;
            (if stairs > 0.0 { stair() } else { climbed / span }, 0.0)
        } else if self.decay_steps > 0 {
            (0.0, (done - rise - fall) / self.decay_steps as f64)
        } else {
            (0.0, 0.0)
        };
        let [min, max] = bounds(&self.lr);
        let lr = (min + (max - min) * height) / (1.0 + self.lr_decay * decay);
        // DeepSpeed starts at the lowest momentum, out of line with the cycle, and fixes beta2.
        let betas = self.momentum.as_ref().map(bounds).map(|[min, max]| match applied {
            0 => [min, 0.99],
            _ => [(max - (max - min) * height) * (1.0 + self.momentum_decay * decay), 0.99],
        });
        Rate { lr, betas }
    }
}

impl fmt::Display for PerGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::All(value) => write!(f, "{value:?}"),
            Self::Each(each) => write!(f, "{each:?}"),
        }
    }
}

impl fmt::Display for Ramp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "over {} steps ({})", self.steps, if self.linear { "linear" } else { "log" })
    }
}

impl fmt::Display for LrSchedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let peak = |max: &Option<PerGroup>| {
            max.as_ref().map_or("the optimizer's rate".into(), PerGroup::to_string)
        };
        let end = |total: &Option<u64>| total.map_or("\"auto\"".into(), |total| total.to_string());
        write!(f, "{}: ", self.name())?;
        match self {
            Self::Warmup { ramp, min, max } => write!(f, "{min} to {} {ramp}", peak(max)),
            Self::WarmupDecay { ramp, min, max, total } => {
                write!(f, "{min} to {} {ramp}, back to {min} at step {}", peak(max), end(total))
            }
            Self::WarmupCosine { ramp, start_ratio, end_ratio, total } => write!(
                f,
                "{start_ratio} to 1 times the optimizer's rate {ramp}, down to {end_ratio} times \
                 at step {}",
                end(total)
            ),
            Self::OneCycle(Cycle { lr: [min, max], momentum, steps: [rise, fall], .. }) => {
                write!(f, "{min} to {max} over {rise} steps, back over {fall}")?;
                momentum.iter().try_for_each(|[min, max]| {
                    write!(f, ", beta1 {max} to {min} and back, beta2 0.99")
                })
            }
            Self::RangeTest { min, steps, rate, .. } => {
                write!(f, "from {min}, adding {rate} times that every {steps} steps")
            }
        }
    }
}
