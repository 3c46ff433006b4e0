//! The whole model and its loss. A parameter's field path is its name in Hugging Face's checkpoints.

use std::path::Path;

use anyhow::Result;
use burn::module::{Module, Param};
use burn::tensor::{Device, Int, Tensor, TensorData};
use zeroshard_burn::{Pass, ops};

use super::Lora;
use super::attention::{Cache, Context};
use super::config::LlamaConfig;
use super::layer::{Layer, Linear, RmsNorm};
use super::source::{Scope, Seeded, Source};
use super::weights::Weights;

/// A pass that would keep more activations than this for backward, 2 GiB, computes them again instead.
const MOST_KEPT: usize = 1 << 29;

/// Tokens, and whether the loss covers each.
pub type Sequence = Vec<(u32, bool)>;

/// `LlamaForCausalLM`, and its like.
#[derive(Module, Debug)]
pub struct Llama {
    model: Decoder,
    lm_head: Linear,
    #[module(skip)]
    config: LlamaConfig,
}

#[derive(Module, Debug)]
struct Decoder {
    embed_tokens: Embedding,
    layers: Vec<Layer>,
    norm: RmsNorm,
}

#[derive(Module, Debug)]
struct Embedding {
    weight: Param<Tensor<2>>,
}

impl Llama {
    /// A model with fresh weights.
    pub fn seeded(config: &LlamaConfig, seed: u64, device: &Device) -> Result<Self> {
        Self::new(config, &Seeded(seed), None, device)
    }

    /// The model in a Hugging Face folder. Every name, shape and dtype is checked now; the values
    /// are read when a parameter is first used.
    pub fn pretrained(
        config: &LlamaConfig,
        folder: &Path,
        lora: Option<&Lora>,
        device: &Device,
    ) -> Result<Self> {
        let weights = Weights::open(folder, config.tied)?;
        let model = Self::new(config, &weights, lora, device)?;
        weights.check_all_used()?;
        lora.map_or(Ok(()), Lora::check_all_used)?;
        Ok(model)
    }

    fn new(
        config: &LlamaConfig,
        source: &dyn Source,
        lora: Option<&Lora>,
        device: &Device,
    ) -> Result<Self> {
        let root = Scope::root(source, lora, device);
        let (scope, table) = (root.child("model"), [config.vocab, config.hidden]);
        let weight = scope.child("embed_tokens").param("weight", table)?;
        let layers =
            (0..config.layers).map(|n| Layer::new(config, &scope.child(&format!("layers.{n}"))));
        let layers = layers.collect::<Result<_>>()?;
        let norm = RmsNorm::new(config.hidden, config, &scope.child("norm"))?;
        let lm_head = match config.tied {
            true => Linear::tied(weight.clone()),
            false => Linear::new(table, false, &root.child("lm_head"))?,
        };
        let model = Decoder { embed_tokens: Embedding { weight }, layers, norm };
        Ok(Self { model, lm_head, config: config.clone() })
    }

    /// The mean cross-entropy, in fp32, of the sequences' targets given the tokens before them.
    pub fn loss(&self, pass: &Pass, sequences: &[Sequence], device: &Device) -> Tensor<1> {
        let lengths = Vec::from_iter(sequences.iter().map(|own| own.len() - 1));
        let pairs = || sequences.iter().flat_map(|own| own.windows(2));
        let tokens = indices(pairs().map(|pair| pair[0].0).collect(), device);
        let scored = (0..).zip(pairs()).filter(|(_, pair)| pair[1].1);
        let (places, targets): (Vec<u32>, Vec<u32>) =
            scored.map(|(at, pair)| (at, pair[1].0)).unzip();
        let places = (places.len() < tokens.dims()[0]).then(|| indices(places, device));
        let LlamaConfig { layers, hidden, intermediate, .. } = self.config;
        let recomputes = tokens.dims()[0] * layers * (7 * hidden + 3 * intermediate) > MOST_KEPT;

        let embed = move |own: &Embedding, ()| ops::embedding(&own.weight, tokens.clone());
        let mut x = pass.block(&self.model.embed_tokens, (), embed);
        let contexts = Context::all(&self.config, &lengths, None, device);
        for (layer, context) in self.model.layers.iter().zip(contexts) {
            let forward = move |layer: &Layer, x: Tensor<2>| layer.forward(x, &context);
            x = match recomputes {
                true => pass.recomputed_block(layer, x, forward),
                false => pass.block(layer, x, forward),
            };
        }
        let score = move |(norm, head): &(RmsNorm, Linear), x: Tensor<2>| {
            let x = places.iter().fold(x, |x, places| x.select(0, places.clone()));
            ops::cross_entropy(head.forward(norm.forward(x)), &targets)
        };
        pass.block(&self.head(), x, score).into_tensor()
    }

