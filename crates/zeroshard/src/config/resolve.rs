//! Turns checked keys into [`Settings`], and applies the rules that span several keys.

use std::path::{Component, PathBuf};
use std::time::Duration;

use zeroshard_kernels::{Dtype, Precision};

use super::entries::Entries;
use super::settings::{
    BatchSizes, Fp8Settings, LayoutKind, LossScale, MonitorSettings, Offload, Settings,
    TransportKind,
};
use super::{batch, optimizer, scheduler};
use crate::error::Result;

/// That of PyTorch's `GradScaler`, but for its floor.
const GRAD_SCALER: LossScale = LossScale::Dynamic {
    initial: 65536.0,
    window: 2000,
    hysteresis: 1,
    consecutive_hysteresis: false,
    min: 1e-6,
};

pub fn settings(keys: &Entries) -> Result<Settings> {
    let size = |path: &str| keys.whole(path).map(|n| usize::try_from(n).unwrap_or(usize::MAX));
    let limit = |name| size(&format!("zero_optimization.{name}")).unwrap_or(usize::MAX);
    let stage = keys.number("zero_optimization.stage") as u8;
    let (precision, autocast) = (precision(keys)?, autocast(keys)?);
    Ok(Settings {
        stage,
        layout: match keys.text("zeroshard.layout").as_deref() {
            Some("tensor") => LayoutKind::Tensor,
            Some("whole") => LayoutKind::Whole,
            _ => LayoutKind::Flat,
        },
        shard_size: shard_size(keys)?,
        reduce_dtype: dtype(keys, "communication_data_type")?,
        pack: keys.flag("zeroshard.pack"),
        bucket_size: limit("reduce_bucket_size").max(1),
        param_persistence_threshold: limit("stage3_param_persistence_threshold"),
        model_persistence_threshold: limit("stage3_model_persistence_threshold"),
        prefetch_size: size("zero_optimization.stage3_prefetch_bucket_size"),
        overlap_comm: keys.flag("zero_optimization.overlap_comm"),
        gather_16bit_weights_on_model_save: keys
            .flag("zero_optimization.stage3_gather_16bit_weights_on_model_save"),
        offload_optimizer: offload(keys, "offload_optimizer", stage >= 1)?,
        offload_param: offload(keys, "offload_param", stage == 3)?,
        batch: BatchSizes {
            total: size(batch::TOTAL),
            micro: size(batch::MICRO),
            accumulation: size(batch::ACCUMULATION),
        },
        dataloader_drop_last: keys.flag("dataloader_drop_last"),
        clip: Some(keys.number("gradient_clipping")).filter(|&norm| norm > 0.0),
        precision,
        auto_cast: precision == Dtype::F16 && keys.flag("fp16.auto_cast"),
        autocast,
        loss_scale: match (precision, autocast) {
            (Dtype::F16, _) => loss_scale(keys),
            (_, Some(Dtype::F16)) => GRAD_SCALER,
            _ => LossScale::Static(1.0),
        },
        fp8: fp8(keys),
        max_skipped_steps: keys.number("zeroshard.max_skipped_steps") as u32,
        optimizer: optimizer::resolve(keys)?,
        side_optimizer: optimizer::beside_muon(keys),
        optimizer_state: match keys.text("zeroshard.optimizer_state").as_deref() {
            Some("bf16") => Precision::Bf16,
            Some("8bit") => Precision::Codes,
            _ => Precision::F32,
        },
        scheduler: scheduler::resolve(keys)?,
        transport: match keys.text("zeroshard.transport").as_deref() {
            Some("shm") => TransportKind::Shm,
            Some("torch") => TransportKind::Torch,
            Some("mpi") => TransportKind::Mpi,
            _ => TransportKind::Auto,
        },
        reproducible: keys.flag("zeroshard.reproducible"),
        memory_limit: size("zeroshard.memory_limit"),
        rescue: keys.text("zeroshard.rescue").map(PathBuf::from),
        timeout: Duration::from_secs_f64(keys.number("zeroshard.timeout_s").max(1e-9)),
        monitor: MonitorSettings {
            print_every: keys.whole("steps_per_print").filter(|&steps| steps > 0),
            breakdown: keys.flag("wall_clock_breakdown"),
            tensorboard: curve_folder(keys, "tensorboard")?,
            csv: curve_folder(keys, "csv_monitor")?,
        },
    })
}

fn curve_folder(keys: &Entries, section: &str) -> Result<Option<PathBuf>> {
    if !keys.flag(&format!("{section}.enabled")) {
        return Ok(None);
    }
    let paths = ["output_path", "job_name"].map(|key| format!("{section}.{key}"));
    let [output, job] = paths.each_ref().map(|path| PathBuf::from_iter(keys.text(path)));
    let leaves =
        job.components().any(|part| !matches!(part, Component::Normal(_) | Component::CurDir));
    if leaves && !output.as_os_str().is_empty() {
        let problem = format!("{} leads out of {}; use a plain name", paths[1], paths[0]);
        return Err(keys.error(&paths[1], problem));
    }
    Ok(Some([output, job].iter().filter(|part| !part.as_os_str().is_empty()).collect()))
}

