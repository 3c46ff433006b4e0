//! The names and shapes of a model's parameters: from a count, from its files, or from its config.

use std::env::var_os;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use zeroshard::pretrained::{self, INDEX, SINGLE};

/// Keeps every count of bytes within `usize`.
const MOST_PARAMS: f64 = 1e14;
const MOST_LAYERS: usize = 10_000;
const HEAD: &str = "lm_head.weight";

pub type Shapes = Vec<(String, Vec<usize>)>;

/// Reads `7500000000`, `7,500,000,000`, `7.5e9` or `7.5B`.
pub fn parse_count(text: &str) -> Result<usize, String> {
    let text = text.trim().to_lowercase();
    let mut groups = text.split([',', '_']);
    let is_grouped = groups.next().is_some() && groups.all(|group| group.len() == 3);
    let digits = if is_grouped { text.replace([',', '_'], "") } else { text };
    let suffixes = [('k', 1e3), ('m', 1e6), ('b', 1e9), ('g', 1e9), ('t', 1e12)];
    let scaled = suffixes.iter().find_map(|&(end, size)| Some((digits.strip_suffix(end)?, size)));
    let (number, size) = scaled.unwrap_or((&digits, 1.0));
    let count = number.trim().parse::<f64>().map(|number| number * size).ok();
    // 7.5 is more likely a missing suffix than eight parameters.
    let count = count.filter(|count| size > 1.0 || count.fract() == 0.0);
    match count.filter(|count| (1.0..=MOST_PARAMS).contains(count)) {
        Some(count) => Ok(count.round() as usize),
        None => Err("give a count from 1 to 100T, such as 7.5e9 or 7.5B".into()),
    }
}

/// A hundred equal units, or as many as keep each between the sizes at which the engine cuts.
pub fn of_count(count: usize) -> Shapes {
    let units = (count >> 20).clamp(1, 100).max(count.div_ceil(1 << 28));
    let len = |unit: usize| count / units + usize::from(unit < count % units);
    (0..units).map(|unit| (format!("layers.{unit}.weight"), vec![len(unit)])).collect()
}

pub fn of_model(model: &Path) -> Result<Shapes> {
    let folder = if model.exists() { model.to_owned() } else { in_cache(model)? };
    let path = folder.join("config.json");
    let config = match path.is_file() {
        true => {
            let bytes = std::fs::read(&path);
            let bytes = bytes.with_context(|| format!("can't read {}", path.display()))?;
            serde_json::from_str(&zeroshard::text::decode(&bytes))
                .with_context(|| format!("{} is not JSON; download it again", path.display()))?
        }
        false => Value::Null,
    };
    let has_weights = folder.join(SINGLE).exists() || folder.join(INDEX).exists();
    let shapes = if !has_weights && config["model_type"] == "llama" {
        of_llama(&config).with_context(|| path.display().to_string())?
    } else {
        stored(&folder, &config)?
    };
    let sizes = shapes.iter().map(|(_, shape)| shape.iter().map(|&n| n as f64).product::<f64>());
    ensure!(
        (1.0..=MOST_PARAMS).contains(&sizes.sum::<f64>()),
        "{} must have from 1 to 100T float parameters; choose an unquantized model",
        model.display()
    );
    Ok(shapes)
}

fn stored(folder: &Path, config: &Value) -> Result<Shapes> {
    let mut tensors = pretrained::tensors(folder)?;
    let (count, tied) = (tensors.len(), config["tie_word_embeddings"] == true);
    // The names of all float formats, and of no others, have this letter.
    tensors.retain(|_, tensor| tensor.dtype.to_string().contains('F'));
    ensure!(
        tensors.len() == count || config["quantization_config"].is_null(),
        "{} is quantized, which hides its shapes; give the unquantized model, with --qlora RANK \
         for a 4-bit base",
        folder.display()
    );
    // A tied weight may be stored under both of its names.
    if let Some(head) = tensors.remove(HEAD)
        && !(tied && tensors.values().any(|tensor| tensor.shape == head.shape))
    {
        tensors.insert(HEAD.into(), head);
    }
    let mut shapes: Shapes = tensors.into_iter().map(|(name, found)| (name, found.shape)).collect();
    // Files list tensors by name, but a model's head comes last.
    shapes.sort_by_key(|(name, _)| name == HEAD);
    Ok(shapes)
}

/// The shapes of a Llama whose weights have not been downloaded.
fn of_llama(config: &Value) -> Result<Shapes> {
    let size = |key: &str, default: Option<usize>| {
        let given = &config[key];
        let size = if given.is_null() { default } else { given.as_u64().map(|n| n as usize) };
        let most = if key == "num_hidden_layers" { MOST_LAYERS } else { 1 << 24 };
        size.filter(|size| (1..=most).contains(size))
            .with_context(|| format!("{key} must be from 1 to {most}; use the model's own file"))
    };
    let (hidden, heads) = (size("hidden_size", None)?, size("num_attention_heads", None)?);
    let (inner, vocab) = (size("intermediate_size", None)?, size("vocab_size", None)?);
    let head = size("head_dim", Some(hidden / heads))?;
    let (queries, keys) = (heads * head, size("num_key_value_heads", Some(heads))? * head);
    let linears = [
        ("self_attn.q_proj", [queries, hidden], "attention_bias"),
        ("self_attn.k_proj", [keys, hidden], "attention_bias"),
        ("self_attn.v_proj", [keys, hidden], "attention_bias"),
        ("self_attn.o_proj", [hidden, queries], "attention_bias"),
        ("mlp.gate_proj", [inner, hidden], "mlp_bias"),
        ("mlp.up_proj", [inner, hidden], "mlp_bias"),
        ("mlp.down_proj", [hidden, inner], "mlp_bias"),
    ];
    let mut shapes = vec![("model.embed_tokens.weight".into(), vec![vocab, hidden])];
    for layer in 0..size("num_hidden_layers", None)? {
        let name = |part: &str, kind: &str| format!("model.layers.{layer}.{part}.{kind}");
        for (part, shape, bias) in linears {
            shapes.push((name(part, "weight"), shape.into()));
            shapes.extend((config[bias] == true).then(|| (name(part, "bias"), vec![shape[0]])));
        }
        let norms = ["input_layernorm", "post_attention_layernorm"];
        shapes.extend(norms.map(|part| (name(part, "weight"), vec![hidden])));
    }
    shapes.push(("model.norm.weight".into(), vec![hidden]));
    shapes.extend(
        (config["tie_word_embeddings"] != true).then(|| (HEAD.into(), vec![vocab, hidden])),
    );
    Ok(shapes)
}

/// The folder of a hub name's main revision, in Hugging Face's cache.
fn in_cache(model: &Path) -> Result<PathBuf> {
    let places = [
        ("HF_HUB_CACHE", ""),
        ("HF_HOME", "hub"),
        ("XDG_CACHE_HOME", "huggingface/hub"),
        ("HOME", ".cache/huggingface/hub"),
    ];
    let cache = places.iter().find_map(|(name, rest)| Some(Path::new(&var_os(name)?).join(rest)));
    let name = model.display().to_string();
    let repository = cache.unwrap_or_default().join(format!("models--{}", name.replace('/', "--")));
    let Ok(revision) = std::fs::read_to_string(repository.join("refs/main")) else {
        bail!(
            "--model {name} is neither a folder nor in the Hugging Face cache; run `hf download \
             {name}` (for a Llama, its config.json is enough), or give --params"
        );
    };
    Ok(repository.join("snapshots").join(revision.trim()))
}
