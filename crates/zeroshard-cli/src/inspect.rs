//! `zeroshard inspect`: lists what a checkpoint holds, and verifies every checksum.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use anyhow::Result;
use indicatif::DecimalBytes;
use zeroshard::checkpoint::{Checkpoint, Progress, SavedParam, find, list};

use crate::{FAILURE, print_error, say};

/// Describes the checkpoint that a load of `path` would take. If `path` has several, it verifies
/// them all, and fails if any is damaged.
pub fn run(path: &Path) -> Result<u8> {
    let newest = find(path, None)?;
    let others = if newest.as_deref() == Some(path) { Vec::new() } else { list(path)? };
    let mut code = 0;
    for other in others.iter().filter(|other| Some(&other.path) != newest.as_ref()) {
        let name = other.path.display();
        match other.manifest.as_ref().map(|_| open_verified(&other.path)) {
            None => say(&format!("{name}: an unfinished save")),
            Some(Ok(older)) => say(&format!("{name}: step {}, verified", older.manifest.steps)),
            Some(Err(error)) => {
                print_error(&error.to_string());
                code = FAILURE;
            }
        }
    }
    if newest.is_some() || others.iter().all(|other| other.manifest.is_none()) {
        say(&describe(&mut open_verified(path)?)?);
    }
    Ok(code)
}

fn open_verified(path: &Path) -> Result<Checkpoint> {
    let mut checkpoint = Checkpoint::open(path)?;
    checkpoint.verify(&Progress::default())?;
    Ok(checkpoint)
}

fn describe(checkpoint: &mut Checkpoint) -> Result<String> {
    let (carried, tensors) = (checkpoint.carried()?, tensors(checkpoint)?);
    let manifest = &checkpoint.manifest;
    let elements = manifest.params.iter().map(|param| param.numel() as u128).sum::<u128>();
    let optimizers = manifest.params.iter().filter_map(|param| param.optimizer.as_ref());
    let optimizers: BTreeSet<_> = optimizers.map(|state| &state.name).collect();
    let (ranks, scale) = (manifest.files.len(), manifest.scaler.scale);
    let bytes = DecimalBytes(manifest.files.iter().map(|file| file.bytes).sum());
    let rows = [
        ("steps", format!("{}, {} skipped", manifest.steps, manifest.skipped_steps)),
        (
            "saved by",
            format!("{ranks} rank(s) at stage {} in {}", manifest.stage, manifest.precision),
        ),
        ("model", format!("{elements} parameters in {} tensor(s)", manifest.params.len())),
        ("optimizer", joined(optimizers)),
        ("loss scale", if manifest.dynamic_scale { scale.to_string() } else { String::new() }),
        ("values", joined(manifest.values.keys())),
        ("carries", joined(carried.keys())),
        (
            "files",
            format!("{bytes} in format version {}, every checksum verified", manifest.version),
        ),
    ];
    let mut text = checkpoint.path().display().to_string();
    for (label, value) in rows.iter().filter(|(_, value)| !value.is_empty()) {
        text += &format!("\n  {label:<11} {value}");
    }
    let width = tensors.iter().map(|(name, _)| name.len()).max().unwrap_or(0).min(80);
    text += "\n";
    for (name, what) in tensors {
        text += &format!("\n  {name:<width$}  {what}");
    }
    Ok(text)
}

/// Each entry of the state dict, and what it is.
fn tensors(checkpoint: &mut Checkpoint) -> Result<Vec<(String, String)>> {
    let buffers = checkpoint.buffers()?;
    let manifest = &checkpoint.manifest;
    let params: HashMap<_, _> = manifest.params.iter().map(|param| (&param.name, param)).collect();
    let rows = manifest.keys.iter().map(|key| {
        let what = match (params.get(&key.target), buffers.get(&key.target)) {
            _ if key.name != key.target => format!("tied to {}", joined([&key.target])),
            (Some(param), _) => describe_param(param),
            (_, Some(buffer)) => format!("{:?} {}, a buffer", buffer.shape, buffer.dtype),
            (None, None) => "absent".into(),
        };
        (joined([&key.name]), what)
    });
    Ok(rows.collect())
}

fn describe_param(SavedParam { shape, dtype, raw, updates, optimizer, .. }: &SavedParam) -> String {
    let Some(dtype) = dtype else { return format!("{shape:?}, frozen and left out") };
    if let Some(raw) = raw {
        return format!("{:?} {}, frozen and kept as bytes", raw.shape, raw.dtype);
    }
    let moments = joined(optimizer.iter().flat_map(|state| &state.moments));
    let with = if moments.is_empty() { "" } else { ", with " };
    let narrow = optimizer.iter().find(|state| !state.precision.is_full());
    let narrow = narrow.map_or(String::new(), |state| format!(" in {}", state.precision));
    format!("{shape:?} {dtype}, {updates} update(s){with}{moments}{narrow}")
}

/// Names from a file, made safe for a terminal.
fn joined<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    names.into_iter().map(|name| name.escape_debug().to_string()).collect::<Vec<_>>().join(", ")
}
