//! Saving and loading an engine's training state, and writing its weights out.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use burn::module::Module;
use burn::tensor::{DType, Device, TensorData};
use serde_json::Value;
use zeroshard::checkpoint::{Expected, Extras, Key, Tensor, TensorType};
use zeroshard::frontend::{Dtype, FutureExt, lock};
use zeroshard::{Error, LoadOptions, Result, SaveOptions};

use crate::block::draw_seed;
use crate::engine::Engine;
use crate::state::Swap;
use crate::survey::{Entry, map};
use crate::weights::burn_dtype;

const CLIENT_STATE: &str = "client_state";
const SEED: &str = "burn.seed";

/// A client state, and files by name.
pub(crate) type Carried = (Value, BTreeMap<String, Vec<u8>>);

/// What [`Engine::load_checkpoint`] found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Restored {
    /// The checkpoint's folder.
    pub path: PathBuf,
    /// What rank 0 passed to the save.
    pub client_state: Value,
    /// The module's tensors that the checkpoint lacks. Empty if the load was strict.
    pub missing: Vec<String>,
    /// The checkpoint's tensors that the module lacks. Empty if the load was strict.
    pub unexpected: Vec<String>,
}

impl<M: Module> Engine<M> {
    /// The steps taken, those before a loaded checkpoint and skipped ones included.
    pub fn steps(&self) -> u64 {
        lock(&self.shared.core).steps()
    }

    /// Saves the training state to a sub-folder of `folder`, and returns its path. `client_state` is
    /// whatever else a resumed run needs, such as its place in the data.
    ///
    /// Every rank must call it. A save that fails or is killed
    /// leaves the earlier checkpoints as they were.
    ///
    /// ```no_run
    /// # use zeroshard_burn::{Engine, LoadOptions, SaveOptions};
    /// # fn run(engine: &mut Engine<burn::nn::Linear>) -> zeroshard_burn::Result<()> {
    /// let restored = engine.load_checkpoint("saves", &LoadOptions::new())?;
    /// let first = restored.and_then(|restored| restored.client_state.as_u64()).unwrap_or(0);
    /// for epoch in first..10 {
    ///     // Train for an epoch.
    ///     engine.save_checkpoint("saves", &SaveOptions::new().keep(2), (epoch + 1).into())?;
    /// }
    /// # Ok(()) }
    /// ```
    pub fn save_checkpoint(
        &mut self,
        folder: impl AsRef<Path>,
        options: &SaveOptions,
        client_state: Value,
    ) -> Result<PathBuf> {
        self.save_checkpoint_with_files(folder.as_ref(), options, client_state, &BTreeMap::new())
    }

    #[doc(hidden)]
    pub fn save_checkpoint_with_files(
        &mut self,
        folder: &Path,
        options: &SaveOptions,
        client_state: Value,
        files: &BTreeMap<String, Vec<u8>>,
    ) -> Result<PathBuf> {
        let seed = self.random_state();
        let shared = lock(&self.shared.core).fp8_tensors();
        let extras = Extras { shared, ..self.extras(seed, (client_state, files.clone())) };
        let saved = lock(&self.shared.core).save_checkpoint(folder, options, &extras).block_on();
        self.shared.or_rescue(saved)
    }

    /// Gives a rescue a client state and files.
    #[doc(hidden)]
    pub fn carry_in_rescue(&mut self, client_state: Value, files: BTreeMap<String, Vec<u8>>) {
        self.carried = (client_state, files);
    }

