//! Reads the `optimizer` section.

use serde_json::{Map, Value};
use zeroshard_kernels::{Hyper, Method, Rule, Scaling};

use super::entries::Entries;
use super::keys::OPTIMIZERS;
use super::settings::Choice;
use crate::error::Result;

pub const WEIGHT_DECAY: &str = "optimizer.params.weight_decay";
pub const BETAS: &str = "optimizer.params.betas";

/// The built-in optimizer that `name` means. `FusedAdam` and `DeepSpeedCPUAdam` are Adam.
pub fn built_in(name: &str) -> Option<&'static str> {
    let name = plain(name);
    OPTIMIZERS.iter().copied().find(|known| known.eq_ignore_ascii_case(&name))
}

pub fn resolve(keys: &Entries) -> Result<Option<Choice<Hyper>>> {
    let Some(name) = keys.type_of("optimizer")? else { return Ok(None) };
    if let Some(exact) = match plain(&name).as_str() {
        "onebitadam" | "zerooneadam" => Some("Adam"),
        "onebitlamb" => Some("Lamb"),
        _ => None,
    } {
        let problem = format!(
            "optimizer.type {name:?} is not supported, as it compresses gradients to 1 bit; use \
             \"{exact}\""
        );
        return Err(keys.error("optimizer.type", problem));
    }
    let Some(built_in) = built_in(&name) else {
        return Ok(Some(Choice::Torch { name, params: keys.torch_params("optimizer") }));
    };
    let lr = if built_in == "Muon" {
        half_rate(keys, "muon_lr", 0.02)
    } else {
        keys.number(&path("lr"))
    };
    let weight_decay = weight_decay(keys);
    let hyper = Hyper { lr, weight_decay, rule: rule(keys, built_in)? };
    if keys.flag(&path("amsgrad")) || keys.flag(&path("maximize")) {
        return torch_twin(keys, &hyper).map(Some);
    }
    Ok(Some(Choice::BuiltIn(hyper)))
}

/// The Adam that goes with the config's Muon.
pub fn beside_muon(keys: &Entries) -> Option<Hyper> {
    let (eps, decoupled) = (keys.number(&path("eps")), is_decoupled_adam(keys));
    let rule = Rule::Adam { betas: betas(keys), eps, decoupled, bias_correction: true };
    let (lr, weight_decay) = (half_rate(keys, "adam_lr", 3e-4), weight_decay(keys));
    keys.types.contains(&"Muon").then_some(Hyper { lr, weight_decay, rule })
}

/// The rate of Muon or of its Adam: its `own` key, or else the one for both.
fn half_rate(keys: &Entries, own: &str, default: f64) -> f64 {
    [own, "lr"].iter().find_map(|key| keys.value(&path(key))?.as_f64()).unwrap_or(default)
}

fn muon(keys: &Entries) -> Result<Rule> {
    let word = |name| keys.text(&path(name)).unwrap_or_default();
    let coefficients = path("ns_coefficients");
    let given = keys.value(&coefficients).and_then(|list| serde_json::from_value(list).ok());
    Ok(Rule::Muon {
        momentum: keys.number(&path("momentum")),
        nesterov: keys.flag(&path("nesterov")),
        ns_steps: keys.number(&path("ns_steps")),
        ns_coefficients: given.ok_or_else(|| {
            keys.error(&coefficients, format!("{coefficients} must be three numbers"))
        })?,
        eps: 1e-7,
        adjust_lr_fn: match &*word("adjust_lr_fn") {
            "match_rms_adamw" => Scaling::MatchRmsAdamw,
            "spectral_unclamped" => Scaling::SpectralUnclamped,
            _ => Scaling::Original,
        },
        ns_method: if word("ns_method") == "standard" { Method::Standard } else { Method::Gram },
    })
}

pub fn weight_decay(keys: &Entries) -> f64 {
    let torch_adamw =
        keys.flag(&path("torch_adam")) && !keys.types.contains(&"Muon") && is_decoupled_adam(keys);
    if torch_adamw && keys.given(WEIGHT_DECAY).is_none() { 0.01 } else { keys.number(WEIGHT_DECAY) }
}

