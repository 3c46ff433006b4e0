//! Plain safetensors from a checkpoint, and from a running engine.

use std::fs;

use safetensors::SafeTensors;
use serde_json::{Value, json};
use tempfile::tempdir;
use zeroshard::SaveOptions;
use zeroshard::checkpoint::{Checkpoint, Progress, TensorType, export};
use zeroshard::frontend::{Dtype, FutureExt, MASTER};

use crate::extras::extras;
use crate::harness::*;

#[test]
fn an_export_has_every_key_and_equals_what_the_engine_writes() {
    let scratch = tempdir().unwrap();
    let path = |name: &str| scratch.path().join(name);
    let weights = on_ranks(3, |world| {
        let (mut engine, extras) =
            (trained(world, &config(3, "flat", "bf16"), 2), extras(world.rank()));
        engine.save_checkpoint(&path("saves"), &SaveOptions::new(), &extras).block_on().unwrap();
        for dtype in [Dtype::F32, Dtype::Bf16, Dtype::F16] {
            engine.save_model(&path(&dtype.to_string()), dtype, &extras).block_on().unwrap();
        }
        state(&engine).weights
    });
    let mut checkpoint = Checkpoint::open(&path("saves")).unwrap();
    for (dtype, floats, name) in [
        (Dtype::Bf16, TensorType::BF16, "bfloat16"),
        (Dtype::F16, TensorType::F16, "float16"),
        (Dtype::F32, TensorType::F32, "float32"),
    ] {
        let file = export(&mut checkpoint, &path("out"), dtype, &Progress::default()).unwrap();
        assert_eq!(names(&path("out")), ["config.json", "model.safetensors"]);
        let config = fs::read(path("out/config.json")).unwrap();
        let config: Value = serde_json::from_slice(&config).unwrap();
        assert_eq!(config, json!({"model_type": "mlp", "dtype": name}));

        let bytes = fs::read(file).unwrap();
        assert!(bytes == fs::read(path(&format!("{dtype}/model.safetensors"))).unwrap());
        let model = SafeTensors::deserialize(&bytes).unwrap();
        let get = |name: &str| model.tensor(name).unwrap();
        assert_eq!((model.len(), get("head.weight")), (8, get("0.weight")));
        assert_eq!((get("mean").dtype(), get("seen").dtype()), (floats, TensorType::I64));
        for ((name, shape, _), bits) in mlp().iter().zip(&weights[0]) {
            assert_eq!((get(name).dtype(), get(name).shape()), (floats, &shape[..]));
            assert!(dtype != Dtype::F32 || get(name).data() == bytemuck::cast_slice::<_, u8>(bits));
        }
    }
}

#[test]
fn an_export_reads_no_moments_beyond_the_block_where_the_weights_end() {
    let scratch = tempdir().unwrap();
    on_ranks(1, |world| {
        let mut engine = engine(world, &plain(), &[("w".into(), vec![100_000], false)], 0);
        train(&mut engine, 1);
        save(&mut engine, scratch.path(), SaveOptions::new());
    });
    let file = scratch.path().join("global_step1/rank0.save1.safetensors");
    let mut bytes = fs::read(&file).unwrap();
    bytes[600_000..1_200_000].fill(0);
    fs::write(file, bytes).unwrap();
    let mut checkpoint = Checkpoint::open(scratch.path()).unwrap();
    export(&mut checkpoint, &scratch.path().join("out"), Dtype::F32, &Progress::default()).unwrap();
    assert!(checkpoint.verify(&Progress::default()).is_err());
}

#[test]
fn a_failed_export_reaches_every_rank_and_keeps_the_old_file() {
    let folder = tempdir().unwrap();
    on_ranks(2, |world| {
        let engine = trained(world, &plain(), 0);
        engine.save_model(folder.path(), Dtype::F16, &extras(0)).block_on().unwrap();
        let old = fs::read(folder.path().join("model.safetensors")).unwrap();
        engine.write(1, MASTER, [1e5; 13][..].into()).block_on().unwrap();
        let error =
            engine.save_model(folder.path(), Dtype::F16, &extras(0)).block_on().unwrap_err();
        assert!(error.to_string().contains("0.bias has the value 100000"), "{error}");
        assert_eq!(fs::read(folder.path().join("model.safetensors")).unwrap(), old);
    });
    assert_eq!(names(folder.path()), ["config.json", "model.safetensors"]);
}