    fn extras(&self, seed: u64, (client_state, files): Carried) -> Extras<'static> {
        let bytes = seed.to_le_bytes().to_vec().into();
        Extras {
            per_rank: [(SEED.into(), Tensor { dtype: TensorType::U8, shape: vec![8], bytes })]
                .into(),
            values: [(CLIENT_STATE.into(), client_state)].into(),
            files: files.into_iter().map(|(name, bytes)| (name, bytes.into())).collect(),
            ..self.module_extras()
        }
    }

    /// Waits for a save in the [background](SaveOptions::async_save), and returns its outcome. Every
    /// rank must call it.
    ///
    /// The next save or load waits too. So does dropping the engine, but that can only log a failure.
    pub fn wait_for_checkpoint(&mut self) -> Result<()> {
        let outcome = lock(&self.shared.core).wait_for_checkpoint().block_on();
        self.shared.or_rescue(outcome)
    }

    /// Loads a checkpoint from `folder`, whatever world size, stage, layout or precision saved it.
    /// Returns `None` if no tag is given and the folder has none. Every rank must call it.
    ///
    /// A damaged checkpoint, or one of another model, is an error that changes nothing. At the world
    /// size that saved it, each rank's random numbers go on where they were.
    pub fn load_checkpoint(
        &mut self,
        folder: impl AsRef<Path>,
        options: &LoadOptions,
    ) -> Result<Option<Restored>> {
        let buffer = |entry: &Entry| (entry.name.clone(), (TensorType::F32, entry.shape.clone()));
        let expected = Expected { buffers: self.buffers().map(buffer).collect(), optimizer: None };
        let mut core = lock(&self.shared.core);
        let Some(mut loaded) =
            core.load_checkpoint(folder.as_ref(), options, &expected).block_on()?
        else {
            return Ok(None);
        };
        let dtype = burn_dtype(core.settings().precision);
        drop(core);

        let buffers = self.buffers().filter_map(|entry| {
            let Tensor { shape, bytes, .. } = loaded.extras.buffers.remove(&entry.name)?;
            let values: Vec<f32> = bytemuck::pod_collect_to_vec(&bytes);
            Some((entry.id, TensorData::new(values, shape).convert_dtype(dtype)))
        });
        let mut buffers = Swap(buffers.collect());
        // `valid` folds in the updates that running state still has pending.
        self.template.valid();
        self.template = map(self.template.clone(), &mut buffers);
        self.tape = Default::default();
        self.shared.refresh()?;
        let seed = loaded.extras.per_rank.get(SEED).and_then(|seed| seed.bytes[..].try_into().ok());
        if let Some(seed) = seed {
            self.reseed(u64::from_le_bytes(seed));
        }
        Ok(Some(Restored {
            path: loaded.path,
            client_state: loaded.extras.values.remove(CLIENT_STATE).unwrap_or_default(),
            missing: loaded.missing,
            unexpected: loaded.unexpected,
        }))
    }

    /// Writes the [`state_dict`](Self::state_dict) to `model.safetensors` in `folder`, as `F32`,
    /// `BF16` or `F16`. No rank holds more than one whole tensor at a time. Every rank must call it.
    pub fn save_model(&self, folder: impl AsRef<Path>, dtype: DType) -> Result<()> {
        let known = [Dtype::F32, Dtype::Bf16, Dtype::F16];
        let dtype =
            known.into_iter().find(|&known| burn_dtype(known) == dtype).ok_or_else(|| {
                Error::Usage(format!(
                    "a model can't be saved as {dtype:?}; choose F32, BF16 or F16"
                ))
            })?;
        let extras = self.module_extras();
        lock(&self.shared.core).save_model(folder.as_ref(), dtype, &extras).block_on().map(drop)
    }

    fn buffers(&self) -> impl Iterator<Item = &Entry> {
        self.entries.iter().filter(|entry| entry.is_buffer)
    }

    /// The module's names, and its running state in fp32.
    fn module_extras(&self) -> Extras<'static> {
        let mut own = Swap(HashMap::new());
        map(self.template.valid(), &mut own);
        let key = |entry: &Entry| {
            let param = self.shared.indices.get(&entry.id);
            let target = param.map_or(&entry.name, |&param| &self.shared.layout.params[param].name);
            Key { name: entry.name.clone(), target: target.clone() }
        };
        let buffer = |entry: &Entry| {
            let bytes = own.0[&entry.id].clone().convert_dtype(DType::F32).as_bytes().to_vec();
            let shape = entry.shape.clone();
            (entry.name.clone(), Tensor { dtype: TensorType::F32, shape, bytes: bytes.into() })
        };
        let keys = self.entries.iter().map(key).collect();
        Extras { keys, buffers: self.buffers().map(buffer).collect(), ..Extras::default() }
    }

    fn device(&self) -> &Device {
        &self.shared.devices[0]
    }

    fn reseed(&mut self, seed: u64) {
        self.device().seed(seed);
        self.seed = Some(seed);
    }

    /// Burn's generator can be seeded but not read. So every step ends by seeding it from itself,
    /// which makes its state a number that a checkpoint can hold.
    pub(crate) fn mark_step(&mut self) -> Result<()> {
        let seed = draw_seed(self.device());
        self.reseed(seed);
        if !lock(&self.shared.core).has_rescue() {
            return Ok(());
        }
        let extras = self.extras(seed, self.carried.clone());
        let core = lock(&self.shared.core);
        core.begin_mark(extras).and_then(|()| core.mark(Extras::default()))
    }

    /// The seed that the generator goes on from. If nothing was drawn since the last step it is that
    /// step's, so that saving doesn't change the run.
    fn random_state(&mut self) -> u64 {
        let next = draw_seed(self.device());
        let untouched = self.seed.filter(|&seed| {
            self.device().seed(seed);
            draw_seed(self.device()) == next
        });
        let seed = untouched.unwrap_or(next);
        self.reseed(seed);
        seed
    }
}
