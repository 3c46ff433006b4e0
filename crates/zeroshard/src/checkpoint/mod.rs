//! Checkpoints on disk: their format, and writing, finding, reading and exporting them.
//!
//! A checkpoint is a folder with one safetensors file for each rank that saved it, and a manifest
//! whose arrival commits it. Nothing here communicates; the engine's save and load do that.
//!
//! May import: `layout`, `monitor`, `numerics`.

mod background;
mod disk;
mod draft;
mod export;
mod extras;
#[cfg(test)]
pub(crate) mod faults;
mod folder;
mod imported;
mod manifest;
mod numbering;
mod options;
pub mod pretrained;
mod reader;
mod shard;
pub(crate) mod state_dict;
mod strays;

pub use safetensors::Dtype as TensorType;

pub(crate) use self::background::Background;
pub(crate) use self::draft::Draft;
pub use self::export::export;
pub(crate) use self::export::{ModelFile, Source};
pub use self::extras::{Expected, Extras, Key, Loaded, ParamState, Tensor, Tensors};
pub(crate) use self::extras::{cast, tensor_type};
pub use self::folder::{Found, find, list};
pub use self::imported::{Imported, Run};
pub(crate) use self::manifest::Cut;
pub use self::manifest::{Manifest, SavedOptimizer, SavedParam, SavedWindow};
pub use self::options::{LoadOptions, SaveOptions};
pub use self::reader::Checkpoint;
pub(crate) use self::reader::Files;
pub(crate) use self::shard::{Entry, Kind, ShardWriter};
pub(crate) use self::strays::{Strays, newest_save, prepare_for_rescue};
pub use crate::monitor::{Meter, Progress};
