//! The whole model and its loss. A parameter's field path is its name in Hugging Face's checkpoints.

use std::path::Path;

use anyhow::Result;
use burn::module::{Module, Param};
use burn::tensor::activation::log_softmax;
use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use zeroshard_burn::Pass;

use super::attention::Positions;
use super::config::LlamaConfig;
use super::layer::{Layer, Linear, RmsNorm};
use super::source::{Scope, Seeded, Source};
use super::weights::Weights;

/// `LlamaForCausalLM`.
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
        Self::new(config, &Seeded(seed), device)
    }

    /// The model in a Hugging Face folder. Every name, shape and dtype is checked now; the values
    /// are read when a parameter is first used.
    pub fn pretrained(config: &LlamaConfig, folder: &Path, device: &Device) -> Result<Self> {
        let weights = Weights::open(folder, config.tied)?;
        let model = Self::new(config, &weights, device)?;
        weights.check_all_used()?;
        Ok(model)
    }

    fn new(config: &LlamaConfig, source: &dyn Source, device: &Device) -> Result<Self> {
        let root = Scope::root(source, device);
        let (scope, table) = (root.child("model"), [config.vocab, config.hidden]);
        let weight = scope.child("embed_tokens").param("weight", table)?;
        let layers =
            (0..config.layers).map(|n| Layer::new(config, &scope.child(&format!("layers.{n}"))));
        let layers = layers.collect::<Result<_>>()?;
        let norm = RmsNorm::new(config, &scope.child("norm"))?;
        let lm_head = match config.tied {
            true => Linear { weight: weight.clone(), bias: None },
            false => Linear::new(table, false, &root.child("lm_head"))?,
        };
        let model = Decoder { embed_tokens: Embedding { weight }, layers, norm };
        Ok(Self { model, lm_head, config: config.clone() })
    }

    /// The mean cross-entropy, in fp32, of each window's tokens given those before them.
    pub fn loss(&self, pass: &Pass, windows: &[&[u32]], device: &Device) -> Tensor<1> {
        let inputs: Vec<_> = windows.iter().map(|window| &window[..window.len() - 1]).collect();
        let targets = indices(windows.iter().map(|window| &window[1..]), device);
        let logits = self.head(self.features(pass, &inputs, device));
        // Flattening copies the vocabulary to the last axis. Along another, Burn reduces one element
        // at a time, which is slow and in fp32 drops much of a large vocabulary's tail.
        let logits =
            logits.transpose().flatten::<1>(0, 1).reshape([targets.dims()[0], self.config.vocab]);
        -log_softmax(logits, 1).gather(1, targets.unsqueeze_dim(1)).mean()
    }

    /// The fp32 logits of the token that follows `context`.
    pub fn next_logits(&self, pass: &Pass, context: &[u32], device: &Device) -> Tensor<2> {
        self.head(self.features(pass, &[context], device).narrow(1, context.len() - 1, 1))
    }

    /// The last layer's output, `[hidden, tokens]`, for sequences of one length.
    fn features(&self, pass: &Pass, sequences: &[&[u32]], device: &Device) -> Tensor<2> {
        let positions = Positions::new(&self.config, [sequences.len(), sequences[0].len()], device);
        let tokens = indices(sequences.iter().copied(), device);
        let mut x = pass.block(&self.model.embed_tokens, (), move |embed: &Embedding, ()| {
            embed.weight.val().select(0, tokens.clone()).transpose()
        });
        for layer in &self.model.layers {
            let positions = positions.clone();
            x = pass
                .block(layer, x, move |layer: &Layer, x: Tensor<2>| layer.forward(x, &positions));
        }
        x.into_tensor()
    }

    /// `[vocab, tokens]`. It is no block: backward starts here, so running it again would save nothing.
    fn head(&self, x: Tensor<2>) -> Tensor<2> {
        self.lm_head.forward(self.model.norm.forward(x)).cast(DType::F32)
    }
}

fn indices<'a>(sequences: impl Iterator<Item = &'a [u32]>, device: &Device) -> Tensor<1, Int> {
    let tokens: Vec<u32> = sequences.flatten().copied().collect();
    let shape = [tokens.len()];
    Tensor::from_data(TensorData::new(tokens, shape), device)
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
            attention_bias: true,
            mlp_bias: true,
            tied: false,
            ..LlamaConfig::BYTE_LEVEL
        };
        let loaded = Recorder::default();
        let model = Llama::new(&config, &loaded, &Device::flex()).unwrap();
        let engine = Engine::new(model, &Config::default(), &World::from_env().unwrap()).unwrap();
        let state = engine.state_dict().unwrap().into_iter();
        let mut known: Vec<_> = state.map(|(name, data)| (name, data.shape().to_vec())).collect();
        let mut loaded = loaded.0.into_inner();
        known.sort();
        loaded.sort();
        assert_eq!(known, loaded);
    }
}
