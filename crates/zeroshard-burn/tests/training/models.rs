//! Small models with awkward shapes.

use burn::module::Module;
use burn::nn::conv::{Conv2d, Conv2dConfig};
use burn::nn::transformer::{TransformerEncoderConfig, TransformerEncoderLayer};
use burn::nn::{
    BatchNorm, BatchNormConfig, Embedding, EmbeddingConfig, Linear, LinearConfig, PaddingConfig2d,
};
use burn::tensor::activation::{relu, tanh};
use burn::tensor::{DType, Device, Int, Tensor};
use zeroshard_burn::Pass;

use crate::harness::{Case, device, mse, noise};

impl Case for Linear {
    fn build(device: &Device) -> Self {
        LinearConfig::new(16, 32).init(device)
    }

    fn loss(&self, batch: usize, dtype: DType) -> Tensor<1> {
        mse(self.forward(noise([4, 16], batch, dtype)), batch)
    }
}

/// Five-wide layers that are each called twice, and a head whose bias is one element.
#[derive(Module, Debug)]
pub struct Mlp {
    pub layers: Vec<Linear>,
    pub head: Linear,
}

impl Case for Mlp {
    fn build(device: &Device) -> Self {
        let layers = (0..2).map(|_| LinearConfig::new(5, 5).init(device)).collect();
        Self { layers, head: LinearConfig::new(5, 1).init(device) }
    }

    fn loss(&self, batch: usize, dtype: DType) -> Tensor<1> {
        let twice = self.layers.iter().chain(&self.layers);
        let x = twice.fold(noise([6, 5], batch, dtype), |x, layer| tanh(layer.forward(x)));
        mse(self.head.forward(x), batch)
    }
}

#[derive(Module, Debug)]
pub struct Residual {
    conv: Conv2d,
    pub norm: BatchNorm,
}

impl Residual {
    fn forward(&self, x: Tensor<4>) -> Tensor<4> {
        x.clone() + relu(self.norm.forward(self.conv.forward(x)))
    }
}

#[derive(Module, Debug)]
pub struct ConvNet {
    blocks: Vec<Residual>,
    head: Linear,
}

impl ConvNet {
    fn finish(&self, x: Tensor<4>, batch: usize) -> Tensor<1> {
        mse(self.head.forward(x.reshape([4, 48])) * 0.3, batch)
    }
}

impl Case for ConvNet {
    fn build(device: &Device) -> Self {
        let conv =
            Conv2dConfig::new([3, 3], [3, 3]).with_padding(PaddingConfig2d::Same).with_bias(false);
        let block =
            |_| Residual { conv: conv.init(device), norm: BatchNormConfig::new(3).init(device) };
        Self { blocks: (0..2).map(block).collect(), head: LinearConfig::new(48, 2).init(device) }
    }

    fn loss(&self, batch: usize, dtype: DType) -> Tensor<1> {
        let x = noise([4, 3, 4, 4], batch, dtype);
        self.finish(self.blocks.iter().fold(x, |x, block| block.forward(x)), batch)
    }

    fn sharded_loss(&self, pass: &Pass, batch: usize, dtype: DType) -> Tensor<1> {
        let x = pass.block(&self.blocks[0], (), move |block, ()| {
            block.forward(noise([4, 3, 4, 4], batch, dtype))
        });
        self.finish(pass.block(&self.blocks[1], x, Residual::forward).into_tensor(), batch)
    }
}

/// An encoder whose embedding is also its head.
#[derive(Module, Debug)]
pub struct Encoder {
    embed: Embedding,
    layers: Vec<TransformerEncoderLayer>,
}

fn tokens(batch: usize) -> Tensor<2, Int> {
    let tokens: [[i32; 5]; 2] =
        [0, 1].map(|row| [1, 2, 3, 5, 8].map(|at| (at * (batch as i32 + 2) + row) % 11));
    Tensor::from_data(tokens, &device())
}

impl Encoder {
    fn finish(&self, x: Tensor<3>, batch: usize) -> Tensor<1> {
        mse(x.reshape([10, 8]).matmul(self.embed.weight.val().transpose()), batch)
    }
}

impl Case for Encoder {
    fn build(device: &Device) -> Self {
        let layers =
            TransformerEncoderConfig::new(8, 13, 2, 2).with_dropout(0.0).init(device).layers;
        Self { embed: EmbeddingConfig::new(11, 8).init(device), layers }
    }

    fn loss(&self, batch: usize, _: DType) -> Tensor<1> {
        let x = self.embed.forward(tokens(batch));
        self.finish(self.layers.iter().fold(x, |x, layer| layer.forward(x, None, None)), batch)
    }

    fn sharded_loss(&self, pass: &Pass, batch: usize, _: DType) -> Tensor<1> {
        let mut x = pass.block(&self.embed, (), move |embed, ()| embed.forward(tokens(batch)));
        for layer in &self.layers {
            x = pass.recomputed_block(layer, x, |layer, x| layer.forward(x, None, None));
        }
        self.finish(x.into_tensor(), batch)
    }
}

/// Layers of which each batch uses only some, and the last of which no batch uses.
#[derive(Module, Debug)]
pub struct Routed {
    pub experts: Vec<Linear>,
}

impl Routed {
    fn route(&self, batch: usize) -> Vec<&Linear> {
        (0..4)
            .filter(|expert| (batch * 5 % 15 + 1 + batch / 3) >> expert & 1 == 1)
            .map(|expert| &self.experts[expert])
            .collect()
    }
}

impl Case for Routed {
    fn build(device: &Device) -> Self {
        Self { experts: (0..5).map(|_| LinearConfig::new(3, 3).init(device)).collect() }
    }

    fn loss(&self, batch: usize, dtype: DType) -> Tensor<1> {
        mse(
            self.route(batch)
                .iter()
                .fold(noise([4, 3], batch, dtype), |x, expert| expert.forward(x)),
            batch,
        )
    }

    fn sharded_loss(&self, pass: &Pass, batch: usize, dtype: DType) -> Tensor<1> {
        let route = self.route(batch);
        let first =
            pass.block(route[0], (), move |expert, ()| expert.forward(noise([4, 3], batch, dtype)));
        let last =
            route[1..].iter().fold(first, |x, expert| pass.block(*expert, x, Linear::forward));
        mse(last.into_tensor(), batch)
    }
}
