//! Other programs' checkpoints: noticing one, and reading one that a front end has opened.

use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::disk::{self, damaged};
use super::{Manifest, Tensors};
use crate::error::{Error, Result};

/// Memory that the front end lends, such as a part of a mapped file.
pub type Run = Box<dyn AsRef<[u8]> + Send + Sync>;

/// Another program's checkpoint, in our terms.
pub struct Imported {
    /// Its folder.
    pub path: PathBuf,
    /// It has no files and no cuts.
    pub manifest: Manifest,
    /// The model's buffers.
    pub buffers: Tensors<'static>,
    /// Each weight and moment, under the name that it would have in our files, as its parts in order.
    pub runs: HashMap<String, Vec<Run>>,
}

/// Hands the `bytes` of the tensor `name` to `take`, in parts.
pub(super) fn visit(
    (path, runs): (&Path, &HashMap<String, Vec<Run>>),
    name: &str,
    bytes: Range<usize>,
    mut take: impl FnMut(&[u8]),
) -> Result<()> {
    let mut start = 0;
    for run in runs.get(name).into_iter().flatten().map(|run| (**run).as_ref()) {
        let clip = |at: usize| at.saturating_sub(start).min(run.len());
        if clip(bytes.start) < clip(bytes.end) {
            take(&run[clip(bytes.start)..clip(bytes.end)]);
        }
        start += run.len();
    }
    if start < bytes.end { Err(damaged(path, format!("lacks a part of {name:?}"))) } else { Ok(()) }
}

/// Refuses a `folder` that is, or has one level down, another program's checkpoint. Finding nothing
/// there would start the run over.
pub(super) fn refuse_strangers(folder: &Path) -> Result<()> {
    let below = disk::names(folder).unwrap_or_default().into_iter().map(|name| folder.join(name));
    for path in [folder.to_owned()].into_iter().chain(below) {
        let names = disk::names(&path).unwrap_or_default();
        let has = |end: &str| names.iter().any(|name| name.ends_with(end));
        let problem = if has("_model_states.pt") {
            "DeepSpeed's; load it from PyTorch, with its folder's name as the tag"
        } else if has(".distcp") {
            "torch.distributed.checkpoint's; make one file of it with `python -m \
             torch.distributed.checkpoint.format_utils dcp_to_torch FOLDER FILE`, and give what \
             torch.load finds in that to engine.load_state_dict and optimizer.load_state_dict"
        } else {
            continue;
        };
        return Err(Error::Checkpoint(format!("the checkpoint {} is {problem}", path.display())));
    }
    Ok(())
}
