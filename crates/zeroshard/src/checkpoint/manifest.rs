//! The manifest: the JSON file that describes a checkpoint, and whose arrival commits it.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;
use zeroshard_kernels::{Dtype, Precision};

use super::disk::{self, damaged};
use super::extras::Key;
use crate::error::{Error, Result};
use crate::layout::Raw;
use crate::numerics::Scaler;

pub const MANIFEST: &str = "zeroshard-checkpoint.json";

/// The newest format. A save writes the lowest version that has all that it needs.
pub const VERSION: u64 = 3;

const MOST_BYTES: u64 = 1 << 30;

/// No count comes near this, so adding to one can't overflow.
pub const MOST_COUNT: u64 = 1 << 53;

/// What a checkpoint holds, and where.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Manifest {
    /// The format's version.
    pub version: u64,
    /// Orders the saves into one folder, and is part of the names of this one's files.
    pub sequence: u64,
    /// Whether a load with no tag may pick it.
    pub latest: bool,
    /// The stage that it was saved at. A load ignores it.
    pub stage: u8,
    /// The precision that it was saved at. A load ignores it.
    pub precision: Dtype,
    /// The steps taken, skipped ones included.
    pub steps: u64,
    /// The steps skipped.
    pub skipped_steps: u64,
    /// The updates that the learning-rate schedule has counted.
    pub schedule_steps: u64,
    /// Whether the loss scale was dynamic.
    pub dynamic_scale: bool,
    /// The loss scaler's state.
    pub scaler: Scaler,
    /// The model's parameters.
    pub params: Vec<SavedParam>,
    /// The entries of its state dict.
    pub keys: Vec<Key>,
    /// The front end's plain values.
    pub values: BTreeMap<String, Value>,
    /// The accumulation window that had begun, if one had.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub window: Option<SavedWindow>,
    /// Each rank's file.
    pub files: Vec<Seal>,
}

/// Where an accumulation window stood.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedWindow {
    /// The micro-steps of a whole window.
    pub accumulation: usize,
    /// Those that had ended.
    pub micro_steps: usize,
    /// The backward passes since.
    pub passes: usize,
    /// The caller's own word on whether the micro-step under way is the last, if it gave one.
    #[serde(default)]
    pub boundary: Option<bool>,
    /// Whether a pass had no weight.
    pub plain: bool,
    /// The sum of the passes' weights on all ranks, if they had any.
    pub weight: Option<f64>,
    /// The sum of their losses.
    pub loss: Option<f64>,
    /// Whether a gradient overflowed that the script then changed.
    pub overflowed: bool,
    /// The parameters that have a summed gradient, by their place in the manifest.
    pub params: Vec<usize>,
}

impl SavedWindow {
    pub(crate) fn names<'a>(&self, manifest: &'a Manifest) -> HashSet<&'a str> {
        self.params.iter().filter_map(|&index| Some(&*manifest.params.get(index)?.name)).collect()
    }
}

/// One parameter of a checkpoint.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedParam {
    /// Its dotted path.
    pub name: String,
    /// Its whole shape.
    pub shape: Vec<usize>,
    /// The format that its weights are stored in, or `None` if it was left out as frozen.
    pub dtype: Option<Dtype>,
    /// What it really is, if its elements are bytes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub raw: Option<Raw>,
    /// Who wrote which elements, in order.
    pub(crate) cuts: Vec<Cut>,
    /// The updates that it has had.
    pub updates: u64,
    /// Its optimizer's state, if it has any.
    pub optimizer: Option<SavedOptimizer>,
}

/// A rank, and the range of a flattened parameter that its file holds.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Cut(pub usize, pub usize, pub usize);

/// An optimizer's state for one parameter.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SavedOptimizer {
    /// The optimizer's name.
    pub name: String,
    /// Whether our kernels ran it.
    pub built_in: bool,
    /// The tensors that are cut like the weight.
    pub moments: Vec<String>,
    /// How they are stored.
    #[serde(default, skip_serializing_if = "Precision::is_full")]
    pub precision: Precision,
    /// The whole tensors, each with the rank whose file has it.
    pub tensors: BTreeMap<String, usize>,
    /// The plain values.
    pub scalars: BTreeMap<String, Value>,
}

/// What identifies one rank's file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Seal {
    /// Its length.
    pub bytes: u64,
    /// Covers its header and its table of checksums.
    pub checksum: String,
}

impl SavedParam {
    /// The number of elements.
    pub fn numel(&self) -> usize {
        self.shape.iter().product()
    }

    /// The part of each cut that lies in `range`, as a range of the cut.
    pub(crate) fn overlaps(
        &self,
        range: Range<usize>,
    ) -> impl Iterator<Item = (Cut, Range<usize>)> {
        self.cuts.iter().filter_map(move |&cut @ Cut(_, start, end)| {
            let (from, to) = (start.max(range.start), end.min(range.end));
            (from < to).then(|| (cut, from - start..to - start))
        })
    }

