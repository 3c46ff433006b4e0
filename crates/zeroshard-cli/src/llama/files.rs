//! The files that go with a model's weights, so that transformers can open it.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::{Map, json};

use super::LlamaConfig;
use super::hub::{CONFIG, TOKENIZER};

pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub const GENERATION_CONFIG: &str = "generation_config.json";
pub const CHAT_TEMPLATE: &str = "chat_template.jinja";

/// What a model may have besides its config and tokenizer.
pub const OPTIONAL: [&str; 5] =
    [TOKENIZER_CONFIG, SPECIAL_TOKENS, GENERATION_CONFIG, CHAT_TEMPLATE, "tokenizer.model"];

/// Contents by file name.
pub type Files = BTreeMap<String, Vec<u8>>;

/// Those of the model in `folder`.
pub fn read(folder: &Path) -> Result<Files> {
    let optional = OPTIONAL.into_iter().filter(|name| folder.join(name).is_file());
    let read = |name: &str| {
        let path = folder.join(name);
        let bytes =
            std::fs::read(&path).with_context(|| format!("can't read {}", path.display()))?;
        // transformers reads only plain UTF-8.
        let is_text = name != "tokenizer.model";
        Ok((name.to_owned(), if is_text { zeroshard::text::decode(&bytes).into() } else { bytes }))
    };
    [CONFIG, TOKENIZER].into_iter().chain(optional).map(read).collect()
}

/// Those of the built-in model.
pub fn byte_level() -> Files {
    let llama = LlamaConfig::BYTE_LEVEL;
    let config = json!({
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": llama.vocab,
        "hidden_size": llama.hidden, "intermediate_size": llama.intermediate,
        "num_hidden_layers": llama.layers, "num_attention_heads": llama.heads,
        "num_key_value_heads": llama.kv_heads, "head_dim": llama.head_dim,
        "max_position_embeddings": llama.max_positions, "rms_norm_eps": llama.norm_eps,
        "tie_word_embeddings": llama.tied, "bos_token_id": null, "eos_token_id": null,
    });
    // A byte-level vocabulary spells a printable byte as itself, and the others from U+0100 on.
    let mut stand_ins = '\u{100}'..;
    let vocab = (0..=255_u8).filter_map(|byte| {
        let is_printable = matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..);
        let letter = if is_printable { char::from(byte) } else { stand_ins.next()? };
        Some((letter.to_string(), byte.into()))
    });
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let model = json!({"type": "BPE", "vocab": vocab.collect::<Map<_, _>>(), "merges": []});
    let tokenizer = json!({"version": "1.0", "added_tokens": [], "pre_tokenizer": bytes, "decoder": bytes, "model": model});
    let class = json!({"tokenizer_class": "PreTrainedTokenizerFast"});
    let files = [(CONFIG, config), (TOKENIZER, tokenizer), (TOKENIZER_CONFIG, class)];
    files.map(|(name, value)| (name.to_owned(), format!("{value:#}\n").into_bytes())).into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::llama::Tokenizer;

    #[test]
    fn the_built_in_models_files_describe_it() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(name);
        byte_level().iter().for_each(|(name, bytes)| std::fs::write(path(name), bytes).unwrap());
        assert_eq!(LlamaConfig::from_file(&path(CONFIG)).unwrap(), LlamaConfig::BYTE_LEVEL);
        let text: String = ('\0'..'\u{900}').collect();
        let tokens = Tokenizer::from_file(&path(TOKENIZER)).unwrap().encode(&text).unwrap();
        assert_eq!(tokens, Tokenizer::Bytes.encode(&text).unwrap());
    }
}
