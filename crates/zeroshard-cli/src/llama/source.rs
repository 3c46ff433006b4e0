//! Where initial weights come from. Parameters are lazy, so that no rank holds the whole model.

use anyhow::Result;
use burn::module::{Param, ParamId};
use burn::tensor::{Device, Tensor, TensorData};

use crate::random::Random;

/// Makes a parameter's values, when and if they are needed.
pub type Lazy = Box<dyn FnOnce() -> TensorData + Send + Sync>;

/// Supplies parameters by their Hugging Face names.
pub trait Source {
    /// Fails now if the parameter can't be supplied later.
    fn find(&self, name: &str, shape: &[usize]) -> Result<Lazy>;
}

/// Fresh weights that depend only on this seed and the parameter's name.
pub struct Seeded(pub u64);

impl Source for Seeded {
    fn find(&self, name: &str, shape: &[usize]) -> Result<Lazy> {
        const DEVIATION: f64 = 0.02;
        let mut random = Random::new([self.0].into_iter().chain(name.bytes().map(u64::from)));
        let (is_norm, shape) = (name.ends_with("norm.weight"), shape.to_vec());
        Ok(Box::new(move || {
            let mut uniform = || ((2.0 * random.unit() - 1.0) * 3f64.sqrt() * DEVIATION) as f32;
            let values = (0..shape.iter().product()).map(|_| if is_norm { 1.0 } else { uniform() });
            TensorData::new(values.collect(), shape)
        }))
    }
}

/// A place in the module tree, from which parameters are named.
pub struct Scope<'a> {
    source: &'a dyn Source,
    device: &'a Device,
    prefix: String,
}

impl<'a> Scope<'a> {
    pub fn root(source: &'a dyn Source, device: &'a Device) -> Self {
        Self { source, device, prefix: String::new() }
    }

    pub fn child(&self, name: &str) -> Self {
        Self { prefix: format!("{}{name}.", self.prefix), ..*self }
    }

    pub fn param<const D: usize>(&self, name: &str, shape: [usize; D]) -> Result<Param<Tensor<D>>> {
        let values = self.source.find(&format!("{}{name}", self.prefix), &shape)?;
        let init = move |device: &Device, trained| {
            Tensor::from_data(values(), device).set_require_grad(trained)
        };
        Ok(Param::uninitialized(ParamId::new(), init, self.device.clone(), true, shape.into()))
    }
}
