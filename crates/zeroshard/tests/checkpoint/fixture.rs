//! A checkpoint in format version 1, which every later release must open. Never write it again.
//!
//! It is `mlp` with `extras`, after 3 steps in fp16 on 2 ranks at stage 3.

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
fn its_files_are_plain_json_and_safetensors() {
    for name in names(FOLDER.as_ref()) {
        let bytes = fs::read(Path::new(FOLDER).join(&name)).unwrap();
        match name.ends_with(".json") {
            true => drop(serde_json::from_slice::<serde_json::Value>(&bytes).unwrap()),
            false => drop(SafeTensors::deserialize(&bytes).unwrap()),
        }
    }
}