    /// The logits of the token after `tokens`, which follow those in `cache`. Under an engine it takes
    /// the `pass` of an evaluation.
    pub fn next_logits(
        &self,
        pass: Option<&Pass>,
        tokens: &[u32],
        cache: &Cache,
        device: &Device,
    ) -> Vec<f32> {
        let (len, tokens) = (tokens.len(), indices(tokens.to_vec(), device));
        let embed = move |own: &Embedding| ops::embedding(&own.weight, tokens.clone());
        let mut x = call(pass, &self.model.embed_tokens, embed);
        let contexts = Context::all(&self.config, &[len], Some(cache), device);
        for (layer, context) in self.model.layers.iter().zip(contexts) {
            x = call(pass, layer, move |layer| layer.forward(x.clone(), &context));
        }
        let last = x.narrow(0, len - 1, 1);
        let logits =
            call(pass, &self.head(), move |(norm, head)| head.forward(norm.forward(last.clone())));
        logits.into_data().iter().collect()
    }

    fn head(&self) -> (RmsNorm, Linear) {
        (self.model.norm.clone(), self.lm_head.clone())
    }
}

fn call<M: Module + 'static>(
    pass: Option<&Pass>,
    module: &M,
    forward: impl Fn(&M) -> Tensor<2> + 'static,
) -> Tensor<2> {
    match pass {
        Some(pass) => pass.block(module, (), move |module, ()| forward(module)).into_tensor(),
        None => forward(module),
    }
}

fn indices(values: Vec<u32>, device: &Device) -> Tensor<1, Int> {
    let shape = [values.len()];
    Tensor::from_data(TensorData::new(values, shape), device)
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use zeroshard_burn::{Config, Engine, World};

    use super::*;
    use crate::llama::source::Lazy;

    #[derive(Default)]
    struct Recorder(RefCell<Vec<(String, Vec<usize>)>>);

    impl Source for Recorder {
        fn find(&self, name: &str, shape: &[usize]) -> Result<Lazy> {
            self.0.borrow_mut().push((name.to_owned(), shape.to_vec()));
            Seeded(0).find(name, shape)
        }
    }

    #[test]
    fn the_engine_knows_each_parameter_by_the_name_and_shape_it_was_loaded_with() {
        let config = LlamaConfig {
            head_norms: true,
            qkv_bias: true,
            output_bias: true,
            mlp_bias: true,
            tied: false,
            ..LlamaConfig::BYTE_LEVEL
        };
        let loaded = Recorder::default();
        let model = Llama::new(&config, &loaded, None, &Device::flex()).unwrap();
        let engine = Engine::new(model, &Config::default(), &World::from_env().unwrap()).unwrap();
        let state = engine.state_dict().unwrap().into_iter();
        let mut known: Vec<_> = state.map(|(name, data)| (name, data.shape().to_vec())).collect();
        let mut loaded = loaded.0.into_inner();
        known.sort();
        loaded.sort();
        assert_eq!(known, loaded);
    }
}
