//! Checkpoints: converts what only Python knows to and from the engine's [`Extras`].

use std::collections::BTreeMap;
use std::path::PathBuf;

use pyo3::prelude::*;
use serde_json::Value;
use zeroshard::checkpoint::{
    self, Expected, Extras, Key, LoadOptions, ParamState, SaveOptions, TensorType,
};
use zeroshard::frontend::Dtype;

use crate::Plain;
use crate::engine::Engine;
use crate::memory::{Bytes, HostTensor};
use crate::task::Task;

/// A dtype by its name in safetensors, a shape, and the bytes.
#[derive(FromPyObject, IntoPyObject)]
pub struct Tensor(Plain<TensorType>, Vec<usize>, Bytes);

pub type Tensors = BTreeMap<String, Tensor>;
pub type Values = Plain<BTreeMap<String, Value>>;

/// One parameter's state under an optimizer without kernels: fp32 pieces as bytes, whole tensors,
/// and scalars.
#[derive(FromPyObject, IntoPyObject)]
struct State(BTreeMap<String, Bytes>, Tensors, Values);

/// [`Extras`] as a dict.
#[derive(FromPyObject, IntoPyObject)]
#[pyo3(from_item_all)]
struct Contents {
    keys: Vec<(String, String)>,
    buffers: Tensors,
    shared: Tensors,
    per_rank: Tensors,
    values: Values,
    optimizer: Option<String>,
    states: BTreeMap<usize, State>,
    files: BTreeMap<String, Vec<u8>>,
}

fn tensors_in(tensors: Tensors) -> checkpoint::Tensors<'static> {
    let convert = |Tensor(Plain(dtype), shape, Bytes(bytes))| checkpoint::Tensor {
        dtype,
        shape,
        bytes: bytes.into(),
    };
    tensors.into_iter().map(|(name, tensor)| (name, convert(tensor))).collect()
}

pub fn tensor_out(tensor: checkpoint::Tensor<'_>) -> Tensor {
    Tensor(Plain(tensor.dtype), tensor.shape, Bytes(tensor.bytes.into_owned()))
}

pub fn tensors_out(tensors: checkpoint::Tensors<'_>) -> Tensors {
    tensors.into_iter().map(|(name, tensor)| (name, tensor_out(tensor))).collect()
}

impl Contents {
    fn into_extras(self) -> Extras<'static> {
        let state = |(param, State(pieces, tensors, Plain(scalars)))| {
            let pieces = pieces
                .into_iter()
                .map(|(key, Bytes(bytes))| (key, bytemuck::pod_collect_to_vec(&bytes).into()));
            (param, ParamState { pieces: pieces.collect(), tensors: tensors_in(tensors), scalars })
        };
        Extras {
            keys: self.keys.into_iter().map(|(name, target)| Key { name, target }).collect(),
            buffers: tensors_in(self.buffers),
            shared: tensors_in(self.shared),
            per_rank: tensors_in(self.per_rank),
            values: self.values.0,
            optimizer: self.optimizer,
            states: self.states.into_iter().map(state).collect(),
            files: self.files.into_iter().map(|(name, bytes)| (name, bytes.into())).collect(),
        }
    }

    fn of(extras: Extras<'_>) -> Self {
        let state = |(param, ParamState { pieces, tensors, scalars })| {
            let pieces = pieces
                .into_iter()
                .map(|(key, values)| (key, Bytes(bytemuck::cast_slice(&values).to_vec())));
            (param, State(pieces.collect(), tensors_out(tensors), Plain(scalars)))
        };
        Self {
            keys: Vec::new(),
            buffers: tensors_out(extras.buffers),
            shared: tensors_out(extras.shared),
            per_rank: tensors_out(extras.per_rank),
            values: Plain(extras.values),
            optimizer: extras.optimizer,
            states: extras.states.into_iter().map(state).collect(),
            files: BTreeMap::new(),
        }
    }
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Save {
    tag: Option<String>,
    save_latest: bool,
    exclude_frozen: bool,
    async_save: bool,
    keep: Option<usize>,
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Load {
    tag: Option<String>,
    strict: bool,
    optimizer: bool,
    schedule: bool,
    module_only: bool,
    imported: Option<Imported>,
}

/// A [`checkpoint::Imported`] as a dict.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Imported {
    path: PathBuf,
    manifest: Plain<checkpoint::Manifest>,
    buffers: Tensors,
    runs: BTreeMap<String, Vec<HostTensor>>,
}

