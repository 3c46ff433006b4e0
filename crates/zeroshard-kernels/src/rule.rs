//! The optimizers that have kernels, and their hyperparameters.

use serde::{Deserialize, Serialize};

/// PyTorch's names for the moments of all rules.
pub static MOMENTS: [&str; 4] = ["exp_avg", "exp_avg_sq", "momentum_buffer", "sum"];

/// The hyperparameters of one parameter group.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hyper {
    /// The learning rate.
    pub lr: f64,
    /// Decoupled for Lion, Lamb and decoupled Adam; otherwise added to the gradient.
    pub weight_decay: f64,
    /// The update rule.
    pub rule: Rule,
}

/// An update rule. Fields have the names and meanings that PyTorch or DeepSpeed give them.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Rule {
    /// Adam, or AdamW when `decoupled`.
    Adam { betas: [f64; 2], eps: f64, decoupled: bool, bias_correction: bool },
    /// SGD. The momentum buffer starts as the first gradient.
    Sgd { momentum: f64, dampening: f64, nesterov: bool },
    /// Adagrad.
    Adagrad { eps: f64, lr_decay: f64, initial_accumulator: f64 },
    /// Lion. An element whose blended gradient is exactly zero only decays.
    Lion { betas: [f64; 2] },
    /// Lamb as DeepSpeed computes it: bias correction scales the step, not the trust ratio.
    Lamb {
        betas: [f64; 2],
        eps: f64,
        bias_correction: bool,
        eps_inside_sqrt: bool,
        min_coeff: f64,
        max_coeff: f64,
    },
    /// Muon. Its kernel only advances the momentum, since the update needs whole matrices.
    Muon {
        momentum: f64,
        nesterov: bool,
        ns_steps: f64,
        ns_coefficients: [f64; 3],
        eps: f64,
        adjust_lr_fn: Scaling,
        ns_method: Method,
    },
}

/// The factor of Muon's rate for a matrix, by PyTorch's names.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs)]
pub enum Scaling {
    Original,
    MatchRmsAdamw,
    SpectralUnclamped,
}

/// Whose Newton-Schulz iteration Muon runs. They differ in speed and rounding.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Method {
    /// DeepSpeed's, on the Gram matrix.
    Gram,
    /// DeepSpeed's, on the matrix itself.
    Standard,
    /// PyTorch's, which takes `eps` as the least norm and doesn't add it.
    Torch,
}

impl Rule {
    /// The optimizer's usual name.
    pub fn name(&self) -> &'static str {
        match self {
            Rule::Adam { decoupled: true, .. } => "AdamW",
            Rule::Adam { .. } => "Adam",
            Rule::Sgd { .. } => "SGD",
            Rule::Adagrad { .. } => "Adagrad",
            Rule::Lion { .. } => "Lion",
            Rule::Lamb { .. } => "Lamb",
            Rule::Muon { .. } => "Muon",
        }
    }

    /// The values that the rule keeps for each element.
    pub fn moments(&self) -> &'static [&'static str] {
        match self {
            Rule::Adam { .. } | Rule::Lamb { .. } => &MOMENTS[..2],
            Rule::Sgd { momentum, .. } if *momentum == 0.0 => &[],
            Rule::Sgd { .. } | Rule::Muon { .. } => &MOMENTS[2..3],
            Rule::Adagrad { .. } => &MOMENTS[3..],
            Rule::Lion { .. } => &MOMENTS[..1],
        }
    }
}

impl Hyper {
    /// The rate that multiplies the update on a parameter's step `count`, counted from 1.
    pub fn step_size(&self, count: u64) -> f64 {
        let [first, second] = self.corrections(count);
        match self.rule {
            Rule::Adam { .. } => self.lr / first,
            Rule::Lamb { .. } => self.lr * second.sqrt() / first,
            Rule::Adagrad { lr_decay, .. } => self.lr / (1.0 + (count - 1) as f64 * lr_decay),
            Rule::Sgd { .. } | Rule::Lion { .. } | Rule::Muon { .. } => self.lr,
        }
    }

    /// The bias corrections `1 - beta^count` of both moments, or ones where the rule has none.
    pub fn corrections(&self, count: u64) -> [f64; 2] {
        match self.rule {
            Rule::Adam { betas, bias_correction: true, .. }
            | Rule::Lamb { betas, bias_correction: true, .. } => {
                betas.map(|beta| 1.0 - beta.powf(count as f64))
            }
            _ => [1.0; 2],
        }
    }

    /// Lamb's factor for a parameter, from the norms of its whole weight and whole update.
    pub fn trust_ratio(&self, weight_norm: f64, update_norm: f64) -> f64 {
        match self.rule {
            Rule::Lamb { min_coeff, max_coeff, .. } if weight_norm > 0.0 && update_norm > 0.0 => {
                (weight_norm / update_norm).min(max_coeff).max(min_coeff)
            }
            _ => 1.0,
        }
    }
}
