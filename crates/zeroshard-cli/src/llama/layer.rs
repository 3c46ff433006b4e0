//! One decoder layer. Field names and shapes are those of Hugging Face's checkpoints.

use anyhow::Result;
use burn::module::{Module, Param};
use burn::tensor::{DType, Tensor};
use zeroshard_burn::ops;

use super::adapter::Adapter;
use super::attention::Context;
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
        let norm = |name| RmsNorm::new(config.hidden, config, &scope.child(name));
        Ok(Self {
            self_attn: Attention::new(config, &scope.child("self_attn"))?,
            mlp: Mlp::new(config, &scope.child("mlp"))?,
            input_layernorm: norm("input_layernorm")?,
            post_attention_layernorm: norm("post_attention_layernorm")?,
        })
    }

    /// Takes and returns `[tokens, hidden]`.
    pub fn forward(&self, x: Tensor<2>, context: &Context) -> Tensor<2> {
        let x = self.self_attn.forward(self.input_layernorm.forward(x.clone()), context) + x;
        self.mlp.forward(self.post_attention_layernorm.forward(x.clone())) + x
    }
}

#[derive(Module, Debug)]
struct Attention {
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    o_proj: Linear,
    q_norm: Option<RmsNorm>,
    k_norm: Option<RmsNorm>,
}

impl Attention {
    fn new(config: &LlamaConfig, scope: &Scope) -> Result<Self> {
        let linear = |name, shape, biased| Linear::new(shape, biased, &scope.child(name));
        let norm = |name| {
            config.head_norms.then(|| RmsNorm::new(config.head_dim, config, &scope.child(name)))
        };
        let (queries, keys) = (config.heads * config.head_dim, config.kv_heads * config.head_dim);
        Ok(Self {
            q_proj: linear("q_proj", [queries, config.hidden], config.qkv_bias)?,
            k_proj: linear("k_proj", [keys, config.hidden], config.qkv_bias)?,
            v_proj: linear("v_proj", [keys, config.hidden], config.qkv_bias)?,
            o_proj: linear("o_proj", [config.hidden, queries], config.output_bias)?,
            q_norm: norm("q_norm").transpose()?,
            k_norm: norm("k_norm").transpose()?,
        })
    }

    fn forward(&self, x: Tensor<2>, context: &Context) -> Tensor<2> {
        let parts =
            [(&self.q_proj, &self.q_norm), (&self.k_proj, &self.k_norm), (&self.v_proj, &None)];
        let [q, k, v] = parts.map(|(linear, norm)| {
            let y = linear.forward(x.clone()).cast(DType::F32);
            norm.iter().fold(y, |y, norm| norm.forward(y))
        });
        self.o_proj.forward(context.attend(q, k, v).cast(x.dtype()))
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
        let (gate, up) = (self.gate_proj.forward(x.clone()), self.up_proj.forward(x));
        self.down_proj.forward(ops::swiglu(gate, up))
    }
}

#[derive(Module, Debug)]
pub struct Linear {
    pub weight: Param<Tensor<2>>,
    bias: Option<Param<Tensor<1>>>,
    lora: Option<Adapter>,
}

impl Linear {
    pub fn new(shape: [usize; 2], biased: bool, scope: &Scope) -> Result<Self> {
        let bias = biased.then(|| scope.param("bias", [shape[0]])).transpose()?;
        Ok(Self { weight: scope.param("weight", shape)?, bias, lora: Adapter::new(shape, scope)? })
    }

    pub fn tied(weight: Param<Tensor<2>>) -> Self {
        Self { weight, bias: None, lora: None }
    }

    pub fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        let y = ops::linear(x.clone(), self.weight.val());
        let y = self.bias.iter().fold(y, |y, bias| y + bias.val().unsqueeze());
        self.lora.iter().fold(y, |y, lora| y + lora.forward(x.clone()))
    }
}

/// Norms each row, or each head in it.
#[derive(Module, Debug)]
pub struct RmsNorm {
    weight: Param<Tensor<1>>,
    eps: f64,
}

impl RmsNorm {
    pub fn new(width: usize, config: &LlamaConfig, scope: &Scope) -> Result<Self> {
        Ok(Self { weight: scope.param("weight", [width])?, eps: config.norm_eps })
    }

    pub fn forward(&self, x: Tensor<2>) -> Tensor<2> {
        let (shape, weight) = (x.dims(), self.weight.val());
        ops::rms_norm(x.reshape([-1, weight.dims()[0] as i64]), weight, self.eps).reshape(shape)
    }
}
