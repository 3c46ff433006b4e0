//! Loss scaling, and the decision that skipped steps have gone on too long.

use serde::{Deserialize, Serialize};

use crate::config::LossScale;

/// The loss scaler's state. It changes alike on every rank.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scaler {
    /// The factor of the next backward.
    pub scale: f64,
    /// The overflows since the hysteresis was last restored.
    overflows: u32,
    /// The clean steps since the last overflow.
    clean: u64,
    /// The steps skipped since the last clean one that a lower scale could not have saved.
    incurable: u32,
}

/// Why training can't go on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Stuck {
    /// Gradients overflow at the lowest scale.
    LowestScale,
    /// The limit of skips that the scale can't cure is reached.
    Incurable,
}

impl Scaler {
    pub(crate) fn new(policy: LossScale) -> Self {
        let (LossScale::Static(scale) | LossScale::Dynamic { initial: scale, .. }) = policy;
        Self { scale, overflows: 0, clean: 0, incurable: 0 }
    }

    /// Records a step whose gradients were finite.
    pub(crate) fn applied(&mut self, policy: LossScale) {
        if let LossScale::Dynamic { window, consecutive_hysteresis, .. } = policy {
            let grows = self.clean > 0 && self.clean.is_multiple_of(window);
            if grows {
                self.scale *= 2.0;
            }
            if grows || consecutive_hysteresis {
                self.overflows = 0;
            }
        }
        self.clean = self.clean.saturating_add(1);
        self.incurable = 0;
    }

    /// Records a skipped step. `limit` is the number of incurable skips that ends training.
    pub(crate) fn skipped(
        &mut self,
        policy: LossScale,
        loss_finite: bool,
        limit: u32,
    ) -> Result<(), Stuck> {
        self.clean = 0;
        let mut curable = false;
        if let LossScale::Dynamic { hysteresis, min, .. } = policy {
            self.overflows = self.overflows.saturating_add(1);
            if self.overflows >= hysteresis {
                if self.scale <= min {
                    return Err(Stuck::LowestScale);
                }
                self.scale = (self.scale / 2.0).max(min);
            }
            curable = loss_finite;
        }
        self.incurable = self.incurable.saturating_add(u32::from(!curable));
        if self.incurable >= limit { Err(Stuck::Incurable) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The scale after each step of `steps`, where `!` is an overflow.
    fn scales(consecutive_hysteresis: bool, steps: &str) -> Result<Vec<f64>, Stuck> {
        let policy = LossScale::Dynamic {
            initial: 8.0,
            window: 2,
            hysteresis: 2,
            consecutive_hysteresis,
            min: 2.0,
        };
        let mut scaler = Scaler::new(policy);
        let step = |step| {
            match step {
                '!' => scaler.skipped(policy, true, 1)?,
                _ => scaler.applied(policy),
            }
            Ok(scaler.scale)
        };
        steps.chars().map(step).collect()
    }

    #[test]
    fn the_scale_doubles_after_a_window_of_clean_steps() {
        assert_eq!(scales(false, "....."), Ok(vec![8.0, 8.0, 16.0, 16.0, 32.0]));
    }

    #[test]
    fn hysteresis_forgives_one_overflow_until_it_is_restored() {
        assert_eq!(scales(false, "!.!!"), Ok(vec![8.0, 8.0, 4.0, 2.0]));
        assert_eq!(scales(false, "!...!"), Ok(vec![8.0, 8.0, 8.0, 16.0, 16.0]));
        assert_eq!(scales(true, "!.!!"), Ok(vec![8.0, 8.0, 8.0, 4.0]));
    }

    #[test]
    fn an_overflow_at_the_lowest_scale_ends_training() {
        assert_eq!(scales(false, "!!!!"), Err(Stuck::LowestScale));
    }

    #[test]
    fn a_fixed_scale_allows_a_limited_run_of_skips() {
        let policy = LossScale::Static(4.0);
        let mut scaler = Scaler::new(policy);
        assert_eq!(scaler.skipped(policy, true, 2), Ok(()));
        scaler.applied(policy);
        assert_eq!(scaler.skipped(policy, true, 2), Ok(()));
        assert_eq!(scaler.skipped(policy, true, 2), Err(Stuck::Incurable));
        assert_eq!(scaler.scale, 4.0);
    }
}
