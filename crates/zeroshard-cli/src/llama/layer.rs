//! One decoder layer. Field names and shapes are those of Hugging Face's checkpoints.
//!
//! Activations are `[features, tokens]`, the transpose of the usual. A projection is then
//! `weight @ x` with the `[out, in]` weight as it is stored, and the weight's gradient comes out
//! contiguous in that same shape, so nothing the size of a weight is ever transposed.

use anyhow::Result;
use burn::module::{Module, Param};
use burn::tensor::activation::silu;
use burn::tensor::{DType, Tensor};

use super::attention::Positions;
use super::config::LlamaConfig;
use super::source::Scope;

#[derive(Module, Debug)]
pub struct Layer {
    self_attn: Attention,
    mlp: Mlp,
    input_layernorm: RmsNorm,
    post_attention_layernorm: RmsNorm,
}

impl Layer {
    pub fn new(config: &LlamaConfig, scope: &Scope) -> Result<Self> {
        Ok(Self {
            self_attn: Attention::new(config, &scope.child("self_attn"))?,
            mlp: Mlp::new(config, &scope.child("mlp"))?,
            input_layernorm: RmsNorm::new(config, &scope.child("input_layernorm"))?,
            post_attention_layernorm: RmsNorm::new(
                config,
                &scope.child("post_attention_layernorm"),
            )?,
        })
    }

    pub fn forward(&self, x: Tensor<2>, positions: &Positions) -> Tensor<2> {
        let x = self.self_attn.forward(self.input_layernorm.forward(x.clone()), positions) + x;
        self.mlp.forward(self.post_attention_layernorm.forward(x.clone())) + x
    }
}

#[derive(Module, Debug)]
struct Attention {
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    o_proj: Linear,
}

impl Attention {
    fn new(config: &LlamaConfig, scope: &Scope) -> Result<Self> {
        let linear = |name, shape| Linear::new(shape, config.attention_bias, &scope.child(name));
        let (queries, keys) = (config.heads * config.head_dim, config.kv_heads * config.head_dim);
        Ok(Self {
            q_proj: linear("q_proj", [queries, config.hidden])?,
            k_proj: linear("k_proj", [keys, config.hidden])?,
            v_proj: linear("v_proj", [keys, config.hidden])?,
            o_proj: linear("o_proj", [config.hidden, queries])?,
        })
    }

    fn forward(&self, x: Tensor<2>, positions: &Positions) -> Tensor<2> {
        let projections = [&self.q_proj, &self.k_proj, &self.v_proj];
        let [q, k, v] = projections.map(|linear| linear.forward(x.clone()).cast(DType::F32));
        self.o_proj.forward(positions.attend(q, k, v).cast(x.dtype()))
    }
}

#[derive(Module, Debug)]
struct Mlp {
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
}

impl Mlp {
    fn new(config: &LlamaConfig, scope: &Scope) -> Result<Self> {
        let linear = |name, shape| Linear::new(shape, config.mlp_bias, &scope.child(name));
        Ok(Self {
            gate_proj: linear("gate_proj", [config.intermediate, config.hidden])?,
            up_proj: linear("up_proj", [config.intermediate, config.hidden])?,
            down_proj: linear("down_proj", [config.hidden, config.intermediate])?,
        })
    }

    fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        self.down_proj.forward(silu(self.gate_proj.forward(x.clone())) * self.up_proj.forward(x))
    }
}

#[derive(Module, Debug)]
pub struct Linear {
    pub weight: Param<Tensor<2>>,
    pub bias: Option<Param<Tensor<1>>>,
}

impl Linear {
    pub fn new(shape: [usize; 2], biased: bool, scope: &Scope) -> Result<Self> {
        let bias = biased.then(|| scope.param("bias", [shape[0]])).transpose()?;
        Ok(Self { weight: scope.param("weight", shape)?, bias })
    }

    pub fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        let y = self.weight.val().matmul(x);
        match &self.bias {
            Some(bias) => y + bias.val().unsqueeze_dim(1),
            None => y,
        }
    }
}

#[derive(Module, Debug)]
pub struct RmsNorm {
    weight: Param<Tensor<1>>,
    eps: f64,
}

impl RmsNorm {
    pub fn new(config: &LlamaConfig, scope: &Scope) -> Result<Self> {
        Ok(Self { weight: scope.param("weight", [config.hidden])?, eps: config.norm_eps })
    }

    pub fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        let dtype = x.dtype();
        let x = x.cast(DType::F32);
        let scale = ((x.clone() * x.clone()).mean_dim(0) + self.eps).sqrt().recip();
        (x * scale * self.weight.val().cast(DType::F32).unsqueeze_dim(1)).cast(dtype)
    }
}