/// What `"auto"` became at `path`, for the keys whose default depends on others.
pub fn chosen(keys: &Entries, path: &str) -> Option<String> {
    match path {
        optimizer::WEIGHT_DECAY => Some(optimizer::weight_decay(keys).to_string()),
        optimizer::BETAS => Some(format!("{:?}", optimizer::betas(keys))),
        _ => None,
    }
}

fn precision(keys: &Entries) -> Result<Dtype> {
    match (keys.flag("fp16.enabled"), keys.flag("bf16.enabled")) {
        (true, true) => {
            let problem = "fp16.enabled and bf16.enabled are both true; turn one off";
            Err(keys.error("bf16.enabled", problem))
        }
        (true, false) => Ok(Dtype::F16),
        (false, true) => Ok(Dtype::Bf16),
        (false, false) => Ok(Dtype::F32),
    }
}

fn shard_size(keys: &Entries) -> Result<Option<usize>> {
    let (ours, theirs) = ("zeroshard.shard_size", "zero_optimization.mics_shard_size");
    let given = |path| keys.given(path)?.value.as_ref()?.as_f64().filter(|&size| size > 0.0);
    match (given(ours), given(theirs)) {
        (Some(a), Some(b)) if a != b => {
            Err(keys.error(ours, format!("{ours} is {a}, but {theirs} is {b}; keep one")))
        }
        (a, b) => Ok(a.or(b).map(|size| size as usize)),
    }
}

fn autocast(keys: &Entries) -> Result<Option<Dtype>> {
    if !keys.flag("torch_autocast.enabled") {
        return Ok(None);
    }
    let path = "torch_autocast.dtype";
    match dtype(keys, path)? {
        Some(Dtype::F32) => {
            Err(keys.error(path, format!("{path} is fp32; choose bf16 or fp16, or turn it off")))
        }
        given => Ok(given.or(Some(Dtype::Bf16))),
    }
}

fn dtype(keys: &Entries, path: &str) -> Result<Option<Dtype>> {
    let Some(name) = keys.given(path).and_then(|entry| entry.value.as_ref()?.as_str()) else {
        return Ok(None);
    };
    match name.to_lowercase().trim_start_matches("torch.") {
        "fp32" | "float32" => Ok(Some(Dtype::F32)),
        "bf16" | "bfp16" | "bfloat16" => Ok(Some(Dtype::Bf16)),
        "fp16" | "float16" | "half" => Ok(Some(Dtype::F16)),
        _ => Err(keys.error(path, format!("{path} is {name:?}, but must be fp32, bf16 or fp16"))),
    }
}

fn fp8(keys: &Entries) -> Fp8Settings {
    let is = |key: &str, word| keys.text(&format!("zeroshard.fp8.{key}")).as_deref() == Some(word);
    Fp8Settings {
        enabled: keys.flag("zeroshard.fp8.enabled"),
        delayed: !is("recipe", "current"),
        hybrid: !is("format", "e4m3"),
        margin: keys.number("zeroshard.fp8.margin") as u32,
        history_len: keys.number("zeroshard.fp8.amax_history_len") as usize,
        most_recent: is("amax_compute_algo", "most_recent"),
        reduce_amax: keys.flag("zeroshard.fp8.reduce_amax"),
    }
}

fn loss_scale(keys: &Entries) -> LossScale {
    match keys.number("fp16.loss_scale") {
        0.0 => LossScale::Dynamic {
            initial: 2_f64.powi(keys.number("fp16.initial_scale_power") as i32),
            window: keys.number("fp16.loss_scale_window") as u64,
            hysteresis: keys.number("fp16.hysteresis") as u32,
            consecutive_hysteresis: keys.flag("fp16.consecutive_hysteresis"),
            min: keys.number("fp16.min_loss_scale"),
        },
        scale => LossScale::Static(scale),
    }
}

/// Reads an offload section, which counts only at a stage where its state is `sharded`.
fn offload(keys: &Entries, section: &str, sharded: bool) -> Result<Offload> {
    let [device, pin_memory, folder] = ["device", "pin_memory", "nvme_path"]
        .map(|name| format!("zero_optimization.{section}.{name}"));
    match keys.text(&device).as_deref().filter(|_| sharded) {
        Some("cpu") => Ok(Offload::Cpu { pin_memory: keys.flag(&pin_memory) }),
        Some("nvme") => match keys.text(&folder) {
            Some(path) => Ok(Offload::Nvme { path: path.into() }),
            None => {
                let problem = format!("{device} is \"nvme\", which needs a folder; set {folder}");
                Err(keys.error(&device, problem))
            }
        },
        _ => Ok(Offload::None),
    }
}
