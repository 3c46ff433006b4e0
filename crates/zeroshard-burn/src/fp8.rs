//! A linear layer that computes from FP8 values.

use std::sync::Arc;

use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::NoCheckpointing;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::backend::{Autodiff, Flex};
use burn::module::{Module, Param};
use burn::nn::Linear;
use burn::tensor::{DType, Device, Tensor, TensorData, module::linear};
use bytes::Bytes;
use zeroshard::Error;
use zeroshard::frontend::fp8::{self, Operand};
use zeroshard::frontend::{Cpu, Floats, Fp8, lock};

use crate::survey::stand_in;
use crate::weights::{Scope, Shared};

/// How Burn names the container of an [`Fp8Linear`]'s fields.
pub(crate) const CONTAINER: &str = "Struct:Fp8Linear";

/// A [`Linear`] whose input, weight and output gradient are cast to FP8. Make one with `from`.
///
/// It casts when the config has `zeroshard.fp8.enabled`, and is otherwise a plain `Linear`. The
/// product is computed in fp32 from the cast values, which gives FP8's numerics and not its speed.
/// It needs the Flex back end.
#[derive(Module, Debug)]
#[non_exhaustive]
pub struct Fp8Linear {
    /// Of shape `[inputs, outputs]`.
    pub weight: Param<Tensor<2>>,
    /// Of shape `[outputs]`. It is not cast.
    pub bias: Option<Param<Tensor<1>>>,
}

impl From<Linear> for Fp8Linear {
    fn from(Linear { weight, bias }: Linear) -> Self {
        Self { weight, bias }
    }
}

/// The scaling state of one tensor of an [`Fp8Linear`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Fp8Scaling {
    /// The largest magnitudes of the last micro-steps, over all ranks. The newest is last.
    pub amax_history: Vec<f32>,
    /// What the tensor is multiplied by before the cast.
    pub scale: f32,
    /// `1 / scale`.
    pub scale_inv: f32,
}

impl Fp8Linear {
    /// Applies the layer to the last axis of `input`.
    pub fn forward<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        let bias = self.bias.as_ref().map(Param::val);
        let found = Scope::current()
            .and_then(|scope| Some((*scope.shared.indices.get(&self.weight.id)?, scope)));
        let Some((param, scope)) =
            found.filter(|(param, scope)| scope.shared.layout.params[*param].fp8)
        else {
            return linear(input, self.weight.val(), bias);
        };
        let (mut shape, dtype) = (input.dims(), input.dtype());
        let input: Tensor<2> = input.reshape([-1, shape[D - 1] as i64]);
        let trained = stand_in(self.weight.clone()).is_require_grad();
        let mut output = product(&scope, param, input.cast(DType::F32), trained);
        if let Some(bias) = bias {
            output = output + bias.cast(DType::F32).unsqueeze();
        }
        shape[D - 1] = output.dims()[1];
        output.cast(dtype).reshape(shape)
    }
}

/// A matrix in FP8.
#[derive(Clone, Debug)]
struct Cast {
    bytes: Bytes,
    shape: [usize; 2],
    format: Fp8,
    scale: f32,
}

impl Cast {
    fn of(
        shared: &Shared,
        param: usize,
        operand: Operand,
        tensor: Tensor<2>,
        record: bool,
    ) -> Self {
        let (shape, data) = (tensor.dims(), tensor.cast(DType::F32).into_data());
        let values = Floats::from(data.as_slice().unwrap_or_default());
        let mut scales = lock(&shared.fp8);
        let (format, mut bytes) = (scales.format(operand), vec![0; values.numel()]);
        let (scale, amax) =
            fp8::cast(values, format, scales.fixed_scale(param, operand), &mut bytes);
        if record {
            scales.observe(param, operand, amax);
        }
        Self { bytes: bytes.into(), shape, format, scale }
    }

    fn widen(&self) -> Tensor<2> {
        let mut values = vec![0.0; self.bytes.len()];
        Cpu::best().dequantize(&self.bytes, self.format, &mut values);
        Tensor::from_data(TensorData::new(values, self.shape), (&Device::flex(), DType::F32))
    }

    /// Undoes the scales of a product of `self` and `other`.
    fn unscale(&self, other: &Self, product: Tensor<2>) -> Tensor<2> {
        product * self.scale.recip() * other.scale.recip()
    }
}

fn cast_weight(scope: &Scope, param: usize, record: bool) -> Cast {
    let shared = &scope.shared;
    let shape = [0, 1].map(|axis| shared.layout.params[param].shape[axis]);
    if shared.layout.bucket_of(param).fp8_gather.is_none() {
        return Cast::of(shared, param, Operand::Weight, scope.flat(param).reshape(shape), record);
    }
    let (bytes, mut scales) = (scope.in_fp8(param), lock(&shared.fp8));
    let (scale, amax) = scales.sharded_weight(param);
    if record {
        scales.observe(param, Operand::Weight, amax);
    }
    Cast { bytes, shape, format: scales.format(Operand::Weight), scale }
}

/// `input` times the weight, as one node of the autodiff graph.
fn product(scope: &Scope, param: usize, input: Tensor<2>, trained: bool) -> Tensor<2> {
    let (shared, training) = (&scope.shared, input.is_autodiff());
    let x = Cast::of(shared, param, Operand::Input, input.clone().inner(), training);
    let weight = cast_weight(scope, param, training);
    let output = x.unscale(&weight, x.widen().matmul(weight.widen()));
    if !training {
        return output;
    }
    let parents = [input, scope.weightless_leaf(param, trained)]
        .map(Tensor::try_into_primitive::<Autodiff<Flex>>);
    let ([Ok(input), Ok(leaf)], Ok(value)) = (parents, output.clone().try_into_primitive::<Flex>())
    else {
        shared.fail(Error::Usage(
            "FP8 layers need Burn's Flex back end without its gradient checkpointing; use \
             `Device::flex().autodiff()`, or turn zeroshard.fp8 off"
                .into(),
        ));
        return output;
    };
    let node =
        Product(Arc::clone(shared), param).prepare::<NoCheckpointing>([input.node(), leaf.node()]);
    Tensor::from_primitive::<Autodiff<Flex>>(match node.compute_bound().stateful() {
        OpsKind::Tracked(node) => node.finish([x, weight], value),
        OpsKind::UnTracked(node) => node.finish(value),
    })
}

/// The backward of [`product`], for one parameter.
struct Product(Arc<Shared>, usize);

impl std::fmt::Debug for Product {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Fp8Product")
    }
}

impl Backward<Flex, 2> for Product {
    type State = [Cast; 2];

    fn backward(self, ops: Ops<[Cast; 2], 2>, grads: &mut Gradients, _: &mut Checkpointer) {
        let grad = Tensor::from_primitive::<Flex>(grads.consume::<Flex>(&ops.node));
        let ([x, weight], grad) = (ops.state, Cast::of(&self.0, self.1, Operand::Grad, grad, true));
        let (wide, dtype) =
            (grad.widen(), crate::weights::burn_dtype(self.0.layout.params[self.1].dtype));
        let gradients: [&dyn Fn() -> Tensor<2>; 2] =
            [&|| grad.unscale(&weight, wide.clone().matmul(weight.widen().transpose())), &|| {
                grad.unscale(&x, x.widen().transpose().matmul(wide.clone())).cast(dtype)
            }];
        for (parent, gradient) in ops.parents.into_iter().zip(gradients) {
            if let Some(parent) = parent
                && let Ok(gradient) = gradient().try_into_primitive::<Flex>()
            {
                grads.register::<Flex>(parent.id, gradient);
            }
        }
    }
}