    fn is_possible(&self, files: &[Seal]) -> bool {
        let most = self.shape.iter().try_fold(4_usize, |bytes, &len| bytes.checked_mul(len.max(1)));
        let covered = self.cuts.iter().try_fold(0, |at, &Cut(rank, start, end)| {
            let capacity = files.get(rank)?.bytes / self.dtype?.size() as u64;
            (start == at && end > start && (end - start) as u64 <= capacity).then_some(end)
        });
        let mut holders = self.optimizer.iter().flat_map(|state| state.tensors.values());
        most.is_some()
            && covered == Some(self.dtype.map_or(0, |_| self.numel()))
            && self.cuts.is_sorted_by(|a, b| a.0 < b.0)
            && self.updates <= MOST_COUNT
            && self.raw.iter().all(|raw| raw.bytes() == self.numel())
            && self.dtype.is_none_or(|dtype| (dtype == Dtype::Byte) == self.raw.is_some())
            && holders.all(|&rank| rank < files.len())
    }
}

/// The last bytes of a manifest that begins with `body`.
fn trailer(body: &[u8]) -> String {
    format!(",\"checksum\":\"{:016x}\"}}\n", xxh3_64(body))
}

impl Manifest {
    /// Reads the manifest of the checkpoint in the folder `path`.
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let path = path.join(MANIFEST);
        if disk::file_len(&path)? > MOST_BYTES {
            return Err(damaged(&path, "is too long to be a manifest"));
        }
        Self::decode(&path, &std::fs::read(&path).map_err(|error| disk::unreadable(&path, error))?)
    }

    /// The file's bytes, once it is certain that they can be read back.
    pub(crate) fn encode(&self) -> Result<Vec<u8>> {
        let refuse = |cause: serde_json::Error| {
            Error::Usage(format!("the values to save can't be stored ({cause}); simplify them"))
        };
        let mut bytes = serde_json::to_vec(self).map_err(refuse)?;
        serde_json::from_slice::<Self>(&bytes).map_err(refuse)?;
        bytes.pop();
        bytes.extend(trailer(&bytes).bytes());
        if bytes.len() as u64 > MOST_BYTES {
            return Err(Error::Usage("the values to save exceed 1 GiB; pass tensors".into()));
        }
        Ok(bytes)
    }

    fn decode(path: &Path, bytes: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }
        // First, because a newer format may have another kind of checksum.
        if let Ok(Versioned { version }) = serde_json::from_slice(bytes)
            && version > VERSION
        {
            return Err(Error::Checkpoint(format!(
                "{} has format version {version}, but zeroshard {} reads up to version {VERSION}; \
                 upgrade zeroshard",
                path.display(),
                env!("CARGO_PKG_VERSION")
            )));
        }
        let (body, end) = bytes.split_at(bytes.len().saturating_sub(trailer(&[]).len()));
        if end != trailer(body).as_bytes() {
            return Err(damaged(path, "is damaged: it doesn't match its checksum"));
        }
        let malformed =
            |how: String| damaged(path, format!("is malformed: {}", how.escape_debug()));
        let manifest: Self =
            serde_json::from_slice(bytes).map_err(|error| malformed(error.to_string()))?;
        manifest.flaw().map_or(Ok(manifest), |flaw| Err(malformed(flaw)))
    }

    /// The lowest format version that can hold it.
    pub(crate) fn needed_version(&self) -> u64 {
        let is_narrow =
            |param: &SavedParam| param.optimizer.iter().any(|state| !state.precision.is_full());
        match self.params.iter().any(|param| param.raw.is_some() || is_narrow(param)) {
            true => 3,
            false => 1 + u64::from(self.window.is_some()),
        }
    }

    pub(super) fn has_possible_counts(&self) -> bool {
        [self.sequence, self.steps, self.schedule_steps].iter().all(|&count| count <= MOST_COUNT)
            && self.skipped_steps <= self.steps
            && self.window.iter().all(|w| w.micro_steps.max(w.passes) as u64 <= MOST_COUNT)
            && self.scaler.scale.is_finite()
            && self.scaler.scale > 0.0
    }

    /// What makes the manifest one that no save writes.
    fn flaw(&self) -> Option<String> {
        if self.version == 0 || self.files.is_empty() || !self.has_possible_counts() {
            return Some("its version, counts or loss scale are impossible".into());
        }
        let mut names = HashSet::new();
        let mut params = self.params.iter();
        let param = params.find(|p| !p.is_possible(&self.files) || !names.insert(&p.name))?;
        Some(format!("the pieces of {} do not fit its shape or the files", param.name))
    }
}