pub fn betas(keys: &Entries) -> [f64; 2] {
    let [given, default] = [keys.value(BETAS), keys.default(BETAS)].map(Option::unwrap_or_default);
    [0, 1].map(|i| given[i].as_f64().or(default[i].as_f64()).unwrap_or_default())
}

fn rule(keys: &Entries, name: &str) -> Result<Rule> {
    let (number, flag) = (|name| keys.number(&path(name)), |name| keys.flag(&path(name)));
    let (betas, eps, bias_correction) = (betas(keys), number("eps"), flag("bias_correction"));
    Ok(match name {
        "SGD" => {
            let (momentum, dampening) = (number("momentum"), number("dampening"));
            let nesterov = flag("nesterov");
            if nesterov && (momentum == 0.0 || dampening != 0.0) {
                let problem = format!(
                    "optimizer.params.nesterov is true with momentum {momentum} and dampening \
                     {dampening}; set momentum above 0 and dampening to 0"
                );
                return Err(keys.error(&path("nesterov"), problem));
            }
            Rule::Sgd { momentum, dampening, nesterov }
        }
        "Adagrad" => Rule::Adagrad {
            eps,
            lr_decay: number("lr_decay"),
            initial_accumulator: number("initial_accumulator_value"),
        },
        "Muon" => muon(keys)?,
        "Lion" => Rule::Lion { betas },
        "Lamb" => {
            let (min_coeff, max_coeff) = (number("min_coeff"), number("max_coeff"));
            if min_coeff > max_coeff {
                let problem = format!(
                    "optimizer.params.min_coeff {min_coeff} is above max_coeff {max_coeff}; lower \
                     the one or raise the other"
                );
                return Err(keys.error("optimizer.params", problem));
            }
            let eps_inside_sqrt = flag("eps_inside_sqrt");
            Rule::Lamb { betas, eps, bias_correction, eps_inside_sqrt, min_coeff, max_coeff }
        }
        _ => Rule::Adam { betas, eps, decoupled: is_decoupled_adam(keys), bias_correction },
    })
}

/// PyTorch's class for `hyper`, with every value spelled out because its defaults differ.
fn torch_twin(keys: &Entries, hyper: &Hyper) -> Result<Choice<Hyper>> {
    let mut params = Map::new();
    params.insert("weight_decay".into(), hyper.weight_decay.into());
    let names: &[&str] = match hyper.rule {
        Rule::Adam { bias_correction: false, .. } => {
            let problem = "optimizer.params.bias_correction can't be false with amsgrad or \
                           maximize, which run PyTorch's Adam; remove one of them";
            return Err(keys.error(&path("bias_correction"), problem));
        }
        Rule::Adam { betas, .. } => {
            params.insert("betas".into(), Value::from(betas.to_vec()));
            &["eps", "amsgrad"]
        }
        Rule::Sgd { .. } => &["momentum", "dampening", "nesterov"],
        _ => &["eps", "lr_decay", "initial_accumulator_value"],
    };
    for &name in names.iter().chain(&["lr", "maximize"]) {
        params.extend(keys.value(&path(name)).map(|value| (name.into(), value)));
    }
    Ok(Choice::Torch { name: hyper.rule.name().into(), params })
}

fn is_decoupled_adam(keys: &Entries) -> bool {
    keys.types.contains(&"AdamW") || keys.flag(&path("adam_w_mode"))
}

/// An optimizer's name in lower case, without the prefixes that only say where it runs.
fn plain(name: &str) -> String {
    let name = name.trim().to_ascii_lowercase().replace(['_', '-'], "");
    let prefixes = ["deepspeed", "fused", "cpu"];
    prefixes.iter().fold(name.as_str(), |name, prefix| name.trim_start_matches(prefix)).into()
}

fn path(name: &str) -> String {
    format!("optimizer.params.{name}")
}
