//! Reads the `scheduler` section.

use serde_json::Value;

use super::entries::Entries;
use super::keys::SCHEDULES;
use super::settings::Choice;
use crate::config::lr_schedule::{Cycle, LrSchedule, PerGroup, Ramp};
use crate::error::{Error, Result};

/// The built-in schedule that `name` means.
pub fn built_in(name: &str) -> Option<&'static str> {
    SCHEDULES.iter().copied().find(|known| known.eq_ignore_ascii_case(name.trim()))
}

pub fn resolve(keys: &Entries) -> Result<Option<Choice<LrSchedule>>> {
    let Some(name) = keys.type_of("scheduler")? else { return Ok(None) };
    Ok(Some(match built_in(&name) {
        Some(name) => Choice::BuiltIn(Params { keys, name }.schedule()?),
        None => Choice::Torch { name, params: keys.torch_params("scheduler") },
    }))
}

/// The parameters of the built-in schedule `name`.
struct Params<'a> {
    keys: &'a Entries,
    name: &'static str,
}

impl Params<'_> {
    fn schedule(&self) -> Result<LrSchedule> {
        let ramp = Ramp {
            steps: (self.number("warmup_num_steps") as u64).max(2),
            linear: self.keys.text(&path("warmup_type")).as_deref() == Some("linear"),
        };
        let max = self.per_group("warmup_max_lr").ok();
        Ok(match self.name {
            "WarmupLR" => LrSchedule::Warmup { ramp, min: self.per_group("warmup_min_lr")?, max },
            "WarmupDecayLR" => LrSchedule::WarmupDecay {
                ramp,
                min: self.per_group("warmup_min_lr")?,
                max,
                total: self.total()?,
            },
            "WarmupCosineLR" => LrSchedule::WarmupCosine {
                ramp,
                start_ratio: self.number("warmup_min_ratio"),
                end_ratio: self.number("cos_min_ratio"),
                total: self.total()?,
            },
            "OneCycle" => LrSchedule::OneCycle(self.cycle()?),
            _ => LrSchedule::RangeTest {
                min: self.per_group("lr_range_test_min_lr")?,
                steps: self.number("lr_range_test_step_size") as u64,
                rate: self.number("lr_range_test_step_rate"),
                staircase: self.keys.flag(&path("lr_range_test_staircase")),
            },
        })
    }

    fn cycle(&self) -> Result<Cycle> {
        let halves = |what| {
            let rise = self.number(&format!("cycle_first_{what}")) as u64;
            [rise, self.keys.whole(&path(&format!("cycle_second_{what}"))).unwrap_or(rise)]
        };
        let momentum = [self.per_group("cycle_min_mom")?, self.per_group("cycle_max_mom")?];
        Ok(Cycle {
            lr: [self.per_group("cycle_min_lr")?, self.per_group("cycle_max_lr")?],
            momentum: self.keys.flag(&path("cycle_momentum")).then_some(momentum),
            steps: halves("step_size"),
            stairs: halves("stair_count"),
            decay_steps: self.number("decay_step_size") as u64,
            lr_decay: self.number("decay_lr_rate"),
            momentum_decay: self.number("decay_mom_rate"),
        })
    }

    /// The length of the run. `"auto"` must load, so that a Trainer can fill it in.
    fn total(&self) -> Result<Option<u64>> {
        let path = path("total_num_steps");
        if self.keys.list.iter().any(|entry| entry.path == path) {
            Ok(self.keys.whole(&path))
        } else {
            Err(self.missing("total_num_steps"))
        }
    }

    fn per_group(&self, name: &str) -> Result<PerGroup> {
        match self.keys.value(&path(name)) {
            Some(Value::Array(each)) => {
                Ok(PerGroup::Each(each.iter().filter_map(Value::as_f64).collect()))
            }
            Some(_) => Ok(PerGroup::All(self.number(name))),
            None => Err(self.missing(name)),
        }
    }

    fn number(&self, name: &str) -> f64 {
        self.keys.number(&path(name))
    }

    fn missing(&self, name: &str) -> Error {
        let problem =
            format!("{} has no default for {}; set it to a number", self.name, path(name));
        self.keys.error("scheduler.type", problem)
    }
}

fn path(name: &str) -> String {
    format!("scheduler.params.{name}")
}
