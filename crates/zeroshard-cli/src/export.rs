//! `zeroshard export`: a checkpoint's model as plain safetensors.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use zeroshard::checkpoint::{Checkpoint, Progress, export};
use zeroshard::frontend::Dtype;
use zeroshard::pretrained::ADAPTER_CONFIG;

use crate::say;

#[derive(clap::Args)]
pub struct Args {
    /// A checkpoint, or a folder of them, whose newest is taken
    checkpoint: PathBuf,
    /// Where to write model.safetensors, and the config and tokenizer if the checkpoint has them
    folder: PathBuf,
    /// The format of the weights
    #[arg(long, value_enum, default_value = "fp32")]
    dtype: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    #[value(alias = "float32")]
    Fp32,
    #[value(alias = "bfloat16")]
    Bf16,
    #[value(alias = "float16")]
    Fp16,
}

pub fn run(args: &Args) -> Result<()> {
    let dtype = match args.dtype {
        Format::Fp32 => Dtype::F32,
        Format::Bf16 => Dtype::Bf16,
        Format::Fp16 => Dtype::F16,
    };
    write(&args.checkpoint, &args.folder, dtype)
}

/// Exports, and says what was written.
pub fn write(checkpoint: &Path, folder: &Path, dtype: Dtype) -> Result<()> {
    let mut checkpoint = Checkpoint::open(checkpoint)?;
    let is_adapter = checkpoint.carried()?.contains_key(ADAPTER_CONFIG);
    if is_adapter {
        // A rescue has the frozen model too.
        checkpoint.manifest.keys.retain(|key| key.name.contains(".lora."));
        checkpoint.manifest.keys.iter_mut().for_each(|key| key.name = in_peft(&key.name));
    }
    ensure!(
        is_adapter || !folder.join(ADAPTER_CONFIG).exists(),
        "{} has an adapter, which would be loaded in place of this model; choose another folder",
        folder.display()
    );
    export(&mut checkpoint, folder, dtype, &Progress::default())?;
    let without = match checkpoint.manifest.params.iter().filter(|p| p.dtype.is_none()).count() {
        absent if absent == 0 || is_adapter => String::new(),
        absent => format!(", without {absent} frozen parameter(s) that the save left out"),
    };
    let (from, to) = (checkpoint.path().display(), folder.display());
    let what = if is_adapter { "adapter" } else { "model" };
    say(&format!("Wrote the {what} of {from} to {to} in {dtype}{without}"));
    Ok(())
}

/// What peft calls a parameter of an adapter that `train` made.
pub fn in_peft(name: &str) -> String {
    let name = name.replace(".lora.a", ".lora_A.weight").replace(".lora.b", ".lora_B.weight");
    format!("base_model.model.{name}")
}
