//! Where initial weights come from. Parameters are lazy, so that no rank holds the whole model.

use anyhow::Result;
use burn::module::{Param, ParamId};
use burn::tensor::{DType, Device, Tensor, TensorData};

use super::Lora;
use crate::random::Random;

/// Makes a parameter's values, when and if they are needed.
pub type Lazy = Box<dyn FnOnce() -> TensorData + Send + Sync>;

/// Supplies parameters by their Hugging Face names.
pub trait Source {
    /// Fails now if the parameter can't be supplied later.
    fn find(&self, name: &str, shape: &[usize]) -> Result<Lazy>;

    fn has(&self, _name: &str) -> bool {
        true
    }

    /// Fails if it has parameters that nobody has asked for.
    fn check_all_used(&self) -> Result<()> {
        Ok(())
    }
}

/// Fresh weights that depend only on this seed and the parameter's name.
pub struct Seeded(pub u64);

impl Source for Seeded {
    fn find(&self, name: &str, shape: &[usize]) -> Result<Lazy> {
        const DEVIATION: f64 = 0.02;
        let mut random = Random::new([self.0].into_iter().chain(name.bytes().map(u64::from)));
        let (is_norm, shape) = (name.ends_with("norm.weight"), shape.to_vec());
        // An adapter starts as peft's does.
        let bound = match name.rsplit('.').nth(1) {
            Some("lora_A") => (shape[1] as f64).sqrt().recip(),
            Some("lora_B") => 0.0,
            _ => 3f64.sqrt() * DEVIATION,
        };
        Ok(Box::new(move || {
            let mut uniform = || ((2.0 * random.unit() - 1.0) * bound) as f32;
            let values = (0..shape.iter().product()).map(|_| if is_norm { 1.0 } else { uniform() });
            TensorData::new(values.collect(), shape)
        }))
    }
}

/// A place in the module tree, from which parameters are named.
pub struct Scope<'a> {
    source: &'a dyn Source,
    /// With adapters, the model's own weights are frozen.
    pub lora: Option<&'a Lora>,
    device: &'a Device,
    prefix: String,
}

impl<'a> Scope<'a> {
    pub fn root(source: &'a dyn Source, lora: Option<&'a Lora>, device: &'a Device) -> Self {
        Self { source, lora, device, prefix: String::new() }
    }

    pub fn child(&self, name: &str) -> Self {
        Self { prefix: self.name_of(name) + ".", ..*self }
    }

    pub fn name_of(&self, field: &str) -> String {
        format!("{}{field}", self.prefix)
    }

    pub fn param<const D: usize>(
        &self,
        field: &str,
        shape: [usize; D],
    ) -> Result<Param<Tensor<D>>> {
        self.param_from(self.source, &self.name_of(field), shape, self.lora.is_none())
    }

    pub fn param_from<const D: usize>(
        &self,
        source: &dyn Source,
        name: &str,
        shape: [usize; D],
        trained: bool,
    ) -> Result<Param<Tensor<D>>> {
        let values = source.find(name, &shape)?;
        let init = move |device: &Device, trained| {
            Tensor::from_data(values(), (device, DType::F32)).set_require_grad(trained)
        };
        Ok(Param::uninitialized(ParamId::new(), init, self.device.clone(), trained, shape.into()))
    }
}
