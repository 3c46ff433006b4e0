//! What keys mean: defaults, spellings, reports, refusals, overrides and batch sizes.

use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use zeroshard::Config;
use zeroshard::config::{Batch, LayoutKind, LossScale, Offload, TransportKind};
use zeroshard_kernels::Dtype;

fn load(text: &str) -> Config {
    text.parse().unwrap()
}

#[test]
fn the_empty_config_takes_every_default() {
    let wanted = json!({
        "stage": 0, "layout": "flat", "pack": true, "bucket_size": 500_000_000,
        "param_persistence_threshold": 100_000, "model_persistence_threshold": usize::MAX,
        "prefetch_size": null, "overlap_comm": true,
        "gather_16bit_weights_on_model_save": false,
        "offload_optimizer": "none", "offload_param": "none",
        "batch": {"total": null, "micro": null, "accumulation": null},
        "dataloader_drop_last": false, "clip": null, "precision": "fp32", "auto_cast": false,
        "loss_scale": {"Static": 1.0}, "max_skipped_steps": 10, "optimizer": null,
        "scheduler": null, "transport": "auto", "reproducible": false, "memory_limit": null,
        "timeout": {"secs": 600, "nanos": 0},
        "monitor": {"print_every": null, "breakdown": false, "tensorboard": null, "csv": null},
        "fp8": {
            "enabled": false, "delayed": true, "hybrid": true, "margin": 0, "history_len": 1024,
            "most_recent": false, "reduce_amax": true,
        },
    });
    assert_eq!(serde_json::to_value(Config::default().settings()).unwrap(), wanted);
}

#[test]
fn keys_reach_their_settings() {
    let config = load(
        r#"gradient_clipping: "0.5"
        fp16: {enabled: "true", auto_cast: 1, initial_scale_power: 32, loss_scale_window: 5e2}
        zero_optimization: {
            stage: "3", reduce_bucket_size: 15099494.4, stage3_param_persistence_threshold: 0
            offload_optimizer: {device: "CPU", pin_memory: False}
            offload_param: {device: nvme, nvme_path: /mnt/swap}
        }
        zeroshard: {layout: Tensor, transport: SHM, timeout_s: 0.25, max_skipped_steps: 0}"#,
    );
    let s = config.settings();
    assert_eq!((s.stage, s.clip, s.precision, s.auto_cast), (3, Some(0.5), Dtype::F16, true));
    assert_eq!(
        (s.bucket_size, s.param_persistence_threshold, s.overlap_comm),
        (15_099_494, 0, true)
    );
    assert_eq!(s.offload_optimizer, Offload::Cpu { pin_memory: false });
    assert_eq!(s.offload_param, Offload::Nvme { path: "/mnt/swap".into() });
    assert_eq!((s.layout, s.transport), (LayoutKind::Tensor, TransportKind::Shm));
    assert_eq!((s.timeout, s.max_skipped_steps), (Duration::from_millis(250), 0));
    let (initial, consecutive_hysteresis) = (4_294_967_296.0, false);
    let scale = LossScale::Dynamic {
        initial,
        window: 500,
        hysteresis: 2,
        consecutive_hysteresis,
        min: 1.0,
    };
    assert_eq!(s.loss_scale, scale);
    assert_eq!(
        config.with("fp16.loss_scale", 128).unwrap().settings().loss_scale,
        LossScale::Static(128.0)
    );
}

#[test]
fn other_spellings_mean_the_same() {
    let stage3 = |keys| format!("zero_optimization: {{stage: 3, {keys}}}");
    let top = [
        ("zero_optimization: true", "zero_optimization: {stage: 1}"),
        ("bfloat16: {enabled: true}", "bf16: {enabled: true}"),
        ("communication_data_type: bfloat16", "communication_data_type: bf16"),
        (
            "zero_optimization: {stage: 3, mics_shard_size: 4}",
            "zero_optimization: {stage: 3}\nzeroshard: {shard_size: 4}",
        ),
        ("bf16: true\nbfloat16: {enabled: true}", "bf16: {enabled: true}"),
    ];
    let inner = [
        ("cpu_offload: true", "offload_optimizer: {device: cpu}"),
        ("cpu_offload_params: true", "offload_param: {device: cpu}"),
        ("prefetch_bucket_size: 7", "stage3_prefetch_bucket_size: 7"),
        (
            "stage3_gather_fp16_weights_on_model_save: true",
            "gather_16bit_weights_on_model_save: true",
        ),
    ];
    let pairs = top.map(|(a, b)| (a.to_owned(), b.to_owned())).into_iter();
    for (old, new) in pairs.chain(inner.map(|(a, b)| (stage3(a), stage3(b)))) {
        let (old, new) = (load(&old), load(&new));
        assert_eq!(old.settings(), new.settings());
        assert!(old.warnings().is_empty() && new.warnings().is_empty());
    }
}

