//! Causal grouped-query attention with rotary positions, in fp32.

use burn::tensor::activation::softmax;
use burn::tensor::{Device, Tensor, TensorData};

use super::config::LlamaConfig;

/// The tables that all layers share for one batch shape.
#[derive(Clone, Debug)]
pub struct Positions {
    sequences: usize,
    length: usize,
    head_dim: usize,
    /// `[1, 2, head_dim / 2 * tokens]`: the factors of a head's two halves.
    cos: Tensor<3>,
    /// The same for the two halves swapped, with the sign of the rotation.
    sin: Tensor<3>,
    /// `[1, 1, 1, keys, queries]`: minus infinity where the key comes later, else 0.
    mask: Tensor<5>,
}

impl Positions {
    pub fn new(config: &LlamaConfig, [sequences, length]: [usize; 2], device: &Device) -> Self {
        let (mut cos, mut sin) = (Vec::new(), Vec::new());
        for pair in 0..config.head_dim / 2 {
            let frequency = config.rope.frequency(pair, config.head_dim);
            let angles = (0..length).map(|position| position as f64 * frequency);
            cos.extend(
                angles.clone().map(|a| a.cos() as f32).collect::<Vec<_>>().repeat(sequences),
            );
            sin.extend(angles.map(|a| a.sin() as f32).collect::<Vec<_>>().repeat(sequences));
        }
        let halves = [1, 2, cos.len()];
        let sin = sin.iter().map(|x| -x).chain(sin.iter().copied()).collect();
        let hidden = |at: usize| if at / length > at % length { f32::NEG_INFINITY } else { 0.0 };
        let mask = (0..length * length).map(hidden).collect();
        Self {
            sequences,
            length,
            head_dim: config.head_dim,
            cos: Tensor::from_data(TensorData::new(cos.repeat(2), halves), device),
            sin: Tensor::from_data(TensorData::new(sin, halves), device),
            mask: Tensor::from_data(TensorData::new(mask, [1, 1, 1, length, length]), device),
        }
    }

    /// Takes and returns `[heads * head_dim, tokens]`; `k` and `v` may have fewer heads than `q`.
    pub fn attend(&self, q: Tensor<2>, k: Tensor<2>, v: Tensor<2>) -> Tensor<2> {
        let shape = q.dims();
        let kv_heads = k.dims()[0] / self.head_dim;
        // Views of `[kv_heads, group, sequences, head_dim, length]`. Keys and values have a group
        // of one, which the matmuls broadcast.
        let split = |x: Tensor<2>| {
            let group = x.dims()[0] / self.head_dim / kv_heads;
            x.reshape([kv_heads, group, self.head_dim, self.sequences, self.length]).swap_dims(2, 3)
        };
        let q = split(self.rotate(q) * (self.head_dim as f64).powf(-0.5));
        let scores = split(self.rotate(k)).swap_dims(3, 4).matmul(q) + self.mask.clone();
        split(v).matmul(softmax(scores, 3)).swap_dims(2, 3).reshape(shape)
    }

    fn rotate(&self, x: Tensor<2>) -> Tensor<2> {
        let shape = x.dims();
        let x = x.reshape([shape[0] / self.head_dim, 2, self.head_dim / 2 * shape[1]]);
        let swapped = Tensor::cat(vec![x.clone().narrow(1, 1, 1), x.clone().narrow(1, 0, 1)], 1);
        (swapped * self.sin.clone() + x * self.cos.clone()).reshape(shape)
    }
}
