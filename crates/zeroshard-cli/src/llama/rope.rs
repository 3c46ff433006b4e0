//! The frequencies of rotary position embeddings, with the scalings that Llama releases use.

use std::f64::consts::TAU;

use anyhow::{Context, Result, bail, ensure};

use super::json::Object;

/// How fast each pair of a head's features turns with the position.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rope {
    theta: f64,
    scaling: Scaling,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Scaling {
    None,
    /// Every frequency is divided by the factor.
    Linear(f64),
    /// A pair that turns under `low` times in `context` positions is slowed by `factor`, one that
    /// turns over `high` times is kept, and those between are blended.
    Llama3 {
        factor: f64,
        low: f64,
        high: f64,
        context: f64,
    },
}

impl Rope {
    /// No scaling.
    pub const fn plain(theta: f64) -> Self {
        Self { theta, scaling: Scaling::None }
    }

    /// Reads `rope_theta` and `rope_scaling`, or `rope_parameters`, which replaced both in transformers 5.
    pub fn from_json(config: &Object, usual_theta: f64) -> Result<Self> {
        let old: Option<Object> = config.get("rope_scaling", "an object")?;
        let section = old.or(config.get("rope_parameters", "an object")?).unwrap_or_default();
        let optional = |key| anyhow::Ok(section.positive(key)?.or(config.positive(key)?));
        let required =
            |key| optional(key)?.with_context(|| format!("the rope scaling needs {key}"));
        let share = optional("partial_rotary_factor")?.unwrap_or(1.0);
        ensure!(share == 1.0, "unsupported partial_rotary_factor {share}; only 1 is supported");
        let kind: Option<String> =
            section.get("rope_type", "a name")?.or(section.get("type", "a name")?);
        let scaling = match kind.as_deref() {
            None | Some("default") => Scaling::None,
            Some("linear") => Scaling::Linear(required("factor")?),
            Some("llama3") => {
                let (low, high) = (required("low_freq_factor")?, required("high_freq_factor")?);
                ensure!(
                    low < high,
                    "low_freq_factor ({low}) must be below high_freq_factor ({high})"
                );
                let context = required("original_max_position_embeddings")?;
                Scaling::Llama3 { factor: required("factor")?, low, high, context }
            }
            Some(other) => bail!(
                "unsupported rope scaling {other:?}; default, linear and llama3 are supported"
            ),
        };
        Ok(Self { theta: optional("rope_theta")?.unwrap_or(usual_theta), scaling })
    }

    /// Radians per position for pair number `pair` of a head with `head_dim` features.
    pub fn frequency(&self, pair: usize, head_dim: usize) -> f64 {
        let base = self.theta.powf(-2.0 * pair as f64 / head_dim as f64);
        match self.scaling {
            Scaling::None => base,
            Scaling::Linear(factor) => base / factor,
            Scaling::Llama3 { factor, low, high, context } => {
                let kept = ((context * base / TAU - low) / (high - low)).clamp(0.0, 1.0);
                base * (kept + (1.0 - kept) / factor)
            }
        }
    }
}
