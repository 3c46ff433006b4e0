//! `zeroshard inspect` and `zeroshard export`, on copies of the engine's fixture.

use std::fs;
use std::path::Path;
use std::process::Command;

use safetensors::{Dtype, SafeTensors};
use tempfile::TempDir;

const FIXTURE: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/../zeroshard/tests/checkpoint/version-1");

/// A folder with the checkpoints `saves/a` and the newer `saves/b`.
fn saves() -> TempDir {
    let scratch = tempfile::tempdir().unwrap();
    for tag in ["saves/a", "saves/b"] {
        let path = scratch.path().join(tag);
        fs::create_dir_all(&path).unwrap();
        for file in fs::read_dir(FIXTURE).unwrap().map(Result::unwrap) {
            fs::write(path.join(file.file_name()), fs::read(file.path()).unwrap()).unwrap();
        }
    }
    scratch
}

/// What the command printed: its output if it succeeded, and otherwise its one line of error.
fn zeroshard(folder: &Path, line: &str) -> Result<String, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_zeroshard"));
    let output = command.args(line.split(' ')).current_dir(folder).output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|b| String::from_utf8(b).unwrap());
    assert_eq!(stderr.lines().count(), usize::from(!output.status.success()), "{line}: {stderr}");
    if output.status.success() { Ok(stdout) } else { Err(stderr) }
}

#[test]
fn inspect_lists_the_newest_and_verifies_them_all() {
    let scratch = saves();
    let listing = zeroshard(scratch.path(), "inspect saves").unwrap();
    for part in ["saves/a: step 3", "3, 1 skipped", "2 rank(s)", "[13, 7] fp32", "tied to 0.weight"]
    {
        assert!(listing.contains(part), "{part}: {listing}");
    }
    let file = scratch.path().join("saves/a/rank1.save1.safetensors");
    let mut bytes = fs::read(&file).unwrap();
    bytes[2000] ^= 1;
    fs::write(file, bytes).unwrap();
    for line in ["inspect saves", "inspect saves/a", "export saves/a out"] {
        let error = zeroshard(scratch.path(), line).unwrap_err();
        assert!(error.contains("a/rank1.save1.safetensors is damaged"), "{error}");
    }
    assert!(!scratch.path().join("out/model.safetensors").exists());
    zeroshard(scratch.path(), "inspect saves/b").unwrap();
}

#[test]
fn export_writes_the_dtype_that_is_asked_for() {
    let scratch = saves();
    for (flag, dtype) in [("", Dtype::F32), (" --dtype bf16", Dtype::BF16)] {
        zeroshard(scratch.path(), &format!("export saves out{flag}")).unwrap();
        let bytes = fs::read(scratch.path().join("out/model.safetensors")).unwrap();
        let model = SafeTensors::deserialize(&bytes).unwrap();
        assert_eq!(model.tensor("head.weight").unwrap().dtype(), dtype);
    }
}

#[test]
fn a_wrong_path_or_dtype_is_named() {
    let scratch = saves();
    fs::write(scratch.path().join("file"), "").unwrap();
    for (line, cause) in [
        ("inspect nowhere", "nowhere doesn't exist"),
        ("inspect .", "holds no complete checkpoint"),
        ("inspect file", "file"),
        ("export saves file", "could not create the folder file"),
        ("export saves out --dtype int8", "fp32, bf16, fp16"),
    ] {
        let error = zeroshard(scratch.path(), line).unwrap_err();
        assert!(error.contains(cause), "{line}: {error}");
    }
}
