//! Finds the folder that a model's name means, downloading into Hugging Face's cache if it is a hub name.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFError};
use indicatif::{ProgressBar, ProgressStyle};
use zeroshard::pretrained::{INDEX, SINGLE, shard_names};

use super::config::LlamaConfig;
use super::files::OPTIONAL;

pub const CONFIG: &str = "config.json";
pub const TOKENIZER: &str = "tokenizer.json";

/// A folder of that name wins over the hub.
pub fn resolve(model: &Path) -> Result<PathBuf> {
    if model.is_dir() {
        return Ok(model.to_owned());
    }
    ensure!(
        !model.exists(),
        "the model {} is a file; give the folder that holds {CONFIG}",
        model.display()
    );
    match model.to_str().filter(|name| is_hub_name(name)) {
        Some(name) => download(name),
        None => {
            bail!(
                "the model {} is neither a folder nor a hub name like OWNER/NAME",
                model.display()
            )
        }
    }
}

fn is_hub_name(name: &str) -> bool {
    let is_word = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.splitn(2, '/').all(is_word)
}

fn download(name: &str) -> Result<PathBuf> {
    let offline = std::env::var("HF_HUB_OFFLINE")
        .is_ok_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()));
    let client =
        HFClientSync::new().context("can't set up the Hugging Face client; check HF_ENDPOINT")?;
    let (owner, model) = hf_hub::split_id(name);
    let repository = client.model(owner, model);
    let look_up = |file: &str, offline: bool| {
        let bar = ProgressBar::hidden().with_message(file.to_owned());
        let request = repository.download_file().filename(file).local_files_only(offline);
        let path = request.progress(Meter(bar.clone())).send();
        bar.finish_and_clear();
        path
    };
    let fetch = |file: &str| look_up(file, offline);
    let require = |file: &str| fetch(file).map_err(|error| explain(name, file, error));

    let config = require(CONFIG)?;
    // An unsupported model is refused before its weights are downloaded.
    LlamaConfig::from_file(&config)?;
    require(TOKENIZER)?;
    for file in OPTIONAL {
        match fetch(file) {
            // Most models lack some of these.
            Ok(_) | Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => {}
            Err(_) if matches!(look_up(file, true), Err(HFError::EntryNotFound { .. })) => {}
            Err(error) => tracing::warn!(
                "can't download {file} of {name} ({error}), so it goes without; check the connection"
            ),
        }
    }
    if let Err(error) = fetch(SINGLE) {
        // The cache may know a sharded model's index without knowing that the single file is absent.
        let index = fetch(INDEX).map_err(|_| explain(name, SINGLE, error))?;
        shard_names(&index)?.iter().try_for_each(|shard| require(shard).map(drop))?;
    }
    Ok(config.with_file_name(""))
}

fn explain(name: &str, file: &str, error: HFError) -> anyhow::Error {
    let absent = matches!(error, HFError::EntryNotFound { .. });
    match error {
        _ if absent && file != CONFIG => anyhow!("{name} has no {file}; choose a model that has"),
        HFError::LocalEntryNotFound { .. } => anyhow!(
            "{name} is not a folder, and its {file} is not in the Hugging Face cache; \
             unset HF_HUB_OFFLINE to download it"
        ),
        HFError::EntryNotFound { .. }
        | HFError::RepoNotFound { .. }
        | HFError::AuthRequired { .. }
        | HFError::Forbidden { .. } => anyhow!(
            "{name} is not a folder, and the hub doesn't have it or won't give it; \
             check the name, and set HF_TOKEN for a gated or private model"
        ),
        error => anyhow!(
            "can't download {file} of {name} ({error}); check the connection, or give a folder"
        ),
    }
}

/// Shows a download on a terminal, once it is clear that the file is not in the cache.
struct Meter(ProgressBar);

impl ProgressHandler for Meter {
    fn on_progress(&self, event: &ProgressEvent) {
        let (done, total) = match event {
            ProgressEvent::Download(DownloadEvent::AggregateProgress {
                bytes_completed,
                total_bytes,
                ..
            }) => (*bytes_completed, *total_bytes),
            ProgressEvent::Download(DownloadEvent::Progress { files }) if !files.is_empty() => {
                (files[0].bytes_completed, files[0].total_bytes)
            }
            _ => return,
        };
        if self.0.length().is_none() && done < total {
            let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}");
            self.0.set_style(style.expect("the template is valid"));
            self.0.set_length(total);
            self.0.set_draw_target(indicatif::ProgressDrawTarget::stderr());
        }
        self.0.set_position(done);
    }
}
