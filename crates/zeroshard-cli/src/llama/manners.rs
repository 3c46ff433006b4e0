//! What a model's side files say of its use: special tokens, the chat template, and when to stop.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::Value;

use super::files::{CHAT_TEMPLATE, GENERATION_CONFIG, SPECIAL_TOKENS, TOKENIZER_CONFIG};
use super::hub::CONFIG;
use super::json::{self, Object};
use super::template::Template;

/// The built-in model has none of these.
#[derive(Default)]
pub struct Manners {
    /// The special tokens by name, such as `eos_token`.
    tokens: BTreeMap<String, String>,
    template: Option<String>,
    /// The tokens that end a generation.
    pub stops: Vec<u32>,
    pub repetition_penalty: Option<f64>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum OneOrMany<One, Each> {
    One(One),
    Many(Vec<Each>),
}

#[derive(Deserialize)]
struct Named {
    name: String,
    template: String,
}

impl Manners {
    /// Each file is taken from the first of `folders` that has it.
    pub fn read(folders: &[&Path]) -> Result<Self> {
        let find =
            |name| folders.iter().map(|folder| folder.join(name)).find(|path| path.is_file());
        let object = |name| find(name).map(|path| json::read(&path)).transpose();
        let (settings, old) =
            (object(TOKENIZER_CONFIG)?.unwrap_or_default(), object(SPECIAL_TOKENS)?);
        let mut tokens = BTreeMap::new();
        for json in old.iter().chain([&settings]) {
            for name in ["bos_token", "eos_token", "pad_token", "unk_token"] {
                let token: Value = json.get(name, "a token")?.unwrap_or_default();
                let text = token.as_str().or(token["content"].as_str());
                tokens.extend(text.map(|text| (name.to_owned(), text.to_owned())));
            }
        }
        let inline = settings.get::<OneOrMany<String, Named>>("chat_template", "a template");
        let template = match (find(CHAT_TEMPLATE), inline.context(TOKENIZER_CONFIG)?) {
            (Some(path), _) => Some(json::read_text(&path)?),
            (None, Some(OneOrMany::One(template))) => Some(template),
            (None, Some(OneOrMany::Many(all))) => {
                all.into_iter().find(|each| each.name == "default").map(|each| each.template)
            }
            (None, None) => None,
        };
        let generation: Object = object(GENERATION_CONFIG)?.or(object(CONFIG)?).unwrap_or_default();
        let stops = match generation.get("eos_token_id", "a token or a list of them")? {
            Some(OneOrMany::One(token)) => vec![token],
            Some(OneOrMany::Many(tokens)) => tokens,
            None => Vec::new(),
        };
        let repetition_penalty = generation.positive("repetition_penalty")?;
        Ok(Self { tokens, template, stops, repetition_penalty })
    }

    /// The text that ends a text.
    pub fn end(&self) -> &str {
        self.tokens.get("eos_token").map_or("", String::as_str)
    }

    /// Fails only if there is one that can't be read.
    pub fn template(&self) -> Result<Option<Template>> {
        self.template.as_ref().map(|source| Template::new(source, &self.tokens)).transpose()
    }
}
