//! Bad input gets one line that names the cause, and a non-zero exit.

use std::fs;

use safetensors::Dtype;
use serde_json::json;

use crate::support::{BINARY, Sandbox};
use crate::tiny_model::TinyModel;

const WITH_MODEL: &str = "text.txt --seq-len 8 --model model";

#[test]
fn bad_text() {
    let sandbox = Sandbox::new();
    sandbox.refuses("absent.txt", "absent.txt does not exist");
    for (contents, cause) in [
        (&b""[..], "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (&[b'a'; 64], "too short: it has 64 tokens, and a sequence needs 65"),
        (b"\x1f\x8b\x08\0\0\0\0\0\0\x03\xcb\x48\xcd\xc9", "is binary"),
    ] {
        sandbox.write("bad", contents);
        sandbox.refuses("bad", cause);
    }
    sandbox.write("folder/.hidden", "text");
    sandbox.refuses("folder", "has no text files");
}

#[test]
fn bad_flags() {
    let sandbox = Sandbox::new();
    for (flags, cause) in [
        ("--ranks 0", "--ranks must be from 1"),
        ("--ranks 100000", "--ranks must be from 1"),
        ("--ranks -1", "--ranks"),
        ("--stage 4", "--stage"),
        ("--steps 0", "--steps"),
        ("--seq-len 0", "--seq-len must be from 1"),
        ("--seq-len 100000", "--seq-len must be from 1"),
        ("--out text.txt", "--out must be a writable folder"),
        ("--model text.txt", "is a file"),
        ("--model ./absent", "neither a folder nor a hub name"),
        ("--model owner/absent", "HF_HUB_OFFLINE"),
        ("--step 3", "--steps"),
    ] {
        sandbox.refuses(&format!("text.txt {flags}"), cause);
    }
}

#[test]
fn bad_configs() {
    let sandbox = Sandbox::new();
    sandbox.refuses("text.txt --config ds.json", "ds.json");
    for (config, cause) in [
        (r#"{"zero_optimization": {"#, "ds.json"),
        (r#"{"zero_optimization": {"stage": 7}}"#, "stage"),
        (r#"{"train_batch_size": 3}"#, "train_batch_size"),
        (r#"{"train_micro_batch_size_per_gpu": 1000000}"#, "over the limit"),
        (r#"{"optimizer": {"type": "RMSprop"}}"#, "RMSprop"),
        (r#"{"scheduler": {"type": "StepLR"}}"#, "StepLR"),
        (r#"{"zeroshard": {"transport": "torch"}}"#, "torch"),
    ] {
        sandbox.write("ds.json", config);
        sandbox.refuses("text.txt --config ds.json", cause);
    }
}

#[test]
fn models_that_are_unsupported_or_contradict_themselves() {
    type Change = fn(&mut TinyModel);
    let changes: [(Change, &str); 8] = [
        (
            |model| model.config = json!({"model_type": "gpt2", "n_embd": 8}),
            "unsupported architecture \"gpt2\"",
        ),
        (|model| model.config["hidden_size"] = 16.into(), "has shape [40, 12], not [40, 16]"),
        (|model| model.config["num_hidden_layers"] = 3.into(), "lack model.layers.2."),
        (|model| model.config["num_hidden_layers"] = 1.into(), "no place for model.layers.1."),
        (|model| model.add("lm_head.weight", &[40, 12]), "tie_word_embeddings"),
        (|model| model.dtype = Dtype::I32, "is I32"),
        (|model| model.tokenizer["model"]["vocab"]["rank"] = 40.into(), "gives token 40"),
        (|model| model.tokenizer = json!({}), "not a tokenizer"),
    ];
    for (change, cause) in changes {
        let (sandbox, mut model) = (Sandbox::new(), TinyModel::plain());
        change(&mut model);
        model.write(&sandbox, "model");
        sandbox.refuses(WITH_MODEL, cause);
    }
}

#[test]
fn truncated_and_missing_files() {
    let sandbox = Sandbox::new();
    for shards in [2, 1] {
        TinyModel { shards, ..TinyModel::plain() }.write(&sandbox, "model");
        for entry in fs::read_dir(sandbox.path("model")).unwrap() {
            let path = entry.unwrap().path();
            let (name, whole) =
                (path.file_name().unwrap().to_str().unwrap(), fs::read(&path).unwrap());
            for length in [whole.len() - 1, 20, 0] {
                fs::write(&path, &whole[..length]).unwrap();
                sandbox.refuses(WITH_MODEL, name);
            }
            fs::remove_file(&path).unwrap();
            sandbox.refuses(WITH_MODEL, name);
            fs::write(&path, whole).unwrap();
        }
        fs::remove_dir_all(sandbox.path("model")).unwrap();
    }
}

#[test]
fn an_index_cannot_point_outside_its_folder() {
    let sandbox = Sandbox::new();
    TinyModel::plain().write(&sandbox, "other");
    TinyModel { shards: 2, ..TinyModel::plain() }.write(&sandbox, "model");
    sandbox.write(
        "model/model.safetensors.index.json",
        r#"{"weight_map": {"a": "../other/model.safetensors"}}"#,
    );
    sandbox.refuses(WITH_MODEL, "same folder");
}

#[test]
fn an_error_that_every_rank_meets_is_printed_once() {
    let (sandbox, mut model) = (Sandbox::new(), TinyModel::plain());
    model.tensors.get_mut("model.norm.weight").unwrap().1[0] = f32::NAN;
    model.write(&sandbox, "model");
    let diverging = sandbox.command(&format!("train {WITH_MODEL} --ranks 3 --steps 1000"));
    let mut launched = sandbox.command("launch --ranks 3 --");
    launched.args([BINARY, "train", "absent.txt"]);
    for (mut command, cause) in [(diverging, "model."), (launched, "absent.txt")] {
        let output = command.output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        let errors: Vec<_> = stderr.lines().filter(|line| line.starts_with("error: ")).collect();
        assert!(
            !output.status.success() && matches!(errors[..], [line] if line.contains(cause)),
            "{stderr}"
        );
    }
}
