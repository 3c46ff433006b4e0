//! Damaged and crafted checkpoints are named before any state changes.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};
use xxhash_rust::xxh3::xxh3_64;
use zeroshard::checkpoint::{Checkpoint, Progress};
use zeroshard::{LoadOptions, SaveOptions};

use crate::harness::*;

const SHARD: &str = "rank1.save2.safetensors";

/// A folder with saves at steps 1 and 2, and the path of the second.
fn saved() -> (TempDir, PathBuf) {
    let folder = tempdir().unwrap();
    on_ranks(2, |world| {
        let mut engine = trained(world, &plain(), 0);
        for _ in 0..2 {
            train(&mut engine, 1);
            save(&mut engine, folder.path(), SaveOptions::new());
        }
    });
    let path = folder.path().join("global_step2");
    (folder, path)
}

#[track_caller]
fn assert_every_rank_refuses(folder: &Path, causes: &[&str]) {
    on_ranks(3, |world| {
        let mut engine = trained(world, &plain(), 0);
        assert_refused(&mut engine, folder, LoadOptions::new(), causes);
        load(&mut engine, folder, LoadOptions::new().tag("global_step1")).unwrap();
    });
}

#[test]
fn a_truncated_changed_or_missing_file_is_named_on_every_rank() {
    for name in [SHARD, MANIFEST] {
        let (folder, path) = saved();
        let (file, mut bytes) = (path.join(name), fs::read(path.join(name)).unwrap());
        for len in [0, bytes.len() - 1] {
            fs::write(&file, &bytes[..len]).unwrap();
            assert_every_rank_refuses(folder.path(), &[name]);
        }
        let at = bytes.len() - 100;
        bytes[at] ^= 1;
        fs::write(&file, &bytes).unwrap();
        assert_every_rank_refuses(folder.path(), &[name, "damaged"]);
    }
    let (folder, path) = saved();
    fs::remove_file(path.join(SHARD)).unwrap();
    assert_every_rank_refuses(folder.path(), &[SHARD, "missing"]);
}

#[test]
fn checksums_cover_every_byte() {
    let (_folder, path) = saved();
    for name in [SHARD, MANIFEST] {
        let (file, bytes) = (path.join(name), fs::read(path.join(name)).unwrap());
        let writer = fs::File::options().write(true).open(&file).unwrap();
        let put = |at: usize, byte| {
            std::os::unix::fs::FileExt::write_all_at(&writer, &[byte], at as u64).unwrap();
        };
        for (at, byte) in bytes.into_iter().enumerate() {
            put(at, byte ^ 1 << (at % 8));
            let verified = Checkpoint::open(&path).and_then(|mut c| c.verify(&Progress::default()));
            assert!(verified.is_err_and(|error| error.to_string().contains(name)), "byte {at}");
            put(at, byte);
        }
    }
}

#[test]
fn an_older_damaged_checkpoint_is_not_in_the_way() {
    let (folder, path) = saved();
    fs::write(folder.path().join("global_step1").join(MANIFEST), "").unwrap();
    assert_eq!(Checkpoint::open(folder.path()).unwrap().path(), path);
}

/// Changes one value of a manifest, and gives it a valid checksum.
fn forge(path: &Path, pointer: &str, value: Value) {
    let file = path.join(MANIFEST);
    let mut manifest: Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
    manifest.as_object_mut().unwrap().remove("checksum");
    *manifest.pointer_mut(pointer).unwrap() = value;
    let mut body = manifest.to_string();
    body.pop();
    fs::write(file, format!("{body},\"checksum\":\"{:016x}\"}}\n", xxh3_64(body.as_bytes())))
        .unwrap();
}

#[test]
fn a_newer_format_is_refused_by_name() {
    let (folder, path) = saved();
    fs::write(path.join(MANIFEST), r#"{"version": 99, "params": "elsewhere"}"#).unwrap();
    assert_every_rank_refuses(folder.path(), &["version 99", "upgrade"]);
}

#[test]
fn a_manifest_with_impossible_sizes_or_a_path_is_refused() {
    for (pointer, value) in [
        ("/params/0/shape", json!([1_u64 << 40])),
        ("/params/0/shape", json!([u64::MAX, u64::MAX, 0])),
        ("/params/0/cuts", json!([[0, 0, 1_u64 << 60]])),
        ("/params/0/cuts", json!([[7, 0, 91]])),
        ("/params/0/cuts", json!([[0, 0, 91]])),
        ("/params/0/dtype", json!("bf16")),
        ("/params/1/name", json!("0.weight")),
        ("/files/0/bytes", json!(1_u64 << 60)),
        ("/files", json!([])),
        ("/sequence", json!("../global_step1/rank0.save1")),
        ("/skipped_steps", json!(3)),
        ("/scaler/scale", json!(0)),
    ] {
        let (folder, path) = saved();
        forge(&path, pointer, value);
        assert_every_rank_refuses(folder.path(), &["global_step2"]);
    }
}
