//! `metrics.jsonl`: one line a step.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Serialize;

/// One step's figures. A number that is not finite is written as `null`.
#[derive(Serialize)]
pub struct Metrics {
    pub step: u64,
    pub loss: f64,
    pub lr: f64,
    pub grad_norm: f64,
    pub tokens_per_s: f64,
    /// Why the step changed no weight, if so.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub skipped: Option<String>,
}

pub struct MetricsFile {
    file: File,
    path: PathBuf,
}

impl MetricsFile {
    /// Where the file is in the folder `out`.
    pub fn path(out: &Path) -> PathBuf {
        out.join("metrics.jsonl")
    }

    /// Makes the folder if need be, and empties the file.
    pub fn create(out: &Path) -> Result<Self> {
        let path = Self::path(out);
        let file = fs::create_dir_all(out).and_then(|()| File::create(&path));
        Ok(Self { file: file.with_context(|| unwritable(&path))?, path })
    }

    /// Writes the whole line at once, so that neither a reader nor a kill finds half of one.
    pub fn append(&mut self, metrics: &Metrics) -> Result<()> {
        let line = serde_json::to_string(metrics)? + "\n";
        self.file.write_all(line.as_bytes()).with_context(|| unwritable(&self.path))
    }
}

fn unwritable(path: &Path) -> String {
    format!("--out must be a writable folder with room, but {} can't be written", path.display())
}
