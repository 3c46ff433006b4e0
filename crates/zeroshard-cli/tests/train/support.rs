//! Runs the command in a scratch folder and reads what it left.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

pub const BINARY: &str = env!("CARGO_BIN_EXE_zeroshard");

pub const TEXT: &str = "each rank holds one shard of the weights,\n\
    and gathers the rest when a layer needs them.\n\
    a naïve café keeps every cup on every shelf;\n\
    this one lends the cups and takes them back.\n";

/// A working directory that starts with [`TEXT`] in `text.txt`.
pub struct Sandbox(TempDir);

/// A run that succeeded.
pub struct Run {
    pub stdout: String,
    pub stderr: String,
    pub metrics: Vec<Value>,
}

impl Sandbox {
    pub fn new() -> Self {
        let sandbox = Self(tempfile::tempdir().unwrap());
        sandbox.write("text.txt", TEXT);
        sandbox
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    /// `zeroshard` with these words as arguments. The hub is offline, and its cache is `hub`.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(BINARY);
        command.args(line.split_whitespace()).current_dir(self.0.path());
        command.env("HF_HUB_OFFLINE", "1").env("HF_HUB_CACHE", self.path("hub"));
        command
    }

    pub fn train(&self, line: &str) -> Run {
        self.finish(&mut self.command(&format!("train {line}")))
    }

    /// Runs a `train` command line to its end, in a fresh `out` unless it resumes.
    pub fn finish(&self, command: &mut Command) -> Run {
        if !command.get_args().any(|arg| arg == "--resume") {
            fs::remove_dir_all(self.path("out")).ok();
        }
        let output = command.args(["--out", "out"]).output().unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        assert!(output.status.success(), "{command:?}: {stderr}");
        let lines = fs::read_to_string(self.path("out/metrics.jsonl")).unwrap();
        Run {
            stdout,
            stderr,
            metrics: lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect(),
        }
    }

    /// Asserts that `train` fails with a single line, which names `cause`, and prints nothing else.
    #[track_caller]
    pub fn refuses(&self, line: &str, cause: &str) {
        let output = self.command(&format!("train {line}")).output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert!(
            matches!(output.status.code(), Some(1 | 2)) && output.stdout.is_empty(),
            "{line}: {stderr}"
        );
        assert!(stderr.lines().count() == 1 && stderr.contains(cause), "{line}: {stderr}");
    }
}

impl Run {
    pub fn column(&self, key: &str) -> Vec<f64> {
        self.metrics.iter().map(|line| line[key].as_f64().unwrap()).collect()
    }

    /// What does not depend on the clock.
    pub fn results(&self) -> Vec<f64> {
        ["loss", "grad_norm", "lr"].into_iter().flat_map(|key| self.column(key)).collect()
    }
}

#[track_caller]
pub fn assert_close(found: &[f64], expected: &[f64], tolerance: f64) {
    let is_close = |(a, b): (&f64, &f64)| (a - b).abs() <= tolerance * b.abs();
    assert!(
        found.len() == expected.len() && found.iter().zip(expected).all(is_close),
        "{found:?}\n{expected:?}"
    );
}
