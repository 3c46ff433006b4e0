//! The model that a run starts from: a pretrained one or the built-in one, perhaps with adapters.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Result, ensure};
use burn::tensor::Device;
use serde::{Deserialize, Serialize};
use zeroshard::pretrained::ADAPTER_CONFIG;

use super::resume::Run;
use crate::llama::files::{self, Files};
use crate::llama::{Llama, LlamaConfig, Lora, Manners, Tokenizer, adapter, hub};

#[derive(Serialize, Deserialize)]
pub struct Start {
    /// The folder of a pretrained model. An `OsString` serializes even if it is not UTF-8.
    folder: Option<OsString>,
    /// The adapters' rank, and the name by which they know their base.
    lora: Option<(usize, String)>,
    seed: u64,
}

impl Start {
    /// Finds or downloads `model`, and notes in `run` where it is.
    pub fn new(model: Option<&Path>, run: &mut Run) -> Result<Self> {
        let folder = model.map(hub::resolve).transpose()?;
        if let (Some(given), Some(folder)) = (model, &folder) {
            ensure!(
                !folder.join(ADAPTER_CONFIG).exists() || folder.join(hub::CONFIG).exists(),
                "{} is an adapter; go on with --resume, or give a model that peft has merged it into",
                given.display()
            );
            let absolute = std::path::absolute(folder)?.to_string_lossy().into_owned();
            if run.model.as_ref() != Some(&absolute) {
                run.hub_name = (given != folder).then(|| given.to_string_lossy().into_owned());
            }
            run.model = Some(absolute);
        }
        let lora = run.lora.zip(run.hub_name.clone().or(run.model.clone()));
        Ok(Self { folder: folder.map(OsString::from), lora, seed: run.seed })
    }

    pub fn config(&self) -> Result<LlamaConfig> {
        let read = |folder: &Path| LlamaConfig::from_file(&folder.join(hub::CONFIG));
        self.folder().map_or(Ok(LlamaConfig::BYTE_LEVEL), read)
    }

    /// The model, with no weight in memory yet.
    pub fn build(&self, device: &Device) -> Result<Llama> {
        let lora = self.lora.as_ref().map(|(rank, _)| Lora::fresh(*rank, self.seed));
        match self.folder() {
            Some(folder) => Llama::pretrained(&self.config()?, folder, lora.as_ref(), device),
            None => Llama::seeded(&self.config()?, self.seed, device),
        }
    }

    pub fn tokenizer(&self) -> Result<Tokenizer> {
        let read = |folder: &Path| Tokenizer::from_file(&folder.join(hub::TOKENIZER));
        self.folder().map_or(Ok(Tokenizer::Bytes), read)
    }

    pub fn manners(&self) -> Result<Manners> {
        Manners::read(self.folder().as_slice())
    }

    /// The config and the tokenizer, for checkpoints to carry.
    pub fn files(&self) -> Result<Files> {
        let mut files = self.folder().map_or_else(|| Ok(files::byte_level()), files::read)?;
        if let Some((rank, base)) = &self.lora {
            files.remove(hub::CONFIG);
            files.insert(ADAPTER_CONFIG.into(), adapter::config(*rank, base));
        }
        Ok(files)
    }

    fn folder(&self) -> Option<&Path> {
        self.folder.as_ref().map(Path::new)
    }
}