#[test]
fn what_is_switched_off_changes_nothing() {
    for text in [
        "gradient_clipping: 0",
        "gradient_clipping: AUTO",
        "gradient_clipping: None",
        "zero_optimization: false",
        "optimizer: {}, scheduler: null",
        "fp16: {enabled: false, loss_scale: 8, auto_cast: true}",
        "amp: {enabled: \"auto\", opt_level: O1}, msamp: {opt_level: O2}, sparse_attention: {}",
        "tensor_parallel: {autotp_size: 1, dtype: bf16}, pipe_parallel_size: 0",
        "compression_training: {pruning: {shared: {enabled: false}}}",
        "zeroshard: {fp8: {enabled: false, recipe: delayed}}",
        "zero_optimization: {zero_quantized_weights: false, offload_param: {device: \"none\"}}",
        "zero_optimization: {offload_param: {device: nvme}, cpu_offload: true}",
    ] {
        let config = load(text);
        assert_eq!(config.settings(), Config::default().settings(), "{text}");
        assert!(config.warnings().is_empty(), "{text}");
    }
}

#[test]
fn refusals_name_the_key_and_the_remedy() {
    for (text, wanted) in [
        (
            "tensor_parallel: {autotp_size: 2}",
            "tensor_parallel.autotp_size = 2 is not supported; remove it and shard",
        ),
        ("amp: {enabled: true}", "amp is not supported; remove it and set bf16.enabled"),
        ("sparse_attention: {mode: fixed}", "sparse_attention is not supported"),
        (
            "compression_training: {a: {b: {enabled: true}}}",
            "compression_training is not supported",
        ),
        ("zeroshard: {fp8: {format: e5m2}}", "hybrid"),
        ("gradient_allreduce_op: sum", "gradient_allreduce_op = \"sum\" is not supported"),
        (
            "amp: {enabled: true}\nbf16: {bf16_optimizer_states: true}",
            "fp16.enabled. Line 2: bf16.bf16_optimizer_states = true",
        ),
        ("fp16: true\nbf16: true", "line 2: fp16.enabled and bf16.enabled are both true"),
        (
            "\nbf16: true\nbfloat16: false",
            "line 3: bfloat16 and bf16 (line 2) are one setting with two values",
        ),
        ("zero_optimization: {stage: 4}", "stage is 4, but must be a whole number from 0 to 3"),
        (
            "zero_optimization: {stage: 1, offload_optimizer: {device: nvme}}",
            "set zero_optimization.offload_optimizer.nvme_path",
        ),
        (
            "zero_optimization: {stage: 3, mics_shard_size: 4}\nzeroshard: {shard_size: 2}",
            "shard_size is 2, but zero_optimization.mics_shard_size is 4; keep one",
        ),
        (
            "csv_monitor: {enabled: true, output_path: out, job_name: \"../x\"}",
            "job_name leads out of csv_monitor.output_path",
        ),
        ("communication_data_type: fp8", "must be fp32, bf16 or fp16"),
        ("zeroshard: {layout: rows}", "must be one of flat, tensor, whole"),
        ("zeroshard: {timeout_s: 0}", "timeout_s is 0, but must be a number above 0"),
        ("zeroshard: {timeout_s: 1e300}", "at most 1e9"),
        ("gradient_clipping: NaN", "gradient_clipping is \"NaN\", but must be a number"),
        ("train_batch_size: 0", "train_batch_size is 0"),
        ("optimizer: Adam", "optimizer is \"Adam\", but must be a section"),
    ] {
        let message = text.parse::<Config>().unwrap_err().to_string();
        assert!(message.contains(wanted), "{message}");
    }
}

