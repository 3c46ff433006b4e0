//! A checkpoint in each format version, which every later release must open. Never write them again.
//!
//! Version 1 is `mlp` with `extras`, after 3 steps in fp16 on 2 ranks at stage 3. Version 2 is `mlp`
//! in bf16 on 2 ranks at stage 3, after 2 steps and 1 of the next step's 3 micro-steps.
//! Version 3 comes from PyTorch, and `tests/test_old_checkpoints.py` loads it.

use std::fs;
use std::path::Path;

use safetensors::SafeTensors;
use xxhash_rust::xxh3::xxh3_64;
use zeroshard::LoadOptions;
use zeroshard::checkpoint::{Checkpoint, Progress};
use zeroshard::frontend::FutureExt;

use crate::extras::{expected, extras};
use crate::harness::*;

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/checkpoint/version-1");

#[test]
fn version_1_loads() {
    Checkpoint::open(FOLDER.as_ref()).unwrap().verify(&Progress::default()).unwrap();
    on_ranks(2, |world| {
        let mut engine = engine(world, &config(1, "whole", "fp16"), &mlp(), 1);
        let loaded =
            engine.load_checkpoint(FOLDER.as_ref(), &LoadOptions::new(), &expected()).block_on();
        let (loaded, per_rank) = (loaded.unwrap().unwrap(), extras(world.rank()).per_rank);
        assert_eq!(loaded.extras, zeroshard::checkpoint::Extras { per_rank, ..extras(0) });
        let State { weights, moments: [first, second], steps, loss_scale, hypers } = state(&engine);
        assert_eq!((steps, loss_scale), ([3, 1], 8.0));
        assert_eq!(hypers, trained(world, &plain(), 2).updaters());
        let bits = [weights, first, second].concat().concat();
        assert_eq!(xxh3_64(bytemuck::cast_slice(&bits)), 0xc0f061e29861832b);
    });
}

#[test]
fn version_2_loads_with_its_window() {
    let folder = Path::new(FOLDER).with_file_name("version-2");
    let config = config(3, "flat", "bf16").with("gradient_accumulation_steps", 3).unwrap();
    Checkpoint::open(&folder).unwrap().verify(&Progress::default()).unwrap();
    on_ranks(2, |world| {
        let mut engine = engine(world, &config, &mlp(), 1);
        load(&mut engine, &folder, LoadOptions::new()).unwrap();
        for _ in 0..2 {
            backward(&mut engine, |param| !param.frozen);
            engine.step(false).block_on().unwrap();
        }
        assert_eq!(state(&engine), state(&trained(world, &config, 3)));
    });
}

#[test]
fn version_3_is_whole() {
    let mut checkpoint = Checkpoint::open(&Path::new(FOLDER).with_file_name("version-3")).unwrap();
    checkpoint.verify(&Progress::default()).unwrap();
    assert_eq!(checkpoint.manifest.version, 3);
}

#[test]
fn its_files_are_plain_json_and_safetensors() {
    for name in names(FOLDER.as_ref()) {
        let bytes = fs::read(Path::new(FOLDER).join(&name)).unwrap();
        match name.ends_with(".json") {
            true => drop(serde_json::from_slice::<serde_json::Value>(&bytes).unwrap()),
            false => drop(SafeTensors::deserialize(&bytes).unwrap()),
        }
    }
}
