//! `zeroshard plan`: its arithmetic against ZeRO's formulas, its sources of shapes, and bad input.

use std::fs;
use std::path::Path;
use std::process::Command;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

/// Runs in `folder` with `config`. Gives the output, or the one line of error.
fn plan(folder: &Path, config: &Value, line: &str) -> Result<String, String> {
    fs::write(folder.join("ds.json"), config.to_string()).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_zeroshard"));
    command.args(["plan", "--config", "ds.json"]).args(line.split(' '));
    let output = command.env("HF_HUB_CACHE", folder).current_dir(folder).output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|b| String::from_utf8(b).unwrap());
    assert_eq!(stderr.lines().count(), usize::from(!output.status.success()), "{line}: {stderr}");
    if output.status.success() { Ok(stdout) } else { Err(stderr) }
}

fn json_in(folder: &Path, config: &Value, line: &str) -> Value {
    serde_json::from_str(&plan(folder, config, &format!("{line} --json")).unwrap()).unwrap()
}

fn json_of(config: &Value, line: &str) -> Value {
    json_in(tempfile::tempdir().unwrap().path(), config, line)
}

fn bf16(zero: Value) -> Value {
    json!({"bf16": {"enabled": true}, "optimizer": {"type": "AdamW"}, "zero_optimization": zero})
}

#[track_caller]
fn assert_near(value: &Value, want: f64) {
    assert!((value.as_f64().unwrap() - want).abs() <= 1e-3 * want, "{value} is not {want}");
}

#[test]
fn the_stages_follow_the_papers_formulas_with_fp32_gradients() {
    let all = json_of(&bf16(json!({"stage": 2})), "--ranks 64 --params 7.5B");
    let (model, shard) = (7.5e9, 7.5e9 / 64.0);
    let kept = 2.0 * model + 16.0 * shard;
    for (stage, want) in [18.0 * model, kept, kept, 18.0 * shard + 4.0 * 75e6].iter().enumerate() {
        assert_near(&all["stages"][stage]["device_bytes"], *want);
    }
    assert_eq!((&all["stage"], &all["ranks"]), (&json!(2), &json!(64)));
    assert_eq!(all["device_bytes"], all["stages"][2]["device_bytes"]);
    assert_eq!((&all["host_bytes"], &all["disk_bytes"]), (&json!(0), &json!(0)));
    // Stage 3 sends half as much again.
    assert_near(&all["sent_bytes_per_step"], 4.0 * 63.0 * shard);
    assert_near(&all["stages"][3]["sent_bytes_per_step"], 6.0 * 63.0 * shard);
}

#[test]
fn small_moments_and_muon_count_for_less() {
    let cases = [("AdamW", "bf16", 14.0), ("AdamW", "8bit", 12.125), ("Muon", "fp32", 14.0)];
    for (optimizer, state, bytes) in cases {
        let mut config = bf16(json!({"stage": 0}));
        config["optimizer"]["type"] = json!(optimizer);
        config["zeroshard"] = json!({"optimizer_state": state});
        let all = json_of(&config, "--ranks 2 --params 1B");
        let got = all["device_bytes"].as_f64().unwrap() / 1e9;
        // Muon also needs room for a batch of matrices.
        assert!(
            (0.0..if optimizer == "Muon" { 1.0 } else { 0.01 }).contains(&(got - bytes)),
            "{got}"
        );
    }
}

#[test]
fn offload_moves_bytes_to_the_host_and_the_disk() {
    let nvme = json!({"device": "nvme", "nvme_path": "/nowhere"});
    let zero = json!({"stage": 3, "offload_optimizer": nvme, "offload_param": {"device": "cpu"}});
    let all = json_of(&bf16(zero), "--ranks 4096 --params 405e9 --on gpu");
    let (shard, kinds) = (405e9 / 4096.0, &all["bytes_by_kind"]);
    assert_near(&all["disk_bytes"], 16.0 * shard);
    assert_near(&all["host_bytes"], 2.0 * shard + f64::from(15 << 20));
    assert_near(&kinds["gathered"], 3.0 * 2.0 * 405e9 / 1509.0);
    assert_eq!(all["stages"][0]["disk_bytes"], 0);
}

#[test]
fn the_table_marks_the_configs_stage_and_says_what_it_leaves_out() {
    let (folder, config) =
        (tempfile::tempdir().unwrap(), json!({"zero_optimization": {"stage": 1}}));
    let text = plan(folder.path(), &config, "--ranks 2 --params 1,000,000 --on burn").unwrap();
    for part in ["*     1     12.00 MB", "Activations are not", "Adam's state", "Burn has its own"]
    {
        assert!(text.contains(part), "{part:?} is not in {text}");
    }
}