#[test]
fn another_kind_of_file_is_refused_with_what_it_seems_to_be() {
    let accelerate = "compute_environment: LOCAL_MACHINE\ndeepspeed_config:\n  zero_stage: 3\n\
                      distributed_type: DEEPSPEED\nmixed_precision: 'no'\n";
    let file = tempfile::NamedTempFile::new().unwrap();
    for (text, wanted) in [
        (accelerate, "a config of Accelerate's"),
        (&format!("---\n{accelerate}gpu_ids:\n- 0\n- 1\n"), "a config of Accelerate's"),
        (r#"{"model_type": "llama", "vocab_size": 8, "bf16": true}"#, "a model's config.json"),
        ("output_dir: out\nlearning_rate: 1e-5\nbf16: true\n", "a trainer's arguments"),
        (r#"{"peft_type": "LORA", "target_modules": ["q"]}"#, "an adapter's config"),
        (r#"{"name": "mine", "version": 2}"#, "has no key of a DeepSpeed config"),
    ] {
        std::fs::write(&file, text).unwrap();
        let message = Config::from_file(&file).unwrap_err().to_string();
        assert!(message.contains(wanted), "{message}");
    }
    assert_eq!(
        load("output_dir: a\nlearning_rate: 1\nzero_optimization: true").settings().stage,
        1
    );
}

#[test]
fn unknown_keys_get_one_warning_each() {
    let config = load(
        r#"gradient_cliping: 1
        zero_optimization: {stgae: 2}
        stage: 2
        fp61: {enabled: true, loss_scale: 0}
        "bf16.enabled": true
        _comment: fine"#,
    );
    let wanted = [
        "1: unknown key gradient_cliping is ignored; the nearest known key is gradient_clipping",
        "2: unknown key zero_optimization.stgae is ignored; the nearest known key is zero_optimization.stage",
        "3: unknown key stage is ignored; the nearest known key is zero_optimization.stage",
        "4: unknown key fp61 is ignored; the nearest known key is fp16",
        "5: unknown key bf16.enabled is ignored; write each part of a dotted name as its own section",
    ];
    assert_eq!(config.warnings(), wanted.map(|warning| format!("config, line {warning}")));
    assert_eq!(config.settings(), Config::default().settings());
}

#[test]
fn autos_and_idle_keys_are_reported() {
    let config = load(
        "allgather_size: 1e5, wandb: {enabled: true}, gradient_clipping: auto
        zero_optimization: {stage: 2, overlap_comm: auto, prefetch_bucket_size: auto}",
    );
    assert_eq!(
        config.no_effect(),
        ["allgather_size", "wandb", "zero_optimization.prefetch_bucket_size"]
    );
    let autos = [("gradient_clipping", "off"), ("zero_optimization.overlap_comm", "true")];
    assert_eq!(config.autos(), autos.map(|(key, value)| (key.to_owned(), value.to_owned())));
}

#[test]
fn is_set_sees_through_spellings() {
    let config = load("zero_optimization: true, bfloat16: {enabled: false}, fp16: {enabled: auto}");
    for key in ["zero_optimization.stage", "bf16.enabled", "bfloat16.enabled", "bf16"] {
        assert!(config.is_set(key), "{key}");
    }
    for key in ["fp16.enabled", "fp16", "train_batch_size", "zero", ""] {
        assert!(!config.is_set(key), "{key}");
    }
}

#[test]
fn with_replaces_every_spelling() {
    for (text, key, value, wanted) in [
        ("{}", "zero_optimization.stage", json!(2), "zero_optimization: {stage: 2}"),
        (
            "zero_optimization: true",
            "zero_optimization.stage",
            json!(2),
            "zero_optimization: {stage: 2}",
        ),
        ("fp16: true", "fp16.hysteresis", json!(1), "fp16: {enabled: true, hysteresis: 1}"),
        ("bfloat16: {enabled: true}", "bf16.enabled", json!(false), "bf16: {enabled: false}"),
        ("bfloat16: {enabled: true}", "bf16", json!({}), "bf16: {}"),
        ("gradient_clipping: 1", "gradient_clipping", Value::Null, "gradient_clipping: null"),
        (
            "zero_optimization: {cpu_offload: true}",
            "zero_optimization.offload_optimizer.device",
            json!("none"),
            "zero_optimization: {offload_optimizer: {device: 'none'}}",
        ),
    ] {
        assert_eq!(load(text).with(key, value).unwrap().value(), load(wanted).value(), "{text}");
    }
    assert!(load("fp16: true").with("bf16.enabled", true).is_err());
    assert!(Config::default().with("fp16..enabled", true).is_err());
}

#[test]
fn fill_replaces_only_autos() {
    let config = load(
        "train_batch_size: '8'
        bfloat16: {enabled: auto}
        optimizer: {type: AdamW, params: {lr: auto, betas: [0.8, auto]}}",
    );
    let filled = config.fill(&[
        ("train_batch_size", json!(8.0)),
        ("bf16.enabled", json!(true)),
        ("gradient_clipping", json!(1.0)),
        ("optimizer.params.lr", json!(0.5)),
        ("optimizer.params.betas", json!([0.8, 0.9])),
    ]);
    let wanted = load(
        "train_batch_size: '8', bf16: {enabled: true}
        optimizer: {type: AdamW, params: {lr: 0.5, betas: [0.8, 0.9]}}",
    );
    assert_eq!(filled.unwrap().value(), wanted.value());

    let values = [("train_batch_size", json!(16)), ("optimizer.params.betas", json!([0.7, 0.9]))];
    let message = config.fill(&values).unwrap_err().to_string();
    assert!(message.contains("train_batch_size is 8, but the Trainer has 16"), "{message}");
    assert!(message.contains("optimizer.params.betas (line 3) is [0.8,"), "{message}");
}

fn batch(
    [total, micro, accumulation]: [Option<usize>; 3],
    ranks: usize,
) -> zeroshard::Result<Batch> {
    let document = json!({
        "train_batch_size": total,
        "train_micro_batch_size_per_gpu": micro,
        "gradient_accumulation_steps": accumulation,
    });
    load(&document.to_string()).batch(ranks)
}

#[test]
fn batch_errors_show_the_arithmetic_and_what_fits() {
    for (sizes, ranks, wanted) in [
        (
            [Some(64), Some(4), Some(8)],
            1,
            "config: train_batch_size 64 is not equal to train_micro_batch_size_per_gpu 4 x \
             gradient_accumulation_steps 8 x 1 rank = 32; set train_batch_size to 32, or \
             train_micro_batch_size_per_gpu to 8, or gradient_accumulation_steps to 16",
        ),
        (
            [Some(10), None, None],
            4,
            "10 is not a multiple of 4 ranks; set train_batch_size to 8 or 12",
        ),
        (
            [Some(4), Some(4), None],
            2,
            "= 8; set train_batch_size to 8, or train_micro_batch_size_per_gpu to 2",
        ),
        ([Some(u32::MAX as usize); 3], usize::MAX, "is not equal to"),
        ([None; 3], 0, "0 ranks"),
    ] {
        let message = batch(sizes, ranks).unwrap_err().to_string();
        assert!(message.contains(wanted), "{message}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_batch_is_found_exactly_when_one_fits(
        total in prop::option::of(1..25_usize),
        micro in prop::option::of(1..5_usize),
        accumulation in prop::option::of(1..4_usize),
        ranks in 1..4_usize,
    ) {
        let wanted = match total {
            None => Some(Batch { micro, accumulation: accumulation.unwrap_or(1) }),
            Some(total) => (1..=total)
                .flat_map(|a| (1..=total).map(move |m| (m, a)))
                .filter(|&(m, a)| micro.unwrap_or(m) == m && accumulation.unwrap_or(a) == a)
                .find(|(m, a)| m * a * ranks == total)
                .map(|(m, a)| Batch { micro: Some(m), accumulation: a }),
        };
        prop_assert_eq!(batch([total, micro, accumulation], ranks).ok(), wanted);
    }
}
