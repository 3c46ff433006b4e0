//! Fine-tuning a Hugging Face folder.

use safetensors::Dtype;
use serde_json::json;

use crate::support::{Run, Sandbox, assert_close};
use crate::tiny_model::{TinyModel, text_tokens};

/// Takes plain SGD steps on the text's only window, so that every batch is known.
pub fn fine_tune(sandbox: &Sandbox, model: &str) -> Run {
    let config = json!({"optimizer": {"type": "SGD", "params": {"lr": 0.1}},
        "zero_optimization": {"stage3_param_persistence_threshold": 0}});
    sandbox.write("ds.json", config.to_string());
    let seq_len = text_tokens() - 1;
    sandbox
        .train(&format!("text.txt --model {model} --config ds.json --steps 3 --seq-len {seq_len}"))
}

pub fn results(model: &TinyModel) -> Vec<f64> {
    let sandbox = Sandbox::new();
    model.write(&sandbox, "model");
    fine_tune(&sandbox, "model").results()
}

/// The figures are three losses and three gradient norms from transformers 5.27's `LlamaForCausalLM`
/// and `torch.optim.SGD`, on the same folders.
#[test]
fn training_follows_transformers() {
    let llama3 = json!({"rope_type": "llama3", "rope_theta": 100.0, "factor": 4.0, "low_freq_factor": 1.0,
        "high_freq_factor": 4.0, "original_max_position_embeddings": 32});
    for (options, expected) in [
        (
            json!({"tie_word_embeddings": true}),
            [4.110007, 3.654522, 3.382373, 2.573939, 1.867975, 1.546771],
        ),
        (
            json!({"attention_bias": true, "rope_parameters": llama3}),
            [3.968126, 3.630791, 3.450469, 2.439893, 1.676318, 1.785208],
        ),
        (
            json!({"mlp_bias": true, "rope_theta": 50.0, "rope_scaling": {"type": "linear", "factor": 3.0}}),
            [4.006602, 3.70611, 3.466446, 2.239214, 1.865698, 1.71279],
        ),
    ] {
        assert_close(&results(&TinyModel::with(options))[..6], &expected, 1e-5);
    }
}

#[test]
fn the_defaults_fine_tune_with_the_models_tokenizer() {
    let sandbox = Sandbox::new();
    TinyModel::plain().write(&sandbox, "model");
    let run = sandbox.train(&format!("text.txt --model model --seq-len {}", text_tokens() - 1));
    assert!(
        run.column("loss").is_sorted_by(|a, b| a > b) && run.metrics.len() == 20,
        "{:?}",
        run.metrics
    );
    assert!(run.stdout.contains(&format!("on {} tokens", text_tokens())), "{}", run.stdout);
    assert!(run.stdout.contains("\n  each rank holds one shard"), "no sample in {}", run.stdout);
}

#[test]
fn how_the_weights_are_stored_changes_nothing() {
    let expected = results(&TinyModel::plain());
    for (dtype, shards) in [(Dtype::BF16, 1), (Dtype::F16, 3)] {
        assert_eq!(
            results(&TinyModel { dtype, shards, ..TinyModel::plain() }),
            expected,
            "{dtype}"
        );
    }
    let mut model = TinyModel::plain();
    model.add("model.layers.0.self_attn.rotary_emb.inv_freq", &[4]);
    model
        .tensors
        .insert("lm_head.weight".into(), model.tensors["model.embed_tokens.weight"].clone());
    assert_eq!(results(&model), expected, "a tied weight under both names");
    model.tensors.remove("model.embed_tokens.weight");
    assert_eq!(results(&model), expected, "a tied weight under the head's name");
}

#[test]
fn more_ranks_than_sequences_change_only_the_rounding() {
    let sandbox = Sandbox::new();
    TinyModel::plain().write(&sandbox, "model");
    let train = |ranks| {
        sandbox.train(&format!("text.txt --model model --steps 3 --seq-len 8 --ranks {ranks}"))
    };
    let five = train(5);
    assert_close(&five.results(), &train(1).results(), 1e-5);
    assert!(five.stderr.contains("warning: 5 ranks share 4 sequences"), "{}", five.stderr);
}