impl From<Imported> for checkpoint::Imported {
    fn from(Imported { path, manifest, buffers, runs }: Imported) -> Self {
        let boxed = |run| Box::new(run) as checkpoint::Run;
        let runs =
            runs.into_iter().map(|(name, runs)| (name, runs.into_iter().map(boxed).collect()));
        Self { path, manifest: manifest.0, buffers: tensors_in(buffers), runs: runs.collect() }
    }
}

/// One engine's checkpoint calls.
#[pyclass(frozen, module = "zeroshard._core")]
pub struct Checkpoints(Py<Engine>);

#[pymethods]
impl Checkpoints {
    #[new]
    fn new(engine: Py<Engine>) -> Self {
        Self(engine)
    }

    fn save(&self, folder: PathBuf, save: Save, contents: Contents) -> Task {
        let options =
            SaveOptions::new().save_latest(save.save_latest).exclude_frozen(save.exclude_frozen);
        let options =
            save.tag.into_iter().fold(options.async_save(save.async_save), SaveOptions::tag);
        let (options, mut extras) =
            (save.keep.into_iter().fold(options, SaveOptions::keep), contents.into_extras());
        self.0.get().call(async move |mut state| {
            extras.shared.extend(state.engine.fp8_tensors());
            state.engine.save_checkpoint(&folder, &options, &extras).await
        })
    }

    /// Gives the path, the contents and the schedule's position, or `None`. `buffers` have no bytes.
    fn load(
        &self,
        folder: PathBuf,
        load: Load,
        buffers: Tensors,
        optimizer: Option<String>,
    ) -> Task {
        let options = LoadOptions::new()
            .strict(load.strict)
            .optimizer(load.optimizer)
            .schedule(load.schedule);
        let options =
            load.tag.into_iter().fold(options.module_only(load.module_only), LoadOptions::tag);
        let buffers =
            tensors_in(buffers).into_iter().map(|(name, like)| (name, (like.dtype, like.shape)));
        let expected = Expected { buffers: buffers.collect(), optimizer };
        self.0.get().call(async move |mut state| {
            let engine = &mut state.engine;
            let loaded = match load.imported {
                Some(other) => {
                    Some(engine.import_checkpoint(other.into(), &options, &expected).await?)
                }
                None => engine.load_checkpoint(&folder, &options, &expected).await?,
            };
            Ok(loaded.map(|loaded| {
                (loaded.path, Contents::of(loaded.extras), state.engine.schedule_steps())
            }))
        })
    }

    fn save_model(&self, folder: PathBuf, dtype: Plain<Dtype>, contents: Contents) -> Task {
        let extras = contents.into_extras();
        self.0.get().call(async move |state| {
            state.engine.save_model(&folder, dtype.0, &extras).await.map(drop)
        })
    }

    fn begin_mark(&self, contents: Contents) -> Task {
        let extras = contents.into_extras();
        self.0.get().call(async move |state| state.engine.begin_mark(extras))
    }

    fn mark(&self, contents: Contents) -> Task {
        let extras = contents.into_extras();
        self.0.get().call(async move |state| state.engine.mark(extras))
    }

    /// Gives what came of it. The script `has_written` to weights that the engine can't watch.
    fn rescue(&self, late: Contents, has_written: bool) -> Task {
        let late = late.into_extras();
        self.0.get().call(async move |mut state| {
            if has_written {
                state.engine.note_write();
            }
            Ok(state.engine.rescue(late).await)
        })
    }

    /// Waits for a save in the background: with the other ranks, or at exit `alone`.
    fn wait(&self, alone: bool) -> Task {
        self.0.get().call(async move |mut state| {
            if alone {
                state.engine.finish_saving().await
            } else {
                state.engine.wait_for_checkpoint().await
            }
        })
    }
}
