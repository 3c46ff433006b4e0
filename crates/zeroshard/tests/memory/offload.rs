//! Offload to files: the same bits as in memory, checkpoints, and disks that won't do.

use std::path::Path;

use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;
use zeroshard::checkpoint::{Expected, Extras};
use zeroshard::frontend::{Dtype, Engine, FutureExt, MASTER, Param};
use zeroshard::{Error, LoadOptions, SaveOptions, World};

use crate::harness::{config, engine, fill, made_up, params, step};

/// Even a third of it takes more than one buffer.
const LARGE: usize = 800_003;
const NONE: [&str; 2] = ["none"; 2];
const NVME: [&str; 2] = ["nvme"; 2];

fn model() -> Vec<Param> {
    let sizes = [(LARGE, Dtype::F32), (7, Dtype::F32), (LARGE, Dtype::Bf16), (0, Dtype::F32)];
    let mut params = params(sizes.into_iter().chain([(1001, Dtype::Bf16), (9, Dtype::Bf16)]));
    // It gets its state with its first gradient.
    params[4].frozen = true;
    params
}

/// Pairs of bf16 numbers are also ordinary fp32 numbers.
fn source(seed: usize) -> Vec<u8> {
    made_up(2 * LARGE, Dtype::Bf16, seed)
}

/// Hashes of all that the model sees in `batches`, of the norms, and of the final state.
fn train(engine: &mut Engine, batches: std::ops::Range<usize>) -> Vec<u64> {
    let mut seen = Vec::new();
    for batch in batches {
        let gradients = source(1 + 5 * batch + engine.world().rank());
        let norm = step(engine, &gradients, |weights| seen.push(xxh3_64(weights)));
        seen.extend(norm.map(f64::to_bits));
    }
    for param in 0..engine.layout().params.len() {
        let state = engine.local_state(param).block_on().unwrap();
        seen.extend(state.values().map(|values| xxh3_64(bytemuck::cast_slice(values))));
        seen.push(xxh3_64(bytemuck::cast_slice(
            &engine.read("read", param, MASTER).block_on().unwrap(),
        )));
    }
    seen
}

fn run(ranks: usize, stage: u8, offload: [&str; 2], keys: &[(&str, Value)]) -> Vec<Vec<u64>> {
    let folder = tempfile::tempdir().unwrap();
    let config = config(stage, offload, folder.path(), keys);
    let config = config.with("gradient_accumulation_steps", 2).unwrap();
    let body = |world| {
        let mut engine = engine(&world, &config, &model(), ranks != 2).unwrap();
        fill(&engine, &source(0));
        assert_eq!(engine.memory_report().disk > 0, offload.contains(&"nvme"));
        assert_eq!(folder.path().read_dir().unwrap().count(), 0, "no file may have a name");
        train(&mut engine, 0..5)
    };
    World::run_threads(ranks, body).unwrap()
}

#[test]
fn no_stage_layout_or_device_changes_a_bit() {
    for (ranks, layout) in [(1, "flat"), (2, "whole"), (2, "flat"), (3, "tensor")] {
        let keys = [("zeroshard.layout", json!(layout)), ("gradient_clipping", json!(1))];
        let want = run(ranks, 3, NONE, &keys);
        for offload in [["cpu", "cpu"], ["nvme", "none"], ["none", "nvme"], NVME] {
            assert_eq!(run(ranks, 3, offload, &keys), want, "{ranks} ranks, {layout}, {offload:?}");
        }
        assert_eq!(run(ranks, 1, NVME, &keys), run(ranks, 1, NONE, &keys), "{ranks}, {layout}");
    }
}

#[test]
fn no_optimizer_changes_a_bit() {
    let full = ["SGD", "Adagrad", "Lion", "Lamb"].map(|name| (name, "fp32"));
    for (name, state) in full.into_iter().chain([("AdamW", "8bit"), ("Lamb", "bf16")]) {
        let keys = [("optimizer.type", json!(name)), ("zeroshard.optimizer_state", json!(state))];
        assert_eq!(run(2, 3, NVME, &keys), run(2, 3, NONE, &keys), "{name}");
    }
}

#[test]
fn checkpoints_pass_between_disk_and_memory() {
    let folder = tempfile::tempdir().unwrap();
    let (files, saves) = (folder.path().join("made/on/demand"), folder.path().join("saves"));
    let body = |world| {
        let new =
            |offload| engine(&world, &config(3, offload, &files, &[]), &model(), true).unwrap();
        let mut first = new(NVME);
        fill(&first, &source(0));
        train(&mut first, 0..2);
        first
            .save_checkpoint(&saves, &SaveOptions::default(), &Extras::default())
            .block_on()
            .unwrap();
        let want = train(&mut first, 2..4);
        // `first` is still alive, so these also share its folder.
        for mut resumed in [new(NONE), new(NVME)] {
            resumed
                .load_checkpoint(&saves, &LoadOptions::default(), &Expected::default())
                .block_on()
                .unwrap();
            assert_eq!(train(&mut resumed, 2..4), want);
        }
    };
    World::run_threads(2, body).unwrap();
}

#[test]
fn a_disk_that_will_not_do_is_refused_on_every_rank_and_they_can_go_on() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("file");
    std::fs::write(&file, "").unwrap();
    let body = |world| {
        let refusal = |path: &Path, numel| {
            let config = config(3, NVME, path, &[("zeroshard.memory_limit", json!(0))]);
            match engine(&world, &config, &params([(numel, Dtype::F32)]), true) {
                Err(Error::System(message)) => message,
                _ => panic!("{} was accepted", path.display()),
            }
        };
        let messages = [refusal(&file, 100), refusal(folder.path(), 1 << 50)];
        assert!(messages[0].contains("set nvme_path to a writable folder"), "{messages:?}");
        assert!(messages[1].contains("reserve 2251799813685248 bytes"), "{messages:?}");
        assert!(messages[1].contains("are free; free some space"), "{messages:?}");
        engine(&world, &config(3, NVME, folder.path(), &[]), &model(), true).unwrap();
        messages
    };
    let messages = World::run_threads(2, body).unwrap();
    assert_eq!(messages[0], messages[1]);
}
