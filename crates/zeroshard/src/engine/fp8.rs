//! What the ranks do together for FP8 layers, and their part of a checkpoint.

use std::sync::{Arc, Mutex};

use std::collections::BTreeMap;

use super::Engine;
use super::checkpoint::fit::unwrapped;
use crate::checkpoint::{Tensor, TensorType, Tensors};
use crate::error::Result;
use crate::numerics::fp8::{OPERANDS, Operand, Scales};
use crate::sync::lock;

impl Engine {
    /// The scales of the FP8 layers. A front end casts with them, and tells them what it sees.
    pub fn fp8(&self) -> &Arc<Mutex<Scales>> {
        &self.fp8
    }

    /// Finds the amax of those of `params` that owners cast in pieces, now that they have changed.
    pub(super) async fn measure_fp8_weights(&self, call: &str, params: &[usize]) -> Result<()> {
        let mut params = params.to_vec();
        params.retain(|&param| self.layout.bucket_of(param).fp8_gather.is_some());
        if params.is_empty() {
            return Ok(());
        }
        let own = self.execute(async |executor| executor.amaxes(&params).await).await?;
        let all = self.together(call).share(&own).await?;
        for (index, &param) in params.iter().enumerate() {
            lock(&self.fp8).set_weight_amax(param, all.iter().map(|amaxes| amaxes[index]));
        }
        Ok(())
    }

    /// Every operand of every FP8 layer, with its name in a checkpoint.
    fn fp8_operands(&self) -> Vec<(usize, Operand, String)> {
        let of = |param: usize| {
            let name = &self.layout.params[param].name;
            OPERANDS.map(|operand| (param, operand, format!("fp8/{name}/{}", operand as usize)))
        };
        lock(&self.fp8).params().into_iter().flat_map(of).collect()
    }

    /// The shared tensors that a front end adds to a save. A load restores them by itself.
    pub fn fp8_tensors(&self) -> Tensors<'static> {
        let tensor = |(param, operand, name)| {
            let values = lock(&self.fp8).save(param, operand);
            let bytes = bytemuck::cast_slice(&values).to_vec().into();
            (name, Tensor { dtype: TensorType::F32, shape: vec![values.len()], bytes })
        };
        self.fp8_operands().into_iter().map(tensor).collect()
    }

    pub(super) fn restore_fp8(&self, shared: &Tensors<'_>) {
        let shared = BTreeMap::from_iter(shared.iter().map(|(name, t)| (unwrapped(name), t)));
        for (param, operand, name) in self.fp8_operands() {
            let saved = shared
                .get(&unwrapped(&name))
                .map(|tensor| bytemuck::pod_collect_to_vec(&tensor.bytes));
            lock(&self.fp8).load(param, operand, &saved.unwrap_or_default());
        }
    }
}
