//! The architectures that one model with options covers, and what their configs leave unsaid.

use anyhow::{Context, Result, bail, ensure};

use super::json::Object;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
    SmolLM3,
}

/// How one layer attends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reach {
    /// The most tokens that one sees, itself included.
    pub window: Option<usize>,
    pub is_rotary: bool,
}

impl Reach {
    pub const FULL: Self = Self { window: None, is_rotary: true };
}

impl Family {
    const ALL: [Self; 5] = [Self::Llama, Self::Mistral, Self::Qwen2, Self::Qwen3, Self::SmolLM3];

    pub fn of(json: &Object) -> Result<Self> {
        const REMEDY: &str = "choose a Llama, Mistral, Qwen2, Qwen3 or SmolLM3 for causal language \
                              modelling, such as HuggingFaceTB/SmolLM2-135M";
        let find = |name: &str, suffix: &str| {
            Self::ALL.into_iter().find(|own| format!("{own:?}{suffix}").eq_ignore_ascii_case(name))
        };
        let of_class = |class: &String| find(class, "ForCausalLM");
        let classes: Vec<String> =
            json.get("architectures", "a list of names")?.unwrap_or_default();
        let other = classes.iter().find(|class| of_class(class).is_none());
        match (other, json.get::<String>("model_type", "a name")?) {
            (Some(class), Some(name)) => {
                bail!("unsupported architecture {class} ({name}); {REMEDY}")
            }
            (Some(class), None) => bail!("unsupported architecture {class}; {REMEDY}"),
            (None, Some(name)) => find(&name, "")
                .with_context(|| format!("unsupported architecture {name:?}; {REMEDY}")),
            (None, None) => classes
                .iter()
                .find_map(of_class)
                .context(format!("model_type is missing; {REMEDY}")),
        }
    }

    /// What transformers takes for an absent size, if that doesn't follow from the others.
    pub fn default_size(self, key: &str) -> Option<usize> {
        match (key, self) {
            ("num_key_value_heads", Self::Mistral) => Some(8),
            ("num_key_value_heads", Self::Qwen2 | Self::Qwen3) => Some(32),
            ("num_key_value_heads", Self::SmolLM3) => Some(4),
            ("head_dim", Self::Qwen3) => Some(128),
            ("max_position_embeddings", Self::Llama) => Some(2048),
            ("max_position_embeddings", Self::Mistral) => Some(131_072),
            ("max_position_embeddings", _) => Some(32_768),
            ("sliding_window", Self::Mistral | Self::Qwen2 | Self::Qwen3) => Some(4096),
            _ => None,
        }
    }

    pub fn reaches(self, json: &Object, layers: usize) -> Result<Vec<Reach>> {
        let number = |key: &str| json.get::<usize>(key, "a whole number");
        let window = match json.has("sliding_window") {
            true => number("sliding_window")?,
            false => self.default_size("sliding_window"),
        };
        let slides = json.get("use_sliding_window", "true or false")?.unwrap_or(false);
        let kinds: Option<Vec<String>> = json.get("layer_types", "a list of names")?;
        let rotary: Option<Vec<u8>> = json.get("no_rope_layers", "a list of 0s and 1s")?;
        let (first, every) = (number("max_window_layers")?, number("no_rope_layer_interval")?);
        let reach = |layer: usize| {
            let short = |key| format!("{key} must have an entry for each of the {layers} layers");
            let is_rotary = match (self, &rotary) {
                (Self::SmolLM3, Some(all)) => {
                    *all.get(layer).context(short("no_rope_layers"))? != 0
                }
                (Self::SmolLM3, None) => !(layer + 1).is_multiple_of(every.unwrap_or(4)),
                _ => true,
            };
            let has_window = match (self, &kinds) {
                (Self::Llama, _) => false,
                (Self::Mistral, _) => true,
                (_, Some(kinds)) => match &**kinds.get(layer).context(short("layer_types"))? {
                    "full_attention" => false,
                    "sliding_attention" => slides || self == Self::SmolLM3,
                    other => bail!("unsupported layer type {other:?}; choose another model"),
                },
                (Self::SmolLM3, None) => slides && !is_rotary,
                (_, None) => slides && layer >= first.unwrap_or(28),
            };
            let window = window.filter(|_| has_window);
            ensure!(window != Some(0), "sliding_window must be above 0, or null");
            Ok(Reach { window, is_rotary })
        };
        (0..layers).map(reach).collect()
    }
}