#[test]
fn a_model_gives_the_same_plan_from_its_weights_and_from_its_config() {
    let (scratch, config) = (tempfile::tempdir().unwrap(), bf16(json!({"stage": 3})));
    let repository = scratch.path().join("models--me--tiny");
    let folder = repository.join("snapshots/abc");
    fs::create_dir_all(&folder).and(fs::create_dir(repository.join("refs"))).unwrap();
    fs::write(repository.join("refs/main"), "abc").unwrap();
    let llama = json!({"model_type": "llama", "hidden_size": 8, "num_attention_heads": 2,
        "num_key_value_heads": 1, "intermediate_size": 16, "vocab_size": 10,
        "num_hidden_layers": 1, "tie_word_embeddings": true});
    fs::write(folder.join("config.json"), llama.to_string()).unwrap();
    let from_config = json_in(scratch.path(), &config, "--ranks 2 --model me/tiny");
    assert_eq!(from_config["params"], 80 + 2 * 64 + 2 * 32 + 3 * 128 + 3 * 8);

    let zeros = [0; 2400];
    let view = |dtype, len: usize| TensorView::new(dtype, vec![len], &zeros[..4 * len]).unwrap();
    let tensors = [("embed", 80), ("lm_head.weight", 80), ("rest", 600)];
    let tensors = tensors.map(|(name, len)| (name, view(Dtype::F32, len)));
    let tensors = tensors.into_iter().chain([("steps", view(Dtype::I32, 5))]);
    fs::write(folder.join("model.safetensors"), safetensors::serialize(tensors, None).unwrap())
        .unwrap();
    let from_weights = json_in(&folder, &config, "--ranks 2 --model .");
    assert_eq!(from_weights["bytes_by_kind"], from_config["bytes_by_kind"]);
}

#[test]
fn adapters_train_on_a_frozen_base_that_may_be_in_4_bits() {
    let (folder, config) = (tempfile::tempdir().unwrap(), bf16(json!({"stage": 0})));
    let mut llama = json!({"model_type": "llama", "hidden_size": 256, "num_attention_heads": 2,
        "intermediate_size": 256, "vocab_size": 64, "num_hidden_layers": 2});
    fs::write(folder.path().join("config.json"), llama.to_string()).unwrap();
    let (matrices, rest, adapters) = (14 * 256 * 256, 2 * 64 * 256 + 5 * 256, 14 * 2 * 8 * 256);
    for (flag, base) in [("--lora", 2 * matrices), ("--qlora", matrices / 2)] {
        let all = json_in(folder.path(), &config, &format!("--ranks 2 --model . {flag} 8"));
        assert_eq!(all["params"], matrices + rest);
        assert_eq!(all["device_bytes"], base + 2 * rest + 18 * adapters);
    }
    llama["quantization_config"] = json!({"quant_method": "bitsandbytes"});
    fs::write(folder.path().join("config.json"), llama.to_string()).unwrap();
    let codes = [("layers.0.q.weight", TensorView::new(Dtype::U8, vec![8, 1], &[0; 8]).unwrap())];
    let file = safetensors::serialize(codes, None).unwrap();
    fs::write(folder.path().join("model.safetensors"), file).unwrap();
    assert!(plan(folder.path(), &config, "--ranks 2 --model .").unwrap_err().contains("--qlora"));
}

#[test]
fn bad_input_is_one_line_with_a_remedy() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("cut.safetensors"), [9, 0, 0, 0, 0, 0, 0, 0, b'{']).unwrap();
    for (line, cause) in [
        ("--ranks 2", "--params"),
        ("--ranks 2 --params 1B --model .", "cannot be used with"),
        ("--ranks 0 --params 1B", "--ranks must be from 1"),
        ("--ranks 3 --params 1B", "train_batch_size 8 is not a multiple of 3 ranks"),
        ("--ranks 2 --params 1B --lora 8", "cannot be used with"),
        ("--ranks 2 --model . --qlora 0", "is not in 1.."),
        ("--ranks 2 --params 7,5B", "such as 7.5e9"),
        ("--ranks 2 --params 7.5", "such as 7.5e9"),
        ("--ranks 2 --params -1", "such as 7.5e9"),
        ("--ranks 2 --params nan", "such as 7.5e9"),
        ("--ranks 2 --params 1e30", "from 1 to 100T"),
        ("--ranks 2 --params 1B --link-speed 0", "must be above 0"),
        ("--ranks 8 --params 1B --link-speed 9 --machine-size 4", "give --network-speed"),
        ("--ranks 2 --model me/absent", "hf download me/absent"),
        ("--ranks 2 --model .", "save the model as safetensors"),
        ("--ranks 2 --model cut.safetensors", "truncated or damaged"),
    ] {
        let message = plan(folder.path(), &json!({"train_batch_size": 8}), line).unwrap_err();
        assert!(message.contains(cause), "{line}: {message}");
    }
}

#[test]
fn the_estimate_follows_the_links_speeds_for_each_stage_and_shard_size() {
    let line = "--ranks 2048 --params 8B --on gpu --link-speed 200 --network-speed 50 --latency 0";
    let all = json_of(&bf16(json!({"stage": 3})), line);
    let estimate = &all["communication_estimate"];
    assert!(estimate["note"].as_str().unwrap().contains("not a measurement"));
    let choice = |stage: u8, size: usize| {
        let mut choices = estimate["choices"].as_array().unwrap().iter();
        choices.find(|c| c["stage"] == stage && c["shard_size"] == size).unwrap()
    };
    // Two gathers of 2 bytes and a sum of 4, round a ring that crosses the network.
    let ring = |ranks: f64| 8e9 * (ranks - 1.0) / ranks;
    assert_near(&choice(3, 2048)["seconds_per_step"], 8.0 * ring(2048.0) / 50e9);
    assert_near(&choice(2, 2048)["seconds_per_step"], 6.0 * ring(2048.0) / 50e9);
    // The same inside a machine, and then eight rings of an eighth each share its network.
    let across = 2.0 * 4.0 * ring(256.0) / 50e9;
    assert_near(&choice(3, 8)["seconds_per_step"], 8.0 * ring(8.0) / 200e9 + across);
    assert!(choice(3, 8)["device_bytes"].as_f64().unwrap() > 16.0 * 1e9);
}
