//! Saving and resuming Burn modules.

use burn::tensor::DType;
use serde_json::json;
use tempfile::tempdir;
use zeroshard_burn::{LoadOptions, SaveOptions};

use crate::harness::{ADAMW, Case, config, engine, on_ranks, step, weights};
use crate::models::{ConvNet, Encoder, Mlp};

/// Steps of 4 batches on `from` ranks, straight through, against a resumed run on `to` ranks.
fn assert_resumes<M: Case>(from: usize, to: usize, extra: &str, dtype: DType) {
    let folder = tempdir().unwrap();
    let extra = |ranks: usize| format!(r#""gradient_accumulation_steps": {}, {extra}"#, 4 / ranks);
    let straight = on_ranks(from, |world| {
        let mut engine = engine::<M>(&config(3, "flat", ADAMW, &extra(from)), world);
        step(&mut engine, world, 0..4, dtype);
        let options = SaveOptions::new().async_save(true);
        engine.save_checkpoint(&folder, &options, json!({"batch": 4})).unwrap();
        let (report, _) = step(&mut engine, world, 4..8, dtype);
        engine.wait_for_checkpoint().unwrap();
        (report, weights(&engine))
    });
    let resumed = on_ranks(to, |world| {
        let mut engine = engine::<M>(&config(1, "whole", ADAMW, &extra(to)), world);
        step(&mut engine, world, 20..24, dtype);
        let restored = engine.load_checkpoint(&folder, &LoadOptions::new()).unwrap().unwrap();
        assert_eq!((restored.client_state, engine.steps()), (json!({"batch": 4}), 1));
        (step(&mut engine, world, 4..8, dtype).0, weights(&engine))
    });
    assert_eq!(resumed[0], straight[0]);
}

#[test]
fn a_run_resumes_bit_for_bit_on_other_ranks() {
    assert_resumes::<Mlp>(2, 1, "", DType::F32);
    assert_resumes::<Encoder>(1, 4, "", DType::F32);
    assert_resumes::<Mlp>(4, 2, r#""bf16": {"enabled": true}"#, DType::BF16);
}

#[test]
fn running_statistics_resume_as_rank_0s() {
    assert_resumes::<ConvNet>(2, 2, "", DType::F32);
}

#[test]
fn another_module_is_refused_and_an_empty_folder_has_nothing_to_load() {
    let folder = tempdir().unwrap();
    on_ranks(2, |world| {
        let config = config(2, "flat", ADAMW, "");
        let mut other = engine::<Encoder>(&config, world);
        assert!(other.load_checkpoint(&folder, &LoadOptions::new()).unwrap().is_none());
        let mut saver = engine::<Mlp>(&config, world);
        saver.save_checkpoint(&folder, &SaveOptions::new(), json!(null)).unwrap();
        let error = other.load_checkpoint(&folder, &LoadOptions::new()).unwrap_err();
        assert!(error.to_string().contains("lacks embed.weight"), "{error}");
    });
}

#[test]
fn a_saved_model_is_the_state_dict() {
    let folder = tempdir().unwrap();
    let state = on_ranks(2, |world| {
        let mut engine = engine::<ConvNet>(&config(3, "tensor", ADAMW, ""), world);
        step(&mut engine, world, 0..2, DType::F32);
        assert!(engine.save_model(&folder, DType::I32).is_err());
        engine.save_model(&folder, DType::F32).unwrap();
        engine.state_dict().unwrap()
    });
    let bytes = std::fs::read(folder.path().join("model.safetensors")).unwrap();
    let saved = safetensors::SafeTensors::deserialize(&bytes).unwrap();
    assert_eq!(saved.len(), state[0].len());
    for (name, data) in &state[0] {
        let tensor = saved.tensor(name).unwrap();
        assert_eq!((tensor.shape(), tensor.data()), (data.shape().as_slice(), data.as_bytes()));
    }
}
