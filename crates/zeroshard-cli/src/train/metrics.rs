//! The files with a line for each step, and for each validation.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Serialize;
use serde_json::Value;

/// Their names in `--out`.
pub const METRICS: &str = "metrics.jsonl";
/// Not `eval.jsonl`, which is what users call their data.
pub const EVALUATIONS: &str = "eval_metrics.jsonl";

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
    /// Makes the folder if need be, and keeps only the lines of the first `steps` steps.
    pub fn open(out: &Path, name: &str, steps: u64) -> Result<Self> {
        let path = out.join(name);
        let open = || {
            fs::create_dir_all(out)?;
            let file = File::options().read(true).append(true).create(true).open(&path)?;
            let is_kept = |line: &Vec<u8>| {
                let line: Value = serde_json::from_slice(line).unwrap_or_default();
                line["step"].as_u64().is_some_and(|step| step <= steps && steps > 0)
            };
            let lines = BufReader::new(&file).split(b'\n').map_while(Result::ok);
            let kept: u64 = lines.take_while(is_kept).map(|line| line.len() as u64 + 1).sum();
            file.set_len(kept.min(file.metadata()?.len()))?;
            std::io::Result::Ok(file)
        };
        Ok(Self { file: open().with_context(|| unwritable(&path))?, path })
    }

    /// Writes the whole line at once, so that neither a reader nor a kill finds half of one.
    pub fn append(&mut self, metrics: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(metrics)? + "\n";
        self.file.write_all(line.as_bytes()).with_context(|| unwritable(&self.path))
    }
}

/// The steps and finite losses in such a file, if it is there.
pub fn losses(path: &Path) -> Vec<(f64, f64)> {
    let lines = File::open(path).into_iter().flat_map(|file| BufReader::new(file).lines());
    let point = |line: String| {
        let line: Value = serde_json::from_str(&line).ok()?;
        line["step"].as_f64().zip(line["loss"].as_f64())
    };
    lines.map_while(Result::ok).filter_map(point).collect()
}

fn unwritable(path: &Path) -> String {
    format!("--out must be a writable folder with room, but {} can't be written", path.display())
}
