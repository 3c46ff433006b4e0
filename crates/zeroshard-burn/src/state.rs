//! Reading and writing an engine's weights as plain tensors.

use std::collections::{BTreeMap, HashMap};

use burn::module::{Module, Param, ParamId};
use burn::tensor::{DType, Tensor, TensorData};
use zeroshard::Result;
use zeroshard::frontend::{Dtype, Floats, FutureExt, MASTER, fit, lock};

use crate::engine::Engine;
use crate::survey::{Each, map};

/// Values by id: taken from a module's tensors that it lacks, given to those that it has.
pub(crate) struct Swap(pub HashMap<ParamId, TensorData>);

impl Each for Swap {
    fn each<const D: usize>(&mut self, _: &str, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let Some(data) = self.0.get(&param.id) else {
            self.0.insert(param.id, param.val().into_data());
            return param;
        };
        param.map(|old| {
            Tensor::from_data(data.clone(), (&old.device(), data.dtype()))
                .set_require_grad(old.is_require_grad())
        })
    }
}

impl<M: Module> Engine<M> {
    /// Every float tensor of the module by its dotted name, whole, in fp32 and in the module's
    /// order. A tied weight appears under each name. Every rank must call it.
    pub fn state_dict(&self) -> Result<Vec<(String, TensorData)>> {
        let mut own = Swap(HashMap::new());
        map(self.template.valid(), &mut own);
        let core = lock(&self.shared.core);
        let entries = self.entries.iter().map(|entry| {
            let data = match self.shared.indices.get(&entry.id) {
                Some(&param) => TensorData::new(
                    core.read("state_dict", param, MASTER).block_on()?,
                    entry.shape.clone(),
                ),
                None => own.0[&entry.id].clone().convert_dtype(DType::F32),
            };
            Ok((entry.name.clone(), data))
        });
        entries.collect()
    }

    /// Overwrites the weights and running state with `state`, which must have exactly the names and
    /// shapes of [`state_dict`](Self::state_dict). Every rank must call it with the same values.
    pub fn load_state_dict(&mut self, state: &[(String, TensorData)]) -> Result<()> {
        const CALL: &str = "load_state_dict";
        let given: HashMap<&str, &TensorData> =
            state.iter().map(|(name, data)| (name.as_str(), data)).collect();
        let core = lock(&self.shared.core);
        let own = self.entries.iter().map(|entry| (entry.name.clone(), Some(entry.shape.clone())));
        let shape = |data: &TensorData| data.dtype().is_float().then(|| data.shape().to_vec());
        let outlines: Vec<_> =
            state.iter().map(|(name, data)| (name.clone(), shape(data))).collect();
        core.meet(CALL, fit(&own.collect::<Vec<_>>(), &outlines, true).problem).block_on()?;
        let mut buffers = Swap(HashMap::new());
        for entry in &self.entries {
            let data = given[entry.name.as_str()].clone();
            match self.shared.indices.get(&entry.id) {
                Some(&param) => {
                    core.write(
                        param,
                        MASTER,
                        Floats::new(Dtype::F32, data.convert_dtype(DType::F32).as_bytes()),
                    )
                    .block_on()?;
                }
                None => {
                    let dtype = crate::weights::burn_dtype(core.settings().precision);
                    buffers.0.insert(entry.id, data.convert_dtype(dtype));
                }
            }
        }
        core.publish(CALL, &Vec::from_iter(0..self.shared.layout.params.len())).block_on()?;
        drop(core);
        // `valid` folds in the updates that running state still has pending.
        self.template.valid();
        self.template = map(self.template.clone(), &mut buffers);
        self.shared.refresh()
    }

    /// The plain module with its whole fp32 weights, to save or to run without the engine. Every
    /// rank must call it.
    pub fn to_module(&self) -> Result<M> {
        let values =
            self.entries.iter().zip(self.state_dict()?).map(|(entry, (_, data))| (entry.id, data));
        // Through `valid`, so that the copy has running state of its own.
        let copy = map(self.template.valid(), &mut Swap(values.collect()));
        Ok(if self.entries.iter().any(|entry| entry.device.is_autodiff()) {
            copy.train()
        } else {
            copy
        })
    }

    /// This rank's flat, zero-padded pieces, by parameter name and then by kind: `weight`, `grad`,
    /// and moments such as `exp_avg`. What it doesn't hold is absent. It doesn't communicate.
    pub fn local_state(&self) -> Result<BTreeMap<String, BTreeMap<&'static str, Vec<f32>>>> {
        let core = lock(&self.shared.core);
        let mut state = BTreeMap::new();
        for (index, param) in self.shared.layout.params.iter().enumerate() {
            state.insert(param.name.clone(), core.local_state(index).block_on()?);
        }
        state.retain(|_, pieces| !pieces.is_empty());
        Ok(state)
    }
}
